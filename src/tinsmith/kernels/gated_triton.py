"""The fused steps around a gated mixer's core: its rotation, gate, norm and rates. Norm weights are frozen."""

from typing import Any

import torch
import triton
import triton.language as tl

from tinsmith.kernels.early_launch import await_inputs, early_launch
from tinsmith.kernels.pointwise_triton import inverse_rms, load_float, norm_weights

ROTATE_HEADS = 4
NORM_HEADS = 16
"""How many heads one program takes."""
GATE_BLOCK = 1024
SOFTPLUS_THRESHOLD = tl.constexpr(20.0)
"""Above it, torch's softplus is its input."""


class SplitRotateGated(torch.autograd.Function):
    """`split_rotate_gated` on a GPU. The values and the gates stay views of `qkv`."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: torch.Tensor,
        kv_heads: int,
        rotation: torch.Tensor,
        norms: tuple[torch.Tensor, torch.Tensor],
        eps: float,
        offset: float,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        qkv = qkv.contiguous()
        tokens = len(qkv)
        dim = len(norms[0])
        heads = qkv.shape[1] // (2 * dim) - kv_heads
        q = qkv.new_empty(tokens, heads, dim)
        k = qkv.new_empty(tokens, kv_heads, dim)
        sizes = dict(HEADS=heads, KV_HEADS=kv_heads, DIM=dim, PAIRS=rotation.shape[1] // 2, BLOCK=ROTATE_HEADS)
        ctx.settings = dict(EPS=eps, OFFSET=offset, **sizes)
        ctx.grid = (tokens, triton.cdiv(heads + kv_heads, ROTATE_HEADS))
        ctx.norms = norms
        _rotate_gated[ctx.grid](qkv, rotation, *norms, q, k, **ctx.settings, **early_launch(qkv.device))
        ctx.save_for_backward(qkv, rotation)
        all_heads = qkv.view(tokens, -1, dim)
        return q, k, all_heads[:, -kv_heads:], all_heads[:, 1 : 2 * heads : 2]

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        qkv, rotation = ctx.saved_tensors
        grad = torch.empty_like(qkv)
        parts = (part.contiguous() for part in grads)
        _rotate_gated_backward[ctx.grid](qkv, rotation, *ctx.norms, *parts, grad, **ctx.settings)
        return grad, None, None, None, None, None


@triton.jit
def _turns(rotation: tl.tensor, channels: tl.tensor, PAIRS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each channel: its partner, and the factors on its own value and on the partner's."""
    is_first = channels < PAIRS
    is_rotated = channels < 2 * PAIRS
    partners = tl.where(is_first, channels + PAIRS, tl.where(is_rotated, channels - PAIRS, channels))
    pairs = tl.where(is_first, channels, partners)
    cos = tl.load(rotation + pairs, is_rotated, 1.0)
    sin = tl.load(rotation + PAIRS + pairs, is_rotated, 0.0)
    return partners, cos, tl.where(is_first, -sin, sin)


@triton.jit
def _rotate_gated(
    qkv: tl.tensor,  # [tokens, 2 * HEADS + 2 * KV_HEADS, DIM]
    rotation: tl.tensor,  # [tokens, 2 * PAIRS]
    q_norm: tl.tensor,  # [DIM]
    k_norm: tl.tensor,  # [DIM]
    q: tl.tensor,  # out: [tokens, HEADS, DIM]
    k: tl.tensor,  # out: [tokens, KV_HEADS, DIM]
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """BLOCK of one token's query and key heads. Key heads are numbered from HEADS on."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    channels = tl.arange(0, DIM)[None, :]
    mask = heads < HEADS + KV_HEADS
    is_query = heads < HEADS
    partners, own_factor, partner_factor = _turns(rotation + token * 2 * PAIRS, channels, PAIRS)
    source = qkv + (token * 2 * (HEADS + KV_HEADS) + heads + tl.minimum(heads, HEADS)) * DIM

    x = load_float(source + channels, mask)
    own = x * (norm_weights(is_query, q_norm, k_norm, channels) + OFFSET)
    partner = load_float(source + partners, mask) * (norm_weights(is_query, q_norm, k_norm, partners) + OFFSET)
    rotated = (own * own_factor + partner * partner_factor) * inverse_rms(x * x, DIM, EPS)
    tl.store(q + (token * HEADS + heads) * DIM + channels, rotated, is_query)
    tl.store(k + (token * KV_HEADS + heads - HEADS) * DIM + channels, rotated, mask & (heads >= HEADS))


@triton.jit
def _rotate_gated_backward(
    qkv: tl.tensor,  # [tokens, 2 * HEADS + 2 * KV_HEADS, DIM]
    rotation: tl.tensor,  # [tokens, 2 * PAIRS]
    q_norm: tl.tensor,  # [DIM]
    k_norm: tl.tensor,  # [DIM]
    grad_q: tl.tensor,  # [tokens, HEADS, DIM]
    grad_k: tl.tensor,  # [tokens, KV_HEADS, DIM]
    grad_v: tl.tensor,  # [tokens, KV_HEADS, DIM]
    grad_gate: tl.tensor,  # [tokens, HEADS, DIM]
    grad: tl.tensor,  # out: shaped like qkv
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The program that has a query also copies its gate's gradient, and that with a key its value's."""
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    channels = tl.arange(0, DIM)[None, :]
    mask = heads < HEADS + KV_HEADS
    is_query = heads < HEADS
    is_key = mask & (heads >= HEADS)
    partners, own_factor, partner_factor = _turns(rotation + token * 2 * PAIRS, channels, PAIRS)
    offsets = (token * 2 * (HEADS + KV_HEADS) + heads + tl.minimum(heads, HEADS)) * DIM + channels
    q_head = (token * HEADS + heads) * DIM
    k_head = (token * KV_HEADS + heads - HEADS) * DIM
    weight = norm_weights(is_query, q_norm, k_norm, channels)

    own = load_float(grad_q + q_head + channels, is_query) + load_float(grad_k + k_head + channels, is_key)
    partner = load_float(grad_q + q_head + partners, is_query) + load_float(grad_k + k_head + partners, is_key)
    grad_unit = (own * own_factor - partner * partner_factor) * (weight + OFFSET)
    x = load_float(qkv + offsets, mask)
    tl.store(grad + offsets, _norm_backward(x, grad_unit, DIM, EPS), mask)
    tl.store(grad + offsets + DIM, tl.load(grad_gate + q_head + channels, is_query), is_query)
    tl.store(grad + offsets + KV_HEADS * DIM, tl.load(grad_v + k_head + channels, is_key), is_key)


@triton.jit
def _norm_backward(x: tl.tensor, grad_unit: tl.tensor, DIM: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """The gradient of each row of `x`, given that of the row after it was normalised."""
    scale = inverse_rms(x * x, DIM, EPS)
    unit = x * scale
    return scale * (grad_unit - unit * tl.sum(grad_unit * unit, 1, keep_dims=True) / DIM)


class SigmoidGate(torch.autograd.Function):
    """`sigmoid_gate` on a GPU. The gate is read where it lies."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        output = torch.empty_like(x)
        _launch_gate(x, gate, None, output, None)
        ctx.save_for_backward(x, gate)
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, gate = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        grad_gate = torch.empty_like(x)
        _launch_gate(x, gate, grad.contiguous(), grad_x, grad_gate)
        return grad_x, grad_gate


def _launch_gate(x: torch.Tensor, gate: torch.Tensor, *others: torch.Tensor | None) -> None:
    by_head = gate if gate.ndim == 3 else gate[:, None]
    tokens, heads, dim = by_head.shape
    token_stride, head_stride, channel_stride = by_head.stride()
    sizes = dict(WIDTH=heads * dim, DIM=dim, HEAD_STRIDE=head_stride, CHANNEL_STRIDE=channel_stride, BLOCK=GATE_BLOCK)
    _sigmoid_gate[tokens, triton.cdiv(heads * dim, GATE_BLOCK)](
        x, gate, *others, token_stride, **sizes, **early_launch(x.device)
    )


@triton.jit
def _sigmoid_gate(
    x: tl.tensor,  # [tokens, WIDTH]
    gate: tl.tensor,  # [tokens, WIDTH // DIM, DIM], with these strides
    grad: tl.tensor,  # [tokens, WIDTH], or None in the forward pass
    output: tl.tensor,  # out: [tokens, WIDTH], which in the backward pass is the gradient of x
    grad_gate: tl.tensor,  # out: [tokens, WIDTH], or None
    token_stride: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    offsets = token * WIDTH + columns
    gate += token * token_stride + columns // DIM * HEAD_STRIDE + columns % DIM * CHANNEL_STRIDE
    sigmoid = tl.sigmoid(load_float(gate, mask))
    value = load_float(x + offsets, mask)
    if grad is None:
        tl.store(output + offsets, value * sigmoid, mask)
    else:
        upstream = load_float(grad + offsets, mask) * sigmoid
        tl.store(output + offsets, upstream, mask)
        tl.store(grad_gate + offsets, upstream * value * (1 - sigmoid), mask)


class GatedNorm(torch.autograd.Function):
    """`gated_norm` on a GPU."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        x = x.contiguous()
        gate = gate.contiguous()
        tokens, heads, dim = x.shape
        output = torch.empty_like(gate)
        ctx.heads = tokens * heads
        ctx.settings = dict(EPS=eps, DIM=dim, WIDTH=triton.next_power_of_2(dim), BLOCK=NORM_HEADS)
        ctx.grid = (triton.cdiv(ctx.heads, NORM_HEADS),)
        _gated_norm[ctx.grid](x, gate, weight, output, ctx.heads, **ctx.settings, **early_launch(x.device))
        ctx.save_for_backward(x, gate, weight)
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        grad_gate = torch.empty_like(gate)
        _gated_norm_backward[ctx.grid](x, gate, weight, grad.contiguous(), grad_x, grad_gate, ctx.heads, **ctx.settings)
        return grad_x, grad_gate, None, None


@triton.jit(do_not_specialize=["count"])
def _gated_norm(
    x: tl.tensor,  # [count, DIM]: the heads of all tokens
    gate: tl.tensor,  # [count, DIM]
    weight: tl.tensor,  # [DIM]
    output: tl.tensor,  # out: [count, DIM]
    count: tl.tensor,
    EPS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,  # DIM, rounded up to a power of two
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    heads = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    channels = tl.arange(0, WIDTH)[None, :]
    offsets = heads * DIM + channels
    mask = (heads < count) & (channels < DIM)
    value = load_float(x + offsets, mask)
    z = load_float(gate + offsets, mask)
    normed = value * inverse_rms(value * value, DIM, EPS) * load_float(weight + channels, channels < DIM)
    tl.store(output + offsets, normed * z * tl.sigmoid(z), mask)


@triton.jit(do_not_specialize=["count"])
def _gated_norm_backward(
    x: tl.tensor,  # [count, DIM]
    gate: tl.tensor,  # [count, DIM]
    weight: tl.tensor,  # [DIM]
    grad_output: tl.tensor,  # [count, DIM]
    grad_x: tl.tensor,  # out: [count, DIM]
    grad_gate: tl.tensor,  # out: [count, DIM]
    count: tl.tensor,
    EPS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    heads = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    channels = tl.arange(0, WIDTH)[None, :]
    offsets = heads * DIM + channels
    mask = (heads < count) & (channels < DIM)
    value = load_float(x + offsets, mask)
    z = load_float(gate + offsets, mask)
    sigmoid = tl.sigmoid(z)
    upstream = load_float(grad_output + offsets, mask) * load_float(weight + channels, channels < DIM)
    unit = value * inverse_rms(value * value, DIM, EPS)
    tl.store(grad_gate + offsets, upstream * unit * sigmoid * (1 + z * (1 - sigmoid)), mask)
    tl.store(grad_x + offsets, _norm_backward(value, upstream * z * sigmoid, DIM, EPS), mask)


class DeltaRates(torch.autograd.Function):
    """`delta_rates` on a GPU, for a frozen `a_log` and `dt_bias`."""

    @staticmethod
    def forward(
        ctx: Any, rates: torch.Tensor, a_log: torch.Tensor, dt_bias: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        heads = len(a_log)
        log_decay = rates.new_empty(len(rates), heads, dtype=torch.float32)
        beta = torch.empty_like(log_decay)
        block = triton.next_power_of_2(heads)
        _delta_rates[(len(rates),)](
            rates.contiguous(), a_log, dt_bias, log_decay, beta, heads, block, **early_launch(rates.device)
        )
        ctx.save_for_backward(rates, a_log, dt_bias, beta)
        return log_decay, beta

    @staticmethod
    def backward(ctx: Any, grad_decay: torch.Tensor, grad_beta: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rates, a_log, dt_bias, beta = ctx.saved_tensors
        a, _ = rates.float().chunk(2, dim=1)
        grad_a = grad_decay * -a_log.float().exp() * (a + dt_bias).sigmoid()
        grad_b = grad_beta * beta * (1 - beta)
        return torch.cat([grad_a, grad_b], dim=1).to(rates.dtype), None, None


@triton.jit
def _delta_rates(
    rates: tl.tensor,  # [tokens, 2 * HEADS]
    a_log: tl.tensor,  # [HEADS]
    dt_bias: tl.tensor,  # [HEADS]
    log_decay: tl.tensor,  # out: [tokens, HEADS]
    beta: tl.tensor,  # out: [tokens, HEADS]
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    token = tl.program_id(0)
    heads = tl.arange(0, BLOCK)
    mask = heads < HEADS
    a = load_float(rates + 2 * token * HEADS + heads, mask) + load_float(dt_bias + heads, mask)
    b = load_float(rates + (2 * token + 1) * HEADS + heads, mask)
    # log(1 + e), where 1 + e would round a small e away.
    e = tl.exp(tl.minimum(a, SOFTPLUS_THRESHOLD))
    softplus = tl.where(e < 1e-2, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))
    softplus = tl.where(a > SOFTPLUS_THRESHOLD, a, softplus)
    tl.store(log_decay + token * HEADS + heads, -tl.exp(load_float(a_log + heads, mask)) * softplus, mask)
    tl.store(beta + token * HEADS + heads, tl.sigmoid(b), mask)
