"""Flash attention, one tile at a time. A tile visits only the tiles that hold its own keys or queries.

These functions read with `source[..., pl.ds(start, size), :]` and allow any leading dimensions, so the same code is the
body of a Pallas kernel, on references to one head, and of a plain XLA loop, on arrays of all heads.

In a packed row, query t attends to the keys from `starts[t]` through t, and key t is attended to by the queries from t
up to `stops[t]`. Neither bound ever falls along a row.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

MASKED = -1e30
"""The score of a masked key. It is finite, so that a tile of only such keys gives no NaN."""
Pair = tuple[jax.Array, jax.Array]


def attend(
    q: jax.Array,  # [..., queries, head_dim]
    first: Any,  # The first step.
    stop: Any,  # The end of the steps.
    read: Callable[[Any], tuple[jax.Array, ...]],  # A step's keys, its values, and a mask of [..., queries, keys].
) -> Pair:
    """The outputs and the log of each softmax's sum, by an online softmax over some steps."""

    def step(index: Any, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        output, peak, total = carry
        k, v, visible = read(index)
        scores = jnp.where(visible, _scores(q, k), MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=-1))
        weights = jnp.exp(scores - new_peak[..., None])
        decay = jnp.exp(peak - new_peak)
        output = output * decay[..., None] + _mix(weights, v)
        total = total * decay + weights.sum(axis=-1)
        return output, new_peak, total

    output = jnp.zeros(q.shape, jnp.float32)
    peak = jnp.full(q.shape[:-1], MASKED, jnp.float32)
    total = jnp.zeros(q.shape[:-1], jnp.float32)
    output, peak, total = lax.fori_loop(first, stop, step, (output, peak, total))
    return (output / total[..., None]).astype(q.dtype), peak + jnp.log(total)


def outputs(
    tile: Any,  # The index of the tile of queries.
    size: int,  # The tokens in a tile.
    starts: Any,  # int32 [tokens]
    q: Any,  # [..., tokens, head_dim]
    k: Any,  # [..., tokens, head_dim]
    v: Any,  # [..., tokens, head_dim]
) -> Pair:
    """A tile's outputs, and the log of each softmax's sum."""

    def read(key_tile: Any) -> tuple[jax.Array, ...]:
        return _vectors(k, key_tile, size), _vectors(v, key_tile, size), _visible(starts, tile, key_tile, size)

    queries = _vectors(q, tile, size)
    first_tile = lax.div(starts[tile * size], size)
    return attend(queries, first_tile, tile + 1, read)


def query_gradients(
    tile: Any,  # The index of the tile of queries.
    size: int,  # The tokens in a tile.
    starts: Any,  # int32 [tokens]
    q: Any,  # [..., tokens, head_dim]
    k: Any,  # [..., tokens, head_dim]
    v: Any,  # [..., tokens, head_dim]
    upstream: Any,  # [..., tokens, head_dim]: the gradient of the outputs.
    log_sums: Any,  # float32 [..., tokens]
    offsets: Any,  # float32 [..., tokens]: the inner product of `upstream` and the outputs.
) -> tuple[jax.Array]:
    """The gradients of a tile's queries."""
    q = _vectors(q, tile, size)
    upstream = _vectors(upstream, tile, size)
    log_sums = _scalars(log_sums, tile, size)[..., None]
    offsets = _scalars(offsets, tile, size)[..., None]

    def step(key_tile: Any, total: jax.Array) -> jax.Array:
        keys = _vectors(k, key_tile, size)
        visible = _visible(starts, tile, key_tile, size)
        weights = jnp.where(visible, jnp.exp(_scores(q, keys) - log_sums), 0.0)
        of_scores = weights * (_inner(upstream, _vectors(v, key_tile, size)) - offsets)
        return total + _mix(of_scores, keys)

    first_tile = lax.div(starts[tile * size], size)
    total = lax.fori_loop(first_tile, tile + 1, step, jnp.zeros(q.shape, jnp.float32))
    return ((total * q.shape[-1] ** -0.5).astype(q.dtype),)


def key_value_gradients(
    tile: Any,  # The index of the tile of keys.
    size: int,  # The tokens in a tile.
    stops: Any,  # int32 [tokens]
    q: Any,  # [..., tokens, head_dim]
    k: Any,  # [..., tokens, head_dim]
    v: Any,  # [..., tokens, head_dim]
    upstream: Any,  # [..., tokens, head_dim]: the gradient of the outputs.
    log_sums: Any,  # float32 [..., tokens]
    offsets: Any,  # float32 [..., tokens]: the inner product of `upstream` and the outputs.
) -> Pair:
    """The gradients of a tile's keys and values.

    Scores are [keys, queries] here, so that no product needs its left side transposed.
    """
    k = _vectors(k, tile, size)
    v = _vectors(v, tile, size)
    key_indices = _indices(tile, size)[:, None]
    key_stops = _scalars(stops, tile, size)[:, None]

    def step(query_tile: Any, totals: Pair) -> Pair:
        of_keys, of_values = totals
        queries = _vectors(q, query_tile, size)
        of_outputs = _vectors(upstream, query_tile, size)
        query_indices = _indices(query_tile, size)[None, :]
        weights = jnp.exp(_scores(k, queries) - _scalars(log_sums, query_tile, size)[..., None, :])
        visible = (key_indices <= query_indices) & (query_indices < key_stops)
        weights = jnp.where(visible, weights, 0.0)
        of_scores = weights * (_inner(v, of_outputs) - _scalars(offsets, query_tile, size)[..., None, :])
        return of_keys + _mix(of_scores, queries), of_values + _mix(weights, of_outputs)

    last_key = tile * size + size - 1
    stop_tile = lax.div(stops[last_key] + size - 1, size)
    zeros = jnp.zeros(k.shape, jnp.float32)
    of_keys, of_values = lax.fori_loop(tile, stop_tile, step, (zeros, zeros))
    return (of_keys * k.shape[-1] ** -0.5).astype(k.dtype), of_values.astype(v.dtype)


def paged_outputs(
    q: jax.Array,  # [..., queries, head_dim], all of one sequence.
    positions: jax.Array,  # int32 [..., queries]
    page: int,  # The tokens in a page.
    read_page: Callable[[Any], Pair],  # The keys and values of the sequence's nth page, each [..., page, head_dim].
    starts: jax.Array | None = None,  # int32 [..., queries]: each query's first key, if there is a window.
    sinks: jax.Array | None = None,  # float32 [..., queries]: the sink of each query's head, if there are any.
) -> jax.Array:
    """The outputs of queries that attend to their sequence's pages.

    A cell that no query sees may hold what another sequence left, and zero times NaN is NaN. So such a cell's value
    is replaced by zero, as its score is replaced in `attend`.
    """
    last = positions.max(axis=-1)[..., None, None]

    def read(index: Any) -> tuple[jax.Array, ...]:
        k, v = read_page(index)
        key_positions = _indices(index, page)
        is_used = key_positions[:, None] <= last
        visible = key_positions[None, :] <= positions[..., None]
        if starts is not None:
            is_used &= key_positions[:, None] >= starts.min(axis=-1)[..., None, None]
            visible &= key_positions[None, :] >= starts[..., None]
        return k, jnp.where(is_used, v, jnp.zeros_like(v)), visible

    page_count = lax.div(positions.max(), page) + 1
    attended, log_sums = attend(q, 0, page_count, read)
    if sinks is None:
        return attended
    return drain(attended, log_sums, sinks)


def drain(attended: jax.Array, log_sums: jax.Array, sinks: jax.Array) -> jax.Array:
    """The outputs if each softmax has one more logit, its sink, whose value is zero."""
    kept = jax.nn.sigmoid(log_sums - sinks)
    return (attended * kept[..., None]).astype(attended.dtype)


def _vectors(source: Any, tile: Any, size: int) -> jax.Array:
    return source[..., pl.ds(tile * size, size), :]


def _scalars(source: Any, tile: Any, size: int) -> jax.Array:
    return source[..., pl.ds(tile * size, size)]


def _indices(tile: Any, size: int) -> jax.Array:
    return tile * size + jnp.arange(size)


def _visible(starts: Any, query_tile: Any, key_tile: Any, size: int) -> jax.Array:
    """The mask of [queries, keys]."""
    keys = _indices(key_tile, size)[None, :]
    first_keys = _scalars(starts, query_tile, size)[:, None]
    return (first_keys <= keys) & (keys <= _indices(query_tile, size)[:, None])


def _scores(a: jax.Array, b: jax.Array) -> jax.Array:
    return _inner(a, b) * a.shape[-1] ** -0.5


def _inner(a: jax.Array, b: jax.Array) -> jax.Array:
    """The inner product of each vector of `a` with each of `b`."""
    return _dot(a, b, b.ndim - 1)


def _mix(weights: jax.Array, vectors: jax.Array) -> jax.Array:
    """Weighted sums of the vectors."""
    return _dot(weights.astype(vectors.dtype), vectors, vectors.ndim - 2)


def _dot(a: jax.Array, b: jax.Array, axis_of_b: int) -> jax.Array:
    contracted = ((a.ndim - 1,), (axis_of_b,))
    leading = tuple(range(a.ndim - 2))
    return lax.dot_general(a, b, (contracted, (leading, leading)), preferred_element_type=jnp.float32)
