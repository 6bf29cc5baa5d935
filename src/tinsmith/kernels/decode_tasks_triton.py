"""Cutting a decode step's attention into *tasks*, on the device, once for all its layers.

A task is one of the `key_blocks`, for some neighbouring rows that have the same pages in it.
A prompt seldom ends where a block does. So the start of the block in which rows fork can be moved up to that fork.
The block before it, which they read together, then has all that they share.
In the exact mode and with a window, no block moves.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import key_blocks
from tinsmith.kernels.key_blocks_triton import block_start

TASK_FIELDS = tl.constexpr(5)
"""A task's block, its first row, its number of rows, and the positions at which its block begins and ends."""
LISTED_ROWS = 512
"""How many rows one program lists the tasks of."""


class Tasks(NamedTuple):
    """A table of tasks, which grows from its middle towards both ends."""

    table: Tensor
    bounds: Tensor
    """Its first and its end entry."""


def list_tasks(
    indices: tuple[Tensor, Tensor, Tensor],
    rows: int,
    blocks: int,
    page_size: int,
    rows_each: int,
    fork_step: int | None,
) -> Tasks:
    """The `indices` are the positions, pages and page starts. No row has more than so many `blocks`.

    A block's start is moved only to a multiple of `fork_step`, or with `None` not at all.
    """
    most = rows * blocks
    table = torch.empty(2 * most, TASK_FIELDS.value, dtype=torch.int32, device=indices[0].device)
    tasks = Tasks(table, table.new_full((2,), most))
    sizes = dict(PAGE=page_size, SHORTEST=key_blocks.SHORTEST, ROWS_EACH=rows_each, ROWS=LISTED_ROWS)
    grid = blocks, triton.cdiv(rows, LISTED_ROWS)
    _list_tasks[grid](*tasks, *indices, rows, **sizes, FORK_STEP=fork_step, num_warps=8)
    return tasks


@triton.jit
def _shared_until(
    positions: tl.tensor,
    pages: tl.tensor,
    page_starts: tl.tensor,
    rows: tl.tensor,  # [ROWS]
    is_pair: tl.tensor,  # [ROWS]: whether both this row and the next exist
    begin: tl.tensor,
    end: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """How far into a block each row and the next have the same pages, which both have filled. It is a position."""
    filled = tl.minimum(tl.load(positions + rows, is_pair, 0), tl.load(positions + rows + 1, is_pair, 0))
    until = tl.minimum(filled, end)
    own = pages + tl.load(page_starts + rows, is_pair, 0)[:, None]
    other = pages + tl.load(page_starts + rows + 1, is_pair, 0)[:, None]
    for first in range(begin // PAGE, tl.cdiv(end, PAGE), 8):
        places = first + tl.arange(0, 8)[None, :]
        mask = places * PAGE < until[:, None]
        differs = tl.load(own + places, mask, 0) != tl.load(other + places, mask, 0)
        until = tl.minimum(until, tl.min(tl.where(differs, places * PAGE, end), 1))
    return tl.maximum(until, begin)


@triton.jit
def _of_neighbour(values: tl.tensor, DISTANCE: tl.constexpr, otherwise: tl.tensor) -> tl.tensor:
    """For each row, the value of the row at this distance, if there is one."""
    others = tl.arange(0, values.shape[0]) + DISTANCE
    exists = (others >= 0) & (others < values.shape[0])
    return tl.where(exists, tl.gather(values, tl.where(exists, others, 0), 0), otherwise)


@triton.jit
def _moved_start(shared_until: tl.tensor, begin: tl.tensor, end: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Where a block starts for each row: at the fork, if the row parts from both its neighbours within the block."""
    fork = tl.maximum(shared_until, _of_neighbour(shared_until, -1, begin))
    return tl.where((fork < end) & (begin > 0), tl.maximum(fork // STEP * STEP, begin), begin)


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
    FORK_STEP: tl.constexpr,  # or None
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
    has_next = (numbers < ROWS - 1) & (rows + 1 < row_count)
    shared_until = _shared_until(positions, pages, page_starts, rows, has_next, begin, end, PAGE)
    joins_next = shared_until == end
    own_begin = begin
    own_end = end
    if FORK_STEP is not None:
        next_end = block_start(block + 2, SHORTEST)
        shared_in_next = _shared_until(positions, pages, page_starts, rows, has_next, end, next_end, PAGE)
        own_begin = _moved_start(shared_until, begin, end, FORK_STEP)
        own_end = _moved_start(shared_in_next, end, next_end, FORK_STEP)
        # A task has one end for all its rows, and they must share all up to there.
        joins_next &= (own_end <= shared_in_next) & (own_end == _of_neighbour(own_end, 1, end))
    joins_previous = _of_neighbour(joins_next.to(tl.int32), -1, 0) > 0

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
    tl.store(task + 3, own_begin, is_last)
    tl.store(task + 4, own_end, is_last)
