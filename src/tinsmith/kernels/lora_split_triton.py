"""A linear module with its adapters for the few rows of a decode step or a short prefill, in two short kernels.

Few rows cannot occupy a GPU, and a program that walks all the inputs is slow. So the inputs are split into *segments*.
The first kernel multiplies each by the base weight and by each row's A. The second, in `lora_finish_triton`, adds up
those terms and applies B. A plan may leave the base weight to cuBLAS, whose result is then that product's only term.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tinsmith.kernels.early_launch import await_inputs, early_launch, launch_next, prefetch_rows
from tinsmith.kernels.lora_finish_triton import TABLE_ROWS, LateNorm, Terms, finish, terms_of
from tinsmith.kernels.lora_split_plans import Plan, plan_for
from tinsmith.kernels.lora_tables_triton import FIELDS, RANK_BLOCK, band_of, read_entry
from tinsmith.kernels.products import repeated_linear
from tinsmith.kernels.routing import Routing, Site
from tinsmith.kernels.streams import side_by_side
from tinsmith.kernels.tiles import copies_in_bulk

LOW_STEP = tl.constexpr(128)


def split_linear(x: torch.Tensor, weight: torch.Tensor, site: Site, routing: Routing, plan: Plan) -> torch.Tensor:
    """With one segment, the result has the bits of the exact mode's product, followed by its adapters."""
    return finish(multiply_segments(x, weight, site, routing, plan), x.dtype)


def multiply_segments(
    x: torch.Tensor | LateNorm, weight: torch.Tensor, site: Site, routing: Routing, plan: Plan | None = None
) -> Terms:
    """The first kernel, by default with the plan that should be fastest."""
    mean_squares = None
    if isinstance(x, LateNorm):
        x, mean_squares = x
    x = x.contiguous()
    weight = weight.contiguous()
    plan = plan or plan_for(x, site)
    rows = len(x)
    segments = triton.cdiv(site.inputs, plan.segment)
    low_terms = x.new_empty(segments, rows, len(site.outputs), routing.rank, dtype=torch.float32)
    multiply = partial(_launch_terms, x, weight, site, routing, plan, low_terms)
    if plan.base_by_cublas:
        base, _ = side_by_side(x.device, partial(repeated_linear, x, weight), partial(multiply, None))
        base_terms = base[None]
    else:
        base_terms = x.new_empty(segments, rows, len(weight), dtype=x.dtype if segments == 1 else torch.float32)
        multiply(base_terms)
    return terms_of(routing.tiles, base_terms, low_terms, mean_squares, site)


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
    tile = plan.tile
    x_tiles = weight_tiles = None
    if base_terms is not None:
        jobs += triton.cdiv(rows, tile.ROWS) * triton.cdiv(len(weight), tile.COLUMNS)
        if not tile.EARLY and copies_in_bulk(x) and copies_in_bulk(weight):
            x_tiles = TensorDescriptor.from_tensor(x, [tile.ROWS, tile.STEP])
            weight_tiles = TensorDescriptor.from_tensor(weight, [tile.COLUMNS, tile.STEP])
    tensors = routing.tiles, base_terms, low_terms, x, weight, x_tiles, weight_tiles
    sizes = rows, slices, low_rank, site.inputs, len(weight), plan.segment, site.first_row, shrinkers
    _terms[(jobs * segments,)](*tensors, *sizes, **tile._asdict(), PREFETCH=plan.prefetches, **early_launch(x.device))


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


@triton.jit
def _multiply_in_bulk(
    weight_tiles: tl.tensor, column: tl.tensor, x_tiles: tl.tensor, row: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """The same, for the tile at this column and row, with copies that the GPU makes by itself and pads with zeros."""
    COLUMNS: tl.constexpr = weight_tiles.block_shape[0]
    ROWS: tl.constexpr = x_tiles.block_shape[0]
    await_inputs()
    acc = tl.zeros((COLUMNS, ROWS), tl.float32)
    for done in range(begin, end, x_tiles.block_shape[1]):
        acc = tl.dot(weight_tiles.load([column, done]), x_tiles.load([row, done]).T, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["row_count", "slices", "first_row", "shrinkers"])
def _terms(
    table: tl.tensor,  # [tiles, FIELDS], which no kernel writes
    base_terms: tl.tensor,  # out: [segments, row_count, outputs], or None if all jobs are shrinkers
    low_terms: tl.tensor,  # out: [segments, row_count, slices, low_rank]
    x: tl.tensor,  # [row_count, inputs]
    weight: tl.tensor,  # [outputs, inputs]
    x_tiles: tl.tensor,  # These two are tensor descriptors of `x` and `weight`, or None.
    weight_tiles: tl.tensor,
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
    PREFETCH: tl.constexpr,
) -> None:
    """One segment times one of a table entry's A's, in the first `shrinkers` jobs, or else times a tile's weights."""
    if EARLY:  # Then the next products can load their weights meanwhile, too.
        launch_next()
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
        row = (job - shrinkers) % row_tiles * ROWS
        column = (job - shrinkers) // row_tiles * COLUMNS
        rows = (row + tl.arange(0, ROWS))[None, :]
        columns = (column + tl.arange(0, COLUMNS))[:, None]
        is_row = rows < row_count
        is_column = columns < outputs
        weight_rows = weight + begin + tl.minimum(columns, outputs - 1).to(tl.int64) * inputs
        if PREFETCH and row == 0:
            prefetch_rows(weight_rows, size, 4)
        if x_tiles is None:
            base = _multiply(weight_rows, 1, is_column, x + rows * inputs, is_row, size, STEP, EARLY)
        else:
            base = _multiply_in_bulk(weight_tiles, column, x_tiles, row, begin, begin + size)
        tl.store(base_terms + (segment * row_count + rows) * outputs + columns, base, is_row & is_column)
