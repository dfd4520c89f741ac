"""Rows with more structure than a text and a label: nested records, and a tag for each word."""

import ast
import re
from collections.abc import Iterable, Iterator
from typing import Any

from .cells import PRINTED_BY_NUMPY, QUOTED

Row = dict[str, Any]

MOST_CHARACTERS = 2**20  # of a row, which goes to the tokenizer whole
ITEM = rf"{QUOTED}|-?\d++"
ITEMS = rf"(?:\s*+(?:{ITEM})\s*+,?)*+\s*+"
WRITTEN_LIST = re.compile(rf"\[{ITEMS}\]")  # as JSON, Python or NumPy print one
SHORTENED_LIST = re.compile(rf"\[(?=\S){ITEMS}\.\.\.,?{ITEMS}\]")  # as NumPy prints one of over 1,000 items


def unnested(records: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
    """The records, with a row for each question of SQuAD's layout, and a column for each language of a translation."""
    for where, record in records:
        nested = next((key for key in ("data", "paragraphs", "qas") if isinstance(record.get(key), list)), None)
        if nested and all(isinstance(item, dict) for item in record[nested]):
            shared = {name: value for name, value in record.items() if name != nested}
            yield from unnested((f"{where}, {nested}[{at}]", shared | item) for at, item in enumerate(record[nested]))
        elif isinstance(record.get("translation"), dict):
            yield (
                where,
                {name: value for name, value in record.items() if name != "translation"} | record["translation"],
            )
        else:
            yield where, record


def read_tags(row: Row, classes: list[str] | None, where: str) -> Row:
    """The words joined by spaces, `"words"` themselves, and as `"label"` the name of each one's tag."""
    words, tags = (_items(row[role], where) for role in ("text", "label"))
    if len(words) != len(tags):
        raise ValueError(f"{where}: {len(words)} word(s) have {len(tags)} tag(s). Give one tag for each word.")
    if any(not str(tag).strip() or (isinstance(tag, int) and tag < 0) for tag in tags):
        raise ValueError(f"{where}: a word has no tag. Give one tag for each word.")
    words = list(map(str, words))
    names = [classes[tag] if classes else str(tag).strip() for tag in tags]
    return {"text": limited(" ".join(words), where), "words": words, "label": names}


def is_lone_tag(cell: Any) -> bool:
    """Whether the cell holds one tag, and not as a list of one."""
    if isinstance(cell, str):
        return len(cell.split()) < 2 and not WRITTEN_LIST.fullmatch(cell)
    return isinstance(cell, int)


def limited(text: str, where: str) -> str:
    """The text, if it is short enough to go to the tokenizer whole."""
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"{where}: a text of over {MOST_CHARACTERS:,} characters, the limit. Split it into rows.")
    return text


def _items(cell: Any, where: str) -> list[Any]:
    if isinstance(cell, str):
        if SHORTENED_LIST.fullmatch(cell):
            raise ValueError(f"{where}: {PRINTED_BY_NUMPY}")
        try:
            return list(map(ast.literal_eval, re.findall(ITEM, cell))) if WRITTEN_LIST.fullmatch(cell) else cell.split()
        except (ValueError, SyntaxError):
            pass
    if not isinstance(cell, list) or not all(isinstance(item, str | int) for item in cell):
        raise ValueError(f"{where}: expected a list of words and a list of their tags, and found {cell!r:.40}.")
    return cell
