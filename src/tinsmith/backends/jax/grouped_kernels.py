"""The grouped product and its matrices' gradients as Pallas kernels, for NVIDIA GPUs. `grouped` has the same as loops.

A program loads only its own group's rows, and zeros in place of all others.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from tinsmith.backends.jax.layout import Layout, power_of_two

SHORTEST_SIDE = 16
"""Of a product on the tensor cores."""
SUMMED_SIDE = 64
"""The most that one step of a program sums over."""
RESULT_SIDE = 128
"""The most channels in a program's result."""


def product(
    layout: Layout,
    x: jax.Array,  # [rows, inputs], or if `transposed` [rows, outputs]
    weights: jax.Array,  # [matrices, outputs, inputs]
    tiles: Any,  # `Groups` of up to `size` rows each.
    size: int,
    transposed: bool,
) -> jax.Array:
    """A program for each tile and range of the result's channels."""
    rows, depth = x.shape
    width = weights.shape[2 if transposed else 1]
    step_side = _side(depth, SUMMED_SIDE)
    result_side = _side(width, RESULT_SIDE)

    def grouped_product(starts: Any, stops: Any, matrices: Any, x: Any, weights: Any, _: Any, y: Any) -> None:
        tile = pl.program_id(0)
        own_rows = _Range(starts[tile], size, stops[tile])
        channels = _Range(pl.program_id(1) * result_side, result_side, width)
        matrix = matrices[tile]

        def step(index: Any, total: jax.Array) -> jax.Array:
            summed = _Range(index * step_side, step_side, depth)
            inputs = _load(x, (), own_rows, summed)
            if transposed:
                return total + _dot(inputs, _load(weights, (matrix,), summed, channels), 1, 0)
            return total + _dot(inputs, _load(weights, (matrix,), channels, summed), 1, 1)

        @pl.when(own_rows.start < own_rows.stop)
        def run() -> None:
            total = lax.fori_loop(0, pl.cdiv(depth, step_side), step, jnp.zeros((size, result_side), jnp.float32))
            _store(y, (), own_rows, channels, total)

    grid = (len(tiles.starts), pl.cdiv(width, result_side))
    return _fill(layout, grouped_product, grid, [*tiles, x, weights], jnp.zeros((rows, width), x.dtype))


def gradients(
    layout: Layout,
    x: jax.Array,  # [rows, inputs]
    upstream: jax.Array,  # [rows, outputs]: the gradient of the product.
    groups: Any,  # `Groups`
    size: int,  # The rows in one step.
    count: int,  # The matrices.
) -> jax.Array:
    """float32 [matrices, outputs, inputs]. A program for each group and rectangle of its matrix."""
    outputs = upstream.shape[1]
    inputs = x.shape[1]
    output_side = _side(outputs, RESULT_SIDE)
    input_side = _side(inputs, RESULT_SIDE)

    def grouped_gradients(starts: Any, stops: Any, matrices: Any, x: Any, upstream: Any, _: Any, result: Any) -> None:
        group = pl.program_id(0)
        start = starts[group]
        stop = stops[group]
        own_outputs = _Range(pl.program_id(1) * output_side, output_side, outputs)
        own_inputs = _Range(pl.program_id(2) * input_side, input_side, inputs)

        def step(index: Any, total: jax.Array) -> jax.Array:
            rows = _Range(start + index * size, size, stop)
            return total + _dot(_load(upstream, (), rows, own_outputs), _load(x, (), rows, own_inputs), 0, 0)

        steps = lax.div(stop - start + size - 1, size)
        total = lax.fori_loop(0, steps, step, jnp.zeros((output_side, input_side), jnp.float32))
        _store(result, (matrices[group],), own_outputs, own_inputs, total)

    grid = (len(groups.starts), pl.cdiv(outputs, output_side), pl.cdiv(inputs, input_side))
    zeros = jnp.zeros((count, outputs, inputs), jnp.float32)
    return _fill(layout, grouped_gradients, grid, [*groups, x, upstream], zeros)


class _Range:
    """`size` indices from `start`, of which only those before `stop` are read or written."""

    def __init__(self, start: Any, size: int, stop: Any) -> None:
        self.start = start
        self.stop = stop
        self.indices = pl.ds(start, size)
        self.is_inside = start + jnp.arange(size) < stop


def _load(ref: Any, leading: tuple[Any, ...], rows: _Range, columns: _Range) -> jax.Array:
    mask = rows.is_inside[:, None] & columns.is_inside[None, :]
    return triton.load(ref.at[*leading, rows.indices, columns.indices], mask=mask, other=0.0)


def _store(ref: Any, leading: tuple[Any, ...], rows: _Range, columns: _Range, values: jax.Array) -> None:
    mask = rows.is_inside[:, None] & columns.is_inside[None, :]
    triton.store(ref.at[*leading, rows.indices, columns.indices], values.astype(ref.dtype), mask=mask)


def _dot(a: jax.Array, b: jax.Array, axis_of_a: int, axis_of_b: int) -> jax.Array:
    contracted = ((axis_of_a,), (axis_of_b,))
    return lax.dot_general(a, b.astype(a.dtype), (contracted, ((), ())), preferred_element_type=jnp.float32)


def _side(length: int, longest: int) -> int:
    return min(longest, max(SHORTEST_SIDE, power_of_two(length)))


def _fill(
    layout: Layout, body: Callable[..., None], grid: tuple[int, ...], inputs: list[jax.Array], zeros: jax.Array
) -> jax.Array:
    """Run a kernel whose programs see all of each array, and write into `zeros`."""
    call = pl.pallas_call(
        body,
        out_shape=jax.ShapeDtypeStruct(zeros.shape, zeros.dtype),
        grid=grid,
        input_output_aliases={len(inputs): 0},
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=layout.platform == "cpu",
    )
    return call(*inputs, zeros)
