"""Turn the records of one file or data set into the rows of a task."""

import math
import re
from collections.abc import Iterator
from typing import Any

from .annotations import Row, is_lone_tag, read_tags, unnested
from .answers import OFFSET_COLUMNS, read_answers
from .cells import is_accepted, is_blank
from .columns import OWN_COLUMNS, TEXT_COLUMNS, Columns
from .files import Records, column_key
from .tally import Tally
from .turns import BESIDE_TURNS, has_written_turns, read_chat

SURROGATE = re.compile("[\ud800-\udfff]")


class RecordReader:
    """One pass over one source. `classes` are those that it declares, and `stripped` cells have lost their spaces."""

    def __init__(self, columns: Columns, classes: list[str] | None = None, stripped: bool = False) -> None:
        self.columns = columns
        self.classes = classes
        self.stripped = stripped
        self.roles: dict[str, str] = {}
        self.textless = Tally("Skipped {count} row(s) with no text")
        self.rejected = Tally("Skipped {count} row(s) whose label rejects their answer")
        self.unsure = Tally("Took the nearest of several places in {count} row(s) with no right answer_start")

    def rows(self, records: Records) -> Iterator[Row]:
        """The row of each record that has one."""
        if self.columns.labelled in OWN_COLUMNS:
            records = unnested(records)
        records = ((where, record) for where, record in records if not all(map(is_blank, record.values())))
        if self.columns.labelled == "tags":
            records = self._sentences(records)
        for where, record in records:
            row = self._row(record, where)
            if row is None:
                continue
            if _has_surrogate([value for role, value in row.items() if role != "where"]):
                raise ValueError(
                    f"{where}: half of a character (a lone surrogate), as when an emoji is cut. Remove it."
                )
            yield row
        for tally in (self.textless, self.rejected, self.unsure):
            tally.report()

    def _sentences(self, records: Records) -> Records:
        """The same records, once one of them has shown that a row is a sentence and not a word."""
        waiting = []
        for where, record in records:
            waiting.append((where, record))
            if not is_lone_tag(self._by_role(record, where)["label"]):
                yield from waiting
                yield from records
                return
        if waiting:
            raise ValueError(
                f"{waiting[0][0]}: every row has one word and one tag, but a row must be a whole sentence. "
                "Give each sentence's words and tags as two lists, or save a CoNLL file."
            )

    def _by_role(self, record: Row, where: str) -> Row:
        """The cells that the task reads. The first record decides which those are."""
        self.roles = self.roles or self.columns.choose(list(record), where)
        cells = {column_key(name): value for name, value in record.items()}
        if missing := [name for name in self.roles.values() if column_key(name) not in cells]:
            raise ValueError(f"{where}: no column {missing[0]!r}. Columns: {list(record)!r:.300}.")
        return {role: cells[column_key(name)] for role, name in self.roles.items()}

    def _row(self, record: Row, where: str) -> Row | None:
        row = self._by_role(record, where)
        labelled = self.columns.labelled
        read = {column_key(name) for name in self.roles.values()}
        # Each step takes the cells that it uses out of `others`, which leaves the unread ones.
        others = {column_key(name): value for name, value in record.items() if column_key(name) not in read}
        is_chat = "text" not in row or (not labelled and _is_chat(row["text"], self.roles["text"]))
        answered = is_chat or labelled == "target"
        if answered and not is_accepted(others.pop("label", None), "label", where):
            self.rejected.add(where)
            return None
        if is_chat:
            row = self._chat(row, others, where)
        elif all(is_blank(row.get(role)) for role in ("text", "text_pair")):
            self.textless.add(where)
            return None
        else:
            row = self._labelled(row, others, where)
        unread = {name: value for name, value in record.items() if column_key(name) in others}
        self.columns.check_unread(unread, where, strict=labelled == "target" or "prompt" in self.roles)
        return row

    def _chat(self, row: Row, others: Row, where: str) -> Row:
        beside = {name: others.pop(column_key(name), None) for name in BESIDE_TURNS}
        chat = read_chat({"messages": row.pop("text", [])} | beside | row, where, self.stripped)
        system = beside["system"]
        if isinstance(system, str) and system.strip() not in chat["text"]:  # the chat has another of its own
            others["system"] = system
        return chat

    def _labelled(self, row: Row, others: Row, where: str) -> Row:
        labelled = self.columns.labelled
        if labelled == "tags":
            return read_tags(row, self.classes, where)
        for role in row.keys() & {"text", "text_pair"}:
            if isinstance(row[role], list | dict | bytes):
                raise ValueError(f"{where}: {self.roles[role]!r} holds a {type(row[role]).__name__}, not text.")
            row[role] = "" if row[role] is None else str(row[role])
        if labelled == "answers":
            offset = next((others.pop(key) for key in OFFSET_COLUMNS if key in others), None)
            row["label"] = read_answers(row | {"offset": offset}, where, self.unsure)
        elif labelled:
            row["label"] = self._label(row["label"], self.roles["label"], where)
        return row

    def _label(self, value: Any, column: str, where: str) -> str | float:
        classes = self.classes
        if is_blank(value) or (classes and isinstance(value, int) and value < 0):
            raise ValueError(f"{where}: the row has no label in {column!r}. Label it or remove it.")
        if isinstance(value, list | dict):
            raise ValueError(f"{where}: {column!r} holds {value!r:.40}, but a row takes one label.")
        text = str(value).strip()
        if self.columns.labelled == "target":
            return text
        if self.columns.labelled == "class":
            return classes[value] if classes else re.sub(r"^([+-]?\d+)[.,]0{1,2}$", r"\1", text)
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
            raise ValueError(f"{where}: the comma in {text!r} may mark decimals or thousands. Use a point or nothing.")
        try:
            number = float(text.replace(",", ".").replace("−", "-"))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise ValueError(f"{where}: {text!r:.40} in {column!r} is not a plain number, which regression needs.")
        return number


def _is_chat(value: Any, column: str) -> bool:
    if isinstance(value, list):
        return any(isinstance(turn, dict) for turn in value)
    return has_written_turns(value) and column_key(column) not in TEXT_COLUMNS


def _has_surrogate(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_surrogate, [*value, *value.values()] if isinstance(value, dict) else value))
    return isinstance(value, str) and not value.isascii() and bool(SURROGATE.search(value))
