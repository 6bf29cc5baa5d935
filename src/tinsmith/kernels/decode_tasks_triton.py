"""Cutting a decode step's attention into *tasks*, on the device, once for all its layers.

A task is one of the `key_blocks`, for some neighbouring rows that have the same pages in it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import key_blocks
from tinsmith.kernels.key_blocks_triton import block_start

TASK_FIELDS = tl.constexpr(3)
"""A task's block, its first row, and its number of rows."""
LISTED_ROWS = 512
"""How many rows one program lists the tasks of."""


class Tasks(NamedTuple):
    """A table of tasks, which grows from its middle towards both ends."""

    table: Tensor
    bounds: Tensor
    """Its first and its end entry."""


def list_tasks(indices: tuple[Tensor, Tensor, Tensor], rows: int, blocks: int, page_size: int, rows_each: int) -> Tasks:
    """The `indices` are the positions, pages and page starts. No row has more than so many `blocks`."""
    most = rows * blocks
    table = torch.empty(2 * most, TASK_FIELDS.value, dtype=torch.int32, device=indices[0].device)
    tasks = Tasks(table, table.new_full((2,), most))
    sizes = dict(PAGE=page_size, SHORTEST=key_blocks.SHORTEST, ROWS_EACH=rows_each, ROWS=LISTED_ROWS)
    _list_tasks[blocks, triton.cdiv(rows, LISTED_ROWS)](*tasks, *indices, rows, **sizes, num_warps=8)
    return tasks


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
