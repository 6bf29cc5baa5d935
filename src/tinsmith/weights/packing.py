"""The arithmetic of the quantised formats, and matrices that are packed or unpacked only where they are read.

`pack` runs on NumPy's arrays and on torch's alike, with operations that every device rounds the same way.
So a worker on a GPU and `tinsmith merge` on a CPU get the same codes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np

from tinsmith.families.quantization import Format, Quantization
from tinsmith.families.tensors import Shape

ROUNDING_VERSION = 1
"""Fingerprints record it, so it must go up if `pack` ever gives other values, or other tensors are packed."""
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NF4_LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
"""Quantiles of the normal distribution, from the QLoRA paper (Dettmers et al., 2023)."""
LEVELS: dict[Format, np.ndarray] = {
    "fp8": np.arange(256, dtype=np.uint8).view(FP8).astype(np.float32),
    "nf4": np.array(NF4_LEVELS, np.float32),
    "mxfp4": np.array([sign * magnitude for sign in (1, -1) for magnitude in FP4_MAGNITUDES], np.float32),
}
"""What each code stands for."""
EXPONENT_BIAS = 127
POWERS_OF_TWO = np.append(np.ldexp(np.float32(1), np.arange(255, dtype=np.int32) - EXPONENT_BIAS), np.float32("nan"))
"""What each of MXFP4's scales stands for."""
SMALLEST_PEAK = 1e-30
"""So that a block of zeros has a scale to divide by."""
CHUNK_WEIGHTS = 1 << 24
"""About how many weights are packed or unpacked at once."""


class Library(NamedTuple):
    """NumPy, or torch on some device."""

    module: ModuleType
    fp8: Any
    load: Callable[[np.ndarray], Any]


NUMPY = Library(np, FP8, np.asarray)


def byte_levels(format: Format) -> np.ndarray:
    """[256, codes per byte]: the levels that each byte stands for. Of two codes, the low half comes first."""
    levels = LEVELS[format]
    if len(levels) == 256:
        return levels[:, None]
    return np.stack([np.tile(levels, 16), np.repeat(levels, 16)], axis=1)


def pack(matrix: Any, quantization: Quantization, library: Library = NUMPY) -> tuple[Any, Any]:
    """A matrix's codes, as bytes, and the scale of each block. Each weight goes to the nearest level.

    A block's scale takes its largest magnitude to the largest level. For MXFP4 it is the next power of two above that.
    """
    xp = library.module
    rows, columns = matrix.shape
    height, width = quantization.block
    grid = -(-rows // height), -(-columns // width)
    padded = xp.zeros((grid[0] * height, grid[1] * width), dtype=xp.float32, device=matrix.device)
    padded[:rows, :columns] = matrix
    blocks = padded.reshape(grid[0], height, grid[1], width)

    peaks = xp.clip(xp.amax(abs(blocks), axis=(1, 3)), SMALLEST_PEAK, None)
    scales = peaks * float(1 / np.nanmax(LEVELS[quantization.format]))
    divisors = scales
    if quantization.format == "mxfp4":
        _, exponents = xp.frexp(scales)
        divisors = library.load(POWERS_OF_TWO)[exponents + EXPONENT_BIAS]
        scales = xp.asarray(exponents + EXPONENT_BIAS, dtype=xp.uint8)
    blocks /= divisors[:, None, :, None]

    codes = _nearest_codes(padded, quantization.format, library)
    if quantization.codes_per_byte == 2:
        codes = codes[:, 0::2] | (codes[:, 1::2] << 4)
    return codes[:rows, : -(-columns // quantization.codes_per_byte)], scales


def _nearest_codes(values: Any, format: Format, library: Library) -> Any:
    xp = library.module
    if format == "fp8":
        return xp.asarray(values, dtype=library.fp8).view(xp.uint8)
    codes = xp.zeros(values.shape, dtype=xp.uint8, device=values.device)
    ascending = LEVELS[format]
    if format == "mxfp4":
        codes += values < 0
        codes *= len(FP4_MAGNITUDES)
        values = abs(values)
        ascending = ascending[: len(FP4_MAGNITUDES)]
    for lower, upper in pairwise(ascending):
        codes += values > float((lower + upper) / 2)
    return codes


class QuantizedMatrix(ABC):
    """A matrix that stays on disk. `packed` gives some rows as codes and scales, and an index gives float32 values."""

    quantization: Quantization
    dtype = np.dtype(np.float32)
    ndim = 2

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def packed(self, rows: range, library: Library = NUMPY) -> tuple[Any, Any]:
        """The codes of consecutive rows, and for each of those rows the scales of its blocks."""

    def chunks(self, rows: range) -> list[range]:
        """Consecutive rows, in pieces that take little memory."""
        height = max(1, CHUNK_WEIGHTS // self.shape[1])
        return [rows[start : start + height] for start in range(0, len(rows), height)]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, region: int | slice | tuple[int | slice, ...]) -> np.ndarray:
        chosen, *columns = (region if isinstance(region, tuple) else (region,)) or (slice(None),)
        rows = range(len(self))[chosen]
        if isinstance(rows, int):
            return self._unpack(range(rows, rows + 1))[0, *columns]
        if rows.step != 1:
            return self[:][region]
        values = np.empty((len(rows), self.shape[1]), self.dtype)
        for chunk in self.chunks(rows):
            values[chunk.start - rows.start : chunk.stop - rows.start] = self._unpack(chunk)
        return values[:, *columns]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def astype(self, dtype: Any) -> np.ndarray:
        return np.asarray(self, dtype)

    def _unpack(self, rows: range) -> np.ndarray:
        columns = self.shape[1]
        codes, scales = self.packed(rows)
        if self.quantization.format == "mxfp4":
            scales = POWERS_OF_TWO[scales]
        levels = byte_levels(self.quantization.format).take(codes, axis=0).reshape(len(rows), -1)
        return levels[:, :columns] * scales.repeat(self.quantization.block[1], axis=1)[:, :columns]


@dataclass(frozen=True, eq=False)
class PackedMatrix(QuantizedMatrix):
    """Some `rows` of a matrix that a published model's files hold packed."""

    quantization: Quantization
    codes: np.ndarray
    scales: np.ndarray
    rows: range

    @property
    def shape(self) -> Shape:
        return len(self.rows), self.codes.shape[1] * self.quantization.codes_per_byte

    def narrow(self, rows: slice) -> Self:
        """Fewer rows. Nothing is read yet."""
        return replace(self, rows=self.rows[rows])

    def packed(self, rows: range, library: Library = NUMPY) -> tuple[Any, Any]:
        stored_rows = self.rows.start + self.rows.step * np.arange(rows.start, rows.stop)
        scales = self.scales[stored_rows // self.quantization.block[0]]
        if self.quantization.format == "fp8":
            scales = scales.astype(np.float32)
        return library.load(self.codes[stored_rows]), library.load(scales)


@dataclass(frozen=True, eq=False)
class RoundedMatrix(QuantizedMatrix):
    """A matrix that is packed as it is read. Its blocks are those of the whole `source`, whichever rows are read."""

    quantization: Quantization
    source: Any

    @property
    def shape(self) -> Shape:
        return self.source.shape

    def packed(self, rows: range, library: Library = NUMPY) -> tuple[Any, Any]:
        height = self.quantization.block[0]
        first = rows.start // height * height
        end = -(-rows.stop // height) * height
        codes, scales = pack(library.load(self.source[first:end]), self.quantization, library)
        within = slice(rows.start - first, rows.stop - first)
        return codes[within], scales[library.load(np.arange(within.start, within.stop) // height)]
