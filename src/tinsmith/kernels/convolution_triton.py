"""The convolution in one trip through memory, and in two for its backward pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels.delta_net_common import Taps
from tinsmith.kernels.pointwise_triton import load_float

TILE = dict(ROWS=8, COLUMNS=256, num_warps=4)


class Convolve(torch.autograd.Function):
    """`convolve` on a GPU, for frozen filters."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, filters: Tensor, taps: Taps) -> Tensor:
        inputs = inputs.contiguous()
        output = inputs.new_empty(taps.table.shape[1], inputs.shape[1])
        _launch(_convolve, taps, len(inputs), output, inputs, filters, None)
        ctx.save_for_backward(inputs, filters)
        ctx.taps = taps
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        inputs, filters = ctx.saved_tensors
        grad = grad.contiguous()
        grad_sums = torch.empty_like(grad)
        grad_inputs = torch.empty_like(inputs)
        _launch(_convolve, ctx.taps, len(inputs), grad_sums, inputs, filters, grad)
        _launch(_spread, ctx.taps, len(inputs), grad_inputs, grad_sums, filters)
        if ctx.taps.jumps is not None:
            entries, rows, sources, places = ctx.taps.jumps
            terms = grad_sums[rows].float() * filters[:, 0, entries].T
            grad_inputs[sources] = grad_inputs[sources].float().index_add_(0, places, terms).to(grad.dtype)
        return grad_inputs, None, None


def _launch(kernel: Any, taps: Taps, input_count: int, output: Tensor, *tensors: Tensor | None) -> None:
    width, rows = taps.table.shape
    output_rows, channels = output.shape
    grid = (triton.cdiv(output_rows, TILE["ROWS"]), triton.cdiv(channels, TILE["COLUMNS"]))
    kernel[grid](taps.table, output, *tensors, rows, input_count, CHANNELS=channels, WIDTH=width, **TILE)


@triton.jit(do_not_specialize=["count", "input_count"])
def _convolve(
    taps: tl.tensor,  # [WIDTH, count]
    output: tl.tensor,  # out: [count, CHANNELS]
    inputs: tl.tensor,  # [input_count, CHANNELS]
    filters: tl.tensor,  # [CHANNELS, WIDTH]
    grad: tl.tensor,  # [count, CHANNELS], or None
    count: tl.tensor,
    input_count: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The SiLU of each filter's sum. Given that SiLU's `grad`, the sum's gradient instead."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    channels = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (rows < count) & (channels < CHANNELS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for entry in tl.static_range(WIDTH):
        sources = tl.load(taps + entry * count + rows, rows < count, 0)
        weights = load_float(filters + channels * WIDTH + entry, channels < CHANNELS)
        total += load_float(inputs + sources * CHANNELS + channels, mask & (sources < input_count)) * weights
    sigmoid = tl.sigmoid(total)
    result = total * sigmoid
    if grad is not None:
        result = load_float(grad + rows * CHANNELS + channels, mask) * sigmoid * (1 + total * (1 - sigmoid))
    tl.store(output + rows * CHANNELS + channels, result, mask)


@triton.jit(do_not_specialize=["count", "input_count"])
def _spread(
    taps: tl.tensor,  # [WIDTH, count]
    grad_inputs: tl.tensor,  # out: [input_count, CHANNELS]
    grad_sums: tl.tensor,  # [count, CHANNELS]
    filters: tl.tensor,  # [CHANNELS, WIDTH]
    count: tl.tensor,
    input_count: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """An input's gradient, from those of the next few rows that read it. No other row is loaded: it may be NaN."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    channels = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for entry in tl.static_range(WIDTH):
        readers = rows + (WIDTH - 1 - entry)
        is_read = tl.load(taps + entry * count + readers, readers < count, -1) == rows
        weights = load_float(filters + channels * WIDTH + entry, channels < CHANNELS)
        total += load_float(grad_sums + readers * CHANNELS + channels, is_read & (channels < CHANNELS)) * weights
    tl.store(grad_inputs + rows * CHANNELS + channels, total, (rows < input_count) & (channels < CHANNELS))
