"""Attention over packed rows and over the paged cache: each device runs the tiles of its own rows and heads."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from tinsmith.backends.jax import tiles
from tinsmith.backends.jax.layout import DATA, TP, Layout, power_of_two

HEADS = (DATA, None, TP)
"""How [rows, tokens, heads, ...] is split in training."""
CACHE = (None, TP)
"""How [cells, kv_heads, head_dim] is split."""
FEWEST_KERNEL_ROWS = 16
SEQUENCES_PER_LOOP = 32
"""In plain XLA these go through their pages together, as far as the longest of them."""
NO_KEYS = 1 << 30
"""The first key of a query that is padding, and so attends to nothing."""


def within_window(starts: jax.Array, stops: jax.Array, window: jax.Array | None) -> tiles.Pair:
    """From the bounds of each token's sequence to its first key and the end of its queries. All are [rows, tokens]."""
    if window is None:
        return starts, stops
    indices = jnp.arange(starts.shape[1])
    return jnp.maximum(starts, indices - window + 1), jnp.minimum(stops, indices + window)


def packed(
    layout: Layout,
    starts: jax.Array,  # int32 [rows, tokens]: each query's first key.
    q: jax.Array,  # [rows, tokens, heads, head_dim]
    k: jax.Array,  # [rows, tokens, kv_heads, head_dim]
    v: jax.Array,  # [rows, tokens, kv_heads, head_dim]
    sinks: jax.Array | None = None,  # float32 [heads]
) -> Sequence[jax.Array]:
    """The outputs, shaped like `q`, and the log of each softmax's sum.

    Both count the sink as one more key, so the gradients of q, k and v follow from them as they do without sinks.
    """
    like_log_sums = jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
    outputs, log_sums = _over_tiles(layout, tiles.outputs, starts, (q, k, v), (q, like_log_sums))
    if sinks is None:
        return [outputs, log_sums]
    return [tiles.drain(outputs, log_sums, sinks), jnp.logaddexp(log_sums, sinks)]


def packed_gradients(
    layout: Layout,
    starts: jax.Array,  # int32 [rows, tokens]: each query's first key.
    stops: jax.Array,  # int32 [rows, tokens]: the end of each key's queries.
    qkv: Sequence[jax.Array],  # The inputs of `packed`.
    results: Sequence[jax.Array],  # Its results.
    upstream: jax.Array,  # [rows, tokens, heads, head_dim]: the gradient of its outputs.
) -> tuple[jax.Array, ...]:
    """The gradients of q, k and v."""
    q, k, _ = qkv
    outputs, log_sums = results
    inputs = (*qkv, upstream, log_sums, _offsets(outputs, upstream))
    (of_queries,) = _over_tiles(layout, tiles.query_gradients, starts, inputs, (q,))
    # Each query head gives its own term of the gradients of the key and value that it shares.
    of_keys, of_values = _over_tiles(layout, tiles.key_value_gradients, stops, inputs, (q, q))
    by_kv_head = (*k.shape[:3], -1, k.shape[3])
    return of_queries, of_keys.reshape(by_kv_head).sum(axis=3), of_values.reshape(by_kv_head).sum(axis=3)


def _offsets(outputs: jax.Array, upstream: jax.Array) -> jax.Array:
    """What a softmax takes off the gradient of each of its weights."""
    return (outputs.astype(jnp.float32) * upstream.astype(jnp.float32)).sum(axis=-1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def saved_outputs(
    layout: Layout,
    starts: jax.Array,
    stops: jax.Array,
    qkv: Sequence[jax.Array],
    results: Sequence[jax.Array],
    sinks: jax.Array | None = None,
) -> jax.Array:
    """The outputs among the `results` of `packed`, as a differentiable function of `qkv` and `sinks`.

    Nothing is recomputed.
    """
    return results[0]


def _saved_forward(
    layout: Layout, starts: Any, stops: Any, qkv: Any, results: Any, sinks: Any
) -> tuple[jax.Array, Any]:
    return results[0], (starts, stops, qkv, results, sinks)


def _saved_backward(layout: Layout, arguments: Any, upstream: jax.Array) -> tuple[Any, ...]:
    starts, stops, qkv, results, sinks = arguments
    of_sinks = None
    if sinks is not None:
        outputs, log_sums = results
        of_sinks = -(jnp.exp(sinks - log_sums) * _offsets(outputs, upstream)).sum(axis=(0, 1))
    return None, None, packed_gradients(layout, starts, stops, qkv, results, upstream), None, of_sinks


saved_outputs.defvjp(_saved_forward, _saved_backward)


def paged(
    layout: Layout,
    q: jax.Array,  # [rows, tokens, heads, head_dim]. A row's tokens are of one sequence.
    keys: jax.Array,  # [cells, kv_heads, head_dim]
    values: jax.Array,  # [cells, kv_heads, head_dim]
    pages: jax.Array,  # int32 [rows, pages]: each sequence's pages, from position 0.
    positions: jax.Array,  # int32 [rows, tokens], with -1 for padding.
    window: jax.Array | None = None,  # int32 []
    sinks: jax.Array | None = None,  # float32 [heads]
) -> jax.Array:
    """The outputs, shaped like `q`. Cells outside the window of all a row's tokens may hold anything."""
    starts = None
    if window is not None:
        pages, positions, starts = _skip_to_window(layout.sizes.page, pages, positions, window)
    positions = jnp.maximum(positions, 0)
    run = _paged_kernel if layout.kernels else _paged_loop

    def on_shard(q: Any, keys: Any, values: Any, pages: Any, positions: Any, starts: Any, sinks: Any) -> jax.Array:
        rows, tokens, heads, head_dim = q.shape
        kv_heads = keys.shape[1]
        group = heads // kv_heads
        # The query heads that share keys become further queries of one product.
        q = q.reshape(rows, tokens, kv_heads, group, head_dim).swapaxes(1, 2)
        q = q.reshape(rows, kv_heads, tokens * group, head_dim)
        positions = positions.repeat(group, axis=1)
        if starts is not None:
            starts = starts.repeat(group, axis=1)
        if sinks is not None:
            sinks = jnp.tile(sinks.reshape(kv_heads, group), tokens)
        outputs = run(layout, q, keys, values, pages, positions, starts, sinks)
        outputs = outputs.reshape(rows, kv_heads, tokens, group, head_dim).swapaxes(1, 2)
        return outputs.reshape(rows, tokens, heads, head_dim)

    by_head = (None, None, TP)
    sharded = layout.per_shard(on_shard, (by_head, CACHE, CACHE, (), (), (), (TP,)), by_head)
    return sharded(q, keys, values, pages, positions, starts, sinks)


def _skip_to_window(
    page_size: int, pages: jax.Array, positions: jax.Array, window: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Drop each row's pages that lie before its window, so that its cost does not grow with its sequence.

    Returns the remaining pages, and each query's position and first key, counted from the first of those pages.
    """
    starts = jnp.maximum(positions - window + 1, 0)
    skipped_pages = starts[:, :1] // page_size
    pages = jnp.take_along_axis(pages, skipped_pages + jnp.arange(pages.shape[1]), axis=1, mode="clip")
    skipped_tokens = skipped_pages * page_size
    return pages, positions - skipped_tokens, jnp.where(positions < 0, NO_KEYS, starts - skipped_tokens)


def _over_tiles(
    layout: Layout,
    body: Callable[..., Any],  # A function of `tiles`.
    bounds: jax.Array,  # int32 [rows, tokens]: the `starts` or `stops` that it takes.
    inputs: Sequence[jax.Array],  # Each [rows, tokens, heads or kv_heads, ...], with the queries first.
    like: Sequence[Any],  # The shapes and types of its results, each [rows, tokens, heads, ...].
) -> Sequence[jax.Array]:
    """Run `body` on every tile of every head."""
    run = _packed_kernel if layout.kernels else _packed_loop

    def on_shard(bounds: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        # A shard has one row.
        by_head = [array[0].swapaxes(0, 1) for array in arrays]
        heads, tokens = by_head[0].shape[:2]
        shapes = [jax.ShapeDtypeStruct((heads, tokens, *result.shape[3:]), result.dtype) for result in like]
        results = run(layout, body, bounds[0], by_head, shapes)
        return [result.swapaxes(0, 1)[None] for result in results]

    input_axes = ((DATA,), *(HEADS for _ in inputs))
    return layout.per_shard(on_shard, input_axes, HEADS)(bounds, *inputs)


def _packed_loop(
    layout: Layout,
    body: Callable[..., Any],
    bounds: jax.Array,  # int32 [tokens]
    inputs: list[jax.Array],  # Each [heads or kv_heads, tokens, ...]
    shapes: list[Any],  # Each [heads, tokens, ...]
) -> Sequence[jax.Array]:
    size = layout.sizes.tile
    heads = len(inputs[0])
    inputs = [array.repeat(heads // len(array), axis=0) for array in inputs]
    results = jax.lax.map(lambda tile: body(tile, size, bounds, *inputs), jnp.arange(len(bounds) // size))
    return [result.swapaxes(0, 1).reshape(shape.shape) for result, shape in zip(results, shapes, strict=True)]


def _packed_kernel(
    layout: Layout,
    body: Callable[..., Any],
    bounds: jax.Array,  # int32 [tokens]
    inputs: list[jax.Array],  # Each [heads or kv_heads, tokens, ...]
    shapes: list[Any],  # Each [heads, tokens, ...]
) -> Sequence[jax.Array]:
    """A program for each tile and head."""
    size = layout.sizes.tile
    heads = len(inputs[0])

    def packed_attention(*refs: Any) -> None:
        input_refs = refs[: -len(shapes)]
        result_refs = refs[-len(shapes) :]
        results = body(pl.program_id(0), size, *input_refs)
        for ref, result in zip(result_refs, results, strict=True):
            ref[...] = result

    def whole_head(shape: tuple[int, ...]) -> pl.BlockSpec:
        group = heads // shape[0]
        origin = (0,) * (len(shape) - 1)
        return pl.BlockSpec((None, *shape[1:]), lambda tile, head: (jax.lax.div(head, group), *origin))

    def own_tile(shape: tuple[int, ...]) -> pl.BlockSpec:
        origin = (0,) * (len(shape) - 2)
        return pl.BlockSpec((None, size, *shape[2:]), lambda tile, head: (head, tile, *origin))

    all_bounds = pl.BlockSpec(bounds.shape, lambda tile, head: (0,))
    reads = [all_bounds, *(whole_head(array.shape) for array in inputs)]
    writes = [own_tile(shape.shape) for shape in shapes]
    grid = (len(bounds) // size, heads)
    return _kernel(layout, packed_attention, grid, reads, writes, shapes)(bounds, *inputs)


def _paged_loop(
    layout: Layout,
    q: jax.Array,  # [rows, kv_heads, queries, head_dim]
    keys: jax.Array,  # [cells, kv_heads, head_dim]
    values: jax.Array,  # [cells, kv_heads, head_dim]
    pages: jax.Array,  # int32 [rows, pages]
    positions: jax.Array,  # int32 [rows, queries]
    starts: jax.Array | None,  # int32 [rows, queries]
    sinks: jax.Array | None,  # float32 [kv_heads, queries]
) -> jax.Array:
    page_size = layout.sizes.page
    key_pages = keys.reshape(-1, page_size, *keys.shape[1:])
    value_pages = values.reshape(-1, page_size, *values.shape[1:])

    def run_group(inputs: Any) -> jax.Array:
        q, pages, positions, starts = inputs

        def read_page(index: Any) -> tiles.Pair:
            k = jnp.take(key_pages, pages[:, index], axis=0, mode="clip")
            v = jnp.take(value_pages, pages[:, index], axis=0, mode="clip")
            return k.swapaxes(1, 2), v.swapaxes(1, 2)

        if starts is not None:
            starts = starts[:, None]
        return tiles.paged_outputs(q, positions[:, None], page_size, read_page, starts, sinks)

    together = math.gcd(len(q), SEQUENCES_PER_LOOP)
    groups = jax.tree.map(lambda array: array.reshape(-1, together, *array.shape[1:]), (q, pages, positions, starts))
    return jax.lax.map(run_group, groups).reshape(q.shape)


def _paged_kernel(
    layout: Layout,
    q: jax.Array,  # [rows, kv_heads, queries, head_dim]
    keys: jax.Array,  # [cells, kv_heads, head_dim]
    values: jax.Array,  # [cells, kv_heads, head_dim]
    pages: jax.Array,  # int32 [rows, pages]
    positions: jax.Array,  # int32 [rows, queries]
    starts: jax.Array | None,  # int32 [rows, queries]
    sinks: jax.Array | None,  # float32 [kv_heads, queries]
) -> jax.Array:
    """A program for each head, row and tile of queries."""
    page_size = layout.sizes.page
    rows, kv_heads, queries, head_dim = q.shape
    padded = max(FEWEST_KERNEL_ROWS, power_of_two(queries))
    size = min(padded, layout.sizes.tile)
    padding = (0, padded - queries)
    q = jnp.pad(q, ((0, 0), (0, 0), padding, (0, 0)))
    positions = jnp.pad(positions, ((0, 0), padding))

    def paged_attention(
        q: Any,  # [size, head_dim]
        keys: Any,  # [cells, head_dim]
        values: Any,  # [cells, head_dim]
        pages: Any,  # int32 [pages]
        positions: Any,  # int32 [size]
        starts: Any,  # int32 [size], or None
        sinks: Any,  # float32 [size], or None
        outputs: Any,  # [size, head_dim]
    ) -> None:
        def read_page(index: Any) -> tiles.Pair:
            cells = pl.ds(pages[index] * page_size, page_size)
            return keys[cells, :], values[cells, :]

        if starts is not None:
            starts = starts[...]
        if sinks is not None:
            sinks = sinks[...]
        outputs[...] = tiles.paged_outputs(q[...], positions[...], page_size, read_page, starts, sinks)

    own_vectors = pl.BlockSpec((None, None, size, head_dim), lambda head, row, tile: (row, head, tile, 0))
    own_head = pl.BlockSpec((len(keys), None, head_dim), lambda head, row, tile: (0, head, 0))
    own_pages = pl.BlockSpec((None, pages.shape[1]), lambda head, row, tile: (row, 0))
    own_positions = pl.BlockSpec((None, size), lambda head, row, tile: (row, tile))
    own_starts = None
    if starts is not None:
        starts = jnp.pad(starts, ((0, 0), padding), constant_values=NO_KEYS)
        own_starts = own_positions
    own_sinks = None
    if sinks is not None:
        sinks = jnp.pad(sinks, ((0, 0), padding))
        own_sinks = pl.BlockSpec((None, size), lambda head, row, tile: (head, tile))
    reads = [own_vectors, own_head, own_head, own_pages, own_positions, own_starts, own_sinks]
    grid = (kv_heads, rows, padded // size)
    call = _kernel(layout, paged_attention, grid, reads, own_vectors, jax.ShapeDtypeStruct(q.shape, q.dtype))
    return call(q, keys, values, pages, positions, starts, sinks)[:, :, :queries]


def _kernel(
    layout: Layout, body: Callable[..., None], grid: tuple[int, ...], reads: Any, writes: Any, shapes: Any
) -> Callable[..., Any]:
    return pl.pallas_call(
        body,
        out_shape=shapes,
        grid=grid,
        in_specs=reads,
        out_specs=writes,
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=layout.platform == "cpu",
    )
