"""The grouped product: rows lie sorted in groups, and each group is multiplied by a matrix of its own.

The work is cut into tiles of one group's rows, so it follows the number of rows, and an empty group costs nothing.
`lax.ragged_dot` would not do: on CPUs and GPUs it multiplies every matrix by all the rows, most of them set to zero.
That costs as much as a dense model, and lets a NaN in one tenant's matrix into every row.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tinsmith.backends.jax import grouped_kernels
from tinsmith.backends.jax.layout import Layout, power_of_two


class Groups(NamedTuple):
    """Ranges of rows that do not overlap. All are int32 [groups]."""

    starts: jax.Array
    stops: jax.Array
    matrices: jax.Array
    """The index of each one's matrix. No two have the same."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_product(
    layout: Layout,
    x: jax.Array,  # [rows, inputs]
    weights: jax.Array,  # [matrices, outputs, inputs]. Each is rounded to the type of `x` as it is read.
    groups: Groups,
) -> jax.Array:
    """[rows, outputs], with zeros for the rows that are in no group. It runs on one device, within `per_shard`."""
    return _product(layout, x, weights, groups, transposed=False)


def _forward(layout: Layout, x: jax.Array, weights: jax.Array, groups: Groups) -> tuple[jax.Array, Any]:
    return grouped_product(layout, x, weights, groups), (x, weights, groups)


def _backward(layout: Layout, arguments: Any, upstream: jax.Array) -> tuple[Any, ...]:
    x, weights, groups = arguments
    of_x = _product(layout, upstream, weights, groups, transposed=True)
    size = _tile_rows(layout, len(x), groups)
    if layout.expert_kernels:
        of_weights = grouped_kernels.gradients(layout, x, upstream, groups, size, len(weights))
    else:
        of_weights = _gradients_loop(x, upstream, groups, size, len(weights))
    return of_x, of_weights.astype(weights.dtype), None


grouped_product.defvjp(_forward, _backward)


def _product(layout: Layout, x: jax.Array, weights: jax.Array, groups: Groups, transposed: bool) -> jax.Array:
    size = _tile_rows(layout, len(x), groups)
    if layout.expert_kernels:
        tiles, _ = _cut_into_tiles(groups, len(x), size)
        return grouped_kernels.product(layout, x, weights, tiles, size, transposed)
    return _product_loop(x, weights, groups, size, transposed)


def _tile_rows(layout: Layout, rows: int, groups: Groups) -> int:
    """About as many as a group has on average: few in a decoding step, and many in training."""
    average = -(-rows // len(groups.starts))
    size = max(grouped_kernels.SHORTEST_SIDE, power_of_two(average))
    if layout.expert_kernels:
        return min(size, grouped_kernels.SUMMED_SIDE)
    return min(size, layout.sizes.tile, rows)


def _cut_into_tiles(groups: Groups, rows: int, size: int) -> tuple[Groups, jax.Array]:
    """Tiles of up to `size` rows, and their count. Empty ones follow, up to the most that any grouping could need."""
    counts = (groups.stops - groups.starts + size - 1) // size
    ends = jnp.cumsum(counts)
    tiles = jnp.arange(rows // size + min(len(counts), rows))
    group = jnp.minimum(jnp.searchsorted(ends, tiles, side="right", method="compare_all"), len(counts) - 1)
    starts = groups.starts[group] + (tiles - (ends - counts)[group]) * size
    stops = jnp.minimum(starts + size, groups.stops[group])
    return Groups(starts, stops, groups.matrices[group]), ends[-1]


def _window(tiles: Groups, tile: jax.Array, rows: int, size: int) -> tuple[jax.Array, jax.Array]:
    """The first of `size` rows that hold a tile, and which of them are its own, as [size, 1]."""
    first = jnp.minimum(tiles.starts[tile], rows - size)
    indices = first + jnp.arange(size)[:, None]
    return first, (tiles.starts[tile] <= indices) & (indices < tiles.stops[tile])


def _product_loop(x: jax.Array, weights: jax.Array, groups: Groups, size: int, transposed: bool) -> jax.Array:
    rows = len(x)
    tiles, count = _cut_into_tiles(groups, rows, size)

    def run_tile(tile: jax.Array, y: jax.Array) -> jax.Array:
        first, is_own = _window(tiles, tile, rows, size)
        matrix = weights[tiles.matrices[tile]].astype(x.dtype)
        product = lax.dynamic_slice_in_dim(x, first, size) @ (matrix if transposed else matrix.T)
        merged = jnp.where(is_own, product, lax.dynamic_slice_in_dim(y, first, size))
        return lax.dynamic_update_slice_in_dim(y, merged, first, axis=0)

    width = weights.shape[2 if transposed else 1]
    return lax.fori_loop(0, count, run_tile, jnp.zeros((rows, width), x.dtype))


def _gradients_loop(x: jax.Array, upstream: jax.Array, groups: Groups, size: int, matrices: int) -> jax.Array:
    """The gradients of all the matrices, in float32. Other groups' rows are replaced on both sides of the product."""
    rows = len(x)
    tiles, count = _cut_into_tiles(groups, rows, size)

    def run_tile(tile: jax.Array, total: jax.Array) -> jax.Array:
        first, is_own = _window(tiles, tile, rows, size)
        inputs = jnp.where(is_own, lax.dynamic_slice_in_dim(x, first, size), 0)
        of_outputs = jnp.where(is_own, lax.dynamic_slice_in_dim(upstream, first, size), 0)
        matrix = tiles.matrices[tile]
        gradient = total[matrix] + jnp.matmul(of_outputs.T, inputs, preferred_element_type=jnp.float32)
        return lax.dynamic_update_index_in_dim(total, gradient, matrix, axis=0)

    return lax.fori_loop(0, count, run_tile, jnp.zeros((matrices, upstream.shape[1], x.shape[1]), jnp.float32))
