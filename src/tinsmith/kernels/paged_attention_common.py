"""The memory of the paged KV cache, and where a batch lies in it. The reference and the Triton kernels share both."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tinsmith.families.description import ModelDescription


class KVCache:
    """The keys and values of all sequences, as one tensor of [layers, 2, kv_heads, pages, page_size, head_dim].

    Its layers are those with attention. It is allocated when first used.
    One token's place in it is a *cache slot*: page * page_size + offset.
    """

    def __init__(
        self, arch: ModelDescription, pages: int, page_size: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        states = [attention.state for attention in arch.attentions]
        if len({(state.num_kv_heads, state.head_dim) for state in states}) > 1:
            raise ValueError("The KV cache needs key-value heads of the same number and size in every layer.")
        self.kv_heads = states[0].num_kv_heads
        self.head_dim = states[0].head_dim
        self.windows = [state.window for state in states]
        """For each layer, how many tokens a token attends to, itself included, or `None` for all."""
        self.pages = pages
        self.page_size = page_size
        self.device = device
        self.dtype = dtype
        self.address = torch.zeros(1, dtype=torch.int64, device=self.device)
        """Kernels find the memory through this, so that CUDA graphs stay valid when it is freed and made anew."""
        self._shape = (len(states), 2, self.kv_heads, pages, page_size, self.head_dim)
        self._memory: Tensor | None = None

    def allocate(self) -> Tensor:
        if self._memory is None:
            # Left unwritten, so that on a CPU only the pages in use are committed.
            self._memory = torch.empty(self._shape, dtype=self.dtype, device=self.device)
            self.address.fill_(self._memory.data_ptr())
        return self._memory

    def free(self) -> None:
        self._memory = None

    @property
    def unallocated_bytes(self) -> int:
        """What `allocate` would take now."""
        if self._memory is not None:
            return 0
        return math.prod(self._shape) * self.dtype.itemsize

    def store(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Write [tokens, kv_heads, head_dim] keys and values to their cache slots."""
        key_memory, value_memory = self.allocate()[layer].flatten(2, 3)
        key_memory.index_copy_(1, slots, keys.transpose(0, 1))
        value_memory.index_copy_(1, slots, values.transpose(0, 1))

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
        """Each row's position in its sequence."""
        return np.arange(self.counts.sum()) + np.repeat(self.starts - self.first_rows, self.counts)

    def slots(self, sequences: np.ndarray, positions: np.ndarray, page_size: int) -> np.ndarray:
        """The cache slots of these positions of these sequences."""
        pages = self.pages[self.page_starts[sequences] + positions // page_size]
        return pages.astype(np.int64) * page_size + positions % page_size

    def new_slots(self, page_size: int) -> np.ndarray:
        """The cache slot of each row."""
        sequences = np.repeat(np.arange(len(self.counts)), self.counts)
        return self.slots(sequences, self.positions, page_size)
