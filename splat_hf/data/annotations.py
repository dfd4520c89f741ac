"""Labels that point into their text: a tag for each word, and the answers to a question."""

import ast
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from .files import Records, read_lines

Row = dict[str, Any]

CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
MOST_CHARACTERS = 2**20  # of a row, which goes to the tokenizer whole
ITEM = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|-?\d++"""
WRITTEN_LIST = re.compile(rf"\[(?:\s*+(?:{ITEM})\s*+,?)*+\s*+\]")  # as JSON, Python or NumPy print one


def read_conll(path: Path) -> Records:
    """A word a line with its tag in the last column, and a blank line after each sentence."""
    lines = enumerate((line.split() for line in read_lines(path)), 1)
    for filled, group in groupby(lines, lambda line: bool(line[1]) and line[1][0] != "-DOCSTART-"):
        if filled:
            numbers, cells = zip(*group, strict=True)
            if odd := [n for n, row in zip(numbers, cells, strict=True) if len(row) != max(len(cells[0]), 2)]:
                raise ValueError(f"{path}, line {odd[0]}: expected a word and its tag, in the same columns each time.")
            yield f"{path}, line {numbers[0]}", {"tokens": [c[0] for c in cells], "tags": [c[-1] for c in cells]}


def unnested(records: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
    """The records, with a row for each question of SQuAD's layout, and a column for each language of a translation."""
    for where, record in records:
        nested = next((key for key in ("data", "paragraphs", "qas") if isinstance(record.get(key), list)), None)
        if nested and all(isinstance(item, dict) for item in record[nested]):
            shared = {name: value for name, value in record.items() if name != nested}
            yield from unnested((f"{where}, {nested}[{at}]", shared | item) for at, item in enumerate(record[nested]))
        else:
            yield where, record["translation"] if isinstance(record.get("translation"), dict) else record


def read_tags(row: Row, classes: list[str] | None, where: str) -> Row:
    """The words joined by spaces, `"words"` themselves, and as `"label"` the name of each one's tag."""
    words, tags = (_items(row[role], where) for role in ("text", "label"))
    if len(words) != len(tags):
        raise ValueError(f"{where}: {len(words)} word(s) have {len(tags)} tag(s). Give one tag for each word.")
    if any(not str(tag).strip() or (isinstance(tag, int) and tag < 0) for tag in tags):
        raise ValueError(f"{where}: a word has no tag. Give one tag for each word.")
    words = list(map(str, words))
    names = [classes[tag] if classes else str(tag).strip() for tag in tags]
    return {"text": _limited(" ".join(words), where), "words": words, "label": names}


def read_answers(row: Row, where: str) -> list[tuple[int, str]]:
    """Where each right answer starts in the context, and its text. A question that the context leaves open has none."""
    given, context = row["label"], _limited(row["text_pair"], where)
    if not _limited(row["text"], where).strip() or not context.strip():
        raise ValueError(f"{where}: the row needs both a question and a context.")
    try:
        if isinstance(given, str) and re.match(r"""\[?\{\s*["']|\[\]$|\[["']""", given):  # as a table's cell holds it
            given = ast.literal_eval(given)
        if isinstance(given, dict) and isinstance(given["text"], list):
            starts = given.get("answer_start") or [None] * len(given["text"])
            given = [{"text": text, "answer_start": at} for text, at in zip(given["text"], starts, strict=True)]
        items = given if isinstance(given, list) else [given]
        items = [item if isinstance(item, dict) else {"text": item} for item in items]
        claims = [(item.get("answer_start"), item["text"]) for item in items if item["text"] is not None]
        claims = [(-1 if start is None else int(start), str(text).strip()) for start, text in claims]
    except (KeyError, TypeError, ValueError, SyntaxError, RecursionError):
        raise ValueError(f'{where}: expected an answer\'s text, or {{"text": [...], "answer_start": [...]}}.') from None
    answers = []
    for claimed, text in (claim for claim in claims if claim[1]):
        if claimed < 0 or not context.startswith(text, claimed):
            # An offset may be absent or a little off. The nearest place counts, and whole words before parts of one.
            patterns = (rf"(?<!\w){re.escape(text)}(?!\w)", re.escape(text))
            found = next(filter(None, ([at.start() for at in re.finditer(one, context)] for one in patterns)), None)
            if not found:
                raise ValueError(f"{where}: the answer {text!r:.60} is not in the context, from which it must be cut.")
            claimed = min((abs(at - claimed), at) for at in found)[1]
        answers.append((claimed, text))
    return answers


def _items(cell: Any, where: str) -> list[Any]:
    if isinstance(cell, str):
        try:
            return list(map(ast.literal_eval, re.findall(ITEM, cell))) if WRITTEN_LIST.fullmatch(cell) else cell.split()
        except (ValueError, SyntaxError):
            pass
    if not isinstance(cell, list) or not all(isinstance(item, str | int) for item in cell):
        raise ValueError(f"{where}: expected a list of words and a list of their tags, and found {cell!r:.40}.")
    return cell


def _limited(text: str, where: str) -> str:
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"{where}: a text of over {MOST_CHARACTERS:,} characters, the limit. Split it into rows.")
    return text
