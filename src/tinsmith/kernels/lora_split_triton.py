"""A linear module with its adapters for a few rows, as in decoding, in two short kernels.

Few rows cannot occupy a GPU, and a program that walks all the inputs is slow. So the inputs are split into *segments*.
The first kernel multiplies each by the base weight and by each row's A. The second adds up those terms, and applies B.
"""

import torch
import triton
import triton.language as tl

from tinsmith.kernels import exact
from tinsmith.kernels.early_launch import await_inputs, early_launch
from tinsmith.kernels.lora_tables_triton import FIELDS, RANK_BLOCK, band_of, read_entry, slice_ends, slice_of
from tinsmith.kernels.routing import SMALL_TILE, FixedRouting, Routing, Site
from tinsmith.kernels.tiles import LARGE_MEMORY, has_memory

MOST_ROWS = SMALL_TILE
TERMS = dict(SEGMENT=1024, COLUMNS=64, STEP=128, num_warps=4, num_stages=5)
FLOAT32_TERMS = TERMS | {"num_stages": 3}
FINISH = dict(COLUMNS=64, num_warps=4)


def takes(x: torch.Tensor, routing: Routing) -> bool:
    """Whether these kernels are the ones for an input: a small decode step's. The exact mode may not split a sum."""
    is_small_step = isinstance(routing, FixedRouting) and len(x) <= MOST_ROWS
    return is_small_step and not exact.ENABLED and has_memory(x.device, LARGE_MEMORY)


def split_linear(x: torch.Tensor, weight: torch.Tensor, site: Site, routing: Routing) -> torch.Tensor:
    rows = len(x)
    slices = len(site.outputs)
    segments = triton.cdiv(site.inputs, TERMS["SEGMENT"])
    base_terms = x.new_empty(segments, rows, len(weight), dtype=torch.float32)
    low_terms = x.new_empty(segments, rows, slices, routing.rank, dtype=torch.float32)
    common = routing.tiles, base_terms, low_terms, rows, slices, routing.rank
    options = early_launch(x.device)

    shrinkers = len(routing.tiles) * slices
    programs = (shrinkers + triton.cdiv(len(weight), TERMS["COLUMNS"])) * segments
    sizes = site.inputs, len(weight), site.first_row, shrinkers
    settings = FLOAT32_TERMS if x.dtype == torch.float32 else TERMS
    _terms[(programs,)](*common, x, weight, *sizes, ROWS=SMALL_TILE, **settings, **options)

    output = x.new_empty(rows, len(weight))
    ends = slice_ends(site.outputs)
    grid = (triton.cdiv(max(site.outputs), FINISH["COLUMNS"]), slices, len(routing.tiles))
    _finish[grid](*common, output, site.first_up_row, *ends, segments, SMALL_TILE, **FINISH, **options)
    return output


@triton.jit
def _multiply(
    x: tl.tensor,  # [ROWS, 1]: where each row starts
    matrix: tl.tensor,  # [STEP, columns]: the numbers for the first inputs
    stride: tl.tensor,  # in the matrix, from one input to the next
    is_row: tl.tensor,
    is_column: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
) -> tl.tensor:
    """The product over the inputs from `begin` to `end`."""
    steps = tl.arange(0, matrix.shape[0])
    acc = tl.zeros((x.shape[0], matrix.shape[1]), tl.float32)
    for done in range(begin, end, matrix.shape[0]):
        left = tl.load(x + done + steps[None, :], is_row & (steps[None, :] < end - done), 0.0)
        right = tl.load(matrix + done * stride, is_column & (steps[:, None] < end - done), 0.0)
        acc = tl.dot(left, right, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["row_count", "slices", "first_row", "shrinkers"])
def _terms(
    table: tl.tensor,  # [tiles, FIELDS], which no kernel writes
    base_terms: tl.tensor,  # out: [segments, row_count, outputs]
    low_terms: tl.tensor,  # out: [segments, row_count, slices, low_rank]
    row_count: tl.tensor,
    slices: tl.tensor,
    low_rank: tl.tensor,
    x: tl.tensor,  # [row_count, inputs]
    weight: tl.tensor,  # [outputs, inputs]
    inputs: tl.tensor,
    outputs: tl.tensor,
    first_row: tl.tensor,
    shrinkers: tl.tensor,
    ROWS: tl.constexpr,
    SEGMENT: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One segment times one tile's A for one slice, in the first `shrinkers` jobs, or else times some of the weight."""
    segments = tl.cdiv(inputs, SEGMENT)
    segment = tl.program_id(0) % segments
    job = tl.program_id(0) // segments
    begin = segment * SEGMENT
    end = tl.minimum(begin + SEGMENT, inputs)
    rows = tl.arange(0, ROWS)[:, None]
    steps = tl.arange(0, STEP)[:, None]
    if job < shrinkers:
        index = job % slices
        entry = table + job // slices * FIELDS
        first, stop, rank = read_entry(entry)
        band = band_of(entry + 3, x.dtype.element_ty, first_row + index * inputs, rank)
        if rank > 0:  # Otherwise it ends at once, and makes room.
            await_inputs()
        is_own = (rows >= first) & (rows < stop)
        for block in range(0, rank, RANK_BLOCK):
            ranks = (block + tl.arange(0, RANK_BLOCK))[None, :]
            low = _multiply(x + rows * inputs, band + steps * rank + ranks, rank, is_own, ranks < rank, begin, end)
            tl.store(low_terms + ((segment * row_count + rows) * slices + index) * low_rank + ranks, low, is_own)
    else:
        columns = (job - shrinkers) * COLUMNS + tl.arange(0, COLUMNS)
        weight_rows = weight + tl.minimum(columns, outputs - 1).to(tl.int64) * inputs
        await_inputs()
        is_row = rows < row_count
        is_column = columns[None, :] < outputs
        base = _multiply(x + rows * inputs, weight_rows[None, :] + steps, 1, is_row, is_column, begin, end)
        tl.store(base_terms + (segment * row_count + rows) * outputs + columns[None, :], base, is_row & is_column)


@triton.jit
def _add_up(terms: tl.tensor, stride: tl.tensor, mask: tl.tensor, SEGMENTS: tl.constexpr) -> tl.tensor:
    """All are loaded before the first is needed, so that their latencies overlap."""
    loaded = ()  # type: tuple
    for segment in tl.static_range(SEGMENTS):
        loaded += (tl.load(terms + segment * stride, mask, 0.0),)
    total = loaded[0]
    for segment in tl.static_range(1, SEGMENTS):
        total += loaded[segment]
    return total


@triton.jit(do_not_specialize=["row_count", "slices", "first_row"])
def _finish(
    table: tl.tensor,
    base_terms: tl.tensor,
    low_terms: tl.tensor,
    row_count: tl.tensor,
    slices: tl.tensor,
    low_rank: tl.tensor,
    output: tl.tensor,  # out: [row_count, end2]
    first_row: tl.tensor,
    end0: tl.tensor,
    end1: tl.tensor,
    end2: tl.tensor,
    SEGMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Some columns of one slice, for one tile."""
    index = tl.program_id(1)
    entry = table + tl.program_id(2) * FIELDS
    first, stop, rank = read_entry(entry)
    start, size = slice_of(index, end0, end1, end2)
    if first == stop or tl.program_id(0) * COLUMNS >= size:
        return
    band = band_of(entry + 3, output.dtype.element_ty, first_row, rank)
    scale = tl.load(entry + 5).to(tl.int32).to(tl.float32, bitcast=True)
    rows = (first + tl.arange(0, ROWS))[:, None]
    columns = (start + tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    ranks = tl.arange(0, RANK_BLOCK)
    is_row = rows < stop
    is_column = columns < start + size
    up = band + columns * rank + ranks[:, None]
    lows = low_terms + (rows * slices + index) * low_rank + ranks[None, :]
    low_stride = row_count * slices * low_rank

    first_up = tl.load(up, is_column & (rank > 0), 0.0)  # No kernel of a step writes an adapter.
    await_inputs()
    first_low = _add_up(lows, low_stride, is_row & (rank > 0), SEGMENTS) * scale
    acc = _add_up(base_terms + rows * end2 + columns, row_count * end2, is_row & is_column, SEGMENTS)
    acc = tl.dot(first_low.to(first_up.dtype), first_up, acc, input_precision="ieee")
    for block in tl.range(RANK_BLOCK, rank, RANK_BLOCK, num_stages=1):
        low = _add_up(lows + block, low_stride, is_row, SEGMENTS) * scale
        acc = tl.dot(low.to(first_up.dtype), tl.load(up + block, is_column, 0.0), acc, input_precision="ieee")
    tl.store(output + rows * end2 + columns, acc, is_row & is_column)
