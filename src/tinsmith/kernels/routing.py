"""Which rows of a batch belong to which adapter. Worked out once for a batch, and used by every layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from tinsmith.kernels import refill, upload, uses_triton

RANK_BLOCK = 32
"""The Triton kernels work on ranks padded with zeros to a multiple of this."""
SMALL_BATCH = 1024
"""A batch of at most this many rows takes the small tiles and spans, which it needs to occupy the GPU."""

# A tile is the rows that one program multiplies.
SMALL_TILE = 16
LARGE_TILE = 64
# A span is the rows that one program sums over for a weight gradient.
SMALL_SPAN = 256
LARGE_SPAN = 1024

FIELDS = 6
"""Numbers in one entry of a table of tiles, of spans or of whole runs."""


class LowRank(Protocol):
    """All of an adapter's matrices, stacked as [rows, rank]: each B as it is, and each A transposed."""

    matrix: torch.Tensor
    gradient: torch.Tensor | None
    """float32, of the same shape. The backward pass adds to it."""
    scale: float


Run = tuple[LowRank | None, int]
"""An adapter, or `None` for the base model, and its count of consecutive rows."""


@dataclass(frozen=True)
class Site:
    """Where a fused linear module's matrices lie in an adapter: an A for each of its slices, then a B for each.

    A slice is one of the projections that were fused, such as q, k or v. `outputs` has the width of each.
    """

    first_row: int
    inputs: int
    outputs: tuple[int, ...]
    adapted: bool = True
    """False for a module that never carries an adapter, and so has no rows in one."""
    a_copies: int = 1
    b_copies: int = 1
    """On experts there is one slice, and one of its matrices exists for each expert. The methods give the first."""

    @property
    def first_up_row(self) -> int:
        return self.first_row + len(self.outputs) * self.inputs * self.a_copies

    @property
    def end_row(self) -> int:
        if not self.adapted:
            return self.first_row
        return self.first_up_row + sum(self.outputs) * self.b_copies

    def down(self, index: int) -> slice:
        """The adapter's rows that hold this slice's A."""
        return slice(self.first_row + index * self.inputs, self.first_row + (index + 1) * self.inputs)

    def columns(self, index: int) -> slice:
        """This slice's columns of the module's output."""
        return slice(sum(self.outputs[:index]), sum(self.outputs[: index + 1]))

    def up(self, index: int) -> slice:
        """The adapter's rows that hold this slice's B."""
        columns = self.columns(index)
        return slice(self.first_up_row + columns.start, self.first_up_row + columns.stop)


def padded_rank(rank: int, device: torch.device) -> int:
    """The width at which an adapter of this rank is kept on the device."""
    if uses_triton(device):
        return -(-rank // RANK_BLOCK) * RANK_BLOCK
    return rank


class Routing:
    """Each run of a batch's rows with its adapter, and for Triton the same as device tables of adapter addresses.

    There are no adapter slots, so no tenant ever reads memory that another wrote.
    """

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        self.runs = _merge_runs(runs)
        self.rank = max((adapter.matrix.shape[1] for adapter, _ in self.runs if adapter), default=0)
        """The widest rank, and 0 if there is no adapter."""
        rows = sum(count for _, count in runs)
        self._size_tiles(rows)
        if self.rank and uses_triton(device):
            tables = [self._table(height) for height in (self.tile_rows, self.span_rows, rows)]
            together = upload(np.concatenate(tables), device)
            self.tiles, self.spans, self.run_table = together.split([len(table) for table in tables])

    def _size_tiles(self, rows: int) -> None:
        if rows <= SMALL_BATCH:
            self.tile_rows = SMALL_TILE
            self.span_rows = SMALL_SPAN
        else:
            self.tile_rows = LARGE_TILE
            self.span_rows = LARGE_SPAN

    def _table(self, height: int) -> np.ndarray:
        """An entry for every `height` rows of each run: their first row, their end row, then the adapter's fields."""
        parts = [np.empty((0, FIELDS), np.int64)]
        for adapter, rows in self.runs:
            firsts = np.arange(rows.start, rows.stop, height)
            part = np.empty((len(firsts), FIELDS), np.int64)
            part[:, 0] = firsts
            part[:, 1] = np.minimum(firsts + height, rows.stop)
            part[:, 2:] = _adapter_fields(adapter)
            parts.append(part)
        return np.concatenate(parts)


class FixedRouting(Routing):
    """A routing for CUDA graphs: its tables keep their address and size, and `update` refills them."""

    def __init__(self, rows: int, max_runs: int, max_rank: int, device: torch.device) -> None:
        self.rows = rows
        self.max_runs = max_runs
        self.rank = padded_rank(max_rank, device)
        self._size_tiles(rows)
        self.tiles = torch.zeros(rows // self.tile_rows + max_runs + 1, FIELDS, dtype=torch.int64, device=device)
        self.spans = torch.zeros(rows // self.span_rows + max_runs + 1, FIELDS, dtype=torch.int64, device=device)
        self.run_table = torch.zeros(max_runs + 1, FIELDS, dtype=torch.int64, device=device)
        self._uploaded_tiles = np.empty(0)
        self.update([])

    def update(self, runs: Sequence[Run]) -> None:
        """Route by at most `max_runs` runs. Rows beyond them go to the base model."""
        spare_rows = self.rows - sum(count for _, count in runs)
        self.runs = _merge_runs([*runs, (None, spare_rows)])
        tiles = self._table(self.tile_rows)
        if np.array_equal(tiles, self._uploaded_tiles):
            return
        self._uploaded_tiles = tiles
        refill(self.tiles, tiles)
        empty_runs = np.tile([self.rows, self.rows, *_adapter_fields(None)], (len(self.run_table) - len(self.runs), 1))
        refill(self.run_table, np.concatenate([self._table(self.rows), empty_runs]))
        if any(adapter and adapter.gradient is not None for adapter, _ in runs):
            refill(self.spans, self._table(self.span_rows))


def _merge_runs(runs: Sequence[Run]) -> list[tuple[LowRank | None, slice]]:
    """Each run's adapter and rows. Empty runs are dropped, and neighbours with the same adapter become one."""
    merged: list[tuple[LowRank | None, slice]] = []
    end = 0
    for adapter, count in runs:
        if not count:
            continue
        start = end
        end += count
        if merged and merged[-1][0] is adapter:
            _, earlier = merged.pop()
            start = earlier.start
        merged.append((adapter, slice(start, end)))
    return merged


def _adapter_fields(adapter: LowRank | None) -> tuple[int, int, int, int]:
    """The rank in blocks, the matrix's address, the gradient's address and the scale's bits. Zero stands for none."""
    if adapter is None:
        return 0, 0, 0, 0
    rank_blocks = adapter.matrix.shape[1] // RANK_BLOCK
    gradient_address = 0 if adapter.gradient is None else adapter.gradient.data_ptr()
    scale_bits = int(np.float32(adapter.scale).view(np.int32))
    return rank_blocks, adapter.matrix.data_ptr(), gradient_address, scale_bits
