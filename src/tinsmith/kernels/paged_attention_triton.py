"""Prefill's attention over a paged KV cache on a GPU. It is never compiled again for a new length or batch size."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import upload
from tinsmith.kernels.attention_steps_triton import softmax_step, start_softmax
from tinsmith.kernels.paged_attention_common import KVCache, Spans
from tinsmith.kernels.pointwise_triton import LOG2_E
from tinsmith.kernels.tiles import LARGE_MEMORY, MEDIUM_MEMORY, has_memory

PREFILL = {"ROWS": 64, "KEYS": 64, "num_warps": 4, "num_stages": 3}
DEEP_PREFILL = PREFILL | {"num_stages": 5}
"""Looking up the pages takes half of the stages, so only this many let a step's loads overlap the step before."""
WIDEST_TUNED = 128
WIDE_PREFILL = PREFILL | {"KEYS": 32}
"""For wider heads, whose tiles take twice the registers and shared memory."""
SMALL_PREFILL = {"ROWS": 32, "KEYS": 32, "num_warps": 4, "num_stages": 1}
SMALL_WIDE_PREFILL = SMALL_PREFILL | {"ROWS": 16, "KEYS": 16}
"""For a GPU with too little shared memory for the others."""
STORED_ROWS = 16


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
        tiles.sort(key=lambda tile: -tile[2])  # Late tiles have most keys, and the GPU should not end on them.
        self._cache = cache
        self._slots = upload(spans.new_slots(cache.page_size), cache.device)
        self._tiles = upload(np.array(tiles, np.int32), cache.device)
        self._pages = upload(spans.pages, cache.device)

    def __call__(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        cache = self._cache
        heads = queries.shape[1]
        store(cache, layer, self._slots, keys, values)
        output = queries.new_empty(queries.shape)
        _prefill[(len(self._tiles) * heads,)](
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


def store(cache: KVCache, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """As `KVCache.store`, in one kernel."""
    cache.allocate()
    new = keys, *keys.stride()[:2], values, *values.stride()[:2]
    sizes = cache.kv_heads, cache.head_dim, triton.next_power_of_2(cache.head_dim), cache.page_size
    grid = triton.cdiv(len(slots), STORED_ROWS), cache.kv_heads
    _store[grid](*new, slots, len(slots), cache.address, cache.pages, layer, *sizes, STORED_ROWS)


def _prefill_settings(cache: KVCache) -> dict[str, int]:
    is_wide = cache.head_dim > WIDEST_TUNED
    if cache.dtype != torch.float32 and not is_wide and has_memory(cache.device, LARGE_MEMORY):
        return DEEP_PREFILL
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
def load_heads(starts: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[heads, WIDTH] from where each starts, with zeros beyond DIM."""
    channels = tl.arange(0, WIDTH)[None, :]
    if DIM == WIDTH:
        heads = tl.load(starts[:, None] + channels)
    else:
        heads = tl.load(starts[:, None] + channels, channels < DIM, 0.0)
    return heads


@triton.jit(do_not_specialize=["row_count", "cache_pages", "layer"])
def _store(
    keys: tl.tensor,  # [row_count, KV_HEADS, DIM]
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    values: tl.tensor,  # [row_count, KV_HEADS, DIM]
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    slots: tl.tensor,  # int64 [row_count]
    row_count: tl.tensor,
    address: tl.tensor,  # [1]: where the cache's memory is
    cache_pages: tl.tensor,
    layer: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One head of some rows."""
    head = tl.program_id(1)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    channels = tl.arange(0, WIDTH)[None, :]
    mask = (rows < row_count) & (channels < DIM)
    cells = tl.load(slots + rows, rows < row_count) * DIM + channels
    key = tl.load(keys + rows * key_row_stride + head * key_head_stride + channels, mask)
    value = tl.load(values + rows * value_row_stride + head * value_head_stride + channels, mask)
    key_memory, value_memory = head_memory(address, keys, cache_pages, layer, head, KV_HEADS, PAGE * DIM)
    tl.store(key_memory + cells, key, mask)
    tl.store(value_memory + cells, value, mask)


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
    ROWS: tl.constexpr,  # rows in a tile
    KEYS: tl.constexpr,  # keys loaded at a time
    WINDOW: tl.constexpr,  # or None
) -> None:
    """One head of one tile. Beyond its last token, that token's query and key repeat, which causality hides."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    tile = tiles + tl.program_id(0) // HEADS * 4
    head = tl.program_id(0) % HEADS
    count = tl.load(tile + 1)
    start = tl.load(tile + 2)
    end = start + count
    steps = tl.minimum(tl.arange(0, ROWS), count - 1)
    rows = (tl.load(tile) + steps).to(tl.int64)
    own_queries = load_heads(queries + rows * query_row_stride + head * query_head_stride, DIM, WIDTH)
    key_memory, value_memory = head_memory(address, queries, cache_pages, layer, head // GROUP, KV_HEADS, PAGE * DIM)
    pages += tl.load(tile + 3)

    row_max, row_sum, acc = start_softmax(WINDOW, ROWS, WIDTH)
    if sinks is not None:
        row_max = row_sum + tl.load(sinks + head).to(tl.float32) * LOG2_E
        row_sum += 1.0
    begin = 0
    if WINDOW is not None:
        begin = tl.maximum(start - WINDOW + 1, 0)
    for first in range(begin, end, KEYS):
        columns = first + tl.arange(0, KEYS)
        cached = tl.minimum(columns, end - 1)
        cells = (tl.load(pages + cached // PAGE).to(tl.int64) * PAGE + cached % PAGE) * DIM
        keys = load_heads(key_memory + cells, DIM, WIDTH)
        values = load_heads(value_memory + cells, DIM, WIDTH)
        is_on_diagonal = first + KEYS > start
        row_max, row_sum, acc = softmax_step(
            row_max, row_sum, acc, own_queries, keys, values, start + steps, columns, is_on_diagonal, DIM**-0.5, WINDOW
        )
    channels = tl.arange(0, WIDTH)[None, :]
    is_real = (tl.arange(0, ROWS)[:, None] < count) & (channels < DIM)
    tl.store(output + (rows[:, None] * HEADS + head) * DIM + channels, acc / row_sum[:, None], is_real)
