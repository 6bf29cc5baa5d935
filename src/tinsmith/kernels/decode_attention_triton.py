"""Attention for a decode step on a GPU, which reads a shared prefix once for all the rows that share it.

`decode_tasks_triton` cuts the step into tasks. In each layer, the kernel here computes them, and `decode_merge_triton`
merges each row's results. One warp takes several microseconds for a task, mostly to issue its instructions. So masks
and lookups for each key are avoided where they can be.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import exact, key_blocks
from tinsmith.kernels.decode_merge_triton import merge_blocks
from tinsmith.kernels.decode_tasks_triton import TASK_FIELDS, Tasks, list_tasks
from tinsmith.kernels.early_launch import await_inputs, early_launch, prefetch_rows
from tinsmith.kernels.exact_attention_triton import TUNED, settings_for
from tinsmith.kernels.key_blocks_triton import SAME_ROUNDING, before_any_key, block_start, fold_keys, oldest_key
from tinsmith.kernels.paged_attention_common import KVCache
from tinsmith.kernels.paged_attention_triton import WIDEST_TUNED, geometry, head_memory, load_heads
from tinsmith.kernels.streams import in_background
from tinsmith.kernels.tiles import MEDIUM_MEMORY, has_memory

DECODE = dict(ROWS=16, KEYS=32, num_warps=1, num_stages=3)
FEW_ROWS = 8
FEW_DECODE = dict(ROWS=16, KEYS=64, num_warps=4, num_stages=3)
"""For a step of few rows, which waits for each task rather than for memory."""
WIDE_DECODE = dict(ROWS=16, KEYS=64, num_warps=4, num_stages=3)
MODEST_DECODE = dict(ROWS=16, KEYS=16, num_warps=2, num_stages=2)
"""For float32, and for a GPU with less shared memory."""
DECODE_PROGRAMS = 4096
"""At most this many programs run. Each takes one task after another."""
PREFETCHERS = 120
"""So many tasks bring their first keys into L2 while the queries are still computed. That slows a step of few rows."""


class DecodeAttention:
    """Stores each row's key and value, and attends. The indices are on the device, as a CUDA graph needs them.

    No sequence has over `most_keys` tokens. By default, that is all that the cache holds.
    The values after a row's own, up to the end of its page, may be overwritten with zeros.
    """

    def __init__(
        self, cache: KVCache, positions: Tensor, pages: Tensor, page_starts: Tensor, most_keys: int | None = None
    ) -> None:
        self._cache = cache
        self._indices = positions, pages, page_starts
        self._blocks = key_blocks.count_blocks(most_keys or cache.pages * cache.page_size)
        self._last_layer = len(cache.windows)
        self._await_tasks: Callable[[], Tasks] | None = None

    @contextmanager
    def step(self, rows: int, heads: int) -> Iterator[None]:
        """List a step's tasks beside the work that comes before its first attention, which otherwise does that."""
        self._start_listing(rows, heads)
        try:
            yield
        finally:
            self._finish_listing()  # After an error, the capture of a CUDA graph could not end without this.

    def _start_listing(self, rows: int, heads: int) -> None:
        cache = self._cache
        queries = torch.empty(rows, heads, cache.head_dim, dtype=cache.dtype, device=cache.device)
        rows_each = _settings(queries, cache.kv_heads)["ROWS"] // (heads // cache.kv_heads)
        listing = partial(list_tasks, self._indices, rows, self._blocks, cache.page_size, rows_each)
        self._await_tasks = in_background(cache.device, listing)

    def _finish_listing(self) -> None:
        if self._await_tasks is not None:
            self._tasks = self._await_tasks()
            self._await_tasks = None

    def __call__(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        cache = self._cache
        rows, heads, head_dim = queries.shape
        if layer <= self._last_layer and self._await_tasks is None:
            self._start_listing(rows, heads)
        self._last_layer = layer
        # A kernel that is launched early reads its tasks without waiting, so the first of a step is not.
        options = early_launch(cache.device) if self._await_tasks is None else {}
        self._finish_listing()

        parts = queries.new_empty(rows, heads, self._blocks, head_dim, dtype=torch.float32)
        weights = queries.new_empty(rows, heads, self._blocks, 2, dtype=torch.float32)
        _decode[(min(rows * cache.kv_heads * self._blocks, DECODE_PROGRAMS),)](
            *self._tasks,
            queries,
            *queries.stride()[:2],
            keys,
            *keys.stride()[:2],
            values,
            *values.stride()[:2],
            parts,
            weights,
            self._blocks,
            *self._indices,
            cache.address,
            cache.pages,
            layer,
            SCALE=math.log2(math.e) / math.sqrt(head_dim),  # The softmax is computed in base 2.
            WINDOW=cache.windows[layer],
            SHORTEST=key_blocks.SHORTEST,
            PREFETCHERS=PREFETCHERS if rows > FEW_ROWS else 0,
            **geometry(cache, heads),
            **_settings(queries, cache.kv_heads),
            **SAME_ROUNDING,
            **options,
        )
        output = queries.new_empty(queries.shape)
        positions, _, _ = self._indices
        merge_blocks(parts, weights, positions, sinks, cache.windows[layer], output)
        return output


def _settings(queries: Tensor, kv_heads: int) -> dict[str, int]:
    """`ROWS` counts lines. A task has one for each head of each of its rows that reads one key-value head."""
    rows, heads, head_dim = queries.shape
    if queries.dtype == torch.float32 or not has_memory(queries.device, MEDIUM_MEMORY):
        settings = MODEST_DECODE
    elif head_dim > WIDEST_TUNED:
        settings = WIDE_DECODE
    else:
        settings = FEW_DECODE if rows <= FEW_ROWS else DECODE
    if exact.ENABLED:
        in_training = settings_for(queries, kv_heads)
        sums_alike = settings is DECODE and in_training == TUNED  # Each warp has 16 whole lines of 32 keys.
        if not sums_alike:
            return in_training
    return settings | {"ROWS": max(settings["ROWS"], triton.next_power_of_2(heads // kv_heads))}


@triton.jit
def _cells_by_page(
    own_pages: tl.tensor, step: tl.tensor, end: tl.tensor, KEYS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Where a step's keys lie, with one lookup for each page. Beyond the `end`, the last page repeats."""
    columns = tl.arange(0, KEYS)
    starts = tl.zeros((KEYS,), tl.int64)
    for first in tl.static_range(0, KEYS, PAGE):
        page = tl.load(own_pages + tl.minimum(step + first, end - 1).to(tl.uint32) // PAGE)
        starts = tl.where(columns >= first, page.to(tl.int64) * (PAGE * DIM), starts)
    return starts + (columns & (PAGE - 1)) * DIM


@triton.jit
def _cells_by_key(own_pages: tl.tensor, positions: tl.tensor, PAGE: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """Where the keys at these positions lie."""
    return (tl.load(own_pages + positions // PAGE).to(tl.int64) * PAGE + positions % PAGE) * DIM


@triton.jit(do_not_specialize=["blocks", "cache_pages", "layer"])
def _decode(
    tasks: tl.tensor,  # These two are the `Tasks`.
    bounds: tl.tensor,
    queries: tl.tensor,  # [rows, heads, DIM]
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    new_keys: tl.tensor,  # [rows, KV_HEADS, DIM]
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    new_values: tl.tensor,  # [rows, KV_HEADS, DIM]
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    parts: tl.tensor,  # out: [rows, heads, blocks, DIM], the weighted sums
    weights: tl.tensor,  # out: [rows, heads, blocks, 2], the peaks and totals
    blocks: tl.tensor,
    positions: tl.tensor,  # [rows]
    pages: tl.tensor,  # the page lists, one after the other
    page_starts: tl.tensor,  # [rows]: where each row's list begins
    address: tl.tensor,  # [1]: where the cache's memory is
    cache_pages: tl.tensor,
    layer: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,  # lines in a task
    KEYS: tl.constexpr,  # keys loaded at a time
    WINDOW: tl.constexpr,  # or None
    SHORTEST: tl.constexpr,
    PREFETCHERS: tl.constexpr,
) -> None:
    """Some tasks, each for one key-value head. The task with a row's last block first stores its key and value.

    A place outside a sequence may hold NaN, which a weight of zero would not hide. So no such value is ever loaded.
    """
    BY_PAGE: tl.constexpr = WINDOW is None and KEYS % PAGE == 0
    lines = tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, KEYS)
    channels = tl.arange(0, WIDTH)[None, :]
    inside = channels < DIM
    first_job = tl.load(bounds) * KV_HEADS + tl.program_id(0)
    for job in range(first_job, tl.load(bounds + 1) * KV_HEADS, tl.num_programs(0)):
        kv_head = job % KV_HEADS
        task = tasks + job // KV_HEADS * TASK_FIELDS
        block = tl.load(task)
        first_row = tl.load(task + 1)
        is_real = lines < tl.load(task + 2) * GROUP
        rows = first_row + lines // GROUP
        heads = kv_head * GROUP + lines % GROUP
        key_memory, value_memory = head_memory(address, queries, cache_pages, layer, kv_head, KV_HEADS, PAGE * DIM)
        own_pages = pages + tl.load(page_starts + first_row)
        position = tl.load(positions + first_row)
        begin = block_start(block, SHORTEST)
        end = block_start(block + 1, SHORTEST)
        if WINDOW is not None:
            oldest = oldest_key(tl.load(positions + rows, is_real, position), WINDOW)
            begin = tl.maximum(begin, tl.min(oldest))
        if PREFETCHERS and job - first_job + tl.program_id(0) < PREFETCHERS:
            ahead = _cells_by_key(own_pages, tl.minimum(begin + tl.arange(0, SHORTEST)[:, None], position), PAGE, DIM)
            prefetch_rows(key_memory + ahead, DIM, 2)
            prefetch_rows(value_memory + ahead, DIM, 2)

        await_inputs()
        own_queries = tl.load(
            queries + rows * query_row_stride + heads * query_head_stride + channels, is_real & inside, 0.0
        )
        if position < end:
            end = position + 1
            key = tl.load(new_keys + first_row * key_row_stride + kv_head * key_head_stride + channels, inside)
            value = tl.load(new_values + first_row * value_row_stride + kv_head * value_head_stride + channels, inside)
            new_cells = _cells_by_key(own_pages, position, PAGE, DIM) + channels
            tl.store(key_memory + new_cells, key, inside)
            tl.store(value_memory + new_cells, value, inside)
            if BY_PAGE:  # The page is loaded whole.
                later = 1 + tl.arange(0, PAGE)[:, None]
                tl.store(value_memory + new_cells + later * DIM, 0.0, (position % PAGE + later < PAGE) & inside)
            tl.debug_barrier()  # Other threads load them again.

        peak, total, weighted = before_any_key(None, heads, WIDTH)
        for step in range(begin // KEYS * KEYS, tl.where(begin < end, end, 0), KEYS):
            visible = columns[None, :] < end - step
            if WINDOW is not None:
                visible = visible & (step + columns[None, :] >= oldest)
            if BY_PAGE:
                cells = _cells_by_page(own_pages, step, end, KEYS, PAGE, DIM)
            else:
                seen = tl.minimum(tl.maximum(step + columns, begin), end - 1)
                cells = _cells_by_key(own_pages, seen, PAGE, DIM)
            keys = load_heads(key_memory + cells, DIM, WIDTH)
            values = load_heads(value_memory + cells, DIM, WIDTH)
            peak, total, weighted = fold_keys(peak, total, weighted, own_queries, keys, values, visible, SCALE)

        first_part = (first_row * KV_HEADS + kv_head).to(tl.int64) * GROUP * blocks + block
        part = (lines // GROUP * KV_HEADS * GROUP + lines % GROUP) * blocks
        tl.store(parts + first_part * DIM + (part * DIM + channels), weighted, is_real & inside)
        tl.store(weights + first_part * 2 + part * 2, peak, is_real)
        tl.store(weights + first_part * 2 + part * 2 + 1, total, is_real)
