"""How the LoRA kernels read a routing's tables, and find a slice of a fused module."""

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl

from tinsmith.kernels import routing

RANK_BLOCK = tl.constexpr(routing.RANK_BLOCK)
FIELDS = tl.constexpr(routing.FIELDS)
SLICES = 3
"""The kernels take this many slices. Those that a module lacks are empty."""


def slice_ends(widths: Sequence[int]) -> list[int]:
    ends = list(accumulate(widths))
    return ends + ends[-1:] * (SLICES - len(ends))


@triton.jit
def read_entry(entry: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first and the end row of a table's entry, and its adapter's rank."""
    first = tl.load(entry).to(tl.int32)
    end = tl.load(entry + 1).to(tl.int32)
    rank = tl.load(entry + 2).to(tl.int32) * RANK_BLOCK
    return first, end, rank


@triton.jit
def scale_of(entry: tl.tensor) -> tl.tensor:
    """The scale of an entry's adapter."""
    return tl.load(entry + 5).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def band_of(field: tl.tensor, dtype: tl.constexpr, first_row: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """A pointer to `first_row` of the matrix whose address stands in this field of the table."""
    matrix = tl.multiple_of(tl.load(field).to(tl.pointer_type(dtype)), 16)
    return matrix + first_row.to(tl.int64) * rank


@triton.jit
def slice_of(index: tl.tensor, end0: tl.tensor, end1: tl.tensor, end2: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a slice starts, and its size."""
    start = tl.where(index == 0, 0, tl.where(index == 1, end0, end1))
    end = tl.where(index == 0, end0, tl.where(index == 1, end1, end2))
    return start, end - start
