"""The work between the matrix products. The fused kernels take frozen norm weights; trained ones use the reference."""

import torch
import torch.nn.functional as F

from tinsmith.kernels import uses_triton


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def add_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The RMS norm of `x + residual`, and that sum."""
    if uses_triton(x.device) and not weight.requires_grad:
        from tinsmith.kernels.pointwise_triton import AddNorm

        return AddNorm.apply(x, residual, weight, eps)
    total = x + residual
    return _rms_norm(total, weight, eps), total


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
        q = _rms_norm(q, q_norm, eps)
        k = _rms_norm(k, k_norm, eps)
    cos, sin = rotation[:, None].to(qkv.dtype).chunk(2, dim=2)

    def rotate(x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)

    return rotate(q), rotate(k), v


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`, where each row of `gate_up` holds its gate and then its up projection."""
    if uses_triton(gate_up.device):
        from tinsmith.kernels.pointwise_triton import SwiGlu

        return SwiGlu.apply(gate_up)
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate) * up
