"""Causal attention in a packed batch whose sequences share prefixes: each row attends to itself and its ancestors."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from tinsmith.batching.forest import Forest
from tinsmith.kernels import long_prefixes_cudnn, upload, uses_triton
from tinsmith.kernels.long_prefixes import find_long_prefixes
from tinsmith.kernels.paged_attention_common import Spans
from tinsmith.kernels.sinks import masked_attention
from tinsmith.kernels.tree_blocks import key_tables, query_table, row_blocks

if TYPE_CHECKING:
    from tinsmith.kernels.exact_attention_triton import Tiles
    from tinsmith.kernels.tree_attention_triton import Tables


class TreePacking:
    """Where the sequences of a `Forest` lie, as the device's attention needs it. All layers share one."""

    def __init__(self, forest: Forest, device: torch.device) -> None:
        self._forest = forest
        self._device = device
        self._tables: dict[int | None, Tables] = {}
        self._visible_rows: dict[int | None, list[torch.Tensor]] = {}
        """Both are by window."""
        self._exact_tiles: Tiles | None = None
        self.positions = upload(forest.positions.astype(np.int32), device)
        self.subtree_ends = upload(forest.subtree_ends.astype(np.int32), device)
        if uses_triton(device):
            self._paths = upload(forest.paths.astype(np.int32), device)
        else:
            starts, stops = _query_blocks(forest)
            self.block_sizes = (stops - starts).tolist()

    def visible_rows(self, window: int | None) -> list[torch.Tensor]:
        """For the reference: for each block of rows, the rows that any of them attends to."""
        if window not in self._visible_rows:
            self._visible_rows[window] = [upload(rows, self._device) for rows in _visible_rows(self._forest, window)]
        return self._visible_rows[window]

    def tables(self, window: int | None, q: torch.Tensor, k: torch.Tensor) -> "Tables":
        """For Triton, with queries and keys like these."""
        from tinsmith.kernels.tree_attention_triton import Tables

        if window not in self._tables:
            forest = self._forest
            prefixes = find_long_prefixes(forest) if window is None and long_prefixes_cudnn.takes(q, k) else []
            query_blocks = upload(query_table(forest, prefixes), self._device)
            key_blocks, viewers = (upload(table, self._device) for table in key_tables(forest, window, prefixes))
            by_cudnn = long_prefixes_cudnn.PrefixAttention(forest, prefixes, self._device) if prefixes else None
            tensors = self._paths, query_blocks, self.positions, self.subtree_ends, key_blocks, viewers
            self._tables[window] = Tables(*tensors, forest.stem, by_cudnn)
        return self._tables[window]

    def exact_tiles(self, q: torch.Tensor, kv_heads: int) -> "Tiles":
        """For the exact mode's forward pass, to which a sequence's shared tokens are a cached prefix."""
        from tinsmith.kernels.exact_attention_triton import cut_tiles

        if self._exact_tiles is None:
            forest = self._forest
            spans = Spans(forest.known, forest.lengths - forest.known, forest.paths, forest.offsets[:-1])
            self._exact_tiles = cut_tiles(spans, q, kv_heads)
        return self._exact_tiles


def tree_attention(
    q: torch.Tensor,  # [rows after the stem, heads, head_dim]
    k: torch.Tensor,  # [rows, kv_heads, head_dim]
    v: torch.Tensor,  # [rows, kv_heads, head_dim]
    packing: TreePacking,
    window: int | None = None,
    sinks: torch.Tensor | None = None,  # [heads]
) -> torch.Tensor:
    """In plain torch: what `packed_attention` gives each token if its sequences are laid out apart."""
    outputs = []
    for queries, key_rows in zip(q.split(packing.block_sizes), packing.visible_rows(window), strict=True):
        # Each block gathers its own copy of the prompt's keys, which is too much to keep for the backward pass.
        arguments = queries, k, v, key_rows, packing, window, sinks
        outputs.append(checkpoint(_attend_block, *arguments, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(outputs)


def _query_blocks(forest: Forest) -> tuple[np.ndarray, np.ndarray]:
    starts, stops = row_blocks(forest)
    return starts[starts >= forest.stem], stops[starts >= forest.stem]


def _visible_rows(forest: Forest, window: int | None) -> list[np.ndarray]:
    """For each block: its first row's ancestors, as far as the window reaches, and then its own rows."""
    visible = []
    for start, stop in zip(*_query_blocks(forest), strict=True):
        position = forest.positions[start]
        ancestors = forest.paths[forest.own_tokens[start] - position :][:position]
        if window is not None:
            ancestors = ancestors[max(forest.positions[start:stop].min() - window + 1, 0) :]
        visible.append(np.append(ancestors, np.arange(start, stop)))
    return visible


def _attend_block(
    queries: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    key_rows: torch.Tensor,
    packing: TreePacking,
    window: int | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """The `queries` belong to the last of the `key_rows`."""
    rows = key_rows[-len(queries) :, None]
    visible = (key_rows <= rows) & (rows < packing.subtree_ends[key_rows])
    if window is not None:
        visible &= packing.positions[rows] - packing.positions[key_rows] < window
    keys = k.index_select(0, key_rows)
    values = v.index_select(0, key_rows)
    output = masked_attention(_by_head(queries), _by_head(keys), _by_head(values), visible, sinks)
    return output[0].transpose(0, 1)


def _by_head(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(0, 1)[None]
