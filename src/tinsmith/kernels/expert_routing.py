"""Which pairs belong to which adapter, so that the LoRA kernels serve experts as they serve any linear module.

Sorting by expert keeps the tokens' order. So the pairs of one expert and one adapter are a run of rows.
"""

from typing import NamedTuple

import numpy as np
import torch

from tinsmith.kernels import uses_triton
from tinsmith.kernels.experts import SortedPairs
from tinsmith.kernels.routing import LowRank, Routing, Run

END = 1
"""The column of a routing's table that has each entry's end row."""
TOKEN_RANGE = 1 << 32
"""Pairs are sorted by `expert * TOKEN_RANGE + token`."""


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
    from tinsmith.kernels.expert_routing_triton import cut_groups

    runs = routing.run_table
    group_ends = pairs.ends
    if len(runs) > 1:
        experts = torch.arange(len(pairs.ends), device=runs.device)
        keys = pairs.tokens.add(pairs.experts, alpha=TOKEN_RANGE)
        end_keys = runs[:, END].add(experts[:, None], alpha=TOKEN_RANGE)
        group_ends = torch.searchsorted(keys, end_keys, out_int32=True)

    shared = _PairRouting(len(pairs), routing.rank)
    own = _PairRouting(len(pairs), routing.rank)
    shared.tiles, own.tiles = cut_groups(group_ends, runs, len(pairs), own.tile_rows, expert_rows, dtype.itemsize)
    if torch.is_grad_enabled():
        shared.spans, own.spans = cut_groups(group_ends, runs, len(pairs), own.span_rows, expert_rows, dtype.itemsize)
    return ExpertRoutings(shared, own)


class _PairRouting(Routing):
    """A routing that exists only as tables, which are computed on the device."""

    def __init__(self, rows: int, rank: int) -> None:
        self.rank = rank
        self._size_tiles(rows)
