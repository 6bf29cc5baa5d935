"""The exact mode's one attention kernel, for training, prefill and decoding alike.

Keys are taken in *blocks* at fixed positions. Each block's softmax starts afresh, and blocks are merged in order.
So one program may take all of a row's blocks, or several may share them out. Keys that a row cannot see change nothing.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import upload
from tinsmith.kernels.paged_attention_common import KVCache, Spans
from tinsmith.kernels.paged_attention_triton import head_memory
from tinsmith.kernels.tiles import LARGE_MEMORY, has_memory

BLOCK_KEYS = 512
TUNED = dict(ROWS=64, KEYS=64, num_warps=4, num_stages=2)
WIDE = dict(ROWS=32, KEYS=32, num_warps=4, num_stages=2)
MODEST = dict(ROWS=16, KEYS=16, num_warps=4, num_stages=1)
"""Every use of the kernel takes the same of these, since the shape of a tile decides the order of its sums."""
WIDEST_TUNED = 128
DECODE_PROGRAMS = 256
"""A smaller decode step shares out each row's blocks, until about this many programs run."""
MAX_SPLITS = 16
LOG2_E = tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-1e30)
"""The largest score of no keys. It is finite, as -inf minus -inf is NaN."""


class Tiles(NamedTuple):
    """The queries of each program: consecutive tokens of one sequence. All are int32 [tiles], but for `pages`."""

    first_rows: Tensor | None
    counts: Tensor | None
    """`None` for both if each row is a tile."""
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
    output = torch.empty_like(q)
    keys = k, v, v.stride(0), None, 0, 0
    _launch(q, k.shape[1], tiles, keys, sinks, (output, lse, lse.stride(0), None, 0), 1, PAGE=1, WINDOW=window)
    return output


class CachedAttention:
    """The sampler's `Attend`. It is made once for a batch, and called for each layer."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache

    def _attend(self, layer: int, q: Tensor, tiles: Tiles, sinks: Tensor | None, splits: int, most_keys: int) -> Tensor:
        cache = self._cache
        rows, heads, dim = q.shape
        window = cache.windows[layer]
        output = torch.empty_like(q)
        blocks = triton.cdiv(most_keys, BLOCK_KEYS)
        parts = None
        if splits > 1:
            parts = q.new_empty(rows, heads, blocks, dim + 2, dtype=torch.float32)
        keys = None, None, 0, cache.address, cache.pages, layer
        results = output, None, 0, parts, blocks
        _launch(q, cache.kv_heads, tiles, keys, sinks, results, splits, PAGE=cache.page_size, WINDOW=window)
        if parts is not None:
            sizes = dict(HEADS=heads, DIM=dim, BLOCK_KEYS=BLOCK_KEYS, WINDOW=window)
            _merge_blocks[rows, heads](parts, blocks, tiles.positions, sinks, output, **sizes, enable_fp_fusion=False)
        return output


class ExactPrefill(CachedAttention):
    """Stores a batch's keys and values, then attends."""

    def __init__(self, cache: KVCache, spans: Spans) -> None:
        super().__init__(cache)
        self._spans = spans
        self._slots = upload(spans.new_slots(cache.page_size), cache.device)
        self._tiles: Tiles | None = None

    def __call__(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        self._cache.store(layer, self._slots, keys, values)
        if self._tiles is None:
            self._tiles = cut_tiles(self._spans, queries, self._cache.kv_heads)
        return self._attend(layer, queries.contiguous(), self._tiles, sinks, splits=1, most_keys=0)


class ExactDecode(CachedAttention):
    """The same for one row per sequence, with the indices on the device. No sequence has over `most_keys` tokens."""

    def __init__(self, cache: KVCache, positions: Tensor, pages: Tensor, page_starts: Tensor, most_keys: int) -> None:
        super().__init__(cache)
        self._tiles = Tiles(None, None, positions, page_starts, pages)
        self._most_keys = most_keys

    def __call__(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        cache = self._cache
        tiles = self._tiles
        rows = len(queries)
        _store[rows, cache.kv_heads](
            keys,
            *keys.stride()[:2],
            values,
            *values.stride()[:2],
            tiles.positions,
            tiles.page_starts,
            tiles.pages,
            cache.address,
            cache.pages,
            layer,
            KV_HEADS=cache.kv_heads,
            DIM=cache.head_dim,
            PAGE=cache.page_size,
        )
        splits = min(MAX_SPLITS, max(1, DECODE_PROGRAMS // (rows * cache.kv_heads)))
        return self._attend(layer, queries.contiguous(), tiles, sinks, splits, self._most_keys)


def _launch(
    q: Tensor,
    kv_heads: int,
    tiles: Tiles,
    keys: tuple,
    sinks: Tensor | None,
    results: tuple,
    splits: int,
    **constants: int | None,
) -> None:
    """`keys` and `results` are the kernel's arguments of those groups."""
    rows, heads, dim = q.shape
    grid = (rows if tiles.counts is None else len(tiles.counts), kv_heads, splits)
    sizes = dict(KV_HEADS=kv_heads, GROUP=heads // kv_heads, DIM=dim, BLOCK_KEYS=BLOCK_KEYS)
    # Whether a product and a sum are fused into one rounding must not be left to the compiler.
    _attend[grid](
        q,
        *tiles,
        *keys,
        sinks,
        *results,
        **sizes,
        **constants,
        **settings_for(q, kv_heads),
        SCALE=math.log2(math.e) / math.sqrt(dim),
        enable_fp_fusion=False,
    )


@triton.jit
def _merge(
    peak: tl.tensor,  # [lines, 1]: the largest score so far
    total: tl.tensor,  # [lines, 1]: the sum of the weights, relative to the peak
    weighted: tl.tensor,  # [lines, DIM]: the sum of the weighted values
    block_peak: tl.tensor,
    block_total: tl.tensor,
    block_weighted: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_peak = tl.maximum(peak, block_peak)
    decay = tl.exp2(peak - new_peak)
    block_decay = tl.exp2(block_peak - new_peak)
    return new_peak, total * decay + block_total * block_decay, weighted * decay + block_weighted * block_decay


@triton.jit
def _before_any_key(sinks: tl.tensor, heads: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The peak, total and weighted sum of `heads` [lines, 1] that have seen at most their sink."""
    total = tl.zeros(heads.shape, tl.float32)
    peak = total + NO_PEAK
    if sinks is not None:
        peak = tl.load(sinks + heads).to(tl.float32) * LOG2_E
        total += 1.0
    return peak, total, tl.zeros((heads.shape[0], DIM), tl.float32)


@triton.jit
def _oldest_key(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    oldest = position * 0
    if WINDOW is not None:
        oldest = tl.maximum(position - WINDOW + 1, 0)
    return oldest


@triton.jit(do_not_specialize=["cache_pages", "layer", "lse_stride", "blocks"])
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
    parts: tl.tensor,  # out, in place of `output`: [rows, heads, blocks, DIM + 2], or None
    blocks: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each key-value head
    DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,  # or None
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,  # lines in a tile
    KEYS: tl.constexpr,  # keys loaded at a time
) -> None:
    """One key-value head of one tile, over all its blocks or over one split's."""
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    first_row = tile
    count = 1
    if counts is not None:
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

    oldest = _oldest_key(start, WINDOW)
    end = start + count
    peak, total, weighted = _before_any_key(sinks, heads, DIM)
    for block in range(oldest // BLOCK_KEYS + tl.program_id(2), tl.cdiv(end, BLOCK_KEYS), tl.num_programs(2)):
        block_peak, block_total, block_weighted = _before_any_key(None, heads, DIM)
        first_key = tl.maximum(block * BLOCK_KEYS, oldest // KEYS * KEYS)
        for step in range(first_key, tl.minimum((block + 1) * BLOCK_KEYS, end), KEYS):
            columns = step + tl.arange(0, KEYS)
            present = (columns >= oldest) & (columns < end)  # Any other place may hold NaN.
            slots = (tl.load(pages + columns // PAGE, present, 0).to(tl.int64) * PAGE + columns % PAGE)[:, None]
            keys = tl.load(key_memory + slots * key_stride + channels, present[:, None], 0.0)
            values = tl.load(value_memory + slots * value_stride + channels, present[:, None], 0.0)
            visible = columns[None, :] <= positions
            if WINDOW is not None:
                visible &= columns[None, :] > positions - WINDOW
            scores = tl.where(visible, tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE, -float("inf"))

            new_peak = tl.maximum(block_peak, tl.max(scores, 1, keep_dims=True))
            weights = tl.exp2(scores - new_peak)
            decay = tl.exp2(block_peak - new_peak)
            block_total = block_total * decay + tl.sum(weights, 1, keep_dims=True)
            block_weighted = tl.dot(weights.to(values.dtype), values, block_weighted * decay, input_precision="ieee")
            block_peak = new_peak
        if parts is None:
            peak, total, weighted = _merge(peak, total, weighted, block_peak, block_total, block_weighted)
        else:
            part = parts + (cells * blocks + block) * (DIM + 2)
            tl.store(part + channels, block_weighted, is_real)
            tl.store(part + DIM, block_peak, is_real)
            tl.store(part + DIM + 1, block_total, is_real)

    if parts is None:
        tl.store(output + cells * DIM + channels, weighted / total, is_real)
    if lse is not None:
        tl.store(lse + heads * lse_stride + rows, peak + tl.log2(total), is_real)


@triton.jit(do_not_specialize=["blocks"])
def _merge_blocks(
    parts: tl.tensor,  # [rows, HEADS, blocks, DIM + 2]
    blocks: tl.tensor,
    positions: tl.tensor,  # [rows]
    sinks: tl.tensor,  # [HEADS], or None
    output: tl.tensor,  # out: [rows, HEADS, DIM]
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """One head of one row of a decode step whose blocks were shared out."""
    position = tl.load(positions + tl.program_id(0))
    head = tl.program_id(1) + tl.zeros((1, 1), tl.int64)
    cell = tl.program_id(0) * HEADS + head
    channels = tl.arange(0, DIM)[None, :]
    peak, total, weighted = _before_any_key(sinks, head, DIM)
    for block in range(_oldest_key(position, WINDOW) // BLOCK_KEYS, position // BLOCK_KEYS + 1):
        part = parts + (cell * blocks + block) * (DIM + 2)
        block_weighted = tl.load(part + channels)
        peak, total, weighted = _merge(
            peak, total, weighted, tl.load(part + DIM), tl.load(part + DIM + 1), block_weighted
        )
    tl.store(output + cell * DIM + channels, weighted / total)


@triton.jit(do_not_specialize=["cache_pages", "layer"])
def _store(
    keys: tl.tensor,  # [rows, KV_HEADS, DIM]
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    values: tl.tensor,  # [rows, KV_HEADS, DIM]
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    positions: tl.tensor,  # [rows]
    page_starts: tl.tensor,  # [rows]
    pages: tl.tensor,
    address: tl.tensor,
    cache_pages: tl.tensor,
    layer: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """Put one head of one row of a decode step in the cache."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    channels = tl.arange(0, DIM)
    position = tl.load(positions + row)
    page = tl.load(pages + tl.load(page_starts + row) + position // PAGE).to(tl.int64)
    cells = (page * PAGE + position % PAGE) * DIM + channels
    key_memory, value_memory = head_memory(address, keys, cache_pages, layer, head, KV_HEADS, PAGE * DIM)
    tl.store(key_memory + cells, tl.load(keys + row * key_row_stride + head * key_head_stride + channels))
    tl.store(value_memory + cells, tl.load(values + row * value_row_stride + head * value_head_stride + channels))
