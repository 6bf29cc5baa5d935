"""Flash attention, one tile at a time. A tile visits only the keys or queries of its own sequences.

These functions read with `source[..., pl.ds(start, size), :]` and allow any leading dimensions, so the same code is the
body of a Pallas kernel, on references to one head, and of a plain XLA loop, on arrays of all heads.
In a packed row, `starts[t]` is where token t's sequence starts and `stops[t]` is where the next one does.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

HIDDEN = -1e30
"""The score of a key that may not be seen. It is finite, so that a tile of only such keys gives no NaN."""
Pair = tuple[jax.Array, jax.Array]


def attend(q: jax.Array, first: Any, stop: Any, read: Callable[[Any], tuple[jax.Array, ...]]) -> Pair:
    """The output and the log of the softmax's sum. `read` gives a step's keys, values and mask."""

    def step(index: Any, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        output, peak, total = carry
        k, v, visible = read(index)
        scores = jnp.where(visible, _scores(q, k), HIDDEN)
        new_peak = jnp.maximum(peak, scores.max(axis=-1))
        weights, decay = jnp.exp(scores - new_peak[..., None]), jnp.exp(peak - new_peak)
        return output * decay[..., None] + _mix(weights, v), new_peak, total * decay + weights.sum(axis=-1)

    rows = q.shape[:-1]
    empty = jnp.zeros(q.shape, jnp.float32), jnp.full(rows, HIDDEN, jnp.float32), jnp.zeros(rows, jnp.float32)
    output, peak, total = lax.fori_loop(first, stop, step, empty)
    return (output / total[..., None]).astype(q.dtype), peak + jnp.log(total)


def outputs(tile: Any, size: int, starts: Any, q: Any, k: Any, v: Any) -> Pair:
    def read(other: Any) -> tuple[jax.Array, ...]:
        return _rows(k, other, size), _rows(v, other, size), _visible(starts, tile, other, size)

    return attend(_rows(q, tile, size), lax.div(starts[tile * size], size), tile + 1, read)


def query_gradients(
    tile: Any, size: int, starts: Any, q: Any, k: Any, v: Any, upstream: Any, log_sums: Any, offsets: Any
) -> tuple[jax.Array]:
    """`upstream` is the gradient of the outputs, and `offsets` is its inner product with them."""
    q, upstream = _rows(q, tile, size), _rows(upstream, tile, size)
    log_sums, offsets = _cells(log_sums, tile, size)[..., None], _cells(offsets, tile, size)[..., None]

    def step(other: Any, total: jax.Array) -> jax.Array:
        keys = _rows(k, other, size)
        weights = jnp.where(_visible(starts, tile, other, size), jnp.exp(_scores(q, keys) - log_sums), 0.0)
        return total + _mix(weights * (_inner(upstream, _rows(v, other, size)) - offsets), keys)

    total = lax.fori_loop(lax.div(starts[tile * size], size), tile + 1, step, jnp.zeros(q.shape, jnp.float32))
    return ((total * q.shape[-1] ** -0.5).astype(q.dtype),)


def key_value_gradients(
    tile: Any, size: int, stops: Any, q: Any, k: Any, v: Any, upstream: Any, log_sums: Any, offsets: Any
) -> Pair:
    """Scores are [keys, queries] here, so that no product needs its left side transposed."""
    k, v = _rows(k, tile, size), _rows(v, tile, size)
    own, own_stops = _places(tile, size)[:, None], _cells(stops, tile, size)[:, None]

    def step(other: Any, totals: Pair) -> Pair:
        queries, gradients = _rows(q, other, size), _rows(upstream, other, size)
        places = _places(other, size)[None, :]
        weights = jnp.exp(_scores(k, queries) - _cells(log_sums, other, size)[..., None, :])
        weights = jnp.where((own <= places) & (places < own_stops), weights, 0.0)
        of_scores = weights * (_inner(v, gradients) - _cells(offsets, other, size)[..., None, :])
        return totals[0] + _mix(of_scores, queries), totals[1] + _mix(weights, gradients)

    stop = lax.div(stops[tile * size + size - 1] + size - 1, size)
    of_keys, of_values = lax.fori_loop(tile, stop, step, (jnp.zeros(k.shape, jnp.float32),) * 2)
    return (of_keys * k.shape[-1] ** -0.5).astype(k.dtype), of_values.astype(v.dtype)


def paged_outputs(q: jax.Array, positions: jax.Array, page: int, read_page: Callable[[Any], Pair]) -> jax.Array:
    """Queries at `positions` of one sequence attend to its cache, whose nth page comes from `read_page`."""
    last = positions.max(axis=-1)

    def read(index: Any) -> tuple[jax.Array, ...]:
        (k, v), places = read_page(index), _places(index, page)
        # The rest of a page holds what its last owner left, and zero times NaN is NaN.
        v = jnp.where(places[:, None] <= last[..., None, None], v, jnp.zeros_like(v))
        return k, v, places[None, :] <= positions[..., None]

    return attend(q, 0, lax.div(positions.max(), page) + 1, read)[0]


def _rows(source: Any, tile: Any, size: int) -> jax.Array:
    return source[..., pl.ds(tile * size, size), :]


def _cells(source: Any, tile: Any, size: int) -> jax.Array:
    return source[..., pl.ds(tile * size, size)]


def _places(tile: Any, size: int) -> jax.Array:
    return tile * size + jnp.arange(size)


def _visible(starts: Any, query_tile: Any, key_tile: Any, size: int) -> jax.Array:
    keys = _places(key_tile, size)[None, :]
    return (_cells(starts, query_tile, size)[:, None] <= keys) & (keys <= _places(query_tile, size)[:, None])


def _scores(a: jax.Array, b: jax.Array) -> jax.Array:
    return _inner(a, b) * a.shape[-1] ** -0.5


def _inner(a: jax.Array, b: jax.Array) -> jax.Array:
    return _dot(a, b, b.ndim - 1)


def _mix(weights: jax.Array, rows: jax.Array) -> jax.Array:
    return _dot(weights.astype(rows.dtype), rows, rows.ndim - 2)


def _dot(a: jax.Array, b: jax.Array, axis_of_b: int) -> jax.Array:
    leading = tuple(range(a.ndim - 2))
    return lax.dot_general(
        a, b, (((a.ndim - 1,), (axis_of_b,)), (leading, leading)), preferred_element_type=jnp.float32
    )
