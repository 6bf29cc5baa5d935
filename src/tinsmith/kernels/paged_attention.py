"""Attention over a paged KV cache, in plain torch. `paged_attention_triton` has the same for a GPU.

Nothing past a sequence's last token is ever read: a reused page may hold NaN, which no weight of zero would cancel.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.families.description import ModelDescription
from tinsmith.kernels import uses_triton

GATHER_BYTES = 2**21
"""How many bytes of keys are gathered at a time. They should still be in the CPU's cache when attention reads them."""


class KVCache:
    """Keys and values as [layers, 2, kv_heads, pages, page_size, head_dim], allocated when first used."""

    def __init__(
        self, arch: ModelDescription, pages: int, page_size: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        state = arch.layers[0].mixer.state
        self.kv_heads, self.head_dim, self.pages, self.page_size = state.num_kv_heads, state.head_dim, pages, page_size
        self.device, self.dtype = device, dtype
        self.address = torch.zeros(1, dtype=torch.int64, device=self.device)
        """Kernels find the memory through this, so that CUDA graphs stay valid when it is freed and made anew."""
        self._shape = (arch.num_layers, 2, self.kv_heads, pages, page_size, self.head_dim)
        self._memory: Tensor | None = None

    def allocate(self) -> Tensor:
        if self._memory is None:
            # Left unwritten, so that on a CPU only the pages in use are committed.
            self._memory = torch.empty(self._shape, dtype=self.dtype, device=self.device)
            self.address.fill_(self._memory.data_ptr())
        return self._memory

    def free(self) -> None:
        self._memory = None

    def store(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Write [tokens, kv_heads, head_dim] keys and values. A slot is page * page_size + offset."""
        for memory, new in zip(self.allocate()[layer].flatten(2, 3), (keys, values), strict=True):
            memory.index_copy_(1, slots, new.transpose(0, 1))

    def copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        memory = self.allocate()
        memory.index_copy_(3, targets, memory.index_select(3, sources))


@dataclass(frozen=True)
class Spans:
    """Where the rows of a batch belong. Sequence i has `counts[i]` consecutive rows, from position `starts[i]`."""

    starts: np.ndarray
    counts: np.ndarray
    pages: np.ndarray
    """The page lists of all sequences, one after the other."""
    page_starts: np.ndarray
    """Where each sequence's list begins in `pages`."""

    @property
    def first_rows(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    @property
    def positions(self) -> np.ndarray:
        return np.arange(self.counts.sum()) + np.repeat(self.starts - self.first_rows, self.counts)

    def slots(self, sequences: np.ndarray, positions: np.ndarray, page_size: int) -> np.ndarray:
        pages = self.pages[self.page_starts[sequences] + positions // page_size]
        return pages.astype(np.int64) * page_size + positions % page_size

    def new_slots(self, page_size: int) -> np.ndarray:
        return self.slots(np.repeat(np.arange(len(self.counts)), self.counts), self.positions, page_size)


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
