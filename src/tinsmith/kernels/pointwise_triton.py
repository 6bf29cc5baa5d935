"""Fused norms, rotations and activations: float32 inside, one trip through memory, and one program for each token."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from tinsmith.kernels.early_launch import await_inputs, early_launch, launch_next

LOG2_E = tl.constexpr(math.log2(math.e))
"""`tl.exp2` of a product with this takes fewer instructions than `tl.exp`."""
SWIGLU_BLOCK = 1024
HEAD_BLOCK = 16


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The values in float32, with zeros where the mask is false."""
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def inverse_rms(squares: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(squares, -1, keep_dims=True) / WIDTH + EPS)


class AddNorm(torch.autograd.Function):
    """`add_norm` on a GPU, for a frozen weight."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, offset: float = 0.0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        x = x.contiguous()
        residual = residual.contiguous()
        normed = torch.empty_like(x)
        total = torch.empty_like(x)
        next_power_of_two = 1 << (len(weight) - 1).bit_length()
        ctx.settings = dict(EPS=eps, OFFSET=offset, WIDTH=len(weight), BLOCK=next_power_of_two)
        _add_norm[(len(x),)](x, residual, weight, normed, total, **ctx.settings, **early_launch(x.device))
        ctx.save_for_backward(total, weight)
        return normed, total

    @staticmethod
    def backward(ctx: Any, grad_normed: torch.Tensor, grad_total: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        grad = torch.empty_like(total)
        grad_normed = grad_normed.contiguous()
        grad_total = grad_total.contiguous()
        settings = ctx.settings | early_launch(grad.device)
        _add_norm_backward[(len(grad),)](grad_normed, grad_total, total, weight, grad, **settings)
        return grad, grad, None, None, None


@triton.jit
def _add_norm(
    x: tl.tensor,  # [tokens, WIDTH]
    residual: tl.tensor,  # [tokens, WIDTH]
    weight: tl.tensor,  # [WIDTH]
    normed: tl.tensor,  # out: [tokens, WIDTH]
    total: tl.tensor,  # out: [tokens, WIDTH]
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    launch_next()
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    mask = columns < WIDTH
    gain = load_float(weight + columns, mask) + OFFSET
    await_inputs()
    value = load_float(x + offsets, mask) + load_float(residual + offsets, mask)
    tl.store(total + offsets, value, mask)
    tl.store(normed + offsets, value * inverse_rms(value * value, WIDTH, EPS) * gain, mask)


@triton.jit
def _add_norm_backward(
    grad_normed: tl.tensor,  # [tokens, WIDTH]
    grad_total: tl.tensor,  # [tokens, WIDTH]
    total: tl.tensor,  # [tokens, WIDTH]
    weight: tl.tensor,  # [WIDTH]
    grad: tl.tensor,  # out: [tokens, WIDTH]
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    mask = columns < WIDTH
    value = load_float(total + offsets, mask)
    grad_residual = load_float(grad_total + offsets, mask)
    grad_unit = load_float(grad_normed + offsets, mask) * (load_float(weight + columns, mask) + OFFSET)
    scale = inverse_rms(value * value, WIDTH, EPS)
    unit = value * scale
    tl.store(grad + offsets, grad_residual + scale * (grad_unit - unit * tl.sum(grad_unit * unit) / WIDTH), mask)


class SplitRotate(torch.autograd.Function):
    """`split_rotate` on a GPU, for frozen norm weights. The values stay a view of `qkv`."""

    @staticmethod
    def forward(
        ctx: Any, qkv: torch.Tensor, kv_heads: int, rotation: torch.Tensor, norms: tuple[torch.Tensor, ...], eps: float
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        qkv = qkv.contiguous()
        tokens = len(qkv)
        dim = rotation.shape[1]
        heads = qkv.shape[1] // dim - 2 * kv_heads
        q = qkv.new_empty(tokens, heads, dim)
        k = qkv.new_empty(tokens, kv_heads, dim)
        ctx.settings = dict(EPS=eps, HEADS=heads, KV_HEADS=kv_heads, DIM=dim, NORM=bool(norms), BLOCK=HEAD_BLOCK)
        ctx.grid = (tokens, -(-(heads + kv_heads) // HEAD_BLOCK))
        if not norms:
            unread = qkv.new_empty(1)
            norms = (unread, unread)
        ctx.norms = norms
        _split_rotate[ctx.grid](qkv, rotation, *norms, q, k, **ctx.settings, **early_launch(qkv.device))
        ctx.save_for_backward(qkv, rotation)
        v = qkv.view(tokens, -1, dim)[:, -kv_heads:]
        return q, k, v

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        qkv, rotation = ctx.saved_tensors
        grad = torch.empty_like(qkv)
        grad_q, grad_k, grad_v = (part.contiguous() for part in grads)
        _split_rotate_backward[ctx.grid](qkv, rotation, *ctx.norms, grad_q, grad_k, grad_v, grad, **ctx.settings)
        return grad, None, None, None, None


@triton.jit
def _split_rotate(
    qkv: tl.tensor,  # [tokens, HEADS + 2 * KV_HEADS, DIM]
    rotation: tl.tensor,  # [tokens, DIM]
    q_norm: tl.tensor,  # [DIM]
    k_norm: tl.tensor,  # [DIM]
    q: tl.tensor,  # out: [tokens, HEADS, DIM]
    k: tl.tensor,  # out: [tokens, KV_HEADS, DIM]
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    NORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """BLOCK of one token's query and key heads. `first` and `second` are the halves of each head."""
    await_inputs()
    HALF: tl.constexpr = DIM // 2
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    channels = tl.arange(0, HALF)[None, :]
    mask = heads < HEADS + KV_HEADS
    is_query = heads < HEADS
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM + channels
    first = load_float(source, mask)
    second = load_float(source + HALF, mask)
    cos = tl.load(rotation + token * DIM + channels)
    sin = tl.load(rotation + token * DIM + HALF + channels)
    if NORM:
        scale = inverse_rms(first * first + second * second, DIM, EPS)
        first *= scale * norm_weights(is_query, q_norm, k_norm, channels)
        second *= scale * norm_weights(is_query, q_norm, k_norm, channels + HALF)
    q_row = q + token * HEADS * DIM
    k_row = k + (token * KV_HEADS - HEADS) * DIM  # Key heads are numbered from HEADS on.
    offsets = heads * DIM + channels
    is_key = mask & (heads >= HEADS)
    rotated_first = first * cos - second * sin
    rotated_second = second * cos + first * sin
    tl.store(q_row + offsets, rotated_first, is_query)
    tl.store(q_row + offsets + HALF, rotated_second, is_query)
    tl.store(k_row + offsets, rotated_first, is_key)
    tl.store(k_row + offsets + HALF, rotated_second, is_key)


@triton.jit
def norm_weights(is_query: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """Each head's weights in float32. It chooses between values, as AMD's compiler cannot between pointers."""
    return tl.where(is_query, tl.load(q_norm + channels), tl.load(k_norm + channels)).to(tl.float32)


@triton.jit
def _load_either(is_query: tl.tensor, q_pointers: tl.tensor, is_key: tl.tensor, k_pointers: tl.tensor) -> tl.tensor:
    return load_float(q_pointers, is_query) + load_float(k_pointers, is_key)


@triton.jit
def rotate_backward(first: tl.tensor, second: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From the gradients of some heads' halves after the rotation to those before it."""
    return first * cos + second * sin, second * cos - first * sin


@triton.jit
def head_norm_backward(
    first: tl.tensor, second: tl.tensor, inputs: tl.tensor, mask: tl.tensor, eps: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The same for the division by their root mean square. `inputs` points to their first halves before it."""
    HALF: tl.constexpr = first.shape[1]
    x_first = load_float(inputs, mask)
    x_second = load_float(inputs + HALF, mask)
    scale = inverse_rms(x_first * x_first + x_second * x_second, 2 * HALF, eps)
    projection = tl.sum(first * x_first + second * x_second, 1, keep_dims=True) * scale * scale / (2 * HALF)
    return scale * (first - x_first * projection), scale * (second - x_second * projection)


@triton.jit
def _split_rotate_backward(
    qkv: tl.tensor,  # [tokens, HEADS + 2 * KV_HEADS, DIM]
    rotation: tl.tensor,  # [tokens, DIM]
    q_norm: tl.tensor,  # [DIM]
    k_norm: tl.tensor,  # [DIM]
    grad_q: tl.tensor,  # [tokens, HEADS, DIM]
    grad_k: tl.tensor,  # [tokens, KV_HEADS, DIM]
    grad_v: tl.tensor,  # [tokens, KV_HEADS, DIM]
    grad: tl.tensor,  # out: [tokens, HEADS + 2 * KV_HEADS, DIM]
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    NORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The program that has a key head also copies the gradient of its value head."""
    HALF: tl.constexpr = DIM // 2
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    channels = tl.arange(0, HALF)[None, :]
    mask = heads < HEADS + KV_HEADS
    is_query = heads < HEADS
    is_key = mask & (heads >= HEADS)
    offsets = (token * (HEADS + 2 * KV_HEADS) + heads) * DIM + channels
    q_offsets = (token * HEADS + heads) * DIM + channels
    k_offsets = (token * KV_HEADS + heads - HEADS) * DIM + channels
    rotated_first = _load_either(is_query, grad_q + q_offsets, is_key, grad_k + k_offsets)
    rotated_second = _load_either(is_query, grad_q + q_offsets + HALF, is_key, grad_k + k_offsets + HALF)
    cos = tl.load(rotation + token * DIM + channels)
    sin = tl.load(rotation + token * DIM + HALF + channels)
    first, second = rotate_backward(rotated_first, rotated_second, cos, sin)
    if NORM:
        first *= norm_weights(is_query, q_norm, k_norm, channels)
        second *= norm_weights(is_query, q_norm, k_norm, channels + HALF)
        first, second = head_norm_backward(first, second, qkv + offsets, mask, EPS)
    tl.store(grad + offsets, first, mask)
    tl.store(grad + offsets + HALF, second, mask)
    tl.store(grad + offsets + KV_HEADS * DIM, tl.load(grad_v + k_offsets, is_key), is_key)
    tl.store(grad + offsets + KV_HEADS * DIM + HALF, tl.load(grad_v + k_offsets + HALF, is_key), is_key)


class SwiGlu(torch.autograd.Function):
    """`swiglu` on a GPU."""

    @staticmethod
    def forward(ctx: Any, gate_up: torch.Tensor) -> torch.Tensor:
        gate_up = gate_up.contiguous()
        width = gate_up.shape[1] // 2
        output = gate_up.new_empty(len(gate_up), width)
        ctx.grid = (len(gate_up) * -(-width // SWIGLU_BLOCK),)
        _swiglu[ctx.grid](gate_up, output, width, SWIGLU_BLOCK, **early_launch(output.device))
        ctx.save_for_backward(gate_up)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> torch.Tensor:
        (gate_up,) = ctx.saved_tensors
        grad = torch.empty_like(gate_up)
        _swiglu_backward[ctx.grid](gate_up, grad_output.contiguous(), grad, grad_output.shape[1], SWIGLU_BLOCK)
        return grad


@triton.jit
def _swiglu_offsets(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's offsets in the gate and in the output, and the mask of those that exist."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    return row * 2 * WIDTH + columns, row * WIDTH + columns, columns < WIDTH


@triton.jit
def _swiglu(
    gate_up: tl.tensor,  # [tokens, 2 * WIDTH]
    output: tl.tensor,  # out: [tokens, WIDTH]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    launch_next()
    await_inputs()
    gate_offsets, output_offsets, mask = _swiglu_offsets(WIDTH, BLOCK)
    gate = load_float(gate_up + gate_offsets, mask)
    up = load_float(gate_up + gate_offsets + WIDTH, mask)
    tl.store(output + output_offsets, gate * tl.sigmoid(gate) * up, mask)


@triton.jit
def _swiglu_backward(
    gate_up: tl.tensor,  # [tokens, 2 * WIDTH]
    grad_output: tl.tensor,  # [tokens, WIDTH]
    grad: tl.tensor,  # out: [tokens, 2 * WIDTH]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    gate_offsets, output_offsets, mask = _swiglu_offsets(WIDTH, BLOCK)
    gate = load_float(gate_up + gate_offsets, mask)
    up = load_float(gate_up + gate_offsets + WIDTH, mask)
    upstream = load_float(grad_output + output_offsets, mask)
    sigmoid = tl.sigmoid(gate)
    tl.store(grad + gate_offsets, upstream * up * sigmoid * (1 + gate * (1 - sigmoid)), mask)
    tl.store(grad + gate_offsets + WIDTH, upstream * gate * sigmoid, mask)
