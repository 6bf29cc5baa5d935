"""The rows of several data sources as one sequence, which is kept on disk since it may not fit into memory."""

import bisect
import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tinsmith.errors import UserError
from tinsmith.rl.data.names import HubSet, files_of, hub_set
from tinsmith.rl.tables import Row, format_of, parquet_batches, parquet_row, read_rows

if TYPE_CHECKING:
    import datasets

ROWS_PER_CHUNK = 128
"""Fetching one row reads its whole chunk."""


class Rows:
    """Reads the named sources once, and then gives any row by its index.

    In a CSV file, the header is the first line that names one of `key_columns`.
    """

    def __init__(self, names: Sequence[str], key_columns: Sequence[str]) -> None:
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as this object)
        weakref.finalize(self, self._spool.close)
        self._starts = [0]
        """The index of each part's first row, and at the end the number of rows."""
        self._parts: list[Callable[[int], Row]] = []
        """Each takes an index within itself."""
        self._last_chunk: tuple[int, object] = (-1, None)
        for name in names:
            hub = hub_set(name)
            if hub:
                self._add_hub_set(hub)
            else:
                for file in files_of(name):
                    self._add_file(file, key_columns)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._parts[part](index - self._starts[part])

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def _add(self, count: int, part: Callable[[int], Row]) -> None:
        self._starts.append(len(self) + count)
        self._parts.append(part)

    def _add_hub_set(self, hub: HubSet) -> None:
        dataset = _load_hub_set(hub)
        if not len(dataset):
            raise UserError(f"{hub.name} has no rows.")
        self._add(len(dataset), lambda i: Row(f"{hub.name}, row {i + 1}", dataset[i], source=hub.repo, padded=True))

    def _add_file(self, file: Path, key_columns: Sequence[str]) -> None:
        first = len(self)
        if format_of(file) == ".parquet":
            # Its rows stay in Arrow's form until they are needed, as making Python objects of them is the slow part.
            for batch in parquet_batches(file, ROWS_PER_CHUNK):
                self._add(len(batch), partial(self._parquet_row, file, len(self) - first, self._write(batch)))
        else:
            rows = read_rows(file, key_columns)
            while chunk := list(itertools.islice(rows, ROWS_PER_CHUNK)):
                self._add(len(chunk), partial(self._text_row, self._write(chunk)))
        if len(self) == first:
            raise UserError(f"{file} has no rows.")

    def _parquet_row(self, file: Path, rows_before: int, place: tuple[int, int], index: int) -> Row:
        (cells,) = self._read(place).slice(index, 1).to_pylist()
        return parquet_row(file, rows_before + index + 1, cells)

    def _text_row(self, place: tuple[int, int], index: int) -> Row:
        return self._read(place)[index]

    def _write(self, chunk: object) -> tuple[int, int]:
        """Returns the chunk's offset and size in the temporary file."""
        offset = self._spool.tell()
        try:
            size = self._spool.write(pickle.dumps(chunk))
            self._spool.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise UserError(f"The data cannot be unpacked into {folder}: {error.strerror}; set TMPDIR.") from None
        return offset, size

    def _read(self, place: tuple[int, int]) -> Any:
        offset, size = place
        last_offset, chunk = self._last_chunk
        if last_offset != offset:
            chunk = pickle.loads(os.pread(self._spool.fileno(), size, offset))
            self._last_chunk = (offset, chunk)
        return chunk


def _load_hub_set(hub: HubSet) -> "datasets.Dataset":
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # A usage report, which goes to another host than the hub.
    try:
        return datasets.load_dataset(hub.repo, hub.subset, split=hub.split or "train", revision=hub.revision)
    except Exception as error:  # The library, the hub's client and Arrow have no error in common.
        raise UserError(f"{hub.name} is no file or folder, and could not be read from the hub: {error}") from None
