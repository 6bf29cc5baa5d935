"""Attention sinks: one more logit in each head's softmax, which takes weight from the keys and has no value."""

import math

import torch
import torch.nn.functional as F


def masked_attention(
    q: torch.Tensor,  # [sequences, heads, queries, head_dim]
    k: torch.Tensor,  # [sequences, kv_heads, keys, head_dim]
    v: torch.Tensor,  # [sequences, kv_heads, keys, head_dim]
    mask: torch.Tensor,  # [..., queries, keys]: true where a key is visible, or a number to add to its score
    sinks: torch.Tensor | None,  # [heads]
) -> torch.Tensor:
    """Attention in plain torch. A sink is a further key and value of zeros, with its logit in the mask."""
    if sinks is not None:
        if mask.dtype == torch.bool:
            mask = q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
        rows = (*mask.shape[:-3], *q.shape[1:3])
        mask = torch.cat([mask.expand(*rows, -1), sinks[:, None, None].expand(*rows, 1)], dim=-1)
        k = F.pad(k, (0, 0, 0, 1))
        v = F.pad(v, (0, 0, 0, 1))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)


def add_sinks(
    output: torch.Tensor,  # [tokens, heads, head_dim]
    lse: torch.Tensor,  # [heads, tokens]: each row's log-sum-exp of its scores, in base 2
    sinks: torch.Tensor,  # [heads]
) -> None:
    """Turn a flash kernel's results into those with sinks, in place. Its backward pass then needs no change."""
    total = torch.logaddexp2(lse, _in_base_2(sinks))
    output.mul_(torch.exp2(lse - total).T[:, :, None])
    lse.copy_(total)


def sink_gradients(
    lse: torch.Tensor,  # [heads, tokens], as `add_sinks` left it
    deltas: torch.Tensor,  # [heads, tokens]: the dot product of each output with its gradient
    sinks: torch.Tensor,  # [heads]
) -> torch.Tensor:
    weights = torch.exp2(_in_base_2(sinks) - lse)
    return -(weights * deltas).sum(dim=1).to(sinks.dtype)


def _in_base_2(sinks: torch.Tensor) -> torch.Tensor:
    return sinks.float()[:, None] * math.log2(math.e)
