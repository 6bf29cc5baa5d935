"""The rows of a parquet, JSONL or CSV file, each with the place where a person can find it."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinsmith.errors import UserError
from tinsmith.rl.text_files import read_text

DELIMITERS = ",;\t|"
LINES_ABOVE_HEADER = 20
"""How far down a CSV file its header may be, below a title or comments."""


@dataclass(frozen=True)
class Row:
    where: str
    cells: dict[str, Any]
    semicolons: bool = False
    """Spreadsheets separate cells with semicolons where the comma is the decimal mark."""

    def column(self, name: str) -> str | None:
        """This row's spelling of a column's name."""
        if name in self.cells:
            return name
        return next((key for key in self.cells if _plain(key) == _plain(name)), None)

    def get(self, name: str) -> Any:
        return self.cells.get(self.column(name) or name)


def read_rows(path: Path, key_column: str) -> Iterator[Row]:
    """In a CSV file, the header is the first line that names `key_column`."""
    match path.suffix.lower():
        case ".parquet":
            return _parquet_rows(path)
        case ".jsonl" | ".ndjson" | ".json":
            return _json_rows(path)
        case ".csv" | ".tsv":
            return _csv_rows(path, key_column)
    raise UserError(f"{path} must be a .parquet, .jsonl or .csv file.")


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        records = pyarrow.parquet.read_table(path).to_pylist()
    except FileNotFoundError:
        raise UserError(f"{path} cannot be read: No such file or directory.") from None
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"{path} is not a readable parquet file: {error}") from None
    for number, cells in enumerate(records, 1):
        yield Row(f"{path}, row {number}", cells)


def _json_rows(path: Path) -> Iterator[Row]:
    """Objects one after another, on one line each or on several, bare or in a list."""
    text, decoder = read_text(path), json.JSONDecoder()
    between, position, line = re.compile(r"[\s,\[\]]*"), 0, 1
    while (gap := between.match(text, position)) and gap.end() < len(text):
        line += gap[0].count("\n")
        try:
            cells, position = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {line} is not valid JSON: {error}.") from None
        if not isinstance(cells, dict):
            raise UserError(f"{path}, line {line} must be a JSON object.")
        yield Row(f"{path}, line {line}", cells)
        line += text.count("\n", gap.end(), position)


def _csv_rows(path: Path, key_column: str) -> Iterator[Row]:
    lines = io.StringIO(read_text(path)).readlines()
    start, delimiter = _find_header(path, lines, key_column)
    csv.field_size_limit(2**31 - 1)
    records = _records(path, lines[start:], start, delimiter)
    where, header = next(records)
    names = [_plain(name) for name in header if name]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{where} names the column {twice[0]} twice.")
    for where, cells in records:
        if any(cells[len(header) :]) or any(
            cell and not name for name, cell in zip(header[1:], cells[1:], strict=False)
        ):
            raise UserError(f"{where} has more cells than the header; put quotes around text that holds {delimiter!r}.")
        if cells != header:  # Files that were joined repeat it.
            named = {name: cell for name, cell in zip(header, cells + [""] * len(header), strict=False) if name}
            yield Row(where, named, semicolons=delimiter == ";")


def _find_header(path: Path, lines: list[str], key_column: str) -> tuple[int, str]:
    for index, line in enumerate(lines[:LINES_ABOVE_HEADER]):
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in DELIMITERS}
        fitting = [mark for mark, names in splits.items() if _plain(key_column) in map(_plain, names)]
        if fitting:
            return index, max(fitting, key=lambda mark: len(splits[mark]))
    first = next((line.strip() for line in lines if line.strip()), "")
    if not first:
        raise UserError(f"{path} is empty.")
    raise UserError(f"{path} has no column {key_column} (it starts with {first[:80]!r}); set data.prompt_column.")


def _records(path: Path, lines: Iterable[str], skipped: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    where = f"{path}, line {skipped + 1}"
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if any(cells):
                yield where, cells
            where = f"{path}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise UserError(f"{where} has a misplaced or unclosed quote: {error}.") from None
