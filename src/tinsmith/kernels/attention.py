"""Causal attention over sequences packed end to end, with grouped key and value heads."""

from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
import torch.nn.functional as F

from tinsmith.batching.forest import Forest
from tinsmith.batching.packed import PackedBatch
from tinsmith.kernels import exact, refill, upload, uses_triton
from tinsmith.kernels.attention_blocks import BLOCK, block_table
from tinsmith.kernels.grouping import group_by_length
from tinsmith.kernels.sinks import masked_attention
from tinsmith.kernels.tree_attention import TreePacking, tree_attention

if TYPE_CHECKING:
    from tinsmith.kernels.attention_gradients_triton import Rotating

HEAD_DIMS = (16, 32, 64, 128, 256)
"""The head sizes that the Triton kernels take."""


class Attend(Protocol):
    """Attention as a decoder calls it: the trainer's within a packed batch, or the sampler's over its KV cache.

    Either applies the block's window. The result is shaped like `q`.
    """

    def __call__(
        self,
        index: int,  # the block's, in `arch.attentions`
        q: torch.Tensor,  # [tokens, heads, head_dim]
        k: torch.Tensor,  # [tokens, kv_heads, head_dim]
        v: torch.Tensor,  # [tokens, kv_heads, head_dim], perhaps strided
        sinks: torch.Tensor | None = None,  # [heads]
        /,
    ) -> torch.Tensor: ...


class Packing:
    """Where the sequences of a packed batch lie, as the device's attention needs it. All layers share one."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        if uses_triton(device):
            self.blocks = upload(block_table(lengths), device)
        else:
            groups, order = group_by_length(lengths)
            self.groups = [upload(rows, device) for rows in groups]
            self.order = upload(order, device)


class FixedPacking(Packing):
    """A packing for CUDA graphs: its table keeps its address and size, and `update` refills it."""

    def __init__(self, rows: int, max_sequences: int, device: torch.device) -> None:
        self.blocks = torch.zeros(rows // BLOCK + max_sequences, 3, dtype=torch.int32, device=device)

    def update(self, lengths: np.ndarray) -> None:
        refill(self.blocks, block_table(lengths))


def pack_for_attention(batch: PackedBatch, device: torch.device) -> Packing | TreePacking:
    if batch.forest is not None:
        return TreePacking(batch.forest, device)
    if exact.ENABLED:  # Its forward pass goes with the trees' backward pass.
        return TreePacking(Forest(batch.lengths, np.zeros_like(batch.lengths)), device)
    return Packing(batch.lengths, device)


def packed_attention(
    q: torch.Tensor,  # [tokens, heads, head_dim]
    k: torch.Tensor,  # [tokens, kv_heads, head_dim]
    v: torch.Tensor,  # [tokens, kv_heads, head_dim]
    packing: Packing | TreePacking,
    window: int | None = None,
    sinks: torch.Tensor | None = None,  # [heads]
) -> torch.Tensor:
    """Causal attention within each sequence, shaped like `q`.

    With a sliding `window`, a token attends to that many tokens, itself included.
    """
    if uses_triton(q.device):
        return triton_attention(q, k, v, packing, window, sinks)
    if isinstance(packing, TreePacking):
        return tree_attention(q, k, v, packing, window, sinks)
    outputs = []
    for rows in packing.groups:
        queries = _padded_batch(q, rows)
        keys = _padded_batch(k, rows)
        values = _padded_batch(v, rows)
        length = rows.shape[1]
        reach = window or length
        if reach >= length and sinks is None:
            output = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        else:
            output = _windowed_attention(queries, keys, values, reach, sinks)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, packing.order)


def triton_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    packing: Packing | TreePacking,
    window: int | None,
    sinks: torch.Tensor | None,
    qkv: torch.Tensor | None = None,
    rotating: "Rotating | None" = None,
) -> torch.Tensor:
    """`packed_attention` by the kernels for this kind of packing. The last two arguments are those of `Attention`."""
    from tinsmith.kernels.attention_triton import Attention
    from tinsmith.kernels.tree_attention_triton import TreeAttention

    if isinstance(packing, Packing):
        return Attention.apply(q, k, v, packing.blocks, window, sinks, qkv, rotating)
    exact_tiles = packing.exact_tiles(q, k.shape[1]) if exact.ENABLED else None
    return TreeAttention.apply(q, k, v, packing.tables(window, q, k), window, sinks, exact_tiles, qkv, rotating)


def _padded_batch(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """One group's rows of `x`, as [sequences, heads, width, head_dim]."""
    return x.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)


def _windowed_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, window: int, sinks: torch.Tensor | None
) -> torch.Tensor:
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
        outputs.append(masked_attention(q[:, :, queries], k[:, :, keys], v[:, :, keys], visible, sinks))
    return torch.cat(outputs, dim=2)
