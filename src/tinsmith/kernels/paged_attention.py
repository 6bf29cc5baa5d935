"""Attention over a paged KV cache, in plain torch. `paged_attention_triton` has the same for a GPU.

Nothing past a sequence's last token, or before the window of its first new one, is ever read. Such a page may have
been used by another sequence, and may hold NaN, which no weight of zero would cancel.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.kernels import exact, uses_triton
from tinsmith.kernels.attention import Attend
from tinsmith.kernels.paged_attention_common import KVCache, Spans
from tinsmith.kernels.sinks import masked_attention

GATHER_BYTES = 2**21
"""How many bytes of keys are gathered at a time. They should still be in the CPU's cache when attention reads them."""


def prefill_attention(cache: KVCache, spans: Spans) -> Attend:
    """The decoder's `Attend` for one batch, on the cache's device."""
    if exact.ENABLED:
        from tinsmith.kernels.exact_attention_triton import ExactPrefill

        return ExactPrefill(cache, spans)
    if uses_triton(cache.device):
        from tinsmith.kernels.paged_attention_triton import PrefillAttention

        return PrefillAttention(cache, spans)
    return ReferenceAttention(cache, spans)


class _Gather(NamedTuple):
    """Sequences that attend in one call. Each has `count` rows, and its keys are padded to `length`."""

    rows: Tensor
    """[sequences * count]: their rows in the batch."""
    cells: Tensor
    """[2 * sequences * kv_heads * length]: where their keys, and then their values, lie in a layer's memory."""
    mask: Tensor
    """[sequences, 1, count, length]: added to the scores."""


class ReferenceAttention:
    """Stores a batch's keys and values, then gathers those that it sees out of their pages, and attends causally.

    It is made once for a batch, and called for each layer.
    """

    def __init__(self, cache: KVCache, spans: Spans) -> None:
        self._cache = cache
        self._spans = spans
        self._slots = torch.from_numpy(spans.new_slots(cache.page_size))
        self._gathers = {window: self._plan(window) for window in set(cache.windows)}

    def __call__(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        kv_heads = self._cache.kv_heads
        head_dim = self._cache.head_dim
        self._cache.store(layer, self._slots, keys, values)
        memory = self._cache.allocate()[layer].view(-1, head_dim)
        output = queries.new_empty(queries.shape)
        for rows, cells, mask in self._gathers[self._cache.windows[layer]]:
            sequences, _, count, length = mask.shape
            k, v = memory.index_select(0, cells).view(2, sequences, kv_heads, length, head_dim)
            q = queries.index_select(0, rows)
            if count == 1 and sinks is None:  # The heads that share keys can then pose as the rows of one product.
                q = q.view(sequences, kv_heads, -1, head_dim)
                attended = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)
            else:
                q = q.view(sequences, count, -1, head_dim).transpose(1, 2)
                attended = masked_attention(q, k, v, mask, sinks).transpose(1, 2)
            output.index_copy_(0, rows, attended.reshape(len(rows), -1, head_dim))
        return output

    def _plan(self, window: int | None) -> list[_Gather]:
        """Put together the sequences that have equally many rows and see similarly many keys."""
        cache = self._cache
        spans = self._spans
        oldest = np.zeros_like(spans.starts)
        if window is not None:
            oldest = np.maximum(spans.starts - window + 1, 0)
        lengths = spans.starts + spans.counts - oldest
        most_keys = GATHER_BYTES // (cache.kv_heads * cache.head_dim * cache.dtype.itemsize)

        gathers = []
        remaining = np.lexsort((-lengths, spans.counts))
        while len(remaining):
            longest = remaining[0]
            candidates = remaining[: max(1, most_keys // lengths[longest])]
            sequences = candidates[spans.counts[candidates] == spans.counts[longest]]
            columns = oldest[sequences, None] + np.arange(lengths[longest])
            gathers.append(self._gather(sequences, columns, window))
            remaining = remaining[len(sequences) :]
        return gathers

    def _gather(self, sequences: np.ndarray, columns: np.ndarray, window: int | None) -> _Gather:
        """`columns` is [sequences, length]: the positions of the keys. Those past a sequence's end are padding."""
        cache = self._cache
        spans = self._spans
        steps = np.arange(spans.counts[sequences[0]])
        rows = spans.first_rows[sequences, None] + steps
        positions = spans.starts[sequences, None] + steps

        # Padding repeats a sequence's last token.
        slots = spans.slots(sequences[:, None], np.minimum(columns, positions[:, -1:]), cache.page_size)
        head_starts = np.arange(2 * cache.kv_heads).reshape(2, 1, -1, 1) * cache.pages * cache.page_size
        cells = head_starts + slots[:, None]

        key_positions = columns[:, None, None, :]
        query_positions = positions[:, None, :, None]
        visible = key_positions <= query_positions
        if window is not None:
            visible &= key_positions > query_positions - window
        mask = torch.from_numpy(np.where(visible, np.float32(0), np.float32("-inf")))
        return _Gather(torch.from_numpy(rows.ravel()), torch.from_numpy(cells.ravel()), mask.to(cache.dtype))
