"""The one place where the commands find and read their data."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .files import SUFFIXES, Records, column_key, read_file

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
LABEL_COLUMNS = ("label", "labels", "score", "target", "class", "category", "sentiment")
SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "eval"},
    "test": {"test"},
}
HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?")


class Rows:
    """Re-iterable rows `{"text"}` or, if `labelled`, `{"text", "label"}` and perhaps `"text_pair"`.

    `source` is a file, a folder, or a Hub dataset as `owner/name` or `owner/name:subset`. Local files are always read
    row by row, so `streaming` only concerns the Hub. `labelled` is "class" (labels come as strings) or "number".
    """

    def __init__(
        self,
        source: str,
        *,
        column: str | None = None,
        pair_column: str | None = None,
        label_column: str | None = None,
        labelled: str | None = None,
        split: str | None = None,
        streaming: bool = False,
    ) -> None:
        self.source, self.labelled = str(source), labelled
        self.column, self.pair_column, self.label_column = column, pair_column, label_column
        self.files = _local_files(self.source, split)
        self.dataset = None if self.files else _load_dataset(self.source, split or "train", streaming)
        # Part of the key under which `datasets` caches tokenised rows, so that an edited file is read again.
        self.stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in self.files]
        self.running_text = _all_text(self.files)
        if labelled and self.running_text:
            raise ValueError(f"{source} is plain text and has no labels. Use a csv, tsv, jsonl or parquet file.")
        if not any(row["text"].strip() for row in self):
            raise ValueError(f"{source} holds no text.")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for part in self.parts():
            yield from part

    def overlaps(self, other: "Rows") -> bool:
        """Whether both read one of the same files."""
        saved = [{file["filename"] for file in getattr(rows.dataset, "cache_files", ())} for rows in (self, other)]
        return bool(set(self.stamps) & set(other.stamps) or saved[0] & saved[1])

    def parts(self) -> Iterator[Iterator[dict[str, Any]]]:
        """The rows of each file in turn."""
        if self.dataset is not None:
            yield self._select((f"{self.source}, row {number}", row) for number, row in enumerate(self.dataset, 1))
        names = [column_key(self.column)] if self.column else [*TEXT_COLUMNS, *(pair[0] for pair in PAIR_COLUMNS)]
        for file in self.files:
            yield self._select(read_file(file, names), keep_blank=self.running_text)

    def _select(self, records: Records, keep_blank: bool = False) -> Iterator[dict[str, Any]]:
        roles: dict[str, str] = {}
        skipped, first_skipped = 0, ""
        for where, record in records:
            if not keep_blank and all(_is_blank(value) for value in record.values()):
                continue
            roles = roles or self._choose_columns(list(record), where)
            cells = {column_key(name): value for name, value in record.items()}
            if missing := [name for name in roles.values() if column_key(name) not in cells]:
                raise ValueError(f"{where}: no column {missing[0]!r}. Columns: {list(record)}.")
            row = {role: cells[column_key(name)] for role, name in roles.items()}
            if not keep_blank and _is_blank(row["text"]):
                skipped, first_skipped = skipped + 1, first_skipped or where
                continue
            for role in row.keys() - {"label"}:
                if isinstance(row[role], list | dict | bytes):
                    raise ValueError(f"{where}: {roles[role]!r} holds a {type(row[role]).__name__}, not text.")
                row[role] = "" if row[role] is None else str(row[role])
            if self.labelled:
                row["label"] = self._label(row["label"], roles["label"], where)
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
            raise ValueError(f"{where}: {cause}. Columns: {columns}. Choose one with the {kind} column option.")

        text, pair = self.column, self.pair_column
        if self.labelled and not text and not pair:
            text, pair = next((names for names in PAIR_COLUMNS if set(names) <= by_key.keys()), (None, None))
        roles = {"text": choose(text, TEXT_COLUMNS, "text")}
        if pair:
            roles["text_pair"] = choose(pair, (), "pair")
        if self.labelled:
            roles["label"] = choose(self.label_column, LABEL_COLUMNS, "label")
        return roles

    def _label(self, value: Any, column: str, where: str) -> str | float:
        names = getattr((getattr(self.dataset, "features", None) or {}).get(column), "names", None)
        if _is_blank(value) or (names and value < 0):
            raise ValueError(f"{where}: the row has no label in {column!r}. Label it or remove it.")
        if isinstance(value, list | dict):
            raise ValueError(f"{where}: {column!r} holds {value!r:.40}, but a row takes one label.")
        text = str(value).strip()
        if self.labelled == "class":
            return names[value] if names else re.sub(r"^([+-]?\d+)[.,]0{1,2}$", r"\1", text)
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
            raise ValueError(f"{where}: the comma in {text!r} may mark decimals or thousands. Use a point or nothing.")
        try:
            number = float(text.replace(",", ".").replace("−", "-"))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise ValueError(f"{where}: {text!r} in {column!r} is not a plain number, which regression needs.")
        return number


class _Texts:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[str]:
        return (row["text"] for row in self.rows)


def read_texts(
    source: str, *, column: str | None = None, split: str | None = None, streaming: bool = False
) -> Iterable[str]:
    """Re-iterable texts: one a row or, for running text, one a line with its line feed and with blank lines kept."""
    return _Texts(Rows(source, column=column, split=split, streaming=streaming))


def is_running_text(source: str, split: str | None = None) -> bool:
    """Whether `read_texts` yields the lines of continuous text (.txt files) rather than separate documents."""
    return _all_text(_local_files(str(source), split))


def class_names(rows: Rows) -> list[str]:
    """The distinct labels, ignoring letter case: in the dataset's own order if it has one, else sorted."""
    if rows.dataset is not None and rows.dataset.features:
        column = rows._choose_columns(list(rows.dataset.features), rows.source)["label"]
        if names := getattr(rows.dataset.features[column], "names", None):
            return list(names)
    spellings: dict[str, str] = {}
    for row in rows:
        spellings.setdefault(row["label"].casefold(), row["label"])
    if fractions := [name for name in spellings if re.fullmatch(r"[+-]?\d*[.,]\d+", name)]:
        raise ValueError(f"{rows.source} has labels such as {fractions[0]}, which are scores: use the regression task.")
    numeric = all(re.fullmatch(r"[+-]?\d+", name) for name in spellings)
    return sorted(spellings.values(), key=lambda name: int(name) if numeric else name.casefold())


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip()) or value != value


def _all_text(files: list[Path]) -> bool:
    return bool(files) and all(file.suffix.lower() == ".txt" for file in files)


def _local_files(source: str, split: str | None) -> list[Path]:
    """The files behind `source`; none for a Hub dataset or a folder written by `save_to_disk`."""
    path = Path(source).expanduser()
    if path.is_file():
        if path.suffix.lower() not in SUFFIXES:
            raise ValueError(f"Cannot read {source}: the name must end in one of {', '.join(SUFFIXES)}.")
        return [path]
    if source and path.is_dir():
        saved = (path / "dataset_dict.json").exists() or (path / "state.json").exists()
        return [] if saved else _folder_files(path, split or "train")
    named_as_file = path.suffix.lower() in (*SUFFIXES, ".gz", ".zip", ".xlsx", ".md")
    if named_as_file or not HUB_NAME.fullmatch(source) or path.parent.is_dir():
        raise FileNotFoundError(f"No such file or folder: {source}. (A Hub dataset is written owner/name.)")
    return []


def _split_words(relative: Path) -> set[str]:
    """The words of a path that may name its split. The outermost part that names exactly one split overrules the
    rest, so that neither `train_test/test.csv` nor `train/test_pilot.txt` belongs to two."""
    parts = [set(re.split(r"[^a-z]+", part.lower())) for part in relative.parts]
    words = set().union(*parts)
    for part in parts:
        if len(named := [names for names in SPLIT_WORDS.values() if part & names]) == 1:
            return words.difference(*SPLIT_WORDS.values()) | (part & named[0])
    return words


def _folder_files(folder: Path, split: str) -> list[Path]:
    words = {}
    for file in sorted(folder.rglob("*")):
        relative = file.relative_to(folder)
        hidden = any(part.startswith((".", "__")) for part in relative.parts)
        notice = file.stem.lower() in ("readme", "license", "licence", "dataset_info", "dataset_infos")
        if file.is_file() and not hidden and not notice:
            words[file] = _split_words(relative)
    readable = [file for file in words if file.suffix.lower() in SUFFIXES]
    if not readable:
        raise FileNotFoundError(f"{folder} holds no file ending in {', '.join(SUFFIXES)}.")
    own = next((names for names in SPLIT_WORDS.values() if split in names), {split})
    others = set().union(*SPLIT_WORDS.values()) - own
    named = [file for file in readable if words[file] & own]
    # Files that name no split are training data, unless some file claims that split by name.
    files = named or ([file for file in readable if not words[file] & others] if split == "train" else [])
    if not files:
        names = [str(file.relative_to(folder)) for file in readable[:10]]
        raise ValueError(f"{folder} has no file named for the split {split!r}. Name a split or one file of {names}.")
    if unread := [str(file.relative_to(folder)) for file in words if file not in files]:
        logger.warning("%s: %d file(s) are not read for the split %r: %s", folder, len(unread), split, unread[:10])
    if not _all_text(files) and any(file.suffix.lower() == ".txt" for file in files):
        raise ValueError(f"{folder} mixes .txt files with tables. Name one file, or keep one kind in a folder.")
    return files


def _load_dataset(source: str, split: str, streaming: bool) -> Any:
    import datasets

    path = Path(source).expanduser()
    if not path.is_dir():
        name, _, subset = source.partition(":")
        return datasets.load_dataset(name, subset or None, split=split, streaming=streaming)
    saved = datasets.load_from_disk(str(path))
    if isinstance(saved, datasets.Dataset):
        return saved
    if split not in saved:
        raise ValueError(f"{source} has no split {split!r}. Splits: {list(saved)}.")
    return saved[split]
