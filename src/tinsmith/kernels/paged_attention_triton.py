"""Prefill's attention over a paged KV cache on a GPU. It is never compiled again for a new length or batch size."""

import math
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import upload
from tinsmith.kernels.paged_attention_common import KVCache, Spans
from tinsmith.kernels.tiles import LARGE_MEMORY, MEDIUM_MEMORY, has_memory

LOG2_E = tl.constexpr(math.log2(math.e))
PREFILL = {"ROWS": 64, "KEYS": 64, "num_warps": 4, "num_stages": 3}
WIDEST_TUNED = 128
WIDE_PREFILL = PREFILL | {"KEYS": 32}
"""For wider heads, whose tiles take twice the registers and shared memory."""
SMALL_PREFILL = {"ROWS": 32, "KEYS": 32, "num_warps": 4, "num_stages": 1}
SMALL_WIDE_PREFILL = SMALL_PREFILL | {"ROWS": 16, "KEYS": 16}
"""For a GPU with too little shared memory for the others."""


class PrefillAttention:
    """Stores a batch's keys and values, then attends causally, in tiles of consecutive rows of one sequence.

    It is made once for a batch, and called for each layer.
    """

    def __init__(self, cache: KVCache, spans: Spans) -> None:
        self._settings = _prefill_settings(cache)
        tiles = []
        sequences = zip(spans.first_rows, spans.counts, spans.starts, spans.page_starts, strict=True)
        for first_row, count, start, page_start in sequences:
            for offset in range(0, count, self._settings["ROWS"]):
                rows = min(self._settings["ROWS"], count - offset)
                tiles.append((first_row + offset, rows, start + offset, page_start))
        self._cache = cache
        self._slots = upload(spans.new_slots(cache.page_size), cache.device)
        self._tiles = upload(np.array(tiles, np.int32), cache.device)
        self._pages = upload(spans.pages, cache.device)

    def __call__(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        cache = self._cache
        heads = queries.shape[1]
        cache.store(layer, self._slots, keys, values)
        output = queries.new_empty(queries.shape)
        _prefill[len(self._tiles), heads](
            queries,
            *queries.stride()[:2],
            output,
            self._tiles,
            self._pages,
            cache.address,
            cache.pages,
            layer,
            sinks,
            WINDOW=cache.windows[layer],
            **geometry(cache, heads),
            **self._settings,
        )
        return output


def _prefill_settings(cache: KVCache) -> dict[str, int]:
    is_wide = cache.head_dim > WIDEST_TUNED
    needed = LARGE_MEMORY if cache.dtype == torch.float32 else MEDIUM_MEMORY
    if has_memory(cache.device, needed):
        return WIDE_PREFILL if is_wide else PREFILL
    return SMALL_WIDE_PREFILL if is_wide else SMALL_PREFILL


def geometry(cache: KVCache, heads: int) -> dict[str, Any]:
    """The compile-time constants that the prefill and decode kernels share."""
    return {
        "KV_HEADS": cache.kv_heads,
        "GROUP": heads // cache.kv_heads,  # Query heads for each KV head.
        "DIM": cache.head_dim,
        "WIDTH": max(16, triton.next_power_of_2(cache.head_dim)),  # DIM, padded to what `tl.dot` takes.
        "PAGE": cache.page_size,
        "SCALE": math.log2(math.e) / math.sqrt(cache.head_dim),  # The softmax is computed in base 2.
    }


@triton.jit
def head_memory(
    address: tl.tensor,  # [1]: where the cache's memory is
    like: tl.tensor,  # a pointer of the cache's type
    cache_pages: tl.tensor,
    layer: tl.tensor,
    head: tl.tensor,
    KV_HEADS: tl.constexpr,
    PAGE_CELLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where one head's keys and values begin. Each is [cache_pages, PAGE, DIM]."""
    memory = tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)
    head_cells = cache_pages.to(tl.int64) * PAGE_CELLS
    keys = memory + (layer * 2 * KV_HEADS + head) * head_cells
    return keys, keys + KV_HEADS * head_cells


@triton.jit
def _attend(
    query: tl.tensor,  # [ROWS, WIDTH]
    peak: tl.tensor,  # [ROWS]: the largest score so far
    total: tl.tensor,  # [ROWS]: the sum of the weights so far, relative to the peak
    weighted: tl.tensor,  # [ROWS, WIDTH]: the sum of the weighted values so far
    key_memory: tl.tensor,  # [cache_pages, PAGE, DIM]
    value_memory: tl.tensor,  # [cache_pages, PAGE, DIM]
    pages: tl.tensor,  # the sequence's page list
    begin: tl.tensor,
    end: tl.tensor,
    positions: tl.tensor,  # [ROWS]
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,  # None if every row's window reaches back to `begin`
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold the cached positions from `begin` to `end` into a running softmax. No other position is loaded."""
    channels = tl.arange(0, WIDTH)
    for first in range(begin, end, KEYS):
        columns = first + tl.arange(0, KEYS)
        present = columns < end
        page = tl.load(pages + columns // PAGE, mask=present, other=0)
        cells = (page.to(tl.int64) * PAGE + columns % PAGE)[:, None] * DIM + channels[None, :]
        mask = present[:, None] & (channels < DIM)[None, :]
        key = tl.load(key_memory + cells, mask=mask, other=0.0)
        value = tl.load(value_memory + cells, mask=mask, other=0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * SCALE
        visible = present[None, :] & (columns[None, :] <= positions[:, None])
        if WINDOW is not None:
            visible = visible & (columns[None, :] > positions[:, None] - WINDOW)
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak
    return peak, total, weighted


@triton.jit(do_not_specialize=["cache_pages", "layer"])
def _prefill(
    queries: tl.tensor,  # [rows, heads, DIM]
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    output: tl.tensor,  # out: [rows, heads, DIM]
    tiles: tl.tensor,  # [tiles, 4]: first row, number of rows, first position, start of the page list
    pages: tl.tensor,  # the page lists, one after the other
    address: tl.tensor,  # [1]: where the cache's memory is
    cache_pages: tl.tensor,
    layer: tl.tensor,
    sinks: tl.tensor,  # [heads], or None
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,  # rows in a tile
    KEYS: tl.constexpr,  # keys loaded at a time
    WINDOW: tl.constexpr,  # or None
) -> None:
    """One head of one tile."""
    tile = tiles + 4 * tl.program_id(0)
    head = tl.program_id(1)
    count = tl.load(tile + 1)
    start = tl.load(tile + 2)
    steps = tl.arange(0, ROWS)
    channels = tl.arange(0, WIDTH)[None, :]
    rows = (tl.load(tile) + steps).to(tl.int64)[:, None]
    mask = (steps < count)[:, None] & (channels < DIM)
    query = tl.load(queries + rows * query_row_stride + head * query_head_stride + channels, mask=mask, other=0.0)
    key_memory, value_memory = head_memory(address, queries, cache_pages, layer, head // GROUP, KV_HEADS, PAGE * DIM)

    pages += tl.load(tile + 3)
    end = start + count
    positions = start + steps
    begin = 0
    peak = tl.full([ROWS], float("-inf"), tl.float32)
    if WINDOW is not None:
        begin = tl.maximum(start - WINDOW + 1, 0)
        # The window may hide a row's whole first step of keys, and -inf minus -inf is NaN.
        peak = tl.full([ROWS], -1e30, tl.float32)
        positions = tl.minimum(positions, end - 1)  # So the rows of padding see a key too.

    total = tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        peak = total + tl.load(sinks + head).to(tl.float32) * LOG2_E
        total += 1.0

    _, total, weighted = _attend(
        query,
        peak,
        total,
        tl.zeros([ROWS, WIDTH], tl.float32),
        key_memory,
        value_memory,
        pages,
        begin,
        end,
        positions,
        SCALE,
        DIM,
        WIDTH,
        PAGE,
        KEYS,
        WINDOW,
    )
    tl.store(output + (rows * KV_HEADS * GROUP + head) * DIM + channels, weighted / total[:, None], mask=mask)
