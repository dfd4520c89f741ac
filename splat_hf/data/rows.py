"""The one place where the commands read their data."""

import copy
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .annotations import CONLL_SUFFIXES, read_answers, read_conll, read_tags, unnested
from .chats import BESIDE_TURNS, has_written_turns, read_chat
from .files import SUFFIXES, Records, column_key, is_delimited, is_text, read_file, unpacked
from .sources import open_source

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
MOST_SHARES = 16  # each holds a file open, and a batch of tokens
SURROGATE = re.compile("[\ud800-\udfff]")

Row = dict[str, Any]
Sources = str | Path | Sequence[str | Path]


class Rows:
    """Re-iterable rows `{"text"}` or, if `labelled`, `{"text", "label"}` and perhaps `"text_pair"`. A chat also has
    `"messages"`.

    `source` is a file, a folder, a Hub dataset as `owner/name` or `owner/name:subset`, or a list of these. Local files
    are always read row by row, so `streaming` only concerns the Hub. `labelled` is "class" (labels come as strings),
    "number", "tags" (a class for each of `"words"`), "answers" (places in the second text) or "target" (a text).
    `parts` holds the paths and `datasets` objects behind it.
    """

    def __init__(
        self,
        source: Sources,
        *,
        column: str | None = None,
        pair_column: str | None = None,
        label_column: str | None = None,
        labelled: str | None = None,
        split: str | None = None,
        streaming: bool = False,
    ) -> None:
        names = [str(source)] if isinstance(source, str | Path) else list(map(str, source))
        self.source, self.labelled = " + ".join(names), labelled
        self.column, self.pair_column, self.label_column = column, pair_column, label_column
        if pair_column and labelled == "tags":
            raise ValueError("Tags belong to the words of one text, so there is no pair column.")
        self.parts: list[Any] = []
        for name in names:
            parts = open_source(name, split or "train", streaming, SUFFIXES + CONLL_SUFFIXES * (labelled == "tags"))
            if labelled not in (None, "tags") and any(map(is_running, parts)):
                raise ValueError(f"{name} is plain text and has no labels. Use a csv, tsv, jsonl or parquet file.")
            if not any(row["text"].strip() or "messages" in row for part in parts for row in self.read(part)):
                raise ValueError(f"{name} holds no text.")
            self.parts += parts
        files = [part.resolve() for part in self.parts if isinstance(part, Path)]
        files += [Path(file["filename"]) for part in self.parts for file in getattr(part, "cache_files", ())]
        # Part of the key under which `datasets` caches tokenised rows, so that an edited file is read again.
        self.stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]

    def __iter__(self) -> Iterator[Row]:
        for part in self.parts:
            yield from self.read(part)

    def shares(self) -> list["Rows"]:
        """These rows in a few shares of whole parts. Read in turn, they reach the last file as soon as the first."""
        shares = [copy.copy(self) for _ in self.parts[:MOST_SHARES]]
        for index, share in enumerate(shares):
            share.parts = self.parts[index::MOST_SHARES]
        return shares

    def read(self, part: Any) -> Iterator[Row]:
        """The rows of one of `parts`."""
        if not isinstance(part, Path):
            records = ((f"{self.source}, row {number}", row) for number, row in enumerate(part, 1))
            return self._select(records, self.classes(part))
        if self.labelled == "tags" and (is_text(part) or unpacked(part).suffix in CONLL_SUFFIXES):
            return self._select(read_conll(part), None)
        usual = [*TEXT_COLUMNS, *(names[0] for names in PAIR_COLUMNS + CHAT_COLUMNS)]
        usual += OWN_COLUMNS[self.labelled][0] if self.labelled in OWN_COLUMNS else ()
        lines = read_file(part, [column_key(self.column)] if self.column else usual)
        return (row for _, row in lines) if is_text(part) else self._select(lines, None, is_delimited(part))

    def classes(self, part: Any) -> list[str] | None:
        """The names of the classes, if this one of `parts` declares them."""
        if self.labelled not in ("class", "number", "tags") or not getattr(part, "features", None):
            return None
        feature = part.features[self._choose_columns(list(part.features), self.source)["label"]]
        return getattr(getattr(feature, "feature", feature), "names", None)  # tags are a list of classes

    def _select(self, records: Records, classes: list[str] | None, stripped: bool = False) -> Iterator[Row]:
        roles: dict[str, str] = {}
        skipped, first_skipped = 0, ""
        for where, record in unnested(records) if self.labelled in OWN_COLUMNS else records:
            if all(map(_is_blank, record.values())):
                continue
            roles = roles or self._choose_columns(list(record), where)
            cells = {column_key(name): value for name, value in record.items()}
            if missing := [name for name in roles.values() if column_key(name) not in cells]:
                raise ValueError(f"{where}: no column {missing[0]!r}. Columns: {list(record)!r:.300}.")
            row = {role: cells[column_key(name)] for role, name in roles.items()}
            if "text" not in row or (not self.labelled and _is_chat(row["text"], roles["text"])):
                beside = {name: cells.get(column_key(name)) for name in BESIDE_TURNS}
                row = read_chat({"messages": row.pop("text", [])} | beside | row, where, stripped)
            elif all(_is_blank(row.get(role)) for role in ("text", "text_pair")):
                skipped, first_skipped = skipped + 1, first_skipped or where
                continue
            if self.labelled == "tags":
                row = read_tags(row, classes, where)
            for role in row.keys() & {"text", "text_pair"}:
                if isinstance(row[role], list | dict | bytes):
                    raise ValueError(f"{where}: {roles[role]!r} holds a {type(row[role]).__name__}, not text.")
                row[role] = "" if row[role] is None else str(row[role])
            if self.labelled == "answers":
                row["label"] = read_answers(row, where)
            elif self.labelled and self.labelled != "tags":
                row["label"] = self._label(row["label"], roles["label"], classes, where)
            if _has_surrogate([value for role, value in row.items() if role != "where"]):
                raise ValueError(
                    f"{where}: half of a character (a lone surrogate), as when an emoji is cut. Remove it."
                )
            yield row
        if skipped:
            logger.warning("Skipped %d row(s) with no text; the first is %s.", skipped, first_skipped)

    def _choose_columns(self, columns: list[str], where: str) -> dict[str, str]:
        by_key = {column_key(name): name for name in columns}

        def choose(given: str | None, usual: Sequence[str], kind: str) -> str:
            found = [by_key[key] for key in ([column_key(given)] if given else usual) if key in by_key]
            if len(found) == 1 or (found and column_key(found[0]) == kind):
                return found[0]
            if given:
                cause = f"no column {given!r}"
            else:
                cause = f"{found} could each be the {kind}" if found else f"no column is named as the {kind}"
            raise ValueError(f"{where}: {cause}. Columns: {columns!r:.300}. Choose one with the {kind} column option.")

        text, pair = self.column, self.pair_column
        chat = () if self.labelled else next((names for names in CHAT_COLUMNS if set(names) <= by_key.keys()), ())
        if chat and (column_key(text) == chat[-1] if text else by_key.keys().isdisjoint(TEXT_COLUMNS)):
            return {name if len(chat) > 1 else "messages": by_key[name] for name in chat}
        texts, pairs, labels = OWN_COLUMNS.get(self.labelled or "", (TEXT_COLUMNS, (), LABEL_COLUMNS))
        if self.labelled in ("class", "number") and not text and not pair:
            text, pair = next((names for names in PAIR_COLUMNS if set(names) <= by_key.keys()), (None, None))
        roles = {"text": choose(text, texts, "text")}
        if not (self.labelled or text) and (chat or "role" in by_key):
            cure = f"name the column {by_key[chat[-1]]}" if chat else 'give each its turns as a list under "messages"'
            logger.warning("%s: %r is read as plain text. For chats, %s.", where, roles["text"], cure)
        if pair or pairs:
            roles["text_pair"] = choose(pair, pairs, "pair")
        if self.labelled:
            roles["label"] = choose(self.label_column, labels, "label")
        return roles

    def _label(self, value: Any, column: str, classes: list[str] | None, where: str) -> str | float:
        if _is_blank(value) or (classes and isinstance(value, int) and value < 0):
            raise ValueError(f"{where}: the row has no label in {column!r}. Label it or remove it.")
        if isinstance(value, list | dict):
            raise ValueError(f"{where}: {column!r} holds {value!r:.40}, but a row takes one label.")
        text = str(value).strip()
        if self.labelled == "target":
            return text
        if self.labelled == "class":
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


class _Texts:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[str]:
        return (row["text"] for row in self.rows)


def read_texts(
    source: Sources, *, column: str | None = None, split: str | None = None, streaming: bool = False
) -> Iterable[str]:
    """Re-iterable texts: one a row or, for running text, one a line with its line feed and with blank lines kept."""
    return _Texts(Rows(source, column=column, split=split, streaming=streaming))


def is_running(part: Any) -> bool:
    """Whether the rows of this one of `Rows.parts` are the lines of one text, rather than separate documents."""
    return isinstance(part, Path) and is_text(part)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip()) or value != value


def _is_chat(value: Any, column: str) -> bool:
    if isinstance(value, list):
        return any(isinstance(turn, dict) for turn in value)
    return has_written_turns(value) and column_key(column) not in TEXT_COLUMNS


def _has_surrogate(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_surrogate, [*value, *value.values()] if isinstance(value, dict) else value))
    return isinstance(value, str) and not value.isascii() and bool(SURROGATE.search(value))
