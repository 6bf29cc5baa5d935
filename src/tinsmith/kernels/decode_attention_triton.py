"""Attention for a decode step on a GPU, which reads a shared prefix once for all the rows that share it.

The step is cut into *tasks*: one of the `key_blocks`, for some neighbouring rows that have the same pages in it.
One kernel lists the tasks, once for each step. In each layer, one computes them, and one merges each row's blocks.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import exact, key_blocks
from tinsmith.kernels.early_launch import await_inputs, early_launch, launch_next
from tinsmith.kernels.exact_attention_triton import TUNED, settings_for
from tinsmith.kernels.key_blocks_triton import (
    NO_PEAK,
    SAME_ROUNDING,
    before_any_key,
    block_start,
    fold_keys,
    merge_block,
    oldest_key,
)
from tinsmith.kernels.paged_attention_common import KVCache
from tinsmith.kernels.paged_attention_triton import WIDEST_TUNED, geometry, head_memory
from tinsmith.kernels.tiles import MEDIUM_MEMORY, has_memory

DECODE = dict(ROWS=16, KEYS=32, num_warps=1, num_stages=5)
FEW_ROWS = 2
FEW_DECODE = dict(ROWS=16, KEYS=128, num_warps=4, num_stages=2)
"""For a step of few rows, which waits for each task rather than for memory."""
WIDE_DECODE = dict(ROWS=16, KEYS=64, num_warps=4, num_stages=3)
MODEST_DECODE = dict(ROWS=16, KEYS=16, num_warps=2, num_stages=2)
"""For float32, and for a GPU with less shared memory."""
DECODE_PROGRAMS = 4096
"""At most this many programs run. Each takes one task after another."""
MERGE = dict(AT_ONCE=8, num_warps=1)
TASK_FIELDS = tl.constexpr(3)
"""A task's block, its first row, and its number of rows."""
LISTED_ROWS = 512
"""How many rows one program lists the tasks of."""


class DecodeAttention:
    """Stores each row's key and value, and attends. The indices are on the device, as a CUDA graph needs them.

    No sequence has over `most_keys` tokens. By default, that is all that the cache holds.
    """

    def __init__(
        self, cache: KVCache, positions: Tensor, pages: Tensor, page_starts: Tensor, most_keys: int | None = None
    ) -> None:
        self._cache = cache
        self._indices = positions, pages, page_starts
        self._blocks = key_blocks.count_blocks(most_keys or cache.pages * cache.page_size)
        self._last_layer = len(cache.windows)

    def __call__(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        cache = self._cache
        rows, heads, head_dim = queries.shape
        sizes = geometry(cache, heads)
        settings = _settings(queries, cache.kv_heads)
        if layer <= self._last_layer:  # A new step has begun.
            self._tasks = self._list_tasks(rows, rows_each=settings["ROWS"] // sizes["GROUP"])
        self._last_layer = layer

        parts = queries.new_empty(rows, heads, self._blocks, head_dim, dtype=torch.float32)
        weights = queries.new_empty(rows, heads, self._blocks, 2, dtype=torch.float32)
        common = dict(WINDOW=cache.windows[layer], SHORTEST=key_blocks.SHORTEST)
        common |= SAME_ROUNDING | early_launch(cache.device)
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
            **sizes,
            **settings,
            **common,
        )
        output = queries.new_empty(queries.shape)
        positions, _, _ = self._indices
        _merge[rows, heads](
            parts, weights, self._blocks, positions, sinks, output, heads, head_dim, sizes["WIDTH"], **MERGE, **common
        )
        return output

    def _list_tasks(self, rows: int, rows_each: int) -> tuple[Tensor, Tensor]:
        """A table of tasks, and its first and its end entry. It grows from its middle towards both ends."""
        most = rows * self._blocks
        tasks = torch.empty(2 * most, TASK_FIELDS.value, dtype=torch.int32, device=self._cache.device)
        bounds = tasks.new_full((2,), most)
        sizes = dict(PAGE=self._cache.page_size, SHORTEST=key_blocks.SHORTEST, ROWS_EACH=rows_each, ROWS=LISTED_ROWS)
        grid = self._blocks, triton.cdiv(rows, LISTED_ROWS)
        _list_tasks[grid](tasks, bounds, *self._indices, rows, **sizes, num_warps=8)
        return tasks, bounds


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
def _share_block(
    positions: tl.tensor,
    pages: tl.tensor,
    page_starts: tl.tensor,
    rows: tl.tensor,  # [ROWS]
    is_pair: tl.tensor,  # [ROWS]: whether both this row and the next exist
    begin: tl.tensor,
    end: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """Whether each row and the next have the same pages in a block, which both have filled."""
    shares = (tl.load(positions + rows, is_pair, 0) >= end) & (tl.load(positions + rows + 1, is_pair, 0) >= end)
    own = pages + tl.load(page_starts + rows, shares, 0)[:, None]
    other = pages + tl.load(page_starts + rows + 1, shares, 0)[:, None]
    for first in range(begin // PAGE, tl.cdiv(end, PAGE), 8):
        places = first + tl.arange(0, 8)[None, :]
        mask = shares[:, None] & (places * PAGE < end)
        differs = tl.load(own + places, mask, 0) != tl.load(other + places, mask, 0)
        shares &= tl.max(differs.to(tl.int32), 1) == 0
    return shares


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["row_count"])
def _list_tasks(
    tasks: tl.tensor,  # out: [entries, TASK_FIELDS]
    bounds: tl.tensor,  # [2]: the first and the end entry that are taken
    positions: tl.tensor,  # [row_count]
    pages: tl.tensor,  # the page lists, one after the other
    page_starts: tl.tensor,  # [row_count]: where each row's list begins
    row_count: tl.tensor,
    PAGE: tl.constexpr,
    SHORTEST: tl.constexpr,
    ROWS_EACH: tl.constexpr,  # the most rows in a task
    ROWS: tl.constexpr,
) -> None:
    """The tasks of one block, for ROWS rows."""
    block = tl.program_id(0)
    begin = block_start(block, SHORTEST)
    end = block_start(block + 1, SHORTEST)
    numbers = tl.arange(0, ROWS)
    rows = tl.program_id(1) * ROWS + numbers
    has_block = tl.load(positions + rows, rows < row_count, -1) >= begin
    if tl.max(has_block.to(tl.int32)) == 0:
        return
    has_previous = (numbers > 0) & (rows < row_count)
    has_next = (numbers < ROWS - 1) & (rows + 1 < row_count)
    joins_previous = _share_block(positions, pages, page_starts, rows - 1, has_previous, begin, end, PAGE)
    joins_next = _share_block(positions, pages, page_starts, rows, has_next, begin, end, PAGE)

    # Each task is written by its last row.
    first_sharer = tl.associative_scan(tl.where(joins_previous, 0, rows), 0, _larger)
    count = (rows - first_sharer) % ROWS_EACH + 1
    is_last = has_block & ((count == ROWS_EACH) | ~joins_next)
    new_tasks = tl.sum(is_last.to(tl.int32))
    if end - begin > SHORTEST:  # Long tasks go in front, so that the GPU does not end on them.
        first_entry = tl.atomic_add(bounds, -new_tasks) - new_tasks
    else:
        first_entry = tl.atomic_add(bounds + 1, new_tasks)
    task = tasks + (first_entry + tl.cumsum(is_last.to(tl.int32), 0) - 1) * TASK_FIELDS
    tl.store(task, block, is_last)
    tl.store(task + 1, rows + 1 - count, is_last)
    tl.store(task + 2, count, is_last)


@triton.jit(do_not_specialize=["blocks", "cache_pages", "layer"])
def _decode(
    tasks: tl.tensor,  # These two are from `_list_tasks`.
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
) -> None:
    """Some tasks, each for one key-value head. The task with a row's last block first stores its key and value."""
    await_inputs()
    lines = tl.arange(0, ROWS)[:, None]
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
        own_queries = tl.load(
            queries + rows * query_row_stride + heads * query_head_stride + channels, is_real & inside, 0.0
        )
        key_memory, value_memory = head_memory(address, queries, cache_pages, layer, kv_head, KV_HEADS, PAGE * DIM)
        own_pages = pages + tl.load(page_starts + first_row)
        position = tl.load(positions + first_row)

        begin = block_start(block, SHORTEST)
        end = block_start(block + 1, SHORTEST)
        if position < end:
            end = position + 1
            key = tl.load(new_keys + first_row * key_row_stride + kv_head * key_head_stride + channels, inside)
            value = tl.load(new_values + first_row * value_row_stride + kv_head * value_head_stride + channels, inside)
            new_cells = (tl.load(own_pages + position // PAGE).to(tl.int64) * PAGE + position % PAGE) * DIM + channels
            tl.store(key_memory + new_cells, key, inside)
            tl.store(value_memory + new_cells, value, inside)
            tl.debug_barrier()  # Other threads load them again.
        if WINDOW is not None:
            oldest = oldest_key(tl.load(positions + rows, is_real, position), WINDOW)
            begin = tl.maximum(begin, tl.min(oldest))

        peak, total, weighted = before_any_key(None, heads, WIDTH)
        for step in range(begin // KEYS * KEYS, end, KEYS):
            columns = step + tl.arange(0, KEYS)
            present = (columns >= begin) & (columns < end)  # Any other place may hold NaN.
            slots = tl.load(own_pages + columns // PAGE, present, 0).to(tl.int64) * PAGE + columns % PAGE
            cells = slots[:, None] * DIM + channels
            keys = tl.load(key_memory + cells, present[:, None] & inside, 0.0)
            values = tl.load(value_memory + cells, present[:, None] & inside, 0.0)
            visible = present[None, :]
            if WINDOW is not None:
                visible = visible & (columns[None, :] >= oldest)
            peak, total, weighted = fold_keys(peak, total, weighted, own_queries, keys, values, visible, SCALE)

        part = (rows * (KV_HEADS * GROUP) + heads).to(tl.int64) * blocks + block
        tl.store(parts + part * DIM + channels, weighted, is_real & inside)
        tl.store(weights + part * 2, peak, is_real)
        tl.store(weights + part * 2 + 1, total, is_real)


@triton.jit(do_not_specialize=["blocks"])
def _merge(
    parts: tl.tensor,  # [rows, HEADS, blocks, DIM]
    weights: tl.tensor,  # [rows, HEADS, blocks, 2]
    blocks: tl.tensor,
    positions: tl.tensor,  # [rows]
    sinks: tl.tensor,  # [HEADS], or None
    output: tl.tensor,  # out: [rows, HEADS, DIM]
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,  # blocks whose loads overlap
    WINDOW: tl.constexpr,
    SHORTEST: tl.constexpr,
) -> None:
    """One head of one row."""
    launch_next()
    position = tl.load(positions + tl.program_id(0))  # No kernel of a step writes it.
    await_inputs()
    oldest = oldest_key(position, WINDOW)
    heads = tl.program_id(1) + tl.zeros((1, 1), tl.int32)
    lines = tl.program_id(0).to(tl.int64) * HEADS + heads
    channels = tl.arange(0, WIDTH)[None, :]
    peak, total, weighted = before_any_key(sinks, heads, WIDTH)
    first = 0
    while block_start(first, SHORTEST) <= position:
        loaded = ()  # type: tuple
        for offset in tl.static_range(AT_ONCE):
            block = first + offset
            is_seen = (block_start(block, SHORTEST) <= position) & (block_start(block + 1, SHORTEST) > oldest)
            part = lines * blocks + block
            block_peak = tl.load(weights + part * 2, is_seen, NO_PEAK)
            block_total = tl.load(weights + part * 2 + 1, is_seen, 0.0)
            block_weighted = tl.load(parts + part * DIM + channels, is_seen & (channels < DIM), 0.0)
            loaded += ((block_peak, block_total, block_weighted),)
        for offset in tl.static_range(AT_ONCE):
            block_peak, block_total, block_weighted = loaded[offset]
            peak, total, weighted = merge_block(peak, total, weighted, block_peak, block_total, block_weighted)
        first += AT_ONCE
    tl.store(output + lines * DIM + channels, weighted / total, channels < DIM)
