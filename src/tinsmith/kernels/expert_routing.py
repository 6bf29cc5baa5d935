"""Which pairs belong to which adapter, so that the LoRA kernels serve experts as they serve any linear module.

Sorting by expert keeps the tokens' order. So the pairs of one expert and one adapter are a run of rows.
"""

from typing import NamedTuple

import numpy as np
import torch

from tinsmith.kernels import uses_triton
from tinsmith.kernels.experts import SortedPairs
from tinsmith.kernels.routing import RANK_BLOCK, FixedRouting, LowRank, Routing, Run

END, RANK_BLOCKS, MATRIX, GRADIENT = 1, 2, 3, 4
"""Columns of a routing's table."""


class ExpertRoutings(NamedTuple):
    """The routings of one layer's pairs, for the two matrices of an adapter on experts."""

    shared: Routing
    """For the matrix that all experts share."""
    own: Routing
    """For the one that each has of its own. It shifts every adapter by the rows of the experts before."""


def route_pairs(routing: Routing, pairs: SortedPairs, expert_rows: int, dtype: torch.dtype) -> ExpertRoutings:
    """`routing` is that of the tokens. An expert's own matrix takes `expert_rows` rows of an adapter in `dtype`."""
    device = pairs.ends.device
    if not routing.rank or not len(pairs):
        no_adapters = Routing([], device)
        return ExpertRoutings(no_adapters, no_adapters)
    if uses_triton(device):
        return _route_on_device(routing, pairs, expert_rows, dtype)
    return _route_on_host(routing, pairs, expert_rows)


class _Shifted:
    """An adapter without its first rows."""

    def __init__(self, adapter: LowRank, rows: int) -> None:
        self.matrix = adapter.matrix[rows:]
        self.gradient = None if adapter.gradient is None else adapter.gradient[rows:]
        self.scale = adapter.scale


def _route_on_host(routing: Routing, pairs: SortedPairs, expert_rows: int) -> ExpertRoutings:
    run_ends = [rows.stop for _, rows in routing.runs]
    run_numbers = np.searchsorted(run_ends, pairs.tokens.numpy(force=True), side="right")
    keys, counts = np.unique(pairs.experts.numpy(force=True) * len(run_ends) + run_numbers, return_counts=True)
    shared: list[Run] = []
    own: list[Run] = []
    for key, count in zip(keys.tolist(), counts.tolist(), strict=True):
        expert, run = divmod(key, len(run_ends))
        adapter, _ = routing.runs[run]
        shared.append((adapter, count))
        own.append((None if adapter is None else _Shifted(adapter, expert * expert_rows), count))
    device = pairs.ends.device
    return ExpertRoutings(Routing(shared, device), Routing(own, device))


def _route_on_device(routing: Routing, pairs: SortedPairs, expert_rows: int, dtype: torch.dtype) -> ExpertRoutings:
    """The host never learns the router's choices, so the tables are as long as any choices could need."""
    tile_ends = routing.tiles[:, END].cummax(0).values  # A fixed table ends in entries of zeros.
    shared = routing.tiles[torch.searchsorted(tile_ends, pairs.tokens, right=True)]
    skipped_numbers = pairs.experts * shared[:, RANK_BLOCKS] * (RANK_BLOCK * expert_rows)
    own = shared.clone()
    own[:, MATRIX] += skipped_numbers * dtype.itemsize
    own[:, GRADIENT] += skipped_numbers * torch.float32.itemsize

    token_runs = routing.max_runs + 1 if isinstance(routing, FixedRouting) else len(routing.runs)
    most_runs = min(len(pairs), len(pairs.ends) * token_runs)
    return ExpertRoutings(_PairRouting(shared, most_runs, routing.rank), _PairRouting(own, most_runs, routing.rank))


class _PairRouting(Routing):
    """A routing that exists only as tables, which are computed on the device from an entry for each row."""

    def __init__(self, entries: torch.Tensor, most_runs: int, rank: int) -> None:
        self.rank = rank
        self._size_tiles(len(entries))
        rows = torch.arange(len(entries), device=entries.device)
        starts_run = entries[:, MATRIX] != entries[:, MATRIX].roll(1)
        places_in_runs = rows - (rows * starts_run).cummax(0).values
        self.tiles = _cut_runs(entries, places_in_runs, self.tile_rows, most_runs)
        if torch.is_grad_enabled():
            self.spans = _cut_runs(entries, places_in_runs, self.span_rows, most_runs)


def _cut_runs(entries: torch.Tensor, places_in_runs: torch.Tensor, height: int, most_runs: int) -> torch.Tensor:
    """A table with an entry for every `height` rows of each run. Spare entries have no rows and no adapter."""
    entry_of_row = (places_in_runs % height == 0).cumsum(0) - 1
    numbers = torch.arange(len(entries) // height + most_runs, device=entries.device)
    first = torch.searchsorted(entry_of_row, numbers)
    end = torch.searchsorted(entry_of_row, numbers, right=True)
    adapters = entries[first.clamp(max=len(entries) - 1), RANK_BLOCKS:] * (first < end)[:, None]
    return torch.column_stack([first, end, adapters])
