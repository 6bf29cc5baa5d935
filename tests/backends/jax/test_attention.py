"""Tiled attention against dense attention: as a loop, and as the GPU's kernels under Pallas's interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.backends.jax.tools import make_layout
from tests.support.models import tiny_model
from tinsmith.backends.jax import attention
from tinsmith.backends.jax.stacking import NO_WINDOW

TILE, LENGTH, HEADS, KV_HEADS, WIDTH = 16, 64, 6, 2, 16
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["loop", "kernel"])
def layout(request):
    return make_layout(tiny_model("qwen3"), kernels=request.param == "kernel", tile=TILE, page=TILE)


def dense(q, k, v, visible):
    return jax.nn.dot_product_attention(q, k, v, mask=visible[:, None])


@jax.jit
def dense_and_gradients(starts, qkv, upstream, window):
    keys = jnp.arange(LENGTH)
    visible = (starts[..., None] <= keys) & (keys <= keys[:, None]) & (keys[:, None] - keys < window)
    outputs, back = jax.vjp(functools.partial(dense, visible=visible), *qkv)
    return outputs, *back(upstream)


@functools.partial(jax.jit, static_argnums=0)
def tiled_and_gradients(layout, starts, stops, qkv, upstream, window=NO_WINDOW):
    starts, stops = attention.within_window(starts, stops, window)
    results = attention.packed(layout, starts, *qkv)
    return results[0], *attention.packed_gradients(layout, starts, stops, qkv, results, upstream)


def packed_inputs(cuts):
    edges = np.array(sorted({0, *cuts, LENGTH}), np.int32)
    starts, stops = (bounds.repeat(np.diff(edges))[None] for bounds in (edges[:-1], edges[1:]))
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    *qkv, upstream = (normal((1, LENGTH, heads, WIDTH)) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS))
    return starts, stops, qkv, upstream


@pytest.mark.parametrize("window", [NO_WINDOW, 1, 5, TILE, TILE + 1, 2 * TILE + 3])
@settings(max_examples=25)
@example(set())
@given(st.sets(st.integers(1, LENGTH - 1)))
def test_packed_attention_and_its_gradients(layout, window, cuts):
    starts, stops, qkv, upstream = packed_inputs(cuts)
    actual = tiled_and_gradients(layout, starts, stops, qkv, upstream, window)
    for tiled, expected in zip(actual, dense_and_gradients(starts, qkv, upstream, window), strict=True):
        np.testing.assert_allclose(tiled, expected, atol=2e-5)


def test_a_tile_never_visits_the_tiles_of_other_sequences(layout):
    starts, stops, qkv, upstream = packed_inputs({TILE, 3 * TILE})
    for array in (*qkv, upstream):
        array[:, :TILE] = array[:, 3 * TILE :] = np.nan
    for result in tiled_and_gradients(layout, starts, stops, qkv, upstream):
        assert np.isfinite(result[:, TILE : 3 * TILE]).all()


def test_a_tile_never_visits_the_tiles_before_its_window(layout):
    starts, stops, qkv, upstream = packed_inputs(set())
    for array in qkv[1:]:
        array[:, :TILE] = np.nan
    outputs, of_queries, *_ = tiled_and_gradients(layout, starts, stops, qkv, upstream, TILE + 1)
    assert np.isfinite([outputs[:, 2 * TILE :], of_queries[:, 2 * TILE :]]).all()


@pytest.mark.parametrize("window", [NO_WINDOW, 1, 5, TILE, TILE + 1, 2 * TILE + 3])
@pytest.mark.parametrize("tokens", [1, 7])
def test_paged_attention_ignores_all_that_lies_outside_the_window(layout, tokens, window):
    """Rows end in padding, and every cell that none of a row's tokens attends to holds NaN."""
    generator, firsts = np.random.default_rng(2), np.array([0, TILE - 1, 2 * TILE, LENGTH - 8])
    normal = functools.partial(generator.standard_normal, dtype=np.float32)
    q, (k, v) = normal((4, tokens, HEADS, WIDTH)), normal((2, 4, LENGTH, KV_HEADS, WIDTH))
    positions = (firsts[:, None] + np.arange(tokens)).astype(np.int32)
    positions[1:, 4:] = -1
    distances = positions[..., None] - np.arange(LENGTH)
    visible = (distances >= 0) & (distances < window)
    pages = generator.permutation(4 * LENGTH // TILE).reshape(4, -1).astype(np.int32)
    cells, used = (pages[..., None] * TILE + np.arange(TILE)).reshape(4, -1), visible.any(axis=1)
    caches = np.full((2, 4 * LENGTH, KV_HEADS, WIDTH), np.nan, np.float32)
    caches[:, cells[used]] = k[used], v[used]
    actual = jax.jit(attention.paged, static_argnums=0)(layout, q, *caches, pages, positions, window)
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual[positions >= 0], jax.jit(dense)(q, k, v, visible)[positions >= 0], atol=2e-5)


@pytest.mark.parametrize("tokens", [1, 7])
def test_paged_attention_ignores_what_pages_held_before(layout, tokens):
    generator, lengths = np.random.default_rng(1), np.array([tokens, TILE, TILE + 1, LENGTH - 3])
    normal = functools.partial(generator.standard_normal, dtype=np.float32)
    q, (k, v) = normal((4, tokens, HEADS, WIDTH)), normal((2, 4, LENGTH, KV_HEADS, WIDTH))
    positions = (lengths[:, None] - tokens + np.arange(tokens)).astype(np.int32)
    pages = generator.permutation(4 * LENGTH // TILE).reshape(4, -1).astype(np.int32)
    caches = np.full((2, 4 * LENGTH, KV_HEADS, WIDTH), np.nan, np.float32)
    for row, length in enumerate(lengths):
        places = (pages[row, :, None] * TILE + np.arange(TILE)).ravel()[:length]
        caches[:, places] = k[row, :length], v[row, :length]
    actual = jax.jit(attention.paged, static_argnums=0)(layout, q, *caches, pages, positions)
    np.testing.assert_allclose(actual, jax.jit(dense)(q, k, v, np.arange(LENGTH) <= positions[..., None]), atol=2e-5)
