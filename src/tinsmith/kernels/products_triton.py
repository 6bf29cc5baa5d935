"""A matrix product that walks its inputs in order, in one program. No size of tile then changes a result's bits."""

import torch
import triton
import triton.language as tl

from tinsmith.kernels.early_launch import await_inputs, early_launch
from tinsmith.kernels.tiles import LARGE_MEMORY, has_memory

TILES = [
    dict(ROWS=128, COLUMNS=256, STEP=64, num_warps=8, num_stages=3),
    dict(ROWS=128, COLUMNS=128, STEP=64, num_warps=8, num_stages=5),
    dict(ROWS=64, COLUMNS=128, STEP=64, num_warps=4, num_stages=4),
    dict(ROWS=64, COLUMNS=64, STEP=128, num_warps=4, num_stages=4),
    dict(ROWS=64, COLUMNS=32, STEP=128, num_warps=4, num_stages=4),
    dict(ROWS=32, COLUMNS=64, STEP=128, num_warps=4, num_stages=4),
    dict(ROWS=32, COLUMNS=32, STEP=256, num_warps=4, num_stages=4),
    dict(ROWS=16, COLUMNS=64, STEP=128, num_warps=4, num_stages=4),
    dict(ROWS=16, COLUMNS=32, STEP=128, num_warps=4, num_stages=6),
]
"""A product takes the first that its rows fill by more than half, and that gives it `ENOUGH_PROGRAMS`."""
ENOUGH_PROGRAMS = 96
MODEST = dict(ROWS=32, COLUMNS=64, STEP=32, num_warps=4, num_stages=2)
"""For float32, and for a GPU with less shared memory."""
BAND = tl.constexpr(8)
"""Programs take this many tiles of rows across all columns before the next, so that both inputs stay in the cache."""


def ordered_linear(
    x: torch.Tensor,  # [rows, inputs]
    weight: torch.Tensor,  # [outputs, inputs], or with `ends` [groups, outputs, inputs]
    ends: torch.Tensor | None,  # int32 [groups]
    dtype: torch.dtype,
) -> torch.Tensor:
    outputs, inputs = weight.shape[-2:]
    groups = 1 if ends is None else len(ends)
    settings = _settings(x, len(x) // groups, groups * outputs)
    row_tiles = min(len(x), triton.cdiv(len(x), settings["ROWS"]) + groups - 1)
    output = x.new_empty(len(x), outputs, dtype=dtype)
    grid = (row_tiles * triton.cdiv(outputs, settings["COLUMNS"]),)
    sizes = dict(INPUTS=inputs, OUTPUTS=outputs, GROUPS=groups, GROUP_BLOCK=triton.next_power_of_2(groups))
    _ordered_linear[grid](x, weight, ends, output, len(x), row_tiles, **sizes, **settings, **early_launch(x.device))
    return output


def _settings(x: torch.Tensor, rows: int, columns: int) -> dict[str, int]:
    if x.dtype == torch.float32 or not has_memory(x.device, LARGE_MEMORY):
        return MODEST
    for tile in TILES:
        programs = triton.cdiv(rows, tile["ROWS"]) * triton.cdiv(columns, tile["COLUMNS"])
        if programs >= ENOUGH_PROGRAMS and 2 * max(rows, 16) > tile["ROWS"]:
            return tile
    return TILES[-1]


@triton.jit
def _locate_in_groups(
    ends: tl.tensor, tile: tl.tensor, GROUPS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's group, its first row and its group's end. Each group starts a new tile. A spare tile has no rows."""
    groups = tl.arange(0, BLOCK)
    stops = tl.load(ends + groups, groups < GROUPS, 0)
    starts = tl.load(ends + groups - 1, (groups > 0) & (groups < GROUPS), 0)
    counts = tl.cdiv(stops - starts, ROWS)
    within = tile - (tl.cumsum(counts, 0) - counts)
    is_own = (within >= 0) & (within < counts)
    group = tl.sum(tl.where(is_own, groups, 0))
    return group, tl.sum(tl.where(is_own, starts + within * ROWS, 0)), tl.sum(tl.where(is_own, stops, 0))


@triton.jit(do_not_specialize=["count", "row_tiles"])
def _ordered_linear(
    x: tl.tensor,  # [count, INPUTS]
    weight: tl.tensor,  # [GROUPS, OUTPUTS, INPUTS]
    ends: tl.tensor,  # [GROUPS], or None
    output: tl.tensor,  # out: [count, OUTPUTS]
    count: tl.tensor,
    row_tiles: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,  # GROUPS, rounded up to a power of two
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    await_inputs()
    BAND_PROGRAMS: tl.constexpr = BAND * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    band_start = tl.program_id(0) // BAND_PROGRAMS * BAND
    band_height = tl.minimum(row_tiles - band_start, BAND)
    place = tl.program_id(0) % BAND_PROGRAMS
    tile = band_start + place % band_height
    first = tile * ROWS
    end = count
    if ends is not None:
        group, first, end = _locate_in_groups(ends, tile, GROUPS, GROUP_BLOCK, ROWS)
        weight += group.to(tl.int64) * (OUTPUTS * INPUTS)
    if first >= end:
        return

    rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (place // band_height * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    steps = tl.arange(0, STEP)
    # Beyond the edges, the last row and column repeat, and are not stored.
    x += tl.minimum(rows, end - 1) * INPUTS + steps[None, :]
    weight += tl.minimum(columns, OUTPUTS - 1) * INPUTS + steps[:, None]
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, STEP):
        if INPUTS % STEP == 0:
            left = tl.load(x + start)
            right = tl.load(weight + start)
        else:
            left = tl.load(x + start, start + steps[None, :] < INPUTS, 0.0)
            right = tl.load(weight + start, start + steps[:, None] < INPUTS, 0.0)
        acc = tl.dot(left, right, acc, input_precision="ieee")
    tl.store(output + rows * OUTPUTS + columns, acc, (rows < end) & (columns < OUTPUTS))
