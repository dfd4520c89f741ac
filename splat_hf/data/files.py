"""Readers for local files. Each yields `(where, row)`, so that a later error can name the line."""

import csv
import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import fsspec

logger = logging.getLogger(__name__)

Records = Iterator[tuple[str, dict[str, Any]]]

TEXT_SUFFIXES = (".txt", ".md")
SUFFIXES = (*TEXT_SUFFIXES, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
COMPRESSIONS = (".gz", ".zst", ".bz2", ".xz")
LINE_CHARACTERS = 2**20  # a longer line of running text comes in parts
HEADER_SEARCH_LINES = 30
TIGHT = re.compile(r"[,;|]\S|\t")  # a delimiter that is not punctuation
QUOTED_CELL = r'"(?:[^"]++|"")*+"'
ESCAPED_ROW = re.compile(rf'(?:(?:{QUOTED_CELL}|[^"\t\n]*+)(?:\t|\n?\Z))++')


def column_key(name: str) -> str:
    """A column's name without its letter case, spaces and separators."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def unpacked(path: Path) -> Path:
    """The path in lower case, without the suffix of its compression."""
    return Path(str(path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).lower())


def is_text(path: Path) -> bool:
    """Whether the file is one running text rather than rows."""
    return unpacked(path).suffix in TEXT_SUFFIXES


def is_delimited(path: Path) -> bool:
    """Whether the file is a table of text, whose cells are read without the spaces around them."""
    return unpacked(path).suffix in (".csv", ".tsv")


def read_file(path: Path, text_names: Collection[str]) -> Records:
    """Rows of one file. `text_names` are the column keys by which the header of a table is recognised."""
    if is_text(path):
        return ((str(path), {"text": line}) for line in read_lines(path, LINE_CHARACTERS))
    if is_delimited(path):
        return _read_table(path, text_names)
    return _read_parquet(path) if unpacked(path).suffix == ".parquet" else _read_json(path)


@contextmanager
def _opened(path: Path, mode: str, kind: str, **options: str) -> Iterator[Any]:
    try:
        with fsspec.filesystem("file").open(str(path), mode, compression="infer", **options) as file:
            yield file
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except Exception as error:  # each decompressor has errors of its own
        raise ValueError(f"{path} is damaged, or not a {kind} file: {error}") from None


def read_lines(path: Path, limit: int = -1) -> Iterator[str]:
    """The lines of a UTF-8 file, which may be compressed. One longer than `limit` comes in parts."""
    with _opened(path, "rt", path.suffix, encoding="utf-8-sig") as file:
        while line := file.readline(limit):
            if "\0" in line:
                raise UnicodeError
            yield line


def _read_json(path: Path) -> Records:
    def parse(text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{path}, line {first_line + getattr(error, 'lineno', 1) - 1}: not valid JSON "
                f"({getattr(error, 'msg', error)}). Expected one object a line, or one array of objects."
            ) from None

    first = next((line.strip() for line in read_lines(path, 80) if line.strip()), "")
    rows: Iterable[tuple[str, Any]]
    if first == "{":  # one object, laid out over many lines
        rows = [(str(path), parse("".join(read_lines(path)), 1))]
    elif first.startswith("["):
        rows = ((f"{path}, item {number}", row) for number, row in enumerate(parse("".join(read_lines(path)), 1), 1))
    else:
        lines = enumerate(read_lines(path), 1)
        rows = ((f"{path}, line {number}", parse(line.strip(), number)) for number, line in lines if line.strip())
    for where, row in rows:
        if not isinstance(row, dict):
            raise ValueError(f'{where}: expected an object such as {{"text": "..."}}, found {row!r:.40}.')
        yield where, row


def _read_parquet(path: Path) -> Records:
    from pyarrow import parquet

    with _opened(path, "rb", "Parquet") as file:
        batches = parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20).iter_batches(batch_size=64)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}, row {number}", row


def _read_table(path: Path, text_names: Collection[str]) -> Records:
    # pandas, behind the `datasets` CSV loader, turns a long first row into an index and lets one stray quote swallow
    # the rows after it. The csv module reports both, with the line.
    csv.field_size_limit(2**31 - 1)
    start, delimiter = _find_header(path, text_names)
    literal = delimiter == "\t" and _quotes_are_text(path, start)
    reader = csv.reader(
        islice(read_lines(path), start, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        skipinitialspace=not literal,
        strict=True,
    )
    line = start + 1
    try:
        header = _trimmed(first := next(reader, []))
        keys = [column_key(name) for name in header if name]
        if len(set(keys)) < len(keys):
            raise ValueError(f"{path}: two columns have the same name. Columns: {header!r:.300}.")
        line = start + reader.line_num + 1
        for raw in reader:
            where, line = f"{path}, line {line}", start + reader.line_num + 1
            cells = _trimmed(raw) if len(first) > 1 or len(raw) < 2 else raw  # one column has no use for a delimiter
            if len(cells) > len(header):
                raise ValueError(
                    f"{where}: {len(cells)} cells under the {len(header)} columns {header!r:.300}. "
                    f"Put quotes around a cell that holds {delimiter!r}."
                )
            if cells == header and len(keys) > 1:  # one word alone may well be a row
                logger.warning("%s repeats the header and was skipped.", where)
            elif cells:
                yield where, {name: cell for name, cell in zip_longest(header, cells, fillvalue="") if name}
    except csv.Error as error:
        raise ValueError(f'{path}, line {line}: unbalanced quote ({error}). Inside quotes, write " as "".') from None


def _trimmed(cells: list[str]) -> list[str]:
    """The cells up to the last one that holds something."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_header(path: Path, text_names: Collection[str]) -> tuple[int, str]:
    """The index of the header line, and its delimiter. Only lines that cannot be a header or a row are passed over."""
    delimiters = "\t,;|" if unpacked(path).suffix == ".tsv" else ",;\t|"
    lines = [line[:LINE_CHARACTERS] for line in islice(read_lines(path), HEADER_SEARCH_LINES)]
    filled = [index for index, line in enumerate(lines) if line.strip(',;|" \t\n') and not line.startswith("sep=")]
    widest, fallback = 0, (0, delimiters[0])
    for place, index in enumerate(filled):
        splits = {mark: next(csv.reader([lines[index]], delimiter=mark, skipinitialspace=True)) for mark in delimiters}
        keys = {mark: list(map(column_key, _trimmed(cells))) for mark, cells in splits.items()}
        named = [mark for mark in delimiters if not set(keys[mark]).isdisjoint(text_names)]
        mark = max(named or delimiters, key=lambda mark: len(keys[mark]))
        width, titles = len(keys[mark]), [lines[above].strip() for above in filled[:place]]
        # Titles are narrower than the table, or else one line of several words with an empty line below it.
        narrower = width > widest and all(mark in lines[below] for below in filled[place : place + 2])
        narrower &= sum(" " not in title for title in titles) < 2  # more lone words are a column under its name
        apart = place == 1 and index > filled[0] + 1 and " " in titles[0] and not TIGHT.search(titles[0])
        if named and (not titles or narrower or (apart and (width == 1 or "text" in keys[mark]))):
            if titles:
                logger.warning("%s: the header is line %d. Skipped above it: %.300s", path, index + 1, titles)
            return index, mark
        if widest < min(width, 2) and not named:
            fallback = index, mark  # the line whose columns an error should list
        if width > 1 and TIGHT.search(lines[index]):
            delimiters = mark  # this may be the header, so no other delimiter can find one further down
        if lines[index].count('"') % 2:  # the next line may be the rest of a cell
            break
        widest = max(widest, width)
    return fallback


def _quotes_are_text(path: Path, start: int) -> bool:
    """Whether a tab-separated file keeps quotes as they are (most corpora) or escapes them (spreadsheets, pandas)."""
    lines = islice(read_lines(path), start, None)
    header = next(lines, "")
    if '"' in header:
        return False
    row: list[str] = []
    inside = ragged = needless = False
    spanning = 0
    for number, line in enumerate(lines, start + 2):
        if not inside and '"' not in line:
            continue
        row.append(line)
        ragged |= line.count("\t") != header.count("\t") and bool(line.strip())
        inside ^= line.count('"') % 2 == 1
        if not inside:
            whole, row, spanning = "".join(row), [], spanning or number * (len(row) > 1)
            if not ESCAPED_ROW.fullmatch(whole):
                return True
            # A writer that escapes wraps a cell only for a quote, a comma or a line break, or a tab, which shows.
            cells = [cell[1:-1] for cell in re.findall(QUOTED_CELL, whole)]
            needless |= any("\t" in cell or not re.search(r'[",\n]', cell) for cell in cells)
    if spanning and not (inside or ragged) and "\t" not in header:
        raise ValueError(f"{path}, line {spanning}: a quote closes that may join lines into one row. Use csv or jsonl.")
    return inside or (not ragged and (needless or spanning > 0))
