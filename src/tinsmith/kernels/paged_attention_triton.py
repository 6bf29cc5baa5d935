"""Attention over a paged KV cache on a GPU. No kernel is compiled again for a new length or batch size."""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import upload
from tinsmith.kernels.paged_attention_common import KVCache, Spans
from tinsmith.kernels.tiles import LARGE_MEMORY, MEDIUM_MEMORY, fit_pipeline, has_memory

LOG2_E = tl.constexpr(math.log2(math.e))
DECODE = {"KEYS": 32, "num_warps": 1, "num_stages": 5}
DECODE_PROGRAMS = 512
"""A small batch splits each context until about this many programs run."""
MAX_SPLITS = 16
PREFILL = {"ROWS": 64, "KEYS": 64, "num_warps": 4, "num_stages": 2}
WIDEST_TUNED = 128
WIDE_DECODE = {"KEYS": 16, "num_warps": 2, "num_stages": 3}
WIDE_PREFILL = PREFILL | {"KEYS": 16, "num_warps": 8}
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
            **_geometry(cache, heads),
            **self._settings,
        )
        return output


class DecodeAttention:
    """The same for one row per sequence, with the indices on the device, as a CUDA graph needs them.

    A small batch would leave most of the GPU idle, so each row's keys are split among programs, and then merged.
    """

    def __init__(self, cache: KVCache, positions: Tensor, pages: Tensor, page_starts: Tensor) -> None:
        self._cache = cache
        self._positions = positions
        self._pages = pages
        self._page_starts = page_starts

    def __call__(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        cache = self._cache
        rows, heads, head_dim = queries.shape
        geometry = _geometry(cache, heads)
        splits = min(MAX_SPLITS, max(1, DECODE_PROGRAMS // (rows * cache.kv_heads)))
        output = queries.new_empty(queries.shape)
        parts = output
        if splits > 1:
            parts = queries.new_empty((rows, heads, splits, head_dim), dtype=torch.float32)
        log_totals = queries.new_empty((rows, heads, splits), dtype=torch.float32)
        # Rows vary fastest, so that the sequences of a group read their shared pages at about the same time.
        _decode[rows, cache.kv_heads, splits](
            queries,
            *queries.stride()[:2],
            keys,
            *keys.stride()[:2],
            values,
            *values.stride()[:2],
            parts,
            log_totals,
            self._positions,
            self._pages,
            self._page_starts,
            cache.address,
            cache.pages,
            layer,
            sinks,
            WINDOW=cache.windows[layer],
            ROWS=max(16, triton.next_power_of_2(geometry["GROUP"])),
            **geometry,
            **fit_pipeline(WIDE_DECODE if head_dim > WIDEST_TUNED else DECODE, cache.device),
        )
        if splits > 1:
            _merge[(rows * heads,)](parts, log_totals, output, splits, head_dim, geometry["WIDTH"], MAX_SPLITS)
        return output


def _prefill_settings(cache: KVCache) -> dict[str, int]:
    is_wide = cache.head_dim > WIDEST_TUNED
    needed = LARGE_MEMORY if cache.dtype == torch.float32 else MEDIUM_MEMORY
    if has_memory(cache.device, needed):
        return WIDE_PREFILL if is_wide else PREFILL
    return SMALL_WIDE_PREFILL if is_wide else SMALL_PREFILL


def _geometry(cache: KVCache, heads: int) -> dict[str, float]:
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


@triton.jit(do_not_specialize=["cache_pages", "layer"])
def _decode(
    queries: tl.tensor,  # [rows, heads, DIM]
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    keys: tl.tensor,  # [rows, KV_HEADS, DIM]: of the new tokens
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    values: tl.tensor,  # [rows, KV_HEADS, DIM]: of the new tokens
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    parts: tl.tensor,  # out: [rows, heads, splits, DIM]
    log_totals: tl.tensor,  # out: [rows, heads, splits], the log2 of each split's weight
    positions: tl.tensor,  # [rows]
    pages: tl.tensor,  # the page lists, one after the other
    page_starts: tl.tensor,  # [rows]: where each row's list begins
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
    ROWS: tl.constexpr,  # GROUP, padded to what `tl.dot` takes
    KEYS: tl.constexpr,  # keys loaded at a time
    WINDOW: tl.constexpr,  # or None
) -> None:
    """The query heads of one KV head, over one split of one row's keys. Split 0 takes the new token and sink."""
    row = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    position = tl.load(positions + row)
    pages += tl.load(page_starts + row)

    members = tl.arange(0, ROWS)
    channels = tl.arange(0, WIDTH)
    heads = kv_head * GROUP + members
    inside = channels < DIM
    mask = (members < GROUP)[:, None] & inside[None, :]
    query_pointers = queries + row * query_row_stride + heads[:, None] * query_head_stride + channels[None, :]
    query = tl.load(query_pointers, mask=mask, other=0.0)
    key = tl.load(keys + row * key_row_stride + kv_head * key_head_stride + channels, mask=inside, other=0.0)
    value = tl.load(values + row * value_row_stride + kv_head * value_head_stride + channels, mask=inside, other=0.0)
    key_memory, value_memory = head_memory(address, queries, cache_pages, layer, kv_head, KV_HEADS, PAGE * DIM)
    new_cells = (tl.load(pages + position // PAGE).to(tl.int64) * PAGE + position % PAGE) * DIM + channels

    # Every split starts from the new token's score, so that no peak is infinite; only split 0 gives it weight.
    peak = tl.sum(query.to(tl.float32) * key.to(tl.float32)[None, :], axis=1) * SCALE
    total = tl.zeros([ROWS], tl.float32) + (split == 0).to(tl.float32)

    # The splits divide the cached keys that the token sees.
    oldest = 0
    if WINDOW is not None:
        oldest = tl.maximum(position - WINDOW + 1, 0)
    split_keys = tl.cdiv(position - oldest, splits * KEYS) * KEYS
    peak, total, weighted = _attend(
        query,
        peak,
        total,
        total[:, None] * value.to(tl.float32)[None, :],
        key_memory,
        value_memory,
        pages,
        oldest + split * split_keys,
        tl.minimum(position, oldest + (split + 1) * split_keys),
        position + tl.zeros([ROWS], tl.int32),
        SCALE,
        DIM,
        WIDTH,
        PAGE,
        KEYS,
        None,
    )
    tl.store(key_memory + new_cells, key, mask=inside & (split == 0))
    tl.store(value_memory + new_cells, value, mask=inside & (split == 0))

    if sinks is not None:
        sink = tl.load(sinks + heads, mask=members < GROUP, other=0.0).to(tl.float32) * LOG2_E
        sink = tl.where(split == 0, sink, float("-inf"))
        new_peak = tl.maximum(peak, sink)
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.exp2(sink - new_peak)
        weighted *= decay[:, None]
        peak = new_peak

    total = tl.maximum(total, 1e-30)  # A split may be empty.
    part = (row * KV_HEADS * GROUP + heads) * splits + split
    tl.store(parts + part[:, None] * DIM + channels[None, :], weighted / total[:, None], mask=mask)
    tl.store(log_totals + part, peak + tl.log2(total), mask=members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,  # [rows, heads, splits, DIM]
    log_totals: tl.tensor,  # [rows, heads, splits]
    output: tl.tensor,  # out: [rows, heads, DIM]
    splits: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,  # the most that there can be
) -> None:
    """The weighted mean of the splits of one head of one row."""
    head = tl.program_id(0)
    split = tl.arange(0, SPLITS)
    channels = tl.arange(0, WIDTH)
    part = head * splits + split
    present = split < splits
    log_total = tl.load(log_totals + part, mask=present, other=float("-inf"))
    weights = tl.exp2(log_total - tl.max(log_total, axis=0))
    mask = present[:, None] & (channels < DIM)[None, :]
    values = tl.load(parts + part[:, None] * DIM + channels[None, :], mask=mask, other=0.0)
    merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(output + head * DIM + channels, merged, mask=channels < DIM)
