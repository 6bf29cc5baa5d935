"""Attention over packed rows and over the paged cache: each device runs the tiles of its own rows and heads."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from tinsmith.backends.jax import tiles
from tinsmith.backends.jax.layout import FSDP, TP, Layout, power_of_two

HEADS = (FSDP, None, TP)
"""How [rows, tokens, heads, ...] is split in training."""
CACHE = (None, TP)
"""How [places, kv_heads, head_dim] is split."""
FEWEST_KERNEL_ROWS = 16
SEQUENCES_PER_LOOP = 32
"""In plain XLA these go through their pages together, as far as the longest of them."""


def packed(layout: Layout, starts: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> Sequence[jax.Array]:
    """The outputs, and the log of each softmax's sum. All are [rows, tokens, heads, ...]."""
    log_sums = jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
    return _over_tiles(layout, tiles.outputs, starts, (q, k, v), (q, log_sums))


def packed_gradients(
    layout: Layout,
    starts: jax.Array,
    stops: jax.Array,
    qkv: Sequence[jax.Array],
    results: Sequence[jax.Array],
    upstream: jax.Array,
) -> tuple[jax.Array, ...]:
    """The gradients of q, k and v, from the `results` of `packed` and the gradient of its outputs."""
    (q, k, _), (outputs, log_sums) = qkv, results
    offsets = (outputs.astype(jnp.float32) * upstream.astype(jnp.float32)).sum(axis=-1)
    inputs = (*qkv, upstream, log_sums, offsets)
    (of_queries,) = _over_tiles(layout, tiles.query_gradients, starts, inputs, (q,))
    per_query_head = _over_tiles(layout, tiles.key_value_gradients, stops, inputs, (q, q))
    return of_queries, *(gradient.reshape(*k.shape[:3], -1, k.shape[3]).sum(axis=3) for gradient in per_query_head)


def paged(
    layout: Layout, q: jax.Array, keys: jax.Array, values: jax.Array, pages: jax.Array, positions: jax.Array
) -> jax.Array:
    """`q` is [rows, tokens, heads, head_dim], and a row's tokens are of one sequence, whose pages are `pages[row]`."""

    def on_shard(q: jax.Array, keys: jax.Array, values: jax.Array, pages: jax.Array, positions: jax.Array) -> jax.Array:
        rows, tokens, heads, width = q.shape
        group = heads // keys.shape[1]
        # The query heads that share keys become further rows of one product.
        q = q.reshape(rows, tokens, -1, group, width).swapaxes(1, 2).reshape(rows, -1, tokens * group, width)
        run = _paged_kernel if layout.kernels else _paged_loop
        outputs = run(layout, q, keys, values, pages, positions.repeat(group, axis=1))
        return outputs.reshape(rows, -1, tokens, group, width).swapaxes(1, 2).reshape(rows, tokens, heads, width)

    heads = (None, None, TP)
    return layout.per_shard(on_shard, (heads, CACHE, CACHE, (), ()), heads)(q, keys, values, pages, positions)


def _over_tiles(
    layout: Layout, body: Callable[..., Any], bounds: jax.Array, inputs: Sequence[jax.Array], like: Sequence[Any]
) -> Sequence[jax.Array]:
    """Run a function of `tiles` on every tile of every head. Its results have the shapes and types of `like`."""

    def on_shard(bounds: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        by_head = [array[0].swapaxes(0, 1) for array in arrays]
        shapes = [jax.ShapeDtypeStruct((*by_head[0].shape[:2], *result.shape[3:]), result.dtype) for result in like]
        run = _packed_kernel if layout.kernels else _packed_loop
        return [result.swapaxes(0, 1)[None] for result in run(layout, body, bounds[0], by_head, shapes)]

    return layout.per_shard(on_shard, ((FSDP,), *(HEADS for _ in inputs)), HEADS)(bounds, *inputs)


def _packed_loop(
    layout: Layout, body: Callable[..., Any], bounds: jax.Array, inputs: list[jax.Array], shapes: list[Any]
) -> Sequence[jax.Array]:
    size, heads = layout.sizes.tile, len(inputs[0])
    inputs = [array.repeat(heads // len(array), axis=0) for array in inputs]
    results = jax.lax.map(lambda tile: body(tile, size, bounds, *inputs), jnp.arange(len(bounds) // size))
    return [result.swapaxes(0, 1).reshape(shape.shape) for result, shape in zip(results, shapes, strict=True)]


def _packed_kernel(
    layout: Layout, body: Callable[..., Any], bounds: jax.Array, inputs: list[jax.Array], shapes: list[Any]
) -> Sequence[jax.Array]:
    size, heads = layout.sizes.tile, len(inputs[0])

    def packed_attention(*refs: Any) -> None:
        results = body(pl.program_id(0), size, *refs[: -len(shapes)])
        for ref, result in zip(refs[-len(shapes) :], results, strict=True):
            ref[...] = result

    def whole_head(shape: tuple[int, ...]) -> pl.BlockSpec:
        rest = (0,) * (len(shape) - 1)
        return pl.BlockSpec((None, *shape[1:]), lambda _, head: (jax.lax.div(head, heads // shape[0]), *rest))

    def own_tile(shape: tuple[int, ...]) -> pl.BlockSpec:
        return pl.BlockSpec((None, size, *shape[2:]), lambda tile, head: (head, tile, *(0,) * (len(shape) - 2)))

    reads = [pl.BlockSpec(bounds.shape, lambda *_: (0,)), *(whole_head(array.shape) for array in inputs)]
    writes = [own_tile(shape.shape) for shape in shapes]
    return _kernel(layout, packed_attention, (len(bounds) // size, heads), reads, writes, shapes)(bounds, *inputs)


def _paged_loop(
    layout: Layout, q: jax.Array, keys: jax.Array, values: jax.Array, pages: jax.Array, positions: jax.Array
) -> jax.Array:
    page = layout.sizes.page
    caches = [cache.reshape(-1, page, *cache.shape[1:]) for cache in (keys, values)]

    def run(inputs: list[jax.Array]) -> jax.Array:
        q, pages, positions = inputs

        def read_page(index: Any) -> tiles.Pair:
            k, v = (jnp.take(cache, pages[:, index], axis=0, mode="clip").swapaxes(1, 2) for cache in caches)
            return k, v

        return tiles.paged_outputs(q, positions[:, None], page, read_page)

    together = math.gcd(len(q), SEQUENCES_PER_LOOP)
    groups = [array.reshape(-1, together, *array.shape[1:]) for array in (q, pages, positions)]
    return jax.lax.map(run, groups).reshape(q.shape)


def _paged_kernel(
    layout: Layout, q: jax.Array, keys: jax.Array, values: jax.Array, pages: jax.Array, positions: jax.Array
) -> jax.Array:
    page, (rows, heads, queries, width) = layout.sizes.page, q.shape
    padded = max(FEWEST_KERNEL_ROWS, power_of_two(queries))
    size = min(padded, layout.sizes.tile)
    q = jnp.pad(q, ((0, 0), (0, 0), (0, padded - queries), (0, 0)))
    positions = jnp.pad(positions, ((0, 0), (0, padded - queries)))

    def paged_attention(q: Any, keys: Any, values: Any, pages: Any, positions: Any, outputs: Any) -> None:
        def read_page(index: Any) -> tiles.Pair:
            places = pl.ds(pages[index] * page, page)
            return keys[places, :], values[places, :]

        outputs[...] = tiles.paged_outputs(q[...], positions[...], page, read_page)

    own = pl.BlockSpec((None, None, size, width), lambda head, row, tile: (row, head, tile, 0))
    cache = pl.BlockSpec((len(keys), None, width), lambda head, *_: (0, head, 0))
    table = pl.BlockSpec((None, pages.shape[1]), lambda _, row, __: (row, 0))
    reads = [own, cache, cache, table, pl.BlockSpec((None, size), lambda _, row, tile: (row, tile))]
    shape = jax.ShapeDtypeStruct(q.shape, q.dtype)
    call = _kernel(layout, paged_attention, (heads, rows, padded // size), reads, own, shape)
    return call(q, keys, values, pages, positions)[:, :, :queries]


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
