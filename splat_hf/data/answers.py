"""Read the answers to a question, and find them in its context."""

import re
from typing import Any

from .annotations import Row, limited
from .cells import is_blank, parse_cell
from .files import column_key
from .tally import Tally

OFFSET_COLUMNS = ("answerstart", "answerstarts", "answersstart", "answers.answerstart")
WRITTEN_ANSWERS = re.compile(r"""\[?\{\s*["']|\[\]$|\[["']""")  # as a table's cell holds a list or an object


def read_answers(row: Row, where: str, unsure: Tally) -> list[tuple[int, str]]:
    """Where each right answer starts in the context, and its text. A question that the context leaves open has none.

    `unsure` counts the rows in which no offset tells which of several places is meant.
    """
    context = limited(row["text_pair"], where)
    if not limited(row["text"], where).strip() or not context.strip():
        raise ValueError(f"{where}: the row needs both a question and a context.")
    answers = []
    is_sure = True
    for given, offset in _claims(row["label"], row.get("offset"), where):
        if is_blank(given):
            continue
        text = str(given).strip()
        claimed = _offset(offset, where)
        if claimed is not None and text != given:
            claimed += str(given).index(text)
        places = _places(text, claimed, context)
        if not places:
            raise ValueError(f"{where}: the answer {text!r:.60} is not in the context, from which it must be cut.")
        is_sure &= len(places) == 1
        nearest = min((abs(place - (claimed or 0)), place) for place in places)[1]
        answers.append((nearest, text))
    if not is_sure:
        unsure.add(where)
    return answers


def _claims(answers: Any, offsets: Any, where: str) -> list[tuple[Any, Any]]:
    """Each answer's text and offset, as the row gives them. `offsets` is the cell of a column of their own."""
    if isinstance(answers, str) and WRITTEN_ANSWERS.match(answers):
        answers = parse_cell(answers, where)
    if isinstance(offsets, str) and offsets.startswith("["):
        offsets = parse_cell(offsets, where)
    if isinstance(answers, dict):
        fields = {column_key(str(name)): value for name, value in answers.items()}
        if "text" not in fields:
            raise ValueError(f'{where}: expected an answer\'s text, or {{"text": [...], "answer_start": [...]}}.')
        answers = fields["text"]
        offsets = fields.get("answerstart", offsets)
    texts = answers if isinstance(answers, list) else [answers]
    starts = offsets if isinstance(offsets, list) else [offsets]
    if not texts or all(map(is_blank, starts)):
        starts = [None] * len(texts)
    if len(starts) != len(texts):
        raise ValueError(f"{where}: {len(texts)} answer(s) have {len(starts)} offset(s). Give one for each.")
    claims = []
    for text, start in zip(texts, starts, strict=True):
        claims += _claims(text, start, where) if isinstance(text, dict) else [(text, start)]
    return claims


def _offset(cell: Any, where: str) -> int | None:
    """The offset in a cell. An empty cell, or a negative number, gives none."""
    if is_blank(cell):
        return None
    whole = re.fullmatch(r"([+-]?\d{1,12})([.,]0{1,2})?", str(cell).strip())
    if not whole:
        raise ValueError(f"{where}: answer_start counts characters, so it must be a whole number, not {cell!r:.40}.")
    offset = int(whole[1])
    return offset if offset >= 0 else None


def _places(text: str, claimed: int | None, context: str) -> list[int]:
    """Where the answer may start: at its offset or, failing that, wherever its text is. Whole words come first."""
    if claimed is not None and context.startswith(text, claimed):
        return [claimed]
    as_words = [found.start() for found in re.finditer(rf"(?<!\w){re.escape(text)}(?!\w)", context)]
    return as_words or [found.start() for found in re.finditer(re.escape(text), context)]
