"""Read CoNLL files: a word a line with its tag in the last column, and a blank line after each sentence."""

import re
from collections.abc import Iterator
from itertools import chain, groupby, islice, takewhile
from pathlib import Path
from typing import NamedTuple

from .files import Records, column_key, read_lines

CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
NUMBERING = re.compile(r"\d+([-.:]\d+)*\.?")  # 3, and the 3-4 and 3.1 of CoNLL-U
ENTITY_TAG = re.compile(r"O|[BIESLU]-.+")
WORD_HEADINGS = {"word", "words", "token", "tokens", "form", "text"}
TAG_HEADINGS = {"tag", "tags", "label", "labels", "ner", "nertag", "nertags"}


class Line(NamedTuple):
    number: int
    text: str
    cells: list[str]


def read_conll(path: Path) -> Records:
    """A row for each sentence. A file whose first column may hold something else than words is refused."""
    _refuse_header(path)
    _refuse_numbering(path)
    _refuse_comments(path)
    _refuse_title(path)
    _refuse_tags_first(path)
    first = None
    for sentence in _sentences(path):
        first = first or sentence[0]
        for line in sentence:
            if len(line.cells) != max(len(first.cells), 2):
                raise ValueError(
                    f"{path}, line {line.number}: expected a word and its tag, in the same columns as on line "
                    f"{first.number}, and found {line.text!r:.60}. The file can have no title and no comments."
                )
        words = [line.cells[0] for line in sentence]
        tags = [line.cells[-1] for line in sentence]
        yield f"{path}, line {sentence[0].number}", {"tokens": words, "tags": tags}


def _sentences(path: Path) -> Iterator[list[Line]]:
    lines = (Line(number, text.strip(), text.split()) for number, text in enumerate(read_lines(path), 1))
    for filled, group in groupby(lines, lambda line: bool(line.cells) and line.cells[0] != "-DOCSTART-"):
        if filled:
            yield list(group)


def _refuse_header(path: Path) -> None:
    """A table's first line gives it away, by the names of its columns or by its quotes."""
    for first, *_ in islice(_sentences(path), 1):
        *others, last = map(column_key, first.cells)
        if last in TAG_HEADINGS and not WORD_HEADINGS.isdisjoint(others):
            raise ValueError(f"{path}, line {first.number}: a header, which a CoNLL file cannot have. Remove it.")
        if re.fullmatch(r'".+"', last):
            raise ValueError(f"{path}, line {first.number}: the cells are in quotes. Save the file without them.")


def _refuse_title(path: Path) -> None:
    """A title of two words could pass for a word and its tag, but it is unlike the sentence below it."""
    opening = list(islice(_sentences(path), 2))
    if len(opening) < 2:
        return
    top, below = opening
    lacks_tabs = "\t" not in top[0].text and "\t" in below[0].text
    lacks_tags = not any(map(_has_entity_tag, top)) and all(map(_has_entity_tag, below))
    if lacks_tabs or (lacks_tags and any("-" in line.cells[-1] for line in below)):
        raise ValueError(f"{path}, line {top[0].number}: {top[0].text!r:.60} may be a title. Remove it.")


def _has_entity_tag(line: Line) -> bool:
    return bool(ENTITY_TAG.fullmatch(line.cells[-1]))


def _refuse_tags_first(path: Path) -> None:
    lines = (line for sentence in _sentences(path) for line in sentence)
    first = next(lines, None)
    if (
        first
        and not _has_entity_tag(first)
        and all(ENTITY_TAG.fullmatch(line.cells[0]) for line in chain([first], lines))
    ):
        raise ValueError(
            f"{path}, line {first.number}: the first column holds tags. Put the word first and its tag last."
        )


def _refuse_numbering(path: Path) -> None:
    """One sentence may well be all numbers, or one word repeated. If every sentence is, the column is not words."""
    suspect = None
    for sentence in _sentences(path):
        lines = [line for line in sentence if not line.text.startswith("#")]
        if any(len(line.cells) < 3 for line in lines):
            return
        firsts = {line.cells[0] for line in lines}
        numbered = all(map(NUMBERING.fullmatch, firsts))
        if len(firsts) > 1 and not numbered:
            return
        if lines and (numbered or len({line.cells[1] for line in lines}) > 1 or len(lines) > 2):
            suspect = suspect or lines[0]
    if suspect:
        raise ValueError(
            f"{path}, line {suspect.number}: the first column numbers the words or names their sentence, so it is "
            "not clear which columns hold the word and its tag. Keep only those two."
        )


def _refuse_comments(path: Path) -> None:
    """Comments stand before a sentence. `#` and `#tag` are also words, and then have a tag like any other word's."""
    tags: set[str] = set()
    suspects: dict[str, Line] = {}
    for sentence in _sentences(path):
        opening = list(takewhile(lambda line: line.text.startswith("#"), sentence))
        tags.update(line.cells[-1] for line in sentence[len(opening) :])
        for line in opening:
            # The columns of a word's line are not set apart by a space and by a tab.
            if line.text.startswith("# ") and "\t" in line.text:
                raise _comment_error(path, line)
            suspects.setdefault(line.cells[-1], line)
    for tag, line in suspects.items():
        if tag not in tags and not ENTITY_TAG.fullmatch(tag):
            raise _comment_error(path, line)


def _comment_error(path: Path, line: Line) -> ValueError:
    return ValueError(
        f"{path}, line {line.number}: {line.text!r:.60} may be a comment or a word with its tag. "
        "Remove the comments, or save the sentences as JSONL."
    )
