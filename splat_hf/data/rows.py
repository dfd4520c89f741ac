"""The one place where the commands read their data."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .columns import Columns
from .conll import CONLL_SUFFIXES, read_conll
from .files import SUFFIXES, Records, is_delimited, is_text, read_file, unpacked
from .records import RecordReader
from .sources import open_source

MOST_SHARES = 16  # each holds a file open, and a batch of tokens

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
        self.columns = Columns(column, pair_column, label_column, labelled)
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
            records: Records = ((f"{self.source}, row {number}", row) for number, row in enumerate(part, 1))
            return RecordReader(self.columns, self.classes(part)).rows(records)
        if self.labelled == "tags" and (is_text(part) or unpacked(part).suffix in CONLL_SUFFIXES):
            return RecordReader(self.columns).rows(read_conll(part))
        records = read_file(part, self.columns.header_keys())
        if is_text(part):
            return (row for _, row in records)
        return RecordReader(self.columns, stripped=is_delimited(part)).rows(records)

    def classes(self, part: Any) -> list[str] | None:
        """The names of the classes, if this one of `parts` declares them."""
        if self.labelled not in ("class", "number", "tags") or not getattr(part, "features", None):
            return None
        feature = part.features[self.columns.choose(list(part.features), self.source)["label"]]
        return getattr(getattr(feature, "feature", feature), "names", None)  # tags are a list of classes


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
