"""Attention over a paged KV cache on a GPU. No kernel is compiled again for a new length or batch size."""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import upload
from tinsmith.kernels.paged_attention_common import KVCache, Spans

DECODE = {"KEYS": 32, "num_warps": 1, "num_stages": 5}
DECODE_PROGRAMS = 512
"""A small batch splits each context until about this many programs run."""
MAX_SPLITS = 16
PREFILL = {"ROWS": 64, "KEYS": 64, "num_warps": 4, "num_stages": 2}


class PrefillAttention:
    """`ReferenceAttention` in tiles of rows."""

    def __init__(self, cache: KVCache, spans: Spans) -> None:
        tiles = [
            (row + offset, min(PREFILL["ROWS"], count - offset), start + offset, pages)
            for row, count, start, pages in zip(
                spans.first_rows, spans.counts, spans.starts, spans.page_starts, strict=True
            )
            for offset in range(0, count, PREFILL["ROWS"])
        ]
        self._cache = cache
        self._slots, self._tiles, self._pages = (
            upload(array, cache.device)
            for array in (spans.new_slots(cache.page_size), np.array(tiles, np.int32), spans.pages)
        )

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        cache, heads = self._cache, queries.shape[1]
        cache.store(layer, self._slots, keys, values)
        output = queries.new_empty(queries.shape)
        _prefill[len(self._tiles), heads](
            queries, *queries.stride()[:2], output, self._tiles, self._pages, cache.address, cache.pages, layer,
            **_geometry(cache, heads), **PREFILL,
        )  # fmt: skip
        return output


class DecodeAttention:
    """The same for one row per sequence, with the indices on the device, as a CUDA graph needs them."""

    def __init__(self, cache: KVCache, positions: Tensor, pages: Tensor, page_starts: Tensor) -> None:
        self._cache, self._positions, self._pages, self._page_starts = cache, positions, pages, page_starts

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        cache, (rows, heads, head_dim) = self._cache, queries.shape
        geometry = _geometry(cache, heads)
        splits = min(MAX_SPLITS, max(1, DECODE_PROGRAMS // (rows * cache.kv_heads)))
        output = queries.new_empty(queries.shape)
        parts = queries.new_empty((rows, heads, splits, head_dim), dtype=torch.float32) if splits > 1 else output
        log_totals = queries.new_empty((rows, heads, splits), dtype=torch.float32)
        # Rows vary fastest, so that the samples of a group read their shared pages at about the same time.
        _decode[rows, cache.kv_heads, splits](
            queries, *queries.stride()[:2], keys, *keys.stride()[:2], values, *values.stride()[:2], parts, log_totals,
            self._positions, self._pages, self._page_starts, cache.address, cache.pages, layer,
            ROWS=max(16, triton.next_power_of_2(geometry["GROUP"])), **geometry, **DECODE,
        )  # fmt: skip
        if splits > 1:
            _merge[(rows * heads,)](parts, log_totals, output, splits, head_dim, geometry["WIDTH"], MAX_SPLITS)
        return output


def _geometry(cache: KVCache, heads: int) -> dict[str, float]:
    return {
        "KV_HEADS": cache.kv_heads,
        "GROUP": heads // cache.kv_heads,
        "DIM": cache.head_dim,
        "WIDTH": max(16, triton.next_power_of_2(cache.head_dim)),
        "PAGE": cache.page_size,
        "SCALE": math.log2(math.e) / math.sqrt(cache.head_dim),
    }


@triton.jit
def _head_memory(
    address: tl.tensor, like: tl.tensor, cache_pages: tl.tensor, layer: tl.tensor, head: tl.tensor,
    KV_HEADS: tl.constexpr, PAGE_CELLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Where one head's keys and values begin."""
    memory = tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)
    head_cells = cache_pages.to(tl.int64) * PAGE_CELLS
    keys = memory + (layer * 2 * KV_HEADS + head) * head_cells
    return keys, keys + KV_HEADS * head_cells


@triton.jit
def _attend(
    query: tl.tensor, peak: tl.tensor, total: tl.tensor, weighted: tl.tensor, key_memory: tl.tensor,
    value_memory: tl.tensor, pages: tl.tensor, begin: tl.tensor, end: tl.tensor, positions: tl.tensor,
    SCALE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fold the cached positions from `begin` to `end` into a running softmax, in base 2."""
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
        scores = tl.where(present[None, :] & (columns[None, :] <= positions[:, None]), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak
    return peak, total, weighted


@triton.jit(do_not_specialize=["cache_pages", "layer"])
def _prefill(
    queries: tl.tensor, query_row: tl.tensor, query_head: tl.tensor, output: tl.tensor, tiles: tl.tensor,
    pages: tl.tensor, address: tl.tensor, cache_pages: tl.tensor, layer: tl.tensor, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one tile, which is (first row, rows, first position, start of the sequence's pages)."""
    tile, head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    count, start = tl.load(tile + 1), tl.load(tile + 2)
    steps, channels = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    rows = (tl.load(tile) + steps).to(tl.int64)[:, None]
    mask = (steps < count)[:, None] & (channels < DIM)
    query = tl.load(queries + rows * query_row + head * query_head + channels, mask=mask, other=0.0)
    key_memory, value_memory = _head_memory(address, queries, cache_pages, layer, head // GROUP, KV_HEADS, PAGE * DIM)
    _, total, weighted = _attend(
        query, tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, WIDTH], tl.float32), key_memory, value_memory, pages + tl.load(tile + 3),
        0, start + count, start + steps, SCALE, DIM, WIDTH, PAGE, KEYS,
    )  # fmt: skip
    tl.store(output + (rows * KV_HEADS * GROUP + head) * DIM + channels, weighted / total[:, None], mask=mask)


@triton.jit(do_not_specialize=["cache_pages", "layer"])
def _decode(
    queries: tl.tensor, query_row: tl.tensor, query_head: tl.tensor, keys: tl.tensor, key_row: tl.tensor,
    key_head: tl.tensor, values: tl.tensor, value_row: tl.tensor, value_head: tl.tensor, parts: tl.tensor,
    log_totals: tl.tensor, positions: tl.tensor, pages: tl.tensor, page_starts: tl.tensor, address: tl.tensor,
    cache_pages: tl.tensor, layer: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    WIDTH: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The query heads of one KV head, over one split of one row's context. Split 0 also takes the new token."""
    row, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    position, pages = tl.load(positions + row), pages + tl.load(page_starts + row)
    members, channels = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    heads, inside = kv_head * GROUP + members, channels < DIM
    mask = (members < GROUP)[:, None] & inside[None, :]
    query = tl.load(queries + row * query_row + heads[:, None] * query_head + channels[None, :], mask=mask, other=0.0)
    key = tl.load(keys + row * key_row + kv_head * key_head + channels, mask=inside, other=0.0)
    value = tl.load(values + row * value_row + kv_head * value_head + channels, mask=inside, other=0.0)
    key_memory, value_memory = _head_memory(address, queries, cache_pages, layer, kv_head, KV_HEADS, PAGE * DIM)
    new_cells = (tl.load(pages + position // PAGE).to(tl.int64) * PAGE + position % PAGE) * DIM + channels

    # Every split starts from the new token's score, so that no peak is infinite; only split 0 gives it weight.
    peak = tl.sum(query.to(tl.float32) * key.to(tl.float32)[None, :], axis=1) * SCALE
    total = tl.zeros([ROWS], tl.float32) + (split == 0).to(tl.float32)
    span = tl.cdiv(position, splits * KEYS) * KEYS
    peak, total, weighted = _attend(
        query, peak, total, total[:, None] * value.to(tl.float32)[None, :], key_memory, value_memory, pages,
        split * span, tl.minimum(position, (split + 1) * span), position + tl.zeros([ROWS], tl.int32),
        SCALE, DIM, WIDTH, PAGE, KEYS,
    )  # fmt: skip
    tl.store(key_memory + new_cells, key, mask=inside & (split == 0))
    tl.store(value_memory + new_cells, value, mask=inside & (split == 0))

    total = tl.maximum(total, 1e-30)  # A split may be empty.
    part = (row * KV_HEADS * GROUP + heads) * splits + split
    tl.store(parts + part[:, None] * DIM + channels[None, :], weighted / total[:, None], mask=mask)
    tl.store(log_totals + part, peak + tl.log2(total), mask=members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor, log_totals: tl.tensor, output: tl.tensor, splits: tl.tensor, DIM: tl.constexpr,
    WIDTH: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    head, split, channels = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    part, present = head * splits + split, split < splits
    log_total = tl.load(log_totals + part, mask=present, other=float("-inf"))
    weights = tl.exp2(log_total - tl.max(log_total, axis=0))
    mask = present[:, None] & (channels < DIM)[None, :]
    values = tl.load(parts + part[:, None] * DIM + channels[None, :], mask=mask, other=0.0)
    merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(output + head * DIM + channels, merged, mask=channels < DIM)
