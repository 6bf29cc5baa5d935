"""How `lora_split_triton` cuts a product into programs. The tiles and the estimate are fitted to timings on an H200."""

from functools import cache
from typing import NamedTuple

import torch
from triton import cdiv

from tinsmith.kernels import exact
from tinsmith.kernels.routing import SMALL_TILE, Site
from tinsmith.kernels.tiles import multiprocessors


class Tile(NamedTuple):
    """One program's part of the output, and how it walks over its segment."""

    ROWS: int
    COLUMNS: int
    STEP: int
    num_warps: int
    num_stages: int
    EARLY: bool = False
    """Whether a segment is one step, whose weights are loaded while the kernels before still run."""


class Plan(NamedTuple):
    """A tile, and the number of inputs in a segment."""

    tile: Tile
    segment: int
    base_by_cublas: bool = False
    """Whether the tile computes only the products with A, beside cuBLAS's product with the base weight."""
    prefetches: bool = False
    """Whether the weights are brought into L2 while the kernels before still run."""


TILES = [
    Tile(ROWS=16, COLUMNS=64, STEP=128, num_warps=4, num_stages=5),
    Tile(ROWS=32, COLUMNS=64, STEP=128, num_warps=4, num_stages=5),
    Tile(ROWS=64, COLUMNS=64, STEP=128, num_warps=4, num_stages=5),
    Tile(ROWS=128, COLUMNS=64, STEP=64, num_warps=4, num_stages=6),
    Tile(ROWS=64, COLUMNS=128, STEP=128, num_warps=8, num_stages=4),
    Tile(ROWS=128, COLUMNS=128, STEP=64, num_warps=8, num_stages=6),
]
FLOAT32_TILES = [Tile(ROWS=16, COLUMNS=64, STEP=128, num_warps=4, num_stages=3)]
EARLY_TILE = Tile(ROWS=16, COLUMNS=128, STEP=512, num_warps=8, num_stages=1, EARLY=True)
MOST_SEGMENTS = 4
MOST_EARLY_SEGMENTS = 6
SEGMENT_MULTIPLE = 128
FEW_ROWS = 64
"""From here on, cuBLAS is faster unless all programs run at once."""
MANY_ROWS = 128
MOST_MULTIPLICATIONS = 2.5e9
"""A product that exceeds both of these is bound by arithmetic, at which cuBLAS is faster."""
MOST_ROWS = 256
"""Above this, cuBLAS always gets the product."""
LOW_TILE = FLOAT32_TILES[0]
LONG_INPUTS = 4096
"""Beside cuBLAS, a product with A has `MOST_SEGMENTS`, or with more inputs than this twice as many."""
MOST_PREFETCHED_WEIGHTS = 1 << 23
"""Prefetching slows larger products, and those of more than `FEW_ROWS` rows."""

# The estimate's unit is the time in which a program loads one number.
START_STEP = 128
"""Starting a program takes as long as a step over this many inputs."""
TERM_COST = 0.2
"""For storing one number of a segment's result, and adding it up later."""


def plan_for(x: torch.Tensor, site: Site) -> Plan:
    """The plan that should be fastest."""
    may_split = not exact.ENABLED  # Splitting changes the order of a sum.
    return _best_plan(len(x), site.inputs, site.outputs, x.dtype, multiprocessors(x.device), may_split)


def _segment_size(inputs: int, count: int) -> int:
    return cdiv(inputs, count * SEGMENT_MULTIPLE) * SEGMENT_MULTIPLE


@cache
def _best_plan(
    rows: int, inputs: int, outputs: tuple[int, ...], dtype: torch.dtype, processors: int, may_split: bool
) -> Plan:
    def segments(plan: Plan) -> int:
        return cdiv(inputs, plan.segment)

    def waves(plan: Plan) -> int:
        """How many programs a multiprocessor runs, one after the other."""
        on_weight = cdiv(rows, plan.tile.ROWS) * cdiv(sum(outputs), plan.tile.COLUMNS)
        on_adapters = cdiv(rows, SMALL_TILE) * len(outputs)
        return cdiv((on_weight + on_adapters) * segments(plan), processors)

    def estimate(plan: Plan) -> float:
        loading = waves(plan) * (plan.tile.ROWS + plan.tile.COLUMNS) * (plan.segment + START_STEP)
        if segments(plan) == 1:
            return loading
        return loading + segments(plan) * rows * sum(outputs) * TERM_COST

    low_segments = MOST_SEGMENTS * (2 if inputs > LONG_INPUTS else 1)
    by_cublas = Plan(LOW_TILE, _segment_size(inputs, low_segments if may_split else 1), base_by_cublas=True)
    is_large = rows > MANY_ROWS and rows * inputs * sum(outputs) > MOST_MULTIPLICATIONS
    if rows > MOST_ROWS or (is_large and may_split):
        return by_cublas

    is_float32 = dtype == torch.float32
    early = Plan(EARLY_TILE, EARLY_TILE.STEP)
    is_small = rows <= EARLY_TILE.ROWS and segments(early) <= MOST_EARLY_SEGMENTS and waves(early) == 1
    if is_small and may_split and not is_float32:
        return early

    counts = range(1, MOST_SEGMENTS + 1) if may_split else [1]
    sizes = [_segment_size(inputs, count) for count in counts]
    prefetches = rows <= FEW_ROWS and inputs * sum(outputs) <= MOST_PREFETCHED_WEIGHTS
    tiles = FLOAT32_TILES if is_float32 else TILES
    plans = [Plan(tile, size, prefetches=prefetches) for tile in tiles for size in sizes]
    worthwhile = [plan for plan in plans if waves(plan) == 1 or (rows < FEW_ROWS and segments(plan) == 1)]
    return min(worthwhile, key=estimate, default=by_cublas)
