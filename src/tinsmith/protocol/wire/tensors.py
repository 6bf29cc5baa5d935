"""Between the wire's tensors, dense or sparse, and NumPy. Errors are phrased to follow the tensor's name."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tinsmith.errors import UserError
from tinsmith.protocol.wire import messages

FLOAT32 = 1
INT64 = 2
DTYPES = {FLOAT32: np.dtype("<f4"), INT64: np.dtype("<i8"), 3: np.dtype("<i4"), 4: np.dtype(ml_dtypes.bfloat16)}


@dataclass(frozen=True)
class SparsePattern:
    """Which cells of a [rows, width] matrix are present, as compressed sparse rows."""

    width: int
    row_offsets: np.ndarray
    columns: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        """The row of each cell."""
        return np.arange(len(self.row_offsets) - 1).repeat(np.diff(self.row_offsets))

    @property
    def places(self) -> np.ndarray:
        """Each cell's place among those of its row."""
        return np.arange(len(self.columns)) - self.row_offsets[self.rows]


def read_vector(content: bytes, dtype: np.dtype) -> np.ndarray:
    if len(content) % dtype.itemsize:
        raise UserError(f"has {len(content)} bytes, which is not a whole number of {dtype.name} values")
    return np.frombuffer(content, dtype)


def read_tensor(tensor: messages.Message, rows: int, max_width: int) -> np.ndarray:
    """A [rows] or [rows, K] array. The cells that a sparse tensor omits are zero."""
    if tensor.HasField("sparse"):
        values, pattern = read_sparse(tensor, rows)
        check_width(pattern.width, max_width)
        array = np.zeros((rows, pattern.width), values.dtype)
        array[pattern.rows, pattern.columns] = values
        return array
    values = read_vector(tensor.dense, _dtype(tensor))
    shape = _shape(tensor, rows, default=len(values))
    check_width(math.prod(shape[1:]), max_width)
    if math.prod(shape) != len(values):
        raise UserError(f"has {len(values)} values, which do not fill its shape {shape}")
    return values.reshape(shape)


def read_sparse(tensor: messages.Message, rows: int) -> tuple[np.ndarray, SparsePattern]:
    if len(tensor.shape) != 2:
        raise UserError("is sparse, so its shape must have two dimensions")
    _, width = _shape(tensor, rows)
    values = read_vector(tensor.sparse.values, _dtype(tensor))
    offsets = read_vector(tensor.sparse.row_offsets, DTYPES[INT64])
    columns = read_vector(tensor.sparse.columns, DTYPES[INT64])
    spans_the_values = len(offsets) == rows + 1 and offsets[0] == 0 and offsets[-1] == len(values)
    if not spans_the_values or (offsets[1:] < offsets[:-1]).any():
        raise UserError(f"needs {rows + 1} sparse row offsets that rise from 0 to the number of values")
    if len(columns) != len(values) or ((columns < 0) | (columns >= width)).any():
        raise UserError(f"needs one sparse column index from 0 to {width - 1} for each value")
    pattern = SparsePattern(width, offsets, columns)
    cells = np.sort(pattern.rows * width + columns)
    if (cells[1:] == cells[:-1]).any():
        raise UserError("lists a sparse cell twice")
    return values, pattern


def check_width(width: int, max_width: int) -> None:
    if width > max_width:
        raise UserError(f"has {width} columns, but a request with this many tokens may have {max_width}")


def _dtype(tensor: messages.Message) -> np.dtype:
    if tensor.dtype not in DTYPES:
        raise UserError(f"has the unknown dtype {tensor.dtype}")
    return DTYPES[tensor.dtype]


def _shape(tensor: messages.Message, rows: int, default: int = 0) -> list[int]:
    shape = tensor.shape[:3] or [default]
    if len(shape) > 2 or shape[0] != rows or not 0 < shape[-1] < 2**31:
        raise UserError(f"has the shape {shape}, but the tokens call for [{rows}] or [{rows}, K]")
    return shape


def write_tensor(array: np.ndarray, pattern: SparsePattern | None = None) -> messages.Message:
    """With a `pattern`, `array` holds the values of its cells."""
    dtype = INT64 if array.dtype.kind == "i" else FLOAT32
    content = array.astype(DTYPES[dtype], copy=False).tobytes()
    if pattern is None:
        return messages.Tensor(dense=content, dtype=dtype, shape=array.shape)
    sparse = {"values": content, "row_offsets": pattern.row_offsets.tobytes(), "columns": pattern.columns.tobytes()}
    return messages.Tensor(sparse=sparse, dtype=dtype, shape=[len(pattern.row_offsets) - 1, pattern.width])


@contextmanager
def naming(field: str) -> Iterator[None]:
    """Put a field's name before the errors that are found in it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{field} {str(error).removesuffix('.')}.") from None


def check_tokens(tokens: np.ndarray, vocab_size: int, lowest: int = 0) -> None:
    if tokens.dtype.kind != "i":
        raise UserError(f"must hold integers, not {tokens.dtype.name}")
    if tokens.size and (tokens.min() < lowest or tokens.max() >= vocab_size):
        where = np.argwhere((tokens < lowest) | (tokens >= vocab_size))[0]
        token = tokens[tuple(where)]
        raise UserError(f"has the token {token} at position {where[0]}, outside the vocabulary of {vocab_size}")
