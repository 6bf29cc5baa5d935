"""Causal attention over sequences packed end to end, with grouped key and value heads."""

import numpy as np
import torch
import torch.nn.functional as F

from tinsmith.batching.packed import positions_in
from tinsmith.kernels import refill, upload, uses_triton

BLOCK = 128
"""Tokens for one entry of the Triton kernels' table."""
HEAD_DIMS = (16, 32, 64, 128)
"""What the Triton kernels take."""


class Packing:
    """Where the sequences of a batch lie, worked out once for all layers."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        if uses_triton(device):
            self.blocks = upload(_blocks(lengths), device)
        else:
            groups, order = _groups(lengths)
            self.groups, self.order = [upload(rows, device) for rows in groups], upload(order, device)


class FixedPacking(Packing):
    """A packing for CUDA graphs: its table keeps its address and size, and `update` refills it."""

    def __init__(self, rows: int, max_sequences: int, device: torch.device) -> None:
        self.blocks = torch.zeros(rows // BLOCK + max_sequences, 3, dtype=torch.int32, device=device)

    def update(self, lengths: np.ndarray) -> None:
        refill(self.blocks, _blocks(lengths))


def _blocks(lengths: np.ndarray) -> np.ndarray:
    """For each block: its sequence's first row and length, and its index there. The costliest come first."""
    counts = -(-lengths // BLOCK)
    table = np.stack([(np.cumsum(lengths) - lengths).repeat(counts), lengths.repeat(counts), positions_in(counts)], 1)
    return table[np.argsort(-table[:, 2], kind="stable")].astype(np.int32)


def _groups(lengths: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Sequences of like length as [sequences, width] row numbers, and where each row then lies among all of those.

    A shorter sequence repeats its own last row, which causality hides and which is never another tenant's.
    """
    starts, kinds = np.cumsum(lengths) - lengths, np.ceil(2 * np.log2(lengths))
    groups, order, done = [], np.empty(lengths.sum(), np.int64), 0
    for kind in np.unique(kinds):
        first, length = starts[kinds == kind, None], lengths[kinds == kind, None]
        steps = np.arange(length.max())
        groups.append(first + np.minimum(steps, length - 1))
        order[groups[-1][steps < length]] = done + np.flatnonzero(steps < length)
        done += groups[-1].size
    return groups, order


def packed_attention(
    q: torch.Tensor,  # [tokens, heads, head_dim]
    k: torch.Tensor,  # [tokens, kv_heads, head_dim]
    v: torch.Tensor,  # [tokens, kv_heads, head_dim]
    packing: Packing,
    window: int | None = None,
) -> torch.Tensor:
    """Causal attention within each sequence, shaped like `q`.

    With a sliding `window`, a token attends to that many tokens, itself included.
    """
    if uses_triton(q.device):
        from tinsmith.kernels.attention_triton import Attention

        return Attention.apply(q, k, v, packing.blocks, window)
    outputs = []
    for rows in packing.groups:
        batch = [x.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2) for x in (q, k, v)]
        if window is None or window >= rows.shape[1]:
            output = F.scaled_dot_product_attention(batch[0], batch[1], batch[2], is_causal=True, enable_gqa=True)
        else:
            output = _windowed_attention(batch[0], batch[1], batch[2], window)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, packing.order)


def _windowed_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, window: int) -> torch.Tensor:
    """Attend one block of queries at a time, so that no mask is quadratic in the length.

    The tensors are [sequences, heads, length, head_dim].
    """
    positions = torch.arange(q.shape[2], device=q.device)
    outputs = []
    for first in range(0, len(positions), BLOCK):
        queries = slice(first, first + BLOCK)
        keys = slice(max(first - window + 1, 0), first + BLOCK)
        distance = positions[queries, None] - positions[None, keys]
        visible = (distance >= 0) & (distance < window)
        output = F.scaled_dot_product_attention(
            q[:, :, queries], k[:, :, keys], v[:, :, keys], attn_mask=visible, enable_gqa=True
        )
        outputs.append(output)
    return torch.cat(outputs, dim=2)
