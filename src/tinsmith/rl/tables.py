"""The rows of a parquet, JSONL or CSV file, each with the place where a person can find it."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tinsmith.errors import UserError
from tinsmith.rl.text_files import read_lines

if TYPE_CHECKING:
    import pyarrow

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
DELIMITERS = ",;\t|"
LINES_ABOVE_HEADER = 20
"""How far down a CSV file its header may be, below a title or comments."""
_LINES_PER_BLOCK = 1000


@dataclass(frozen=True)
class Row:
    """One row of a data file. Its columns are found whatever their case, and with spaces or dashes for `_`."""

    where: str
    """The file and the line or row, for messages."""
    cells: dict[str, Any]
    semicolons: bool = False
    """Spreadsheets separate cells with semicolons where the comma is the decimal mark."""
    source: str = ""
    """The name of the file, without its ending, or of the hub data set."""
    padded: bool = False
    """Arrow gives each object in a column the keys of all the others, as nulls."""

    def column(self, name: str) -> str | None:
        """This row's spelling of a column's name."""
        if name in self.cells:
            return name
        return next((key for key in self.cells if _plain(key) == _plain(name)), None)

    def get(self, name: str) -> Any:
        return self.cells.get(self.column(name) or name)


def format_of(path: Path) -> str:
    """The file's ending, without that of gzip."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, key_column: str | Sequence[str]) -> Iterator[Row]:
    """In a CSV file, the header is the first line that names `key_column`, or one of several."""
    match format_of(path):
        case ".parquet":
            return _parquet_rows(path)
        case ".jsonl" | ".ndjson" | ".json":
            return _json_rows(path)
        case ".csv" | ".tsv":
            return _csv_rows(path, [key_column] if isinstance(key_column, str) else key_column)
    raise UserError(f"{path} must be a .parquet, .jsonl or .csv file.")


def parquet_batches(path: Path, size: int) -> Iterator["pyarrow.RecordBatch"]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Otherwise a whole row group is read at once, which may be the whole file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield from file.iter_batches(size, use_threads=False)
    except FileNotFoundError:
        raise UserError(f"{path} cannot be read: No such file or directory.") from None
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"{path} is not a readable parquet file: {error}") from None


def parquet_row(path: Path, number: int, cells: dict[str, Any]) -> Row:
    return Row(f"{path}, row {number}", cells, source=_source(path), padded=True)


def _source(path: Path) -> str:
    if path.suffix.lower() == ".gz":
        return Path(path.stem).stem
    return path.stem


def _plain(name: str) -> str:
    """The spelling in which the names of columns are compared."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _parquet_rows(path: Path) -> Iterator[Row]:
    records = (cells for batch in parquet_batches(path, 1024) for cells in batch.to_pylist())
    for number, cells in enumerate(records, 1):
        yield parquet_row(path, number, cells)


def _json_rows(path: Path) -> Iterator[Row]:
    """Objects one after another, on one line each or on several, bare or in a list."""
    lines = read_lines(path)
    source = _source(path)
    decoder = json.JSONDecoder()
    value_start = re.compile(r"[^\s,\[\]]")
    line = 1
    text = ""  # What has been read, and not yet decoded.
    while True:
        block = "".join(itertools.islice(lines, max(_LINES_PER_BLOCK, text.count("\n"))))
        text += block
        position = 0
        while found := value_start.search(text, position):
            start = found.start()
            line += text.count("\n", position, start)
            position = start
            try:
                cells, position = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                if block and error.pos == len(text):  # The object goes on in the next block.
                    break
                raise UserError(f"{path}, line {line} is not valid JSON: {_json_fault(error, start, line)}.") from None
            if not isinstance(cells, dict):
                raise UserError(f"{path}, line {line} must be a JSON object.")
            yield Row(f"{path}, line {line}", cells, source=source)
            line += text.count("\n", start, position)
        if not block:
            return
        text = text[position:]


def _json_fault(error: json.JSONDecodeError, start: int, start_line: int) -> str:
    """The error's own line number counts from the start of a block."""
    line = start_line + error.doc.count("\n", start, error.pos)
    return f"{error.msg}: line {line} column {error.colno}"


def _csv_rows(path: Path, key_columns: Sequence[str]) -> Iterator[Row]:
    lines = read_lines(path)
    source = _source(path)
    top = list(itertools.islice(lines, LINES_ABOVE_HEADER))
    csv.field_size_limit(2**31 - 1)
    start, delimiter = _find_header(path, top, key_columns)
    records = _records(path, itertools.chain(top[start:], lines), start, delimiter)
    where, header = next(records)
    names = [_plain(name) for name in header if name]
    repeated = [name for name in names if names.count(name) > 1]
    if repeated:
        raise UserError(f"{where} names the column {repeated[0]} twice.")
    for where, cells in records:
        # Files that were joined repeat the header.
        if cells == header:
            continue
        columns = list(itertools.zip_longest(header, cells, fillvalue=""))
        # Only the first column may lack a name: pandas writes its index there.
        if any(cell and not name for name, cell in columns[1:]):
            raise UserError(f"{where} has more cells than the header; put quotes around text that holds {delimiter!r}.")
        yield Row(where, {name: cell for name, cell in columns if name}, semicolons=delimiter == ";", source=source)


def _find_header(path: Path, lines: list[str], key_columns: Sequence[str]) -> tuple[int, str]:
    """The header's index among the lines, and the delimiter that cuts it into the most columns."""
    wanted = set(map(_plain, key_columns))
    for index, line in enumerate(lines):
        column_counts = {}
        for delimiter in DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if wanted.intersection(map(_plain, names)):
                column_counts[delimiter] = len(names)
        if column_counts:
            return index, max(column_counts, key=lambda delimiter: column_counts[delimiter])
    first = next((line.strip() for line in lines if line.strip()), "")
    if not first:
        raise UserError(f"{path} is empty.")
    key_column = " or ".join(key_columns)
    raise UserError(f"{path} has no column {key_column} (it starts with {first[:80]!r}); set data.prompt_column.")


def _records(path: Path, lines: Iterable[str], skipped: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """The place and the cells of each record that is not blank. `skipped` lines of the file come before these."""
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
