"""The second kernel of a split product: it adds up the segments' terms, applies B, and does what follows the product.

A kernel takes over a microsecond however little it does. So there is one for each thing that may follow a product.
Each program takes some columns for one entry of the routing's table. It loads B while the first kernel still runs.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels.early_launch import await_inputs, early_launch, launch_next
from tinsmith.kernels.lora_tables_triton import FIELDS, RANK_BLOCK, band_of, read_entry, scale_of, slice_ends, slice_of
from tinsmith.kernels.pointwise_triton import inverse_rms, load_float, norm_weights
from tinsmith.kernels.routing import SMALL_TILE, Site

TABLE_ROWS = tl.constexpr(SMALL_TILE)
"""The most rows in an entry of the routing's table."""
NARROW_ROWS = 256
"""Up to here, the kernels need narrower tiles to occupy the GPU."""
WIDEST_IN_LAYER = 1 << 15
LOGIT_COLUMNS = 256
"""The tile for a wider product, which is an output layer."""


class LateNorm(NamedTuple):
    """An RMS norm whose division is left to the product that reads it. No kernel then has to see a whole row."""

    scaled: Tensor
    """[rows, width]: the norm's input times its weight."""
    mean_squares: Tensor
    """float32 [rows, a power of two]: terms of each row's mean square, with the epsilon."""


class Terms(NamedTuple):
    """What the first kernel leaves of a product. The kernels here take it as one argument."""

    table: Tensor
    """[tiles, FIELDS]: the routing's."""
    base: Tensor
    """[base_count, rows, outputs]"""
    low: Tensor
    """float32 [low_count, rows, slices, rank]"""
    mean_squares: Tensor | None
    """Those of a `LateNorm`, if that was the product's input."""
    first_b_row: int
    ends: tuple[int, ...]
    """Where each slice's columns end."""
    rank: int
    slices: tl.constexpr
    base_count: tl.constexpr
    low_count: tl.constexpr
    square_count: tl.constexpr


def terms_of(table: Tensor, base: Tensor, low: Tensor, mean_squares: Tensor | None, site: Site) -> Terms:
    low_count, _, slices, rank = low.shape
    counts = slices, len(base), low_count, 0 if mean_squares is None else mean_squares.shape[1]
    ends = tuple(slice_ends(site.outputs))
    return Terms(table, base, low, mean_squares, site.first_up_row, ends, rank, *map(tl.constexpr, counts))


def _tile_columns(rows: int) -> int:
    return 64 if rows <= NARROW_ROWS else 128


def finish(terms: Terms, dtype: torch.dtype) -> Tensor:
    """The product, [rows, outputs]."""
    _, rows, outputs = terms.base.shape
    output = terms.base.new_empty(rows, outputs, dtype=dtype)
    widest = max(end - start for start, end in pairwise((0, *terms.ends)))
    columns = LOGIT_COLUMNS if widest > WIDEST_IN_LAYER else _tile_columns(rows)
    grid = triton.cdiv(widest, columns), terms.slices.value, len(terms.table)
    _finish[grid](terms, rows, output, columns, **early_launch(output.device))
    return output


def finish_swiglu(terms: Terms, dtype: torch.dtype) -> Tensor:
    """`swiglu` of a product whose two slices are a gate and an up projection."""
    _, rows, outputs = terms.base.shape
    output = terms.base.new_empty(rows, outputs // 2, dtype=dtype)
    columns = _tile_columns(rows)
    grid = triton.cdiv(outputs // 2, columns), len(terms.table)
    _finish_swiglu[grid](terms, rows, output, columns, **early_launch(output.device))
    return output


def finish_rotated(
    terms: Terms, dtype: torch.dtype, rotation: Tensor, norms: tuple[Tensor, ...], eps: float
) -> tuple[Tensor, ...]:
    """`split_rotate` of a product whose slices are the queries, keys and values."""
    _, rows, outputs = terms.base.shape
    dim = rotation.shape[1]
    output = terms.base.new_empty(rows, outputs // dim, dim, dtype=dtype)
    q_norm, k_norm = norms or (None, None)
    grid = outputs // dim, len(terms.table)
    _finish_rotated[grid](terms, rows, output, rotation, q_norm, k_norm, eps, dim, **early_launch(output.device))
    return output.tensor_split([end // dim for end in terms.ends[:2]], dim=1)


def finish_add_norm(
    terms: Terms, residual: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[LateNorm, Tensor]:
    """`add_norm` of a product with one slice."""
    rows, width = residual.shape
    columns = _tile_columns(rows)
    tiles = triton.cdiv(width, columns)
    total = torch.empty_like(residual)
    mean_squares = residual.new_empty(rows, triton.next_power_of_2(tiles), dtype=torch.float32)
    normed = LateNorm(torch.empty_like(residual), mean_squares)
    grid = mean_squares.shape[1], len(terms.table)
    tensors = residual, weight, total, *normed
    _finish_add_norm[grid](terms, rows, *tensors, eps, offset, columns, **early_launch(total.device))
    return normed, total


class _Entry(NamedTuple):
    """An entry of the routing's table, as a program has read it."""

    rows: tl.tensor
    """[TABLE_ROWS, 1]"""
    is_row: tl.tensor
    is_unused: tl.tensor
    rank: tl.tensor
    scale: tl.tensor
    b: tl.tensor
    """A pointer to the product's first B."""


@triton.jit
def _read(terms: Terms, number: tl.tensor, dtype: tl.constexpr) -> _Entry:
    fields = terms.table + number * FIELDS
    first, stop, rank = read_entry(fields)
    rows = (first + tl.arange(0, TABLE_ROWS))[:, None]
    b = band_of(fields + 3, dtype, tl.cast(terms.first_b_row, tl.int64), rank)
    return _Entry(rows, rows < stop, first == stop, rank, scale_of(fields), b)


@triton.jit
def _own_columns(start: tl.tensor, size: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[1, COLUMNS]: this program's columns of a slice, and which of them exist."""
    columns = (start + tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return columns, columns < start + size


@triton.jit
def _load_b(entry: _Entry, columns: tl.tensor, is_column: tl.tensor, first_rank: tl.tensor) -> tl.tensor:
    """[RANK_BLOCK, columns]. No kernel of a step writes an adapter, so this need not wait for any."""
    ranks = first_rank + tl.arange(0, RANK_BLOCK)[:, None]
    return tl.load(entry.b + columns * entry.rank + ranks, is_column & (entry.rank > 0), 0.0)


@triton.jit
def _load_terms(first: tl.tensor, stride: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """One tile of each segment's result."""
    loaded = ()  # type: tuple
    for segment in tl.static_range(COUNT):
        loaded += (tl.load(first + segment * stride, mask, 0.0),)
    return loaded


@triton.jit
def _add_up(terms: tl.tuple) -> tl.tensor:
    """The sum in float32.

    The last addition is a reduction. Otherwise Triton brings each term into the layout of the product that follows,
    and so waits for one load after the other.
    """
    total = terms[0].to(tl.float32)
    for index in tl.static_range(1, len(terms) - 1):
        total += terms[index]
    if len(terms) > 1:
        total = tl.sum(tl.join(total, terms[len(terms) - 1]), 2)
    return total


@triton.jit
def _products(
    terms: Terms,
    row_count: tl.tensor,
    entry: _Entry,
    slices: tl.tuple,  # for each tile: the slice that it lies in,
    columns: tl.tuple,  # its columns as [1, COLUMNS],
    first_bs: tl.tuple,  # and its first block of B
    is_column: tl.tensor,
) -> tl.tuple:
    """Some tiles of the product, rounded to B's type. All their terms are loaded before the first is needed."""
    dtype: tl.constexpr = first_bs[0].dtype
    rows, is_row, _, rank, scale, _ = entry
    lows = terms.low + rows * terms.slices * terms.rank + tl.arange(0, RANK_BLOCK)[None, :]
    low_stride = row_count * terms.slices * terms.rank
    bases = terms.base + rows * terms.ends[2]
    base_stride = row_count * terms.ends[2]

    if terms.mean_squares is not None:
        places = rows * terms.square_count + tl.arange(0, terms.square_count)[None, :]
        mean_squares = tl.load(terms.mean_squares + places, is_row, 1.0)
    loaded = ()  # type: tuple
    for tile in tl.static_range(len(columns)):
        low_terms = _load_terms(lows + slices[tile] * terms.rank, low_stride, is_row & (rank > 0), terms.low_count)
        base_terms = _load_terms(bases + columns[tile], base_stride, is_row & is_column, terms.base_count)
        loaded += ((low_terms, base_terms),)

    products = ()  # type: tuple
    for tile in tl.static_range(len(columns)):
        first_low = _add_up(loaded[tile][0]) * scale
        acc = tl.dot(first_low.to(dtype), first_bs[tile], _add_up(loaded[tile][1]), input_precision="ieee")
        for block in tl.range(RANK_BLOCK, rank, RANK_BLOCK, num_stages=1):
            low = _add_up(_load_terms(lows + slices[tile] * terms.rank + block, low_stride, is_row, terms.low_count))
            b = _load_b(entry, columns[tile], is_column, block)
            acc = tl.dot((low * scale).to(dtype), b, acc, input_precision="ieee")
        if terms.mean_squares is not None:
            acc *= tl.rsqrt(tl.sum(mean_squares, 1, keep_dims=True))
        products += (acc.to(dtype),)
    return products


@triton.jit(do_not_specialize=["row_count"])
def _finish(
    terms: Terms,
    row_count: tl.tensor,
    output: tl.tensor,  # out: [row_count, outputs]
    COLUMNS: tl.constexpr,
) -> None:
    """Some columns of one slice."""
    index = tl.program_id(1)
    entry = _read(terms, tl.program_id(2), output.dtype.element_ty)
    start, size = slice_of(index, *terms.ends)
    if entry.is_unused | (tl.program_id(0) * COLUMNS >= size):
        return
    columns, is_column = _own_columns(start, size, COLUMNS)
    b = _load_b(entry, columns, is_column, 0)

    await_inputs()
    (product,) = _products(terms, row_count, entry, (index,), (columns,), (b,), is_column)
    tl.store(output + entry.rows * terms.ends[2] + columns, product, entry.is_row & is_column)


@triton.jit(do_not_specialize=["row_count"])
def _finish_swiglu(
    terms: Terms,
    row_count: tl.tensor,
    output: tl.tensor,  # out: [row_count, outputs / 2]
    COLUMNS: tl.constexpr,
) -> None:
    """The same columns of both slices."""
    launch_next()
    entry = _read(terms, tl.program_id(1), output.dtype.element_ty)
    if entry.is_unused:
        return
    width = terms.ends[0]
    columns, is_column = _own_columns(0, width, COLUMNS)
    gate_b = _load_b(entry, columns, is_column, 0)
    up_b = _load_b(entry, width + columns, is_column, 0)

    await_inputs()
    gate, up = _products(terms, row_count, entry, (0, 1), (columns, width + columns), (gate_b, up_b), is_column)
    gate = gate.to(tl.float32)
    output += entry.rows * width
    tl.store(output + columns, gate * tl.sigmoid(gate) * up.to(tl.float32), entry.is_row & is_column)


@triton.jit(do_not_specialize=["row_count"])
def _finish_rotated(
    terms: Terms,
    row_count: tl.tensor,
    output: tl.tensor,  # out: [row_count, outputs]
    rotation: tl.tensor,  # [row_count, DIM], which no kernel of a layer writes
    q_norm: tl.tensor,  # [DIM], or None
    k_norm: tl.tensor,  # likewise
    EPS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """One head, whose halves are `first` and `second`."""
    launch_next()
    HALF: tl.constexpr = DIM // 2
    entry = _read(terms, tl.program_id(1), output.dtype.element_ty)
    if entry.is_unused:
        return
    start = tl.program_id(0) * DIM
    index = (start >= terms.ends[0]).to(tl.int32) + (start >= terms.ends[1]).to(tl.int32)
    channels = tl.arange(0, HALF)[None, :]
    cos = tl.load(rotation + entry.rows * DIM + channels, entry.is_row)
    sin = tl.load(rotation + entry.rows * DIM + HALF + channels, entry.is_row)
    if q_norm is not None:
        first_gain = norm_weights(index == 0, q_norm, k_norm, channels)
        second_gain = norm_weights(index == 0, q_norm, k_norm, channels + HALF)
    columns = start + channels
    every = channels < HALF
    first_b = _load_b(entry, columns, every, 0)
    second_b = _load_b(entry, columns + HALF, every, 0)

    await_inputs()
    halves = _products(terms, row_count, entry, (index, index), (columns, columns + HALF), (first_b, second_b), every)
    first = halves[0].to(tl.float32)
    second = halves[1].to(tl.float32)
    if q_norm is not None:
        scale = inverse_rms(first * first + second * second, DIM, EPS)
        first *= scale * first_gain
        second *= scale * second_gain
    is_value = index == 2
    output += entry.rows * terms.ends[2] + columns
    tl.store(output, tl.where(is_value, halves[0], first * cos - second * sin), entry.is_row)
    tl.store(output + HALF, tl.where(is_value, halves[1], second * cos + first * sin), entry.is_row)


@triton.jit(do_not_specialize=["row_count"])
def _finish_add_norm(
    terms: Terms,
    row_count: tl.tensor,
    residual: tl.tensor,  # [row_count, outputs]
    weight: tl.tensor,  # [outputs]
    total: tl.tensor,  # out: [row_count, outputs]
    scaled: tl.tensor,  # out: [row_count, outputs]
    mean_squares: tl.tensor,  # out: [row_count, programs]
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Some columns, which give one term of each row's mean square. Programs past the last column write one too."""
    launch_next()
    entry = _read(terms, tl.program_id(1), total.dtype.element_ty)
    if entry.is_unused:
        return
    width = terms.ends[0]
    columns, is_column = _own_columns(0, width, COLUMNS)
    cells = entry.rows * width + columns
    gain = load_float(weight + columns, is_column) + OFFSET
    b = _load_b(entry, columns, is_column, 0)

    await_inputs()
    earlier = tl.load(residual + cells, entry.is_row & is_column, 0.0)
    (product,) = _products(terms, row_count, entry, (0,), (columns,), (b,), is_column)
    value = product.to(tl.float32) + earlier.to(tl.float32)
    tl.store(total + cells, value, entry.is_row & is_column)
    tl.store(scaled + cells, value * gain, entry.is_row & is_column)
    squares = tl.sum(value * value, 1, keep_dims=True)
    programs = tl.num_programs(0)
    tl.store(mean_squares + entry.rows * programs + tl.program_id(0), squares / width + EPS / programs, entry.is_row)
