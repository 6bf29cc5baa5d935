"""A linear module with its adapters for the few rows of a decode step, in two short kernels.

Few rows cannot occupy a GPU, and a program that walks all the inputs is slow. So the inputs are split into *segments*.
The first kernel multiplies each by the base weight and by each row's A. The second adds up those terms, and applies B.
"""

import torch
import triton
import triton.language as tl

from tinsmith.kernels.early_launch import await_inputs, early_launch
from tinsmith.kernels.lora_split_plans import FEW_ROWS, Plan
from tinsmith.kernels.lora_tables_triton import FIELDS, RANK_BLOCK, band_of, read_entry, slice_ends, slice_of
from tinsmith.kernels.routing import SMALL_TILE, Routing, Site

TABLE_ROWS = tl.constexpr(SMALL_TILE)
"""The most rows in an entry of the routing's table."""
LOW_STEP = tl.constexpr(128)


def split_linear(x: torch.Tensor, weight: torch.Tensor, site: Site, routing: Routing, plan: Plan) -> torch.Tensor:
    """With one segment, the result has the bits of the exact mode's product, followed by its adapters."""
    rows = len(x)
    outputs = len(weight)
    slices = len(site.outputs)
    segments = triton.cdiv(site.inputs, plan.segment)
    base_terms = x.new_empty(segments, rows, outputs, dtype=x.dtype if segments == 1 else torch.float32)
    low_terms = x.new_empty(segments, rows, slices, routing.rank, dtype=torch.float32)
    common = routing.tiles, base_terms, low_terms, rows, slices, routing.rank
    options = early_launch(x.device)

    shrinkers = len(routing.tiles) * slices
    jobs = shrinkers + triton.cdiv(rows, plan.tile.ROWS) * triton.cdiv(outputs, plan.tile.COLUMNS)
    sizes = site.inputs, outputs, plan.segment, site.first_row, shrinkers
    _terms[(jobs * segments,)](*common, x, weight, *sizes, **plan.tile._asdict(), **options)

    output = x.new_empty(rows, outputs)
    ends = slice_ends(site.outputs)
    columns = 64 if rows <= FEW_ROWS else 128
    grid = (triton.cdiv(max(site.outputs), columns), slices, len(routing.tiles))
    _finish[grid](*common, output, site.first_up_row, *ends, segments, columns, **options)
    return output


@triton.jit
def _multiply(
    matrix: tl.tensor,  # [columns, 1]: each column's number for the first input
    stride: tl.tensor,  # in the matrix, from one input to the next
    is_column: tl.tensor,
    x: tl.tensor,  # [1, rows]: where each row starts
    is_row: tl.tensor,
    size: tl.tensor,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> tl.tensor:
    """The product over `size` inputs, as [columns, rows]: Hopper's fastest products need 64 lines on the left."""
    steps = tl.arange(0, STEP)
    if EARLY:
        left = tl.load(matrix + steps[None, :] * stride, is_column & (steps[None, :] < size), 0.0)
        await_inputs()
        right = tl.load(x + steps[:, None], is_row & (steps[:, None] < size), 0.0)
        acc = tl.dot(left, right, input_precision="ieee")
    else:
        await_inputs()
        acc = tl.zeros((matrix.shape[0], x.shape[1]), tl.float32)
        for done in range(0, size, STEP):
            inputs = done + steps
            left = tl.load(matrix + inputs[None, :] * stride, is_column & (inputs[None, :] < size), 0.0)
            right = tl.load(x + inputs[:, None], is_row & (inputs[:, None] < size), 0.0)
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
    segment_size: tl.tensor,
    first_row: tl.tensor,
    shrinkers: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One segment times one of a table entry's A's, in the first `shrinkers` jobs, or else times a tile's weights."""
    segments = tl.cdiv(inputs, segment_size)
    segment = tl.program_id(0) % segments
    job = tl.program_id(0) // segments
    begin = segment * segment_size
    size = tl.minimum(segment_size, inputs - begin)
    x += begin
    if job < shrinkers:
        OWN_STEP: tl.constexpr = STEP if EARLY else LOW_STEP
        index = job % slices
        entry = table + job // slices * FIELDS
        first, stop, rank = read_entry(entry)
        band = band_of(entry + 3, x.dtype.element_ty, first_row + index * inputs + begin, rank)
        own_rows = (first + tl.arange(0, TABLE_ROWS))[None, :]
        is_own = own_rows < stop
        low_terms += (segment * row_count * slices + index) * low_rank
        for block in tl.range(0, rank, RANK_BLOCK, num_stages=1):
            ranks = (block + tl.arange(0, RANK_BLOCK))[:, None]
            low = _multiply(band + ranks, rank, ranks < rank, x + own_rows * inputs, is_own, size, OWN_STEP, EARLY)
            tl.store(low_terms + own_rows * slices * low_rank + ranks, low, is_own)
    else:
        row_tiles = tl.cdiv(row_count, ROWS)
        rows = ((job - shrinkers) % row_tiles * ROWS + tl.arange(0, ROWS))[None, :]
        columns = ((job - shrinkers) // row_tiles * COLUMNS + tl.arange(0, COLUMNS))[:, None]
        is_row = rows < row_count
        is_column = columns < outputs
        weight_rows = weight + begin + columns.to(tl.int64) * inputs
        base = _multiply(weight_rows, 1, is_column, x + rows * inputs, is_row, size, STEP, EARLY)
        tl.store(base_terms + (segment * row_count + rows) * outputs + columns, base, is_row & is_column)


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
    COLUMNS: tl.constexpr,
) -> None:
    """Some columns of one slice, for one entry of the table."""
    index = tl.program_id(1)
    entry = table + tl.program_id(2) * FIELDS
    first, stop, rank = read_entry(entry)
    start, size = slice_of(index, end0, end1, end2)
    if first == stop or tl.program_id(0) * COLUMNS >= size:
        return
    band = band_of(entry + 3, output.dtype.element_ty, first_row, rank)
    scale = tl.load(entry + 5).to(tl.int32).to(tl.float32, bitcast=True)
    rows = (first + tl.arange(0, TABLE_ROWS))[:, None]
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
    acc = _add_up(base_terms + rows * end2 + columns, row_count * end2, is_row & is_column, SEGMENTS).to(tl.float32)
    acc = tl.dot(first_low.to(first_up.dtype), first_up, acc, input_precision="ieee")
    for block in tl.range(RANK_BLOCK, rank, RANK_BLOCK, num_stages=1):
        low = _add_up(lows + block, low_stride, is_row, SEGMENTS) * scale
        acc = tl.dot(low.to(first_up.dtype), tl.load(up + block, is_column, 0.0), acc, input_precision="ieee")
    tl.store(output + rows * end2 + columns, acc, is_row & is_column)
