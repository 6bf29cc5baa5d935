"""LoRA for many adapters in one launch. A program takes one tile of rows, and finds its adapter in the routing's table.

Each product joins a `wide` tensor (a module's input or output, or a gradient of one), a `low` one [rows, slices, rank]
and a band of the adapter's matrix. A slice's A spans all of the input's columns (`SHARED`); its B spans only its own.
"""

from functools import partial

import torch
import triton
import triton.language as tl

from tinsmith.kernels import exact, lora_backward_triton, lora_widened_triton
from tinsmith.kernels import routing as tables
from tinsmith.kernels.early_launch import await_inputs, early_launch
from tinsmith.kernels.lora_tables_triton import FIELDS, RANK_BLOCK, band_of, read_entry, scale_of, slice_ends, slice_of
from tinsmith.kernels.products import linear, repeated_linear
from tinsmith.kernels.routing import FixedRouting, Routing, Site
from tinsmith.kernels.streams import side_by_side
from tinsmith.kernels.tiles import fit_pipeline

SHRINK = {
    tables.SMALL_TILE: dict(BYTES=512, num_warps=4, num_stages=4),
    tables.LARGE_TILE: dict(BYTES=256, num_warps=4, num_stages=3),
}
EXPAND = dict(COLUMNS=128, num_warps=4, num_stages=1)
EXPAND_IN_STEPS = dict(COLUMNS=64, SEGMENT=256, num_warps=4, num_stages=3)
OUTER = dict(ROWS=64, COLUMNS=128, num_warps=4, num_stages=3)


def forward(x: torch.Tensor, weight: torch.Tensor, low: torch.Tensor, site: Site, routing: Routing) -> torch.Tensor:
    if isinstance(routing, FixedRouting) and routing.tile_rows == tables.SMALL_TILE:
        # A small batch leaves much of the GPU idle, so in a graph the product with A runs beside the base product.
        through_a = partial(shrink, x, low, site, routing, shared=True)
        output, _ = side_by_side(x.device, partial(repeated_linear, x, weight), through_a)
        _expand(output, low, site, routing, shared=False, add=True)
        return output
    if exact.ENABLED:  # It must round in that same order.
        output = linear(x, weight)
        add_adapters(output, x, low, site, routing, routing)
        return output
    if adapter := lora_widened_triton.sole_adapter(x, len(weight), routing):
        return lora_widened_triton.forward(x, weight, low, site, adapter)
    shrink(x, low, site, routing, shared=True)
    return forward_from_low(x, weight, low, site, routing)


def forward_from_low(
    x: torch.Tensor, weight: torch.Tensor, low: torch.Tensor, site: Site, routing: Routing
) -> torch.Tensor:
    """The adapters' part is written first: the base product then adds it while it is busy with arithmetic anyway."""
    output = x.new_empty(len(x), len(weight))
    _expand(output, low, site, routing, shared=False)
    return output.addmm_(x, weight.T)


def backward(
    grad: torch.Tensor, x: torch.Tensor, low: torch.Tensor, weight: torch.Tensor, site: Site, routing: Routing
) -> torch.Tensor:
    """Add to the gradients of each B and each A, and return the gradient of `x`."""
    return backward_through_a(grad, backward_through_b(grad, low, site, routing), x, weight, site, routing)


def backward_through_b(grad: torch.Tensor, low: torch.Tensor, site: Site, routing: Routing) -> torch.Tensor:
    """Add to the gradient of each B, and return that of the low-rank activations."""
    if lora_backward_triton.takes(grad):
        return lora_backward_triton.through_b(grad, low, site, routing)
    grad_low = torch.empty_like(low)
    shrink(grad, grad_low, site, routing, shared=False)
    _outer(grad, low, site, routing, shared=False)
    return grad_low


def backward_through_a(
    grad: torch.Tensor, grad_low: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, site: Site, routing: Routing
) -> torch.Tensor:
    """Add to the gradient of each A, and return that of `x`."""
    _outer(x, grad_low, site, routing, shared=True)
    grad_x = torch.empty_like(x)
    _expand(grad_x, grad_low, site, routing, shared=True)
    return grad_x.addmm_(grad, weight)


def add_adapters(
    output: torch.Tensor, x: torch.Tensor, low: torch.Tensor, site: Site, a_routing: Routing, b_routing: Routing
) -> None:
    shrink(x, low, site, a_routing, shared=True)
    _expand(output, low, site, b_routing, shared=False, add=True)


def add_adapters_backward(
    grad_x: torch.Tensor,
    grad: torch.Tensor,
    x: torch.Tensor,
    low: torch.Tensor,
    site: Site,
    a_routing: Routing,
    b_routing: Routing,
) -> None:
    grad_low = backward_through_b(grad, low, site, b_routing)
    _outer(x, grad_low, site, a_routing, shared=True)
    _expand(grad_x, grad_low, site, a_routing, shared=True, add=True)


def _arguments(wide: torch.Tensor, low: torch.Tensor, site: Site, shared: bool) -> tuple[torch.Tensor | int, ...]:
    """What all three kernels take: the tensors, their sizes, the band's first row, and where its slices end in it."""
    if shared:
        first_row = site.first_row
        ends = slice_ends([site.inputs] * len(site.outputs))
    else:
        first_row = site.first_up_row
        ends = slice_ends(site.outputs)
    _, slices, low_rank = low.shape
    return wide, low, wide.shape[1], slices, low_rank, first_row, *ends


def shrink(wide: torch.Tensor, low: torch.Tensor, site: Site, routing: Routing, shared: bool) -> None:
    grid = (len(site.outputs), len(routing.tiles))
    arguments = _arguments(wide, low, site, shared)
    settings = fit_pipeline(SHRINK[routing.tile_rows], wide.device) | early_launch(wide.device)
    _shrink_kernel[grid](routing.tiles, *arguments, shared, routing.tile_rows, **settings)


def _expand(
    wide: torch.Tensor, low: torch.Tensor, site: Site, routing: Routing, shared: bool, add: bool = False
) -> None:
    if shared:
        width = site.inputs
        slices = 1  # One program sums over all slices, because they write the same columns.
    else:
        width = max(site.outputs)
        slices = len(site.outputs)
    arguments = _arguments(wide, low, site, shared)
    if not add and routing.rank == tables.RANK_BLOCK and routing.tile_rows == tables.LARGE_TILE:
        grid = (triton.cdiv(width, EXPAND_IN_STEPS["SEGMENT"]), slices, len(routing.tiles))
        summed_slices = len(site.outputs) if shared else 1
        settings = fit_pipeline(EXPAND_IN_STEPS, wide.device) | early_launch(wide.device)
        _expand_in_steps_kernel[grid](routing.tiles, *arguments, summed_slices, routing.tile_rows, **settings)
        return
    grid = (triton.cdiv(width, EXPAND["COLUMNS"]), slices, len(routing.tiles))
    _expand_kernel[grid](
        routing.tiles, *arguments, shared, routing.tile_rows, add, **EXPAND, **early_launch(wide.device)
    )


def _outer(wide: torch.Tensor, low: torch.Tensor, site: Site, routing: Routing, shared: bool) -> None:
    width = site.inputs if shared else max(site.outputs)
    grid = (len(site.outputs), -(-width // OUTER["COLUMNS"]), len(routing.spans))
    arguments = _arguments(wide, low, site, shared)
    settings = fit_pipeline(OUTER, wide.device) | early_launch(wide.device)
    _outer_kernel[grid](routing.spans, *arguments, shared, **settings)


@triton.jit(do_not_specialize=["slices", "first_row"])
def _shrink_kernel(
    table: tl.tensor,  # [tiles, FIELDS]
    wide: tl.tensor,  # [rows, width]
    low: tl.tensor,  # out: [rows, slices, low_rank]
    width: tl.tensor,
    slices: tl.tensor,
    low_rank: tl.tensor,
    first_row: tl.tensor,
    end0: tl.tensor,
    end1: tl.tensor,
    end2: tl.tensor,
    SHARED: tl.constexpr,
    ROWS: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    """low = scale * wide @ band"""
    await_inputs()
    COLUMNS: tl.constexpr = BYTES * 8 // wide.dtype.element_ty.primitive_bitwidth
    index = tl.program_id(0)
    entry = table + tl.program_id(1) * FIELDS
    first, end, rank = read_entry(entry)
    band = band_of(entry + 3, wide.dtype.element_ty, first_row, rank)
    scale = scale_of(entry)
    start, size = slice_of(index, end0, end1, end2)
    rows = (first + tl.arange(0, ROWS))[:, None]
    wide += rows.to(tl.int64) * width
    if not SHARED:
        wide += start
    for block in range(0, rank, RANK_BLOCK):
        ranks = (block + tl.arange(0, RANK_BLOCK))[None, :]
        acc = tl.zeros((ROWS, RANK_BLOCK), tl.float32)
        for column in range(0, size, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            left = tl.load(wide + columns[None, :], (rows < end) & (columns[None, :] < size), 0.0)
            right = tl.load(band + (start + columns[:, None]) * rank + ranks, columns[:, None] < size, 0.0)
            acc = tl.dot(left, right, acc, input_precision="ieee")
        tl.store(low + (rows * slices + index) * low_rank + ranks, acc * scale, rows < end)


@triton.jit(do_not_specialize=["slices", "first_row"])
def _expand_kernel(
    table: tl.tensor,  # [tiles, FIELDS]
    wide: tl.tensor,  # out: [rows, width]
    low: tl.tensor,  # [rows, slices, low_rank]
    width: tl.tensor,
    slices: tl.tensor,
    low_rank: tl.tensor,
    first_row: tl.tensor,
    end0: tl.tensor,
    end1: tl.tensor,
    end2: tl.tensor,
    SHARED: tl.constexpr,
    ROWS: tl.constexpr,
    ADD: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """wide = (or +=) low @ band.T, summed over slices that share their columns. Without an adapter that is zero."""
    await_inputs()
    index = tl.program_id(1)
    entry = table + tl.program_id(2) * FIELDS
    start, size = slice_of(index, end0, end1, end2)
    if tl.program_id(0) * COLUMNS < size:
        first, end, rank = read_entry(entry)
        band = band_of(entry + 3, wide.dtype.element_ty, first_row, rank)
        rows = (first + tl.arange(0, ROWS))[:, None]
        columns = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        wide += first.to(tl.int64) * width + start
        cells = tl.arange(0, ROWS)[:, None] * width + columns
        mask = (rows < end) & (columns < size)
        acc = tl.zeros((ROWS, COLUMNS), tl.float32)
        if ADD:
            acc = tl.load(wide + cells, mask, 0.0).to(tl.float32)
        summed_slices = slices if SHARED else 1
        for step in range(summed_slices):
            for block in range(0, rank, RANK_BLOCK):
                ranks = block + tl.arange(0, RANK_BLOCK)
                left = tl.load(low + (rows * slices + index + step) * low_rank + ranks[None, :], rows < end, 0.0)
                right = tl.load(band + (start + step * size + columns) * rank + ranks[:, None], columns < size, 0.0)
                acc = tl.dot(left, right, acc, input_precision="ieee")
        tl.store(wide + cells, acc, mask)


@triton.jit(do_not_specialize=["slices", "first_row"])
def _expand_in_steps_kernel(
    table: tl.tensor,  # [tiles, FIELDS]
    wide: tl.tensor,  # out: [rows, width]
    low: tl.tensor,  # [rows, slices, RANK_BLOCK]
    width: tl.tensor,
    slices: tl.tensor,
    low_rank: tl.tensor,
    first_row: tl.tensor,
    end0: tl.tensor,
    end1: tl.tensor,
    end2: tl.tensor,
    SUMMED_SLICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    """The same for ranks of one block. A program keeps its `low`, and writes a segment with no wait for a load."""
    await_inputs()
    index = tl.program_id(1)
    entry = table + tl.program_id(2) * FIELDS
    start, size = slice_of(index, end0, end1, end2)
    first, end, rank = read_entry(entry)
    band = band_of(entry + 3, wide.dtype.element_ty, first_row, rank)
    rows = (first + tl.arange(0, ROWS))[:, None]
    ranks = tl.arange(0, RANK_BLOCK)
    lows = ()  # type: tuple
    for step in tl.static_range(SUMMED_SLICES):
        places = (rows * slices + index + step) * low_rank + ranks[None, :]
        lows += (tl.load(low + places, (rows < end) & (rank > 0), 0.0),)
    wide += first.to(tl.int64) * width + start
    begin = tl.program_id(0) * SEGMENT
    for column in range(begin, tl.minimum(begin + SEGMENT, size), COLUMNS):
        columns = (column + tl.arange(0, COLUMNS))[None, :]
        acc = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in tl.static_range(SUMMED_SLICES):
            lines = band + (start + step * size + columns) * RANK_BLOCK
            right = tl.load(lines + ranks[:, None], (columns < size) & (rank > 0), 0.0)
            acc = tl.dot(lows[step], right, acc, input_precision="ieee")
        tl.store(wide + tl.arange(0, ROWS)[:, None] * width + columns, acc, (rows < end) & (columns < size))


@triton.jit(do_not_specialize=["slices", "first_row"])
def _outer_kernel(
    table: tl.tensor,  # [spans, FIELDS]
    wide: tl.tensor,  # [rows, width]
    low: tl.tensor,  # [rows, slices, low_rank]
    width: tl.tensor,
    slices: tl.tensor,
    low_rank: tl.tensor,
    first_row: tl.tensor,
    end0: tl.tensor,
    end1: tl.tensor,
    end2: tl.tensor,
    SHARED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """the band's gradient += wide.T @ low"""
    await_inputs()
    index = tl.program_id(0)
    entry = table + tl.program_id(2) * FIELDS
    start, size = slice_of(index, end0, end1, end2)
    if tl.program_id(1) * COLUMNS < size:
        first, end, rank = read_entry(entry)
        gradient = band_of(entry + 4, tl.float32, first_row, rank)
        columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
        if not SHARED:
            wide += start
        for block in range(0, rank, RANK_BLOCK):
            ranks = (block + tl.arange(0, RANK_BLOCK))[None, :]
            acc = tl.zeros((COLUMNS, RANK_BLOCK), tl.float32)
            for row in range(first, end, ROWS):
                rows = row + tl.arange(0, ROWS)
                mask = (rows[None, :] < end) & (columns < size)
                left = tl.load(wide + rows[None, :].to(tl.int64) * width + columns, mask, 0.0)
                right = tl.load(low + (rows[:, None] * slices + index) * low_rank + ranks, rows[:, None] < end, 0.0)
                acc = tl.dot(left, right, acc, input_precision="ieee")
            tl.atomic_add(gradient + (start + columns) * rank + ranks, acc, columns < size, sem="relaxed")
