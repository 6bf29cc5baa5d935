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
SMALL_TILE, LARGE_TILE = 16, 64
"""Rows for one program. A small batch needs small tiles to occupy the GPU."""
SMALL_SPAN, LARGE_SPAN = 256, 1024
"""Rows that one program sums over for a weight gradient."""
FIELDS = 6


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
    """Where a fused linear module's matrices lie in an adapter: an A for each of its slices, then a B for each."""

    first_row: int
    inputs: int
    outputs: tuple[int, ...]

    @property
    def first_up_row(self) -> int:
        return self.first_row + len(self.outputs) * self.inputs

    @property
    def end_row(self) -> int:
        return self.first_up_row + sum(self.outputs)

    def down(self, index: int) -> slice:
        return slice(self.first_row + index * self.inputs, self.first_row + (index + 1) * self.inputs)

    def columns(self, index: int) -> slice:
        return slice(sum(self.outputs[:index]), sum(self.outputs[: index + 1]))

    def up(self, index: int) -> slice:
        columns = self.columns(index)
        return slice(self.first_up_row + columns.start, self.first_up_row + columns.stop)


def padded_rank(rank: int, device: torch.device) -> int:
    return -(-rank // RANK_BLOCK) * RANK_BLOCK if uses_triton(device) else rank


class Routing:
    """The runs of a batch, and for Triton the same as device tables that hold each adapter's address.

    There are no adapter slots, so no tenant ever reads memory that another wrote.
    """

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        self._set(runs)
        self.rank = max((adapter.matrix.shape[1] for adapter, _ in self.runs if adapter), default=0)
        """The widest rank, and 0 if there is no adapter."""
        self._size_tiles(sum(count for _, count in runs))
        if self.rank and uses_triton(device):
            tiles, spans = self._table(self.tile_rows), self._table(self.span_rows)
            self.tiles, self.spans = upload(np.concatenate([tiles, spans]), device).split([len(tiles), len(spans)])

    def _set(self, runs: Sequence[Run]) -> None:
        self.runs: list[tuple[LowRank | None, slice]] = []
        start = 0
        for adapter, count in runs:
            joins = self.runs and self.runs[-1][0] is adapter
            if count:
                self.runs.append((adapter, slice(self.runs.pop()[1].start if joins else start, start + count)))
            start += count

    def _size_tiles(self, rows: int) -> None:
        self.tile_rows, self.span_rows = (SMALL_TILE, SMALL_SPAN) if rows <= SMALL_BATCH else (LARGE_TILE, LARGE_SPAN)

    def _table(self, height: int) -> np.ndarray:
        """For each piece of a run: first row, end row, rank blocks, matrix address, gradient address, scale's bits."""
        table = []
        for adapter, rows in self.runs:
            fields = (0, 0, 0, 0)
            if adapter:
                gradient = 0 if adapter.gradient is None else adapter.gradient.data_ptr()
                scale = int(np.float32(adapter.scale).view(np.int32))
                fields = (adapter.matrix.shape[1] // RANK_BLOCK, adapter.matrix.data_ptr(), gradient, scale)
            table += [(row, min(row + height, rows.stop), *fields) for row in range(rows.start, rows.stop, height)]
        return np.array(table, np.int64).reshape(-1, FIELDS)


class FixedRouting(Routing):
    """A routing for CUDA graphs: its tables keep their address and size, and `update` refills them."""

    def __init__(self, rows: int, max_runs: int, max_rank: int, device: torch.device) -> None:
        self.rows, self.max_runs, self.rank = rows, max_runs, padded_rank(max_rank, device)
        self._size_tiles(rows)
        self.tiles, self.spans = (
            torch.zeros(rows // height + max_runs + 1, FIELDS, dtype=torch.int64, device=device)
            for height in (self.tile_rows, self.span_rows)
        )
        self._sent = np.empty(0)
        self.update([])

    def update(self, runs: Sequence[Run]) -> None:
        """Route by at most `max_runs` runs. Rows beyond them go to the base model."""
        self._set([*runs, (None, self.rows - sum(count for _, count in runs))])
        tiles = self._table(self.tile_rows)
        if not np.array_equal(tiles, self._sent):
            self._sent = tiles
            refill(self.tiles, tiles)
            if any(adapter and adapter.gradient is not None for adapter, _ in runs):
                refill(self.spans, self._table(self.span_rows))
