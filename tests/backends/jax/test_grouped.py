"""The grouped product against a matrix for each row: as a loop, and as the GPU's kernels under Pallas's interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.backends.jax.tools import make_layout
from tests.support.models import tiny_model
from tinsmith.backends.jax.grouped import Groups, grouped_product
from tinsmith.backends.jax.layout import Layout

ROWS, INPUTS, OUTPUTS = 75, 70, 130
"""None is a multiple of a tile's side, and each takes several."""
MATRICES = np.int32([4, 0, 2, 1])
"""Of five."""
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["loop", "kernel"])
def layout(request):
    return make_layout(tiny_model("qwen3"), kernels=request.param == "kernel")


@functools.partial(jax.jit, static_argnums=0)
def product_and_gradients(layout, x, weights, upstream, groups):
    y, back = jax.vjp(lambda x, weights: grouped_product(layout, x, weights, groups), x, weights)
    return y, *back(upstream)


def random_inputs():
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    return normal((ROWS, INPUTS)), normal((5, OUTPUTS, INPUTS)), normal((ROWS, OUTPUTS))


def expected_results(x, weights, upstream, groups):
    y, of_x, of_weights = np.zeros_like(upstream), np.zeros_like(x), np.zeros_like(weights)
    for start, stop, matrix in zip(*groups, strict=True):
        y[start:stop] = x[start:stop] @ weights[matrix].T
        of_x[start:stop] = upstream[start:stop] @ weights[matrix]
        of_weights[matrix] = upstream[start:stop].T @ x[start:stop]
    return y, of_x, of_weights


@settings(max_examples=25)
@example([0] * 8)
@example([0, 0, 0, ROWS, ROWS, ROWS, ROWS, ROWS])
@example([0, 1, 1, 34, 34, ROWS - 1, ROWS - 1, ROWS])
@given(st.lists(st.integers(0, ROWS), min_size=8, max_size=8))
def test_groups_of_any_size_with_rows_between_them(layout, edges):
    edges = np.int32(sorted(edges))
    arguments = *random_inputs(), Groups(edges[0::2], edges[1::2], MATRICES)
    for actual, expected in zip(product_and_gradients(layout, *arguments), expected_results(*arguments), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_nan_stays_in_its_group(layout):
    x, weights, upstream = random_inputs()
    groups = Groups(np.int32([0, 5, 9, 70]), np.int32([5, 9, 60, ROWS]), MATRICES)
    for array in (x, upstream):
        array[5:9] = array[60:70] = np.nan
    weights[[0, 3]] = np.nan
    expected = expected_results(x, weights, upstream, groups)
    assert [np.isnan(array).any(axis=-1).sum() for array in expected] == [4, 4, OUTPUTS]
    for actual, wanted in zip(product_and_gradients(layout, x, weights, upstream, groups), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4, equal_nan=True)


def test_the_kernels_lower_to_triton_at_the_size_of_gpt_oss(monkeypatch):
    """That needs no GPU, and finds the shapes and operations that only the interpreter allows."""
    layout = make_layout(tiny_model("qwen3"), "bfloat16", kernels=True)
    monkeypatch.setattr(Layout, "platform", "gpu")
    x = jax.ShapeDtypeStruct((4096, 2880), jnp.bfloat16)
    weights = jax.ShapeDtypeStruct((24 * 32, 2880, 2880), jnp.float32)
    groups = Groups(*[jax.ShapeDtypeStruct((32,), jnp.int32)] * 3)
    lowered = product_and_gradients.trace(layout, x, weights, x, groups).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("xla.gpu.triton") == 3
