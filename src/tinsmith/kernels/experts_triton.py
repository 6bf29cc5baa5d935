"""The experts' activation times the router's weight, and the sum of each token's pairs, in one kernel each."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.families.experts import ClampedSwiGlu
from tinsmith.kernels.pointwise_triton import load_float

SUM_BLOCK = 1024


class WeightedActivation(torch.autograd.Function):
    """`weighted_activation` on a GPU."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weights: Tensor, clamped: ClampedSwiGlu | None) -> Tensor:
        gate = gate.contiguous()
        up = up.contiguous()
        weights = weights.contiguous()
        pairs, width = gate.shape
        output = torch.empty_like(gate)
        ctx.settings = dict(WIDTH=width, BLOCK=triton.next_power_of_2(width), ALPHA=1.0, LIMIT=None)
        if clamped is not None:
            ctx.settings |= dict(ALPHA=clamped.alpha, LIMIT=clamped.limit)
        _activate[(pairs,)](gate, up, weights, output, **ctx.settings)
        ctx.save_for_backward(gate, up, weights)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads = [torch.empty_like(each) for each in inputs]
        _activate_backward[(len(grad),)](*inputs, grad.contiguous(), *grads, **ctx.settings)
        return *grads, None


def sum_rows(y: Tensor, places: Tensor) -> Tensor:
    """For each row of `places`, the sum of those rows of `y`, in order. A place past the end stands for zeros."""
    tokens, terms = places.shape
    output = y.new_empty(tokens, y.shape[1])
    grid = (tokens, triton.cdiv(y.shape[1], SUM_BLOCK))
    _sum_rows[grid](y.contiguous(), places.contiguous(), output, len(y), terms, y.shape[1], SUM_BLOCK)
    return output


@triton.jit(do_not_specialize=["pairs"])
def _sum_rows(
    y: tl.tensor,  # [pairs, WIDTH]
    places: tl.tensor,  # int64 [tokens, TERMS]
    output: tl.tensor,  # out: [tokens, WIDTH]
    pairs: tl.tensor,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for term in tl.static_range(TERMS):
        place = tl.load(places + token * TERMS + term)
        total += load_float(y + place * WIDTH + columns, (place < pairs) & (columns < WIDTH))
    tl.store(output + token * WIDTH + columns, total, columns < WIDTH)


@triton.jit
def _clamp(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The gate, and the factor that `up` stands for. A NaN stays one."""
    if LIMIT is not None:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
    return gate, up


@triton.jit
def _activate(
    gate: tl.tensor,  # [pairs, WIDTH]
    up: tl.tensor,  # [pairs, WIDTH]
    weights: tl.tensor,  # [pairs]
    output: tl.tensor,  # out: [pairs, WIDTH]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,  # or None
) -> None:
    pair = tl.program_id(0).to(tl.int64)
    offsets = pair * WIDTH + tl.arange(0, BLOCK)
    mask = tl.arange(0, BLOCK) < WIDTH
    z, factor = _clamp(load_float(gate + offsets, mask), load_float(up + offsets, mask), LIMIT)
    tl.store(output + offsets, z * tl.sigmoid(ALPHA * z) * factor * tl.load(weights + pair), mask)


@triton.jit
def _activate_backward(
    gate: tl.tensor,  # [pairs, WIDTH]
    up: tl.tensor,  # [pairs, WIDTH]
    weights: tl.tensor,  # [pairs]
    grad_output: tl.tensor,  # [pairs, WIDTH]
    grad_gate: tl.tensor,  # out: [pairs, WIDTH]
    grad_up: tl.tensor,  # out: [pairs, WIDTH]
    grad_weights: tl.tensor,  # out: [pairs]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,  # or None
) -> None:
    pair = tl.program_id(0).to(tl.int64)
    offsets = pair * WIDTH + tl.arange(0, BLOCK)
    mask = tl.arange(0, BLOCK) < WIDTH
    raw_gate = load_float(gate + offsets, mask)
    raw_up = load_float(up + offsets, mask)
    z, factor = _clamp(raw_gate, raw_up, LIMIT)
    sigmoid = tl.sigmoid(ALPHA * z)
    upstream = load_float(grad_output + offsets, mask)
    tl.store(grad_weights + pair, tl.sum(upstream * z * sigmoid * factor))

    upstream *= tl.load(weights + pair)
    by_gate = upstream * factor * sigmoid * (1 + ALPHA * z * (1 - sigmoid))
    by_up = upstream * z * sigmoid
    if LIMIT is not None:
        by_gate = tl.where(raw_gate > LIMIT, 0.0, by_gate)
        by_up = tl.where(tl.abs(raw_up) > LIMIT, 0.0, by_up)
    tl.store(grad_gate + offsets, by_gate, mask)
    tl.store(grad_up + offsets, by_up, mask)
