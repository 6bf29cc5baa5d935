"""An adapted MLP over many rows, whose middle is one trip through memory: gate's and up's B, SwiGLU, and down's A.

These are a layer's widest tensors. Apart, LoRA's products would move more of their bytes than SwiGLU itself does.
An adapter's rank is `RANK_BLOCK` here, and rows without one have a rank of 0.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import exact, lora_triton
from tinsmith.kernels.early_launch import await_inputs, early_launch
from tinsmith.kernels.lora_backward_triton import add_terms
from tinsmith.kernels.lora_tables_triton import FIELDS, RANK_BLOCK, band_of, read_entry, scale_of
from tinsmith.kernels.pointwise_triton import LOG2_E
from tinsmith.kernels.routing import LARGE_TILE, Routing, Site
from tinsmith.kernels.tiles import LARGE_MEMORY, has_memory

FORWARD = dict(COLUMNS=64, SEGMENT=512, STAGES=3, num_warps=4)
FLOAT32_FORWARD = FORWARD | dict(COLUMNS=32)
BACKWARD = dict(ROWS=64, COLUMNS=64, STAGES=2, num_warps=4)
FLOAT32_BACKWARD = dict(ROWS=16, COLUMNS=32, STAGES=1, num_warps=4)


def takes(x: Tensor, routing: Routing) -> bool:
    """Whether these kernels are the ones for a batch. They do not round as a decode step does.

    A CUDA graph is made for any rank up to `max_lora_rank`, so by default none takes them.
    """
    return routing.tile_rows == LARGE_TILE and takes_rank(x.device, routing.rank)


def takes_rank(device: torch.device, rank: int) -> bool:
    """The same for any large batch whose widest adapter is kept at this rank."""
    return rank == RANK_BLOCK.value and not exact.ENABLED and has_memory(device, LARGE_MEMORY)


class FusedMlp(torch.autograd.Function):
    """`lora_mlp` on a GPU. It does not keep SwiGLU's result, which the backward pass computes again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: tuple[Tensor, Tensor], sites: tuple[Site, Site], routing: Routing
    ) -> Tensor:
        gate_up_weight, down_weight = weights
        gate_up, down = sites
        x = x.contiguous()
        low = x.new_empty(len(x), 2, routing.rank)
        lora_triton.shrink(x, low, gate_up, routing, shared=True)
        base = x @ gate_up_weight.T

        settings = (FLOAT32_FORWARD if x.dtype == torch.float32 else FORWARD) | early_launch(x.device)
        segments = triton.cdiv(down.inputs, settings["SEGMENT"])
        activated = x.new_empty(len(x), down.inputs)
        terms = x.new_empty(len(x), segments, routing.rank)
        ctx.sizes = down.inputs, gate_up.first_up_row, down.first_row
        grid = segments, len(routing.tiles)
        _forward[grid](routing.tiles, base, low, activated, terms, *ctx.sizes, LARGE_TILE, **settings)
        down_low = add_terms(terms, [segments])

        ctx.save_for_backward(x, low, base, down_low)
        ctx.operands = weights, sites, routing
        return lora_triton.forward_from_low(activated, down_weight, down_low, down, routing)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        x, low, base, down_low = ctx.saved_tensors
        (gate_up_weight, down_weight), (gate_up, down), routing = ctx.operands
        grad_output = grad_output.contiguous()
        grad_down_low = lora_triton.backward_through_b(grad_output, down_low, down, routing)
        grad_activated = grad_output @ down_weight

        settings = (FLOAT32_BACKWARD if x.dtype == torch.float32 else BACKWARD) | early_launch(x.device)
        grad = torch.empty_like(base)
        grid = triton.cdiv(down.inputs, settings["COLUMNS"]), len(routing.spans)
        _backward[grid](routing.spans, base, low, grad_activated, grad_down_low, grad, *ctx.sizes, **settings)

        grad_low = torch.empty_like(low)
        lora_triton.shrink(grad, grad_low, gate_up, routing, shared=False)
        return lora_triton.backward_through_a(grad, grad_low, x, gate_up_weight, gate_up, routing), None, None, None


@triton.jit
def _load_narrow(matrix: tl.tensor, lines: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Some lines of a matrix that is `RANK_BLOCK` wide."""
    return tl.load(matrix + lines[:, None] * RANK_BLOCK + tl.arange(0, RANK_BLOCK)[None, :], mask[:, None], 0.0)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """As `tl.sigmoid`, whose exponential and division spend instructions on subnormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def _add_product(wide: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """wide + left @ right.T, in float32"""
    return tl.dot(left, tl.trans(right), input_precision="ieee") + wide.to(tl.float32)


@triton.jit(do_not_specialize=["first_b_row", "first_a_row"])
def _forward(
    table: tl.tensor,  # [tiles, FIELDS]
    base: tl.tensor,  # [rows, 2 * width]: the base weight's part of the gates, then of the up projections
    low: tl.tensor,  # [rows, 2, RANK_BLOCK]
    activated: tl.tensor,  # out: [rows, width]
    terms: tl.tensor,  # out: [rows, segments, RANK_BLOCK]
    width: tl.tensor,
    first_b_row: tl.tensor,
    first_a_row: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SEGMENT: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One segment of the columns, for one tile of rows. It leaves one term of down's low-rank activations."""
    await_inputs()
    entry = table + tl.program_id(1) * FIELDS
    first, end, rank = read_entry(entry)
    if first == end:
        return
    b = band_of(entry + 3, base.dtype.element_ty, first_b_row, rank)
    a = band_of(entry + 3, base.dtype.element_ty, first_a_row, rank)
    rows = (first + tl.arange(0, ROWS)).to(tl.int64)
    is_row = rows < end
    gate_low = _load_narrow(low, 2 * rows, is_row & (rank > 0))
    up_low = _load_narrow(low, 2 * rows + 1, is_row & (rank > 0))
    term = tl.zeros((ROWS, RANK_BLOCK), tl.float32)
    begin = tl.program_id(0) * SEGMENT
    for column in tl.range(begin, tl.minimum(begin + SEGMENT, width), COLUMNS, num_stages=STAGES):
        columns = column + tl.arange(0, COLUMNS)
        mask = is_row[:, None] & (columns[None, :] < width)
        in_band = (columns < width) & (rank > 0)
        gates = base + rows[:, None] * 2 * width + columns[None, :]
        gate = _add_product(tl.load(gates, mask, 0.0), gate_low, _load_narrow(b, columns, in_band))
        up = _add_product(tl.load(gates + width, mask, 0.0), up_low, _load_narrow(b, width + columns, in_band))
        result = (gate * _sigmoid(gate) * up).to(base.dtype.element_ty)
        tl.store(activated + rows[:, None] * width + columns[None, :], result, mask)
        term = tl.dot(result, _load_narrow(a, columns, in_band), term, input_precision="ieee")
    terms += (rows[:, None] * tl.num_programs(0) + tl.program_id(0)) * RANK_BLOCK + tl.arange(0, RANK_BLOCK)[None, :]
    tl.store(terms, term * scale_of(entry), is_row[:, None])


@triton.jit(do_not_specialize=["first_b_row", "first_a_row"])
def _backward(
    table: tl.tensor,  # [spans, FIELDS]
    base: tl.tensor,  # [rows, 2 * width]
    low: tl.tensor,  # [rows, 2, RANK_BLOCK]
    grad_activated: tl.tensor,  # [rows, width]: only the part that comes through down's base weight
    grad_down_low: tl.tensor,  # [rows, 1, RANK_BLOCK]
    grad: tl.tensor,  # out: [rows, 2 * width]
    width: tl.tensor,
    first_b_row: tl.tensor,
    first_a_row: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Some columns of one span. Tiles are [COLUMNS, ROWS], so that the sums over rows take them from registers."""
    await_inputs()
    dtype: tl.constexpr = base.dtype.element_ty
    entry = table + tl.program_id(1) * FIELDS
    first, end, rank = read_entry(entry)
    if first == end:
        return
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    in_band = (columns < width) & (rank > 0)
    b = band_of(entry + 3, dtype, first_b_row, rank)
    gate_b = _load_narrow(b, columns, in_band)
    up_b = _load_narrow(b, width + columns, in_band)
    down_a = _load_narrow(band_of(entry + 3, dtype, first_a_row, rank), columns, in_band)
    grad_gate_b = tl.zeros((COLUMNS, RANK_BLOCK), tl.float32)
    grad_up_b = tl.zeros((COLUMNS, RANK_BLOCK), tl.float32)
    grad_down_a = tl.zeros((COLUMNS, RANK_BLOCK), tl.float32)
    steps = tl.arange(0, ROWS)
    for first_row in tl.range(first, end, ROWS, num_stages=STAGES):
        row = tl.cast(first_row, tl.int64)
        is_row = steps < end - first_row
        gate_low = _load_narrow(low + 2 * row * RANK_BLOCK, 2 * steps, is_row & (rank > 0))
        up_low = _load_narrow(low + (2 * row + 1) * RANK_BLOCK, 2 * steps, is_row & (rank > 0))
        grad_low = _load_narrow(grad_down_low + row * RANK_BLOCK, steps, is_row & (rank > 0))
        mask = is_row[None, :] & (columns[:, None] < width)
        cells = steps[None, :] * width + columns[:, None]
        gates = steps[None, :] * 2 * width + columns[:, None]
        gate = _add_product(tl.load(base + 2 * row * width + gates, mask, 0.0), gate_b, gate_low)
        up = _add_product(tl.load(base + (2 * row + 1) * width + gates, mask, 0.0), up_b, up_low)
        upstream = _add_product(tl.load(grad_activated + row * width + cells, mask, 0.0), down_a, grad_low)

        sigmoid = _sigmoid(gate)
        silu = gate * sigmoid
        result = (silu * up).to(dtype)
        grad_gate = (upstream * up * (sigmoid + silu - silu * sigmoid)).to(dtype)
        grad_up = (upstream * silu).to(dtype)
        tl.store(grad + 2 * row * width + gates, grad_gate, mask)
        tl.store(grad + (2 * row + 1) * width + gates, grad_up, mask)
        grad_gate_b = tl.dot(grad_gate, gate_low, grad_gate_b, input_precision="ieee")
        grad_up_b = tl.dot(grad_up, up_low, grad_up_b, input_precision="ieee")
        grad_down_a = tl.dot(result, grad_low, grad_down_a, input_precision="ieee")

    band_cells = columns[:, None] * RANK_BLOCK + tl.arange(0, RANK_BLOCK)[None, :]
    grad_b = band_of(entry + 4, tl.float32, first_b_row, rank) + band_cells
    grad_a = band_of(entry + 4, tl.float32, first_a_row, rank) + band_cells
    tl.atomic_add(grad_b, grad_gate_b, in_band[:, None], sem="relaxed")
    tl.atomic_add(grad_b + width * RANK_BLOCK, grad_up_b, in_band[:, None], sem="relaxed")
    tl.atomic_add(grad_a, grad_down_a, in_band[:, None], sem="relaxed")
