"""Attention over a paged KV cache, in plain torch. `paged_attention_triton` has the same for a GPU.

Nothing past a sequence's last token is ever read: a reused page may hold NaN, which no weight of zero would cancel.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.kernels import uses_triton
from tinsmith.kernels.paged_attention_common import KVCache, Spans

GATHER_BYTES = 2**21
"""How many bytes of keys are gathered at a time. They should still be in the CPU's cache when attention reads them."""


def prefill_attention(cache: KVCache, spans: Spans) -> Callable[[int, Tensor, Tensor, Tensor], Tensor]:
    if uses_triton(cache.device):
        from tinsmith.kernels.paged_attention_triton import PrefillAttention

        return PrefillAttention(cache, spans)
    return ReferenceAttention(cache, spans)


class ReferenceAttention:
    """Stores a batch's keys and values, then attends causally. Made once for a batch, and called for each layer."""

    def __init__(self, cache: KVCache, spans: Spans) -> None:
        self._cache = cache
        self._slots = torch.from_numpy(spans.new_slots(cache.page_size))
        self._blocks = [self._prepare(spans, sequences) for sequences in self._partition(spans)]

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        kv_heads, head_dim = self._cache.kv_heads, self._cache.head_dim
        self._cache.store(layer, self._slots, keys, values)
        memory = self._cache.allocate()[layer].view(-1, head_dim)
        output = queries.new_empty(queries.shape)
        for rows, cells, mask in self._blocks:
            size, _, count, length = mask.shape
            keys, values = memory.index_select(0, cells).view(2, size, kv_heads, length, head_dim)
            block = queries.index_select(0, rows)
            if count == 1:  # The heads that share keys can then pose as the rows of one product.
                block = block.view(size, kv_heads, -1, head_dim)
                block = functional.scaled_dot_product_attention(block, keys, values, attn_mask=mask)
            else:
                block = block.view(size, count, -1, head_dim).transpose(1, 2)
                block = functional.scaled_dot_product_attention(block, keys, values, attn_mask=mask, enable_gqa=True)
                block = block.transpose(1, 2)
            output.index_copy_(0, rows, block.reshape(len(rows), -1, head_dim))
        return output

    def _partition(self, spans: Spans) -> list[np.ndarray]:
        """Blocks of sequences with equally many rows and similar lengths."""
        budget = GATHER_BYTES // (self._cache.kv_heads * self._cache.head_dim * self._cache.dtype.itemsize)
        lengths = spans.starts + spans.counts
        order = np.lexsort((-lengths, spans.counts))
        blocks = []
        while len(order):
            block = order[: max(1, budget // lengths[order[0]])]
            blocks.append(block[spans.counts[block] == spans.counts[order[0]]])
            order = order[len(blocks[-1]) :]
        return blocks

    def _prepare(self, spans: Spans, sequences: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """A block's rows, its cells in a layer's memory, and its mask. Padding repeats a sequence's last token."""
        cache, steps = self._cache, np.arange(spans.counts[sequences[0]])
        positions = spans.starts[sequences, None] + steps
        columns = np.arange(positions.max() + 1)
        slots = spans.slots(sequences[:, None], np.minimum(columns, positions[:, -1:]), cache.page_size)
        heads = np.arange(2 * cache.kv_heads).reshape(2, 1, -1, 1) * cache.pages * cache.page_size
        mask = np.where(columns <= positions[:, None, :, None], np.float32(0), np.float32("-inf"))
        rows = spans.first_rows[sequences, None] + steps
        cells = heads + slots[:, None]
        return torch.from_numpy(rows.ravel()), torch.from_numpy(cells.ravel()), torch.from_numpy(mask).to(cache.dtype)
