"""Which column of a row holds what, and what is said about the columns that are not read."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .cells import is_blank
from .files import column_key
from .tally import losses

logger = logging.getLogger(__name__)

TEXT_COLUMNS = ("text", "sentence", "content", "document", "review")
PAIR_COLUMNS = (
    ("text", "textpair"),
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
)
CHAT_COLUMNS = (("prompt", "completion"), ("messages",), ("conversations",), ("conversation",), ("chathistory",))
LABEL_COLUMNS = ("label", "labels", "score", "target", "class", "category", "sentiment")
# For each other kind of label, the usual names of the text, of a second text, and of the label.
OWN_COLUMNS = {
    "tags": (("tokens", "words"), (), ("label", "labels", "tags", "nertags")),
    "answers": (("question",), ("context", "passage"), ("answers", "answer")),
    "target": (
        ("source", "input", "prompt", "instruction", "question", "article", "dialogue", *TEXT_COLUMNS),
        (),
        ("target", "output", "completion", "response", "answer", "summary", "highlights"),
    ),
}
# An answer depends on what these hold, so a row that teaches one may not lose them unasked.
INPUT_COLUMNS = ("context", "contexts", "passage", "passages", "input", "instruction", "system", "history")
IDENTIFIER = re.compile(r"(.*[\s_-])?(id|idx|index|uid|uuid|version)", re.IGNORECASE)
LETTER = re.compile(r"[^\W\d_]")


@dataclass
class Columns:
    """The columns that the user named, if any, and the kind of label that the task needs, as `Rows` takes it."""

    text: str | None
    pair: str | None
    label: str | None
    labelled: str | None
    reported: list[str] = field(default_factory=list)  # the unread columns that a warning has named

    def header_keys(self) -> list[str]:
        """The names by which the header of a table is recognised."""
        if self.text:
            return [column_key(self.text)]
        usual = [*TEXT_COLUMNS, *(names[0] for names in PAIR_COLUMNS + CHAT_COLUMNS)]
        if self.labelled in OWN_COLUMNS:
            usual += OWN_COLUMNS[self.labelled][0]
        return usual

    def choose(self, columns: list[str], where: str) -> dict[str, str]:
        """The name of the column that has each role."""
        by_key = {column_key(name): name for name in columns}
        text, pair = self.text, self.pair
        chat = () if self.labelled else next((names for names in CHAT_COLUMNS if set(names) <= by_key.keys()), ())
        if chat and (column_key(text) == chat[-1] if text else by_key.keys().isdisjoint(TEXT_COLUMNS)):
            return {name if len(chat) > 1 else "messages": by_key[name] for name in chat}
        texts, pairs, labels = OWN_COLUMNS.get(self.labelled or "", (TEXT_COLUMNS, (), LABEL_COLUMNS))
        if self.labelled in ("class", "number") and not text and not pair:
            text, pair = next((names for names in PAIR_COLUMNS if set(names) <= by_key.keys()), (None, None))
        roles = {"text": _choose_one(columns, text, texts, "text", where)}
        if not (self.labelled or text) and (chat or "role" in by_key):
            cure = f"name the column {by_key[chat[-1]]}" if chat else 'give each its turns as a list under "messages"'
            logger.warning("%s: %r is read as plain text. For chats, %s.", where, roles["text"], cure)
        if pair or pairs:
            roles["text_pair"] = _choose_one(columns, pair, pairs, "pair", where)
        if self.labelled:
            roles["label"] = _choose_one(columns, self.label, labels, "label", where)
        return roles

    def check_unread(self, unread: dict[str, Any], where: str, strict: bool) -> None:
        """Name each unread column that holds text, once. If `strict`, one that is named as input is refused."""
        for name, cell in unread.items():
            if strict and not self.text and column_key(name) in INPUT_COLUMNS and _holds_something(cell):
                raise ValueError(f"{where}: the column {name!r} holds input that would be left out. {self._cure(name)}")
            if name not in self.reported and not IDENTIFIER.fullmatch(name) and _holds_text(cell):
                self.reported.append(name)
                losses.warning("%s: the column %r is not read.", where, name)

    def _cure(self, name: str) -> str:
        if self.labelled:
            return f"Add it to the source with --pair-column {name}, or name the source with --column to go without it."
        return "Put it into the prompt, or go without it by giving --column completion."


def _choose_one(columns: list[str], given: str | None, usual: Sequence[str], kind: str, where: str) -> str:
    by_key = {column_key(name): name for name in columns}
    found = [by_key[key] for key in ([column_key(given)] if given else usual) if key in by_key]
    if len(found) == 1 or (found and column_key(found[0]) == kind):
        return found[0]
    if given:
        cause = f"no column {given!r}"
    else:
        cause = f"{found} could each be the {kind}" if found else f"no column is named as the {kind}"
    raise ValueError(f"{where}: {cause}. Columns: {columns!r:.300}. Choose one with the {kind} column option.")


def _holds_something(cell: Any) -> bool:
    return not is_blank(cell) and cell not in ([], {}, "[]")


def _holds_text(cell: Any) -> bool:
    if isinstance(cell, dict):
        return any(map(_holds_text, cell.values()))
    if isinstance(cell, list):
        return any(map(_holds_text, cell))
    return isinstance(cell, str) and bool(LETTER.search(cell))
