"""A linear module with its adapters for the few rows of a decode step or a short prefill, in two short kernels.

Few rows cannot occupy a GPU, and a program that walks all the inputs is slow. So the inputs are split into *segments*.
The first kernel multiplies each by the base weight and by each row's A. The second adds up those terms, and applies B.
A plan may leave the base weight to cuBLAS, whose result is then the only term of that product.
"""

from functools import partial

import torch
import triton
import triton.language as tl

from tinsmith.kernels.early_launch import await_inputs, early_launch, launch_next
from tinsmith.kernels.lora_split_plans import Plan
from tinsmith.kernels.lora_tables_triton import FIELDS, RANK_BLOCK, band_of, read_entry, scale_of, slice_ends, slice_of
from tinsmith.kernels.products import repeated_linear
from tinsmith.kernels.routing import SMALL_TILE, Routing, Site
from tinsmith.kernels.streams import side_by_side

TABLE_ROWS = tl.constexpr(SMALL_TILE)
"""The most rows in an entry of the routing's table."""
LOW_STEP = tl.constexpr(128)
NARROW_FINISH_ROWS = 64
"""Up to here, the second kernel needs narrower tiles to occupy the GPU."""


def split_linear(
    x: torch.Tensor, weight: torch.Tensor, site: Site, routing: Routing, plan: Plan, swiglu: bool = False
) -> torch.Tensor:
    """With one segment, the result has the bits of the exact mode's product, followed by its adapters.

    With `swiglu`, the two slices are a gate and an up projection, and the result is their SwiGLU.
    """
    x = x.contiguous()
    weight = weight.contiguous()
    rows = len(x)
    slices = len(site.outputs)
    segments = triton.cdiv(site.inputs, plan.segment)
    low_terms = x.new_empty(segments, rows, slices, routing.rank, dtype=torch.float32)
    multiply = partial(_launch_terms, x, weight, site, routing, plan, low_terms)
    if plan.base_by_cublas:
        base, _ = side_by_side(x.device, partial(repeated_linear, x, weight), partial(multiply, None))
        base_terms = base[None]
    else:
        base_terms = x.new_empty(segments, rows, len(weight), dtype=x.dtype if segments == 1 else torch.float32)
        multiply(base_terms)

    output = x.new_empty(rows, site.outputs[0] if swiglu else len(weight))
    columns = 64 if rows <= NARROW_FINISH_ROWS else 128
    grid = (triton.cdiv(max(site.outputs), columns), 1 if swiglu else slices, len(routing.tiles))
    sizes = rows, slices, routing.rank, site.first_up_row, *slice_ends(site.outputs)
    constants = dict(BASE_TERMS=len(base_terms), LOW_TERMS=segments, COLUMNS=columns, SWIGLU=swiglu)
    _finish[grid](routing.tiles, base_terms, low_terms, output, *sizes, **constants, **early_launch(x.device))
    return output


def _launch_terms(
    x: torch.Tensor,
    weight: torch.Tensor,
    site: Site,
    routing: Routing,
    plan: Plan,
    low_terms: torch.Tensor,
    base_terms: torch.Tensor | None,
) -> None:
    segments, rows, slices, low_rank = low_terms.shape
    shrinkers = len(routing.tiles) * slices
    jobs = shrinkers
    if base_terms is not None:
        jobs += triton.cdiv(rows, plan.tile.ROWS) * triton.cdiv(len(weight), plan.tile.COLUMNS)
    tensors = routing.tiles, base_terms, low_terms, x, weight
    sizes = rows, slices, low_rank, site.inputs, len(weight), plan.segment, site.first_row, shrinkers
    _terms[(jobs * segments,)](*tensors, *sizes, **plan.tile._asdict(), **early_launch(x.device))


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
    base_terms: tl.tensor,  # out: [segments, row_count, outputs], or None if all jobs are shrinkers
    low_terms: tl.tensor,  # out: [segments, row_count, slices, low_rank]
    x: tl.tensor,  # [row_count, inputs]
    weight: tl.tensor,  # [outputs, inputs]
    row_count: tl.tensor,
    slices: tl.tensor,
    low_rank: tl.tensor,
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
    if base_terms is None:  # Rows without an adapter would otherwise let this kernel end before the one before it.
        await_inputs()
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
    elif base_terms is not None:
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
    base_terms: tl.tensor,  # [BASE_TERMS, row_count, end2]
    low_terms: tl.tensor,  # [LOW_TERMS, row_count, slices, low_rank]
    output: tl.tensor,  # out: [row_count, end2], or with SWIGLU half as wide
    row_count: tl.tensor,
    slices: tl.tensor,
    low_rank: tl.tensor,
    first_row: tl.tensor,
    end0: tl.tensor,
    end1: tl.tensor,
    end2: tl.tensor,
    BASE_TERMS: tl.constexpr,
    LOW_TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SWIGLU: tl.constexpr,
) -> None:
    """Some columns of one slice, or with SWIGLU of both, for one entry of the table."""
    if SWIGLU:
        launch_next()
    PARTS: tl.constexpr = 2 if SWIGLU else 1
    dtype: tl.constexpr = output.dtype.element_ty
    index = tl.program_id(1)
    entry = table + tl.program_id(2) * FIELDS
    first, stop, rank = read_entry(entry)
    start, size = slice_of(index, end0, end1, end2)
    if first == stop or tl.program_id(0) * COLUMNS >= size:
        return
    band = band_of(entry + 3, dtype, first_row, rank)
    scale = scale_of(entry)
    rows = (first + tl.arange(0, TABLE_ROWS))[:, None]
    columns = (start + tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    ranks = tl.arange(0, RANK_BLOCK)
    is_row = rows < stop
    is_column = columns < start + size
    mask = is_row & is_column
    up = band + columns * rank + ranks[:, None]
    lows = low_terms + (rows * slices + index) * low_rank + ranks[None, :]
    low_stride = row_count * slices * low_rank

    first_ups = ()  # type: tuple
    for part in tl.static_range(PARTS):  # No kernel of a step writes an adapter.
        first_ups += (tl.load(up + part * size * rank, is_column & (rank > 0), 0.0),)
    await_inputs()
    sums = ()  # type: tuple
    for part in tl.static_range(PARTS):
        first_low = _add_up(lows + part * low_rank, low_stride, is_row & (rank > 0), LOW_TERMS) * scale
        base = _add_up(base_terms + rows * end2 + part * size + columns, row_count * end2, mask, BASE_TERMS)
        sums += ((first_low, base),)

    results = ()  # type: tuple
    for part in tl.static_range(PARTS):
        first_low, base = sums[part]
        acc = tl.dot(first_low.to(dtype), first_ups[part], base.to(tl.float32), input_precision="ieee")
        for block in tl.range(RANK_BLOCK, rank, RANK_BLOCK, num_stages=1):
            low = _add_up(lows + part * low_rank + block, low_stride, is_row, LOW_TERMS) * scale
            further_up = tl.load(up + part * size * rank + block, is_column, 0.0)
            acc = tl.dot(low.to(dtype), further_up, acc, input_precision="ieee")
        results += (acc.to(dtype),)
    if SWIGLU:
        gate = results[0].to(tl.float32)
        tl.store(output + rows * size + columns, gate * tl.sigmoid(gate) * results[1].to(tl.float32), mask)
    else:
        tl.store(output + rows * end2 + columns, results[0], mask)
