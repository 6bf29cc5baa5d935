"""The paged KV cache on the devices.

It is two arrays, keys and values, of [cells, kv_heads, head_dim]. A cell holds one token of one layer with
attention, and those layers' pages lie one layer after another. The cache is donated, and the scan carries it whole, so
each layer writes in place.
"""

import jax
import jax.numpy as jnp
import numpy as np

from tinsmith.backends.jax.attention import CACHE
from tinsmith.backends.jax.layout import TP, Layout, compiled
from tinsmith.backends.jax.tensors import zeros

Cache = list[jax.Array]
KV_ARRAYS = 2
"""A runner's whole cache has these first, and then those of `state_cache`."""
NOWHERE = np.iinfo(np.int32).max
"""An index to which nothing is written."""


def page_bytes(layout: Layout) -> int:
    """What one page, in all layers, takes on each device."""
    kv_heads, head_dim = layout.kv_shape
    numbers_per_token = 2 * kv_heads // layout.mesh.shape[TP] * head_dim
    return int(len(layout.arch.attentions) * layout.sizes.page * numbers_per_token * layout.dtype.itemsize)


def allocate(layout: Layout, pages: int) -> Cache:
    shape = (len(layout.arch.attentions) * pages * layout.sizes.page, *layout.kv_shape)
    keys = zeros(layout, shape, layout.dtype, CACHE)
    values = zeros(layout, shape, layout.dtype, CACHE)
    return [keys, values]


def pages_per_layer(layout: Layout, cache: Cache) -> int:
    return len(cache[0]) // (len(layout.arch.attentions) * layout.sizes.page)


def store(layout: Layout, cache: Cache, cells: jax.Array, contents: Cache) -> Cache:
    """Inside a compiled function, write keys and values into their cells."""
    stored = [array.at[cells].set(content, mode="drop") for array, content in zip(cache, contents, strict=True)]
    return layout.pin(stored, CACHE)


@compiled()
def read_pages(layout: Layout, cache: Cache, pages: jax.Array) -> Cache:
    """Compiled apart from `write_pages`: reading and writing one array at once could make XLA copy all of it."""
    cells = _cells_in_all_layers(layout, cache, pages)
    return layout.pin([jnp.take(array, cells, axis=0, mode="clip") for array in cache], CACHE)


@compiled(donate=("cache",))
def write_pages(layout: Layout, cache: Cache, pages: jax.Array, contents: Cache) -> Cache:
    return store(layout, cache, _cells_in_all_layers(layout, cache, pages), contents)


def _cells_in_all_layers(layout: Layout, cache: Cache, pages: jax.Array) -> jax.Array:
    """A page of -1 is padding."""
    page_size = layout.sizes.page
    first_pages = jnp.arange(len(layout.arch.attentions)) * pages_per_layer(layout, cache)
    cells = (first_pages[:, None] + pages)[..., None] * page_size + jnp.arange(page_size)
    return jnp.where(pages[:, None] < 0, NOWHERE, cells).ravel()
