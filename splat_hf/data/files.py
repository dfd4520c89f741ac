"""Readers for local files. Each yields `(where, row)`, so that a later error can name the line."""

import csv
import json
import logging
import re
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

Records = Iterator[tuple[str, dict[str, Any]]]

SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
HEADER_SEARCH_LINES = 30
QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')


def column_key(name: str) -> str:
    """A column's name without its letter case, spaces and separators."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def read_file(path: Path, text_names: Collection[str]) -> Records:
    """Rows of one file. `text_names` are the column keys by which the header of a table is recognised."""
    suffix = path.suffix.lower()
    if suffix == ".txt":
        return ((f"{path}, line {number}", {"text": line}) for number, line in enumerate(_lines(path), 1))
    if suffix in (".csv", ".tsv"):
        return _read_table(path, text_names)
    return _read_parquet(path) if suffix == ".parquet" else _read_json(path)


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line in file:
                if "\0" in line:
                    raise UnicodeError
                yield line
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def _read_json(path: Path) -> Records:
    def parse(text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}). "
                "Expected one object a line, or one array of objects."
            ) from None

    if next((line.strip() for line in _lines(path) if line.strip()), "").startswith("["):
        rows = ((f"{path}, item {number}", row) for number, row in enumerate(parse("".join(_lines(path)), 1), 1))
    else:
        lines = enumerate(_lines(path), 1)
        rows = ((f"{path}, line {number}", parse(line.strip(), number)) for number, line in lines if line.strip())
    for where, row in rows:
        if not isinstance(row, dict):
            raise ValueError(f'{where}: expected an object such as {{"text": "..."}}, found {row!r:.40}.')
        yield where, row


def _read_parquet(path: Path) -> Records:
    from pyarrow import ArrowInvalid, parquet

    try:
        file = parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)
    except ArrowInvalid as error:
        raise ValueError(f"{path} is not a Parquet file: {error}") from None
    with file:
        rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", row


def _read_table(path: Path, text_names: Collection[str]) -> Records:
    # pandas, behind the `datasets` CSV loader, turns a long first row into an index and lets one stray quote swallow
    # the rows after it. The csv module reports both, with the line.
    csv.field_size_limit(2**31 - 1)
    start, delimiter = _find_header(path, text_names)
    literal = delimiter == "\t" and _quotes_are_text(path, start)
    reader = csv.reader(
        islice(_lines(path), start, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        skipinitialspace=not literal,
        strict=True,
    )
    line = start + 1
    try:
        header = [name.strip() for name in next(reader, [])]
        while header and not header[-1]:
            header.pop()
        keys = [column_key(name) for name in header if name]
        if len(set(keys)) < len(keys):
            raise ValueError(f"{path}: two columns have the same name. Columns: {header}.")
        line = start + reader.line_num + 1
        for cells in reader:
            where, line = f"{path}, line {line}", start + reader.line_num + 1
            cells = [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                raise ValueError(
                    f"{where}: {len(cells)} cells under the {len(header)} columns {header}. "
                    f"Put quotes around a cell that holds {delimiter!r}."
                )
            if cells[: len(header)] == header:
                logger.warning("%s repeats the header and was skipped.", where)
            elif any(cells):
                yield where, {name: cell for name, cell in zip_longest(header, cells, fillvalue="") if name}
    except csv.Error as error:
        raise ValueError(f'{path}, line {line}: unbalanced quote ({error}). Inside quotes, write " as "".') from None


def _find_header(path: Path, text_names: Collection[str]) -> tuple[int, str]:
    """The index of the header line, and the delimiter that splits it."""
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    lines = list(islice(_lines(path), HEADER_SEARCH_LINES))

    def cells(index: int, delimiter: str) -> list[str]:
        row = next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True), [])
        return [column_key(cell) for cell in row if cell.strip()]

    places = [(index, delimiter) for index in range(len(lines)) for delimiter in delimiters if cells(index, delimiter)]
    if not places:
        return 0, delimiters[0]
    named = [place for place in places if set(cells(*place)) & set(text_names)]
    wide = [place for place in named if len(cells(*place)) > 1]
    # Without a known name, the first line of several cells is the one whose columns an error should list.
    start, delimiter = (wide or named or [place for place in places if len(cells(*place)) > 1] or places)[0]
    above = [lines[index].strip() for index in range(start) if cells(index, delimiter)]
    if above and named:
        logger.warning("%s: the header is line %d. Skipped above it: %s", path, start + 1, above)
    return start, delimiter


def _quotes_are_text(path: Path, start: int) -> bool:
    """Whether a tab-separated file keeps quotes as they are (most corpora) or escapes them (spreadsheets, pandas)."""
    rows = (line.rstrip("\n").split("\t") for line in islice(_lines(path), start, None) if line.strip())
    header = next(rows, [""])
    if any(QUOTED_CELL.fullmatch(name) for name in header):
        return False
    plain_quote = False
    for cells in rows:
        quoted = [cell for cell in cells if '"' in cell]
        if not quoted:
            continue
        if len(cells) != len(header) and any(cell.startswith('"') and cell.count('"') % 2 for cell in quoted):
            return False  # a quoted cell goes on past a tab or a line break
        # A writer that escapes wraps the whole cell, and only when it holds a quote or a comma.
        if not all(QUOTED_CELL.fullmatch(cell) for cell in quoted):
            # The exception is a last cell that opens here and closes on the next line, which is then short.
            return len(next(rows, header)) == len(header)
        plain_quote |= not all('""' in cell or "," in cell for cell in quoted)
    return plain_quote
