"""The work between the matrix products. The fused kernels take frozen norm weights; trained ones use the reference."""

import torch
import torch.nn.functional as F

from tinsmith.kernels import uses_triton


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float = 0.0) -> torch.Tensor:
    """Scales by `offset + weight`. That sum is made in float32, as bfloat16 would round a small weight away."""
    if not offset:
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    return F.rms_norm(x.float(), x.shape[-1:], weight.float() + offset, eps).to(x.dtype)


def add_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, offset: float = 0.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """The RMS norm of `x + residual`, and that sum."""
    if uses_triton(x.device) and not weight.requires_grad:
        from tinsmith.kernels.pointwise_triton import AddNorm

        return AddNorm.apply(x, residual, weight, eps, offset)
    total = x + residual
    return rms_norm(total, weight, eps, offset), total


def split_rotate(
    qkv: torch.Tensor,  # [tokens, (heads + 2 * kv_heads) * head_dim]
    kv_heads: int,
    rotation: torch.Tensor,  # float32 [tokens, head_dim]: each token's cosines, then its sines
    norms: tuple[torch.Tensor, ...],  # the query norm's and the key norm's weight [head_dim], or neither
    eps: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Queries, keys and values as [tokens, heads, head_dim]. Queries and keys are normalised, then rotated."""
    if uses_triton(qkv.device) and not any(weight.requires_grad for weight in norms):
        from tinsmith.kernels.pointwise_triton import SplitRotate

        return SplitRotate.apply(qkv, kv_heads, rotation, norms, eps)
    heads = qkv.unflatten(1, (-1, rotation.shape[1]))
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if norms:
        q_norm, k_norm = norms
        q = rms_norm(q, q_norm, eps)
        k = rms_norm(k, k_norm, eps)
    return _rotate(q, rotation), _rotate(k, rotation), v


def split_rotate_gated(
    qkv: torch.Tensor,  # [tokens, (2 * heads + 2 * kv_heads) * head_dim]: each query is followed by its gate
    kv_heads: int,
    rotation: torch.Tensor,  # float32 [tokens, rotary_dim]
    norms: tuple[torch.Tensor, torch.Tensor],  # the query norm's and the key norm's weight [head_dim]
    eps: float,
    offset: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """`split_rotate` for gated attention: queries, keys, values and gates. Only `rotary_dim` channels are rotated."""
    if uses_triton(qkv.device) and not any(weight.requires_grad for weight in norms):
        from tinsmith.kernels.gated_triton import SplitRotateGated

        return SplitRotateGated.apply(qkv, kv_heads, rotation, norms, eps, offset)
    q_norm, k_norm = norms
    heads = qkv.unflatten(1, (-1, len(q_norm)))
    queries_and_gates, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    q, gate = queries_and_gates.unflatten(1, (-1, 2)).unbind(2)
    q = rms_norm(q, q_norm, eps, offset)
    k = rms_norm(k, k_norm, eps, offset)
    return _rotate(q, rotation), _rotate(k, rotation), v, gate


def _rotate(x: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    cos, sin = rotation[:, None].to(x.dtype).chunk(2, dim=2)
    pairs = cos.shape[2]
    first, second, unrotated = x.split([pairs, pairs, x.shape[2] - 2 * pairs], dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, unrotated], dim=2)


def sigmoid_gate(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """`gate` is shaped like `x`, or has one number for each token."""
    if uses_triton(x.device):
        from tinsmith.kernels.gated_triton import SigmoidGate

        return SigmoidGate.apply(x, gate.expand_as(x))
    return x * gate.sigmoid()


def gated_norm(
    x: torch.Tensor,  # [tokens, heads, dim]
    gate: torch.Tensor,  # [tokens, heads * dim]
    weight: torch.Tensor,  # [dim]
    eps: float,
) -> torch.Tensor:
    """Each head's RMS norm, times the SiLU of its gate. It is shaped like `gate`."""
    if uses_triton(x.device) and not weight.requires_grad:
        from tinsmith.kernels.gated_triton import GatedNorm

        return GatedNorm.apply(x, gate, weight, eps)
    return rms_norm(x, weight, eps).flatten(1) * F.silu(gate)


def delta_rates(
    rates: torch.Tensor,  # [tokens, 2 * heads]: the outputs of `in_proj_a`, then those of `in_proj_b`
    a_log: torch.Tensor,  # [heads]
    dt_bias: torch.Tensor,  # [heads]
) -> tuple[torch.Tensor, torch.Tensor]:
    """A delta net's `log_decay` and `beta`, in float32."""
    if uses_triton(rates.device) and not a_log.requires_grad:
        from tinsmith.kernels.gated_triton import DeltaRates

        return DeltaRates.apply(rates, a_log, dt_bias)
    a, b = rates.float().chunk(2, dim=1)
    return -a_log.float().exp() * F.softplus(a + dt_bias), b.sigmoid()


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`, where each row of `gate_up` holds its gate and then its up projection."""
    if uses_triton(gate_up.device):
        from tinsmith.kernels.pointwise_triton import SwiGlu

        return SwiGlu.apply(gate_up)
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate) * up
