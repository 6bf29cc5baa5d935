"""One adapter's LoRA inside the base product, for a module whose output is much wider than its input.

The input gets its low-rank activations as further columns, and a copy of the weight gets the adapter's B.
Copying the narrow input takes less time than writing LoRA's part of the wide output, and reading that again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import exact
from tinsmith.kernels.early_launch import await_inputs, early_launch
from tinsmith.kernels.lora_tables_triton import RANK_BLOCK, slice_ends
from tinsmith.kernels.routing import FixedRouting, LowRank, Routing, Site
from tinsmith.kernels.tiles import LARGE_MEMORY, has_memory

WIDENING = 2
"""The output must be this many times as wide as the input."""
ROWS_PER_INPUT = 8
"""With fewer rows for each of the input's columns, copying the weight would take too long."""
FEWEST_ADDED = 64
"""cuBLAS walks over the inputs this many at a time."""
TUNED = dict(ROWS=64, COLUMNS=64, num_warps=4, num_stages=3)
FLOAT32 = dict(ROWS=16, COLUMNS=16, num_warps=4, num_stages=2)


def sole_adapter(x: Tensor, outputs: int, routing: Routing) -> LowRank | None:
    """The adapter of all the rows, if this is the way for a product of `x` with so many outputs."""
    rows, inputs = x.shape
    if outputs < WIDENING * inputs or rows < ROWS_PER_INPUT * inputs or exact.ENABLED:
        return None
    if isinstance(routing, FixedRouting) or len(routing.runs) > 1 or routing.rank != RANK_BLOCK.value:
        return None
    [(adapter, _)] = routing.runs
    return adapter if has_memory(x.device, LARGE_MEMORY) else None


def forward(x: Tensor, weight: Tensor, low: Tensor, site: Site, adapter: LowRank) -> Tensor:
    """The module's output. It fills `low`."""
    rows, inputs = x.shape
    low_width = low[0].numel()
    added = max(FEWEST_ADDED, triton.next_power_of_2(low_width))
    settings = (FLOAT32 if x.dtype == torch.float32 else TUNED) | early_launch(x.device)

    wide_weight = weight.new_empty(len(weight), inputs + added)
    all_b = adapter.matrix[site.first_up_row :]
    ends = slice_ends(site.outputs)
    grid = triton.cdiv(len(weight), settings["ROWS"]), triton.cdiv(inputs, added) + 1
    _widen_weight[grid](weight.contiguous(), all_b, wide_weight, *ends, inputs, added, settings["ROWS"])

    wide_x = x.new_empty(rows, inputs + added)
    all_a = adapter.matrix[site.first_row :]
    sizes = rows, inputs, low_width, added
    _widen_input[(triton.cdiv(rows, settings["ROWS"]),)](x, all_a, wide_x, low, adapter.scale, *sizes, **settings)
    return wide_x @ wide_weight.T


@triton.jit
def _widen_weight(
    weight: tl.tensor,  # [end2, INPUTS]
    all_b: tl.tensor,  # [end2, RANK_BLOCK]
    widened: tl.tensor,  # out: [end2, INPUTS + ADDED]
    end0: tl.tensor,  # Where each slice's rows end.
    end1: tl.tensor,
    end2: tl.tensor,
    INPUTS: tl.constexpr,
    ADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One tile. In the added columns, a row has its B in its own slice's place, and zeros elsewhere."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    places = tl.arange(0, ADDED)[None, :]
    widened += rows * (INPUTS + ADDED)
    if tl.program_id(1) * ADDED < INPUTS:
        columns = tl.program_id(1) * ADDED + places
        mask = (rows < end2) & (columns < INPUTS)
        tl.store(widened + columns, tl.load(weight + rows * INPUTS + columns, mask), mask)
    else:
        own_slice = (rows >= end0).to(tl.int32) + (rows >= end1).to(tl.int32)
        is_own = (rows < end2) & (places // RANK_BLOCK == own_slice)
        b = tl.load(all_b + rows * RANK_BLOCK + places % RANK_BLOCK, is_own, 0.0)
        tl.store(widened + INPUTS + places, b, rows < end2)


@triton.jit(do_not_specialize=["row_count"])
def _widen_input(
    x: tl.tensor,  # [row_count, INPUTS]
    all_a: tl.tensor,  # [slices, INPUTS, RANK_BLOCK]
    widened: tl.tensor,  # out: [row_count, INPUTS + ADDED]
    low: tl.tensor,  # out: [row_count, LOW_WIDTH], with `RANK_BLOCK` for each slice
    scale: tl.tensor,
    row_count: tl.tensor,
    INPUTS: tl.constexpr,
    LOW_WIDTH: tl.constexpr,
    ADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Some rows. In the added columns, they have their `low`, and then zeros."""
    await_inputs()
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    is_row = rows < row_count
    places = tl.arange(0, ADDED)[None, :]
    is_low = places < LOW_WIDTH
    all_a += places // RANK_BLOCK * INPUTS * RANK_BLOCK + places % RANK_BLOCK
    widened += rows * (INPUTS + ADDED)
    acc = tl.zeros((ROWS, ADDED), tl.float32)
    for first in range(0, INPUTS, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        mask = is_row & (columns[None, :] < INPUTS)
        cells = x + rows * INPUTS + columns[None, :]
        a = tl.load(all_a + columns[:, None] * RANK_BLOCK, is_low & (columns[:, None] < INPUTS), 0.0)
        acc = tl.dot(tl.load(cells, mask, 0.0), a, acc, input_precision="ieee")
        # A load of its own. Triton would let the next steps overwrite a shared one while the product still reads it.
        tl.store(widened + columns[None, :], tl.load(cells, mask, eviction_policy="evict_first"), mask)
    acc *= scale
    tl.store(widened + INPUTS + places, acc, is_row)
    tl.store(low + rows * LOW_WIDTH + places, acc, is_row & is_low)
