"""Fused norms, rotations and activations: float32 inside, one trip through memory, and one program for each token."""

from typing import Any

import torch
import triton
import triton.language as tl

SWIGLU_BLOCK = 1024
HEAD_BLOCK = 16


class AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        x, residual = x.contiguous(), residual.contiguous()
        normed, total = torch.empty_like(x), torch.empty_like(x)
        ctx.settings = dict(EPS=eps, WIDTH=len(weight), BLOCK=1 << (len(weight) - 1).bit_length())
        _add_norm[(len(x),)](x, residual, weight, normed, total, **ctx.settings)
        ctx.save_for_backward(total, weight)
        return normed, total

    @staticmethod
    def backward(ctx: Any, grad_normed: torch.Tensor, grad_total: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        grad = torch.empty_like(total)
        _add_norm_backward[(len(grad),)](
            grad_normed.contiguous(), grad_total.contiguous(), total, weight, grad, **ctx.settings
        )
        return grad, grad, None, None


@triton.jit
def _inverse_rms(squares: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(squares, -1, keep_dims=True) / WIDTH + EPS)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _add_norm(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, normed: tl.tensor, total: tl.tensor,
    EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    value = _load(x + cells, inside) + _load(residual + cells, inside)
    tl.store(total + cells, value, inside)
    tl.store(normed + cells, value * _inverse_rms(value * value, WIDTH, EPS) * _load(weight + columns, inside), inside)


@triton.jit
def _add_norm_backward(
    grad_normed: tl.tensor, grad_total: tl.tensor, total: tl.tensor, weight: tl.tensor, grad: tl.tensor,
    EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    value, passed = _load(total + cells, inside), _load(grad_total + cells, inside)
    grad_unit = _load(grad_normed + cells, inside) * _load(weight + columns, inside)
    scale = _inverse_rms(value * value, WIDTH, EPS)
    unit = value * scale
    tl.store(grad + cells, passed + scale * (grad_unit - unit * tl.sum(grad_unit * unit) / WIDTH), inside)


class SplitRotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: torch.Tensor, kv_heads: int, rotation: torch.Tensor, norms: tuple[torch.Tensor, ...], eps: float
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        qkv, dim = qkv.contiguous(), rotation.shape[1]
        heads = qkv.shape[1] // dim - 2 * kv_heads
        q, k = qkv.new_empty(len(qkv), heads, dim), qkv.new_empty(len(qkv), kv_heads, dim)
        ctx.settings = dict(EPS=eps, HEADS=heads, KV_HEADS=kv_heads, DIM=dim, NORM=bool(norms), BLOCK=HEAD_BLOCK)
        ctx.grid = len(qkv), -(-(heads + kv_heads) // HEAD_BLOCK)
        ctx.norms = norms or (qkv.new_empty(1),) * 2
        _split_rotate[ctx.grid](qkv, rotation, *ctx.norms, q, k, **ctx.settings)
        ctx.save_for_backward(qkv, rotation)
        return q, k, qkv.view(len(qkv), -1, dim)[:, -kv_heads:]

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        qkv, rotation = ctx.saved_tensors
        grad = torch.empty_like(qkv)
        parts = [part.contiguous() for part in grads]
        _split_rotate_backward[ctx.grid](qkv, rotation, *ctx.norms, *parts, grad, **ctx.settings)
        return grad, None, None, None, None


@triton.jit
def _pick(is_query: tl.tensor, query_cells: tl.tensor, is_key: tl.tensor, key_cells: tl.tensor) -> tl.tensor:
    return _load(query_cells, is_query) + _load(key_cells, is_key)


@triton.jit
def _split_rotate(
    qkv: tl.tensor, rotation: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, q: tl.tensor, k: tl.tensor,
    EPS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, NORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    HALF: tl.constexpr = DIM // 2
    token, heads = tl.program_id(0).to(tl.int64), (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    channels = tl.arange(0, HALF)[None, :]
    inside, is_query = heads < HEADS + KV_HEADS, heads < HEADS
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM + channels
    first, second = _load(source, inside), _load(source + HALF, inside)
    cos, sin = tl.load(rotation + token * DIM + channels), tl.load(rotation + token * DIM + HALF + channels)
    if NORM:
        scale = _inverse_rms(first * first + second * second, DIM, EPS)
        weight = tl.where(is_query, q_norm + channels, k_norm + channels)
        first *= scale * _load(weight, inside)
        second *= scale * _load(weight + HALF, inside)
    target = tl.where(is_query, q + token * HEADS * DIM, k + (token * KV_HEADS - HEADS) * DIM) + heads * DIM + channels
    tl.store(target, first * cos - second * sin, inside)
    tl.store(target + HALF, second * cos + first * sin, inside)


@triton.jit
def _split_rotate_backward(
    qkv: tl.tensor, rotation: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor,
    grad_q: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor, grad: tl.tensor,
    EPS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, NORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The program that has a key head also copies the gradient of its value head."""
    HALF: tl.constexpr = DIM // 2
    token, heads = tl.program_id(0).to(tl.int64), (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    channels = tl.arange(0, HALF)[None, :]
    inside, is_query = heads < HEADS + KV_HEADS, heads < HEADS
    is_key = inside & (heads >= HEADS)
    cells = (token * (HEADS + 2 * KV_HEADS) + heads) * DIM + channels
    q_cells, k_cells = (token * HEADS + heads) * DIM + channels, (token * KV_HEADS + heads - HEADS) * DIM + channels
    rotated_first = _pick(is_query, grad_q + q_cells, is_key, grad_k + k_cells)
    rotated_second = _pick(is_query, grad_q + q_cells + HALF, is_key, grad_k + k_cells + HALF)
    cos, sin = tl.load(rotation + token * DIM + channels), tl.load(rotation + token * DIM + HALF + channels)
    first, second = rotated_first * cos + rotated_second * sin, rotated_second * cos - rotated_first * sin
    if NORM:
        weight = tl.where(is_query, q_norm + channels, k_norm + channels)
        first *= _load(weight, inside)
        second *= _load(weight + HALF, inside)
        x_first, x_second = _load(qkv + cells, inside), _load(qkv + cells + HALF, inside)
        scale = _inverse_rms(x_first * x_first + x_second * x_second, DIM, EPS)
        along = tl.sum(first * x_first + second * x_second, 1, keep_dims=True) * scale * scale / DIM
        first, second = scale * (first - x_first * along), scale * (second - x_second * along)
    tl.store(grad + cells, first, inside)
    tl.store(grad + cells + HALF, second, inside)
    tl.store(grad + cells + KV_HEADS * DIM, tl.load(grad_v + k_cells, is_key), is_key)
    tl.store(grad + cells + KV_HEADS * DIM + HALF, tl.load(grad_v + k_cells + HALF, is_key), is_key)


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: torch.Tensor) -> torch.Tensor:
        gate_up, width = gate_up.contiguous(), gate_up.shape[1] // 2
        output = gate_up.new_empty(len(gate_up), width)
        ctx.grid = (len(gate_up) * -(-width // SWIGLU_BLOCK),)
        _swiglu[ctx.grid](gate_up, output, width, SWIGLU_BLOCK)
        ctx.save_for_backward(gate_up)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> torch.Tensor:
        (gate_up,) = ctx.saved_tensors
        grad = torch.empty_like(gate_up)
        _swiglu_backward[ctx.grid](gate_up, grad_output.contiguous(), grad, grad_output.shape[1], SWIGLU_BLOCK)
        return grad


@triton.jit
def _swiglu_cells(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's cells in the gate and in the output, and which of them exist."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row, columns = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    return row * 2 * WIDTH + columns, row * WIDTH + columns, columns < WIDTH


@triton.jit
def _swiglu(gate_up: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    gates, outputs, inside = _swiglu_cells(WIDTH, BLOCK)
    gate, up = _load(gate_up + gates, inside), _load(gate_up + gates + WIDTH, inside)
    tl.store(output + outputs, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _swiglu_backward(
    gate_up: tl.tensor, grad_output: tl.tensor, grad: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    gates, outputs, inside = _swiglu_cells(WIDTH, BLOCK)
    gate, up = _load(gate_up + gates, inside), _load(gate_up + gates + WIDTH, inside)
    passed, sigmoid = _load(grad_output + outputs, inside), tl.sigmoid(gate)
    tl.store(grad + gates, passed * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
    tl.store(grad + gates + WIDTH, passed * gate * sigmoid, inside)
