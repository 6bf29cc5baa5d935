"""The exact mode's attention, for training and prefill alike.

Each of the `key_blocks` starts its softmax afresh, and they are merged in order, as in decoding.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import key_blocks, upload
from tinsmith.kernels.key_blocks_triton import (
    SAME_ROUNDING,
    before_any_key,
    fold_keys,
    merge_block,
    oldest_key,
    starts_block,
)
from tinsmith.kernels.paged_attention_common import KVCache, Spans
from tinsmith.kernels.paged_attention_triton import WIDEST_TUNED, head_memory, store
from tinsmith.kernels.tiles import LARGE_MEMORY, has_memory

TUNED = dict(ROWS=64, KEYS=32, num_warps=4, num_stages=5)
WIDE = dict(ROWS=64, KEYS=32, num_warps=4, num_stages=3)
MODEST = dict(ROWS=16, KEYS=16, num_warps=4, num_stages=1)
"""The shape of a tile decides the order of its sums, which decoding must keep."""


class Tiles(NamedTuple):
    """The queries of each program: consecutive tokens of one sequence. All are int32 [tiles], but for `pages`."""

    first_rows: Tensor
    counts: Tensor
    positions: Tensor
    page_starts: Tensor
    pages: Tensor
    """The page lists, one after the other. In training, a page is one row of the batch."""


def settings_for(q: Tensor, kv_heads: int) -> dict[str, int]:
    """A tile has a line for each head of each token that reads one key-value head."""
    _, heads, dim = q.shape
    settings = WIDE if dim > WIDEST_TUNED else TUNED
    if q.dtype == torch.float32 or not has_memory(q.device, LARGE_MEMORY):
        settings = MODEST
    return settings | {"ROWS": max(settings["ROWS"], triton.next_power_of_2(heads // kv_heads))}


def cut_tiles(spans: Spans, q: Tensor, kv_heads: int) -> Tiles:
    """For queries like `q`. Late tiles have most keys, and come first."""
    tokens = settings_for(q, kv_heads)["ROWS"] // (q.shape[1] // kv_heads)
    tile_counts = -(-spans.counts // tokens)
    sequences = np.repeat(np.arange(len(tile_counts)), tile_counts)
    offsets = (np.arange(len(sequences)) - (np.cumsum(tile_counts) - tile_counts)[sequences]) * tokens
    positions = spans.starts[sequences] + offsets
    counts = np.minimum(spans.counts[sequences] - offsets, tokens)
    order = np.argsort(-positions, kind="stable")
    columns = spans.first_rows[sequences] + offsets, counts, positions, spans.page_starts[sequences]
    tables = [*(column[order] for column in columns), spans.pages]
    return Tiles(*(upload(table.astype(np.int32), q.device) for table in tables))


def attend_in_batch(
    q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, window: int | None, sinks: Tensor | None, lse: Tensor
) -> Tensor:
    """In training. It fills `lse` [heads, at least rows] with each log-sum-exp in base 2, for the backward pass."""
    keys = k, v, v.stride(0), None, 0, 0
    return _launch(q, k.shape[1], tiles, keys, sinks, lse, PAGE=1, WINDOW=window)


class ExactPrefill:
    """Stores a batch's keys and values, then attends. It is made once for a batch, and called for each layer."""

    def __init__(self, cache: KVCache, spans: Spans) -> None:
        self._cache = cache
        self._spans = spans
        self._slots = upload(spans.new_slots(cache.page_size), cache.device)
        self._tiles: Tiles | None = None

    def __call__(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        cache = self._cache
        store(cache, layer, self._slots, keys, values)
        if self._tiles is None:
            self._tiles = cut_tiles(self._spans, queries, cache.kv_heads)
        cached = None, None, 0, cache.address, cache.pages, layer
        constants = dict(PAGE=cache.page_size, WINDOW=cache.windows[layer])
        return _launch(queries.contiguous(), cache.kv_heads, self._tiles, cached, sinks, None, **constants)


def _launch(
    q: Tensor,
    kv_heads: int,
    tiles: Tiles,
    keys: tuple,
    sinks: Tensor | None,
    lse: Tensor | None,
    **constants: int | None,
) -> Tensor:
    """`keys` has the kernel's arguments from `k` to `layer`."""
    _, heads, dim = q.shape
    output = torch.empty_like(q)
    _attend[(len(tiles.counts) * kv_heads,)](
        q,
        *tiles,
        *keys,
        sinks,
        output,
        lse,
        0 if lse is None else lse.stride(0),
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        DIM=dim,
        SHORTEST=key_blocks.SHORTEST,
        SCALE=math.log2(math.e) / math.sqrt(dim),
        **constants,
        **settings_for(q, kv_heads),
        **SAME_ROUNDING,
    )
    return output


@triton.jit(do_not_specialize=["cache_pages", "layer", "lse_stride"])
def _attend(
    q: tl.tensor,  # [rows, heads, DIM]
    first_rows: tl.tensor,  # These five are the `Tiles`.
    counts: tl.tensor,
    first_positions: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    k: tl.tensor,  # In training: [rows, KV_HEADS, DIM]
    v: tl.tensor,  # In training: the same, its rows `v_stride` apart
    v_stride: tl.tensor,
    address: tl.tensor,  # In sampling: where the cache's memory is
    cache_pages: tl.tensor,
    layer: tl.tensor,
    sinks: tl.tensor,  # [heads], or None
    output: tl.tensor,  # out: like q
    lse: tl.tensor,  # out: [heads, lse_stride], or None
    lse_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each key-value head
    DIM: tl.constexpr,
    SHORTEST: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,  # or None
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,  # lines in a tile
    KEYS: tl.constexpr,  # keys loaded at a time
) -> None:
    """One key-value head of one tile."""
    tile = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    first_row = tl.load(first_rows + tile)
    count = tl.load(counts + tile)
    start = tl.load(first_positions + tile)
    pages += tl.load(page_starts + tile)
    if address is None:
        key_memory = k + kv_head * DIM
        value_memory = v + kv_head * DIM
        key_stride = KV_HEADS * DIM
        value_stride = v_stride
    else:
        key_memory, value_memory = head_memory(address, q, cache_pages, layer, kv_head, KV_HEADS, PAGE * DIM)
        key_stride = DIM
        value_stride = DIM

    lines = tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, DIM)[None, :]
    is_real = lines < count * GROUP
    rows = (first_row + lines // GROUP).to(tl.int64)
    heads = kv_head * GROUP + lines % GROUP
    positions = start + lines // GROUP
    cells = rows * (KV_HEADS * GROUP) + heads
    queries = tl.load(q + cells * DIM + channels, is_real, 0.0)

    oldest = oldest_key(start, WINDOW)
    end = start + count
    peak, total, weighted = before_any_key(sinks, heads, DIM)
    block_peak, block_total, block_weighted = before_any_key(None, heads, DIM)
    for step in range(oldest // KEYS * KEYS, end, KEYS):
        columns = step + tl.arange(0, KEYS)
        present = (columns >= oldest) & (columns < end)  # Any other place may hold NaN.
        slots = (tl.load(pages + columns // PAGE, present, 0).to(tl.int64) * PAGE + columns % PAGE)[:, None]
        keys = tl.load(key_memory + slots * key_stride + channels, present[:, None], 0.0)
        values = tl.load(value_memory + slots * value_stride + channels, present[:, None], 0.0)
        visible = columns[None, :] <= positions
        if WINDOW is not None:
            visible &= columns[None, :] > positions - WINDOW
        if starts_block(step, SHORTEST):
            peak, total, weighted = merge_block(peak, total, weighted, block_peak, block_total, block_weighted)
            block_peak, block_total, block_weighted = before_any_key(None, heads, DIM)
        block_peak, block_total, block_weighted = fold_keys(
            block_peak, block_total, block_weighted, queries, keys, values, visible, SCALE
        )
    peak, total, weighted = merge_block(peak, total, weighted, block_peak, block_total, block_weighted)

    tl.store(output + cells * DIM + channels, weighted / total, is_real)
    if lse is not None:
        tl.store(lse + heads * lse_stride + rows, peak + tl.log2(total), is_real)
