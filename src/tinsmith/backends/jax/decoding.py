"""The sampler's compiled pass through the model, and its paged KV cache.

The cache is keys and values of [layers * places, kv_heads, head_dim]. It is donated, and the scan over the layers
carries it whole, so that each layer writes in place.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tinsmith.backends.jax import attention
from tinsmith.backends.jax.adapters import SCALES, by_token
from tinsmith.backends.jax.decoder import Decoder, embed, final_norm, logits
from tinsmith.backends.jax.layout import Layout, Traced, compiled
from tinsmith.backends.jax.tensors import Arrays, split_layers

Cache = list[jax.Array]
NOWHERE = np.iinfo(np.int32).max
"""An index to which nothing is written."""


class Rows(NamedTuple):
    """Each row is consecutive tokens of one sequence. All are int32."""

    tokens: Traced
    """[rows, tokens], where -1 stands for the token last drawn for the row's seat."""
    positions: Traced
    """[rows, tokens], with -1 for padding."""
    pages: Traced
    slots: Traced
    seats: Traced


@compiled(donate=("cache",))
def advance(
    layout: Layout, weights: Arrays, cache: Cache, last_drawn: jax.Array, rows: Rows
) -> tuple[jax.Array, Cache]:
    """Cache the tokens, and return what the output layer takes. `weights` includes a bank's arrays."""
    layers, rest = split_layers(weights)
    page, layer_places = layout.sizes.page, len(cache[0]) // layout.arch.num_layers
    tokens = jnp.where(rows.tokens < 0, jnp.take(last_drawn, rows.seats, mode="clip")[:, None], rows.tokens)
    positions = jnp.maximum(rows.positions, 0)
    places = jnp.take_along_axis(rows.pages, positions // page, axis=1) * page + positions % page
    decoder = Decoder.at(layout, positions, by_token(rest[SCALES], rows.slots[:, None]))

    def run_layer(carry: tuple[jax.Array, Cache], inputs: Any) -> tuple[tuple[jax.Array, Cache], None]:
        (x, cache), (layer, first_place) = carry, inputs
        q, *fresh = decoder.before_attention(layer, x)
        cache = _store(layout, cache, jnp.where(rows.positions < 0, NOWHERE, first_place + places), fresh)
        attended = attention.paged(layout, q, cache[0], cache[1], first_place // page + rows.pages, positions)
        return (layout.pin(decoder.after_attention(layer, x, attended)), cache), None

    inputs = layers, jnp.arange(layout.arch.num_layers) * layer_places
    (x, cache), _ = jax.lax.scan(run_layer, (layout.pin(embed(layout, rest, tokens)), cache), inputs)
    return layout.pin(final_norm(layout, rest, x)), layout.pin(cache, attention.CACHE)


@compiled()
def output_layer(layout: Layout, weights: Arrays, hidden: jax.Array, slots: jax.Array) -> jax.Array:
    """From [rows, 1, channels] to logits of [rows, vocabulary]."""
    return layout.pin(logits(layout, weights, hidden, by_token(weights[SCALES], slots[:, None]))[:, 0])


@compiled()
def read_pages(layout: Layout, cache: Cache, pages: jax.Array) -> Cache:
    """Compiled apart from `write_pages`: reading and writing one array at once could make XLA copy all of it."""
    places = _places(layout, cache, pages)
    return layout.pin([jnp.take(array, places, axis=0, mode="clip") for array in cache], attention.CACHE)


@compiled(donate=("cache",))
def write_pages(layout: Layout, cache: Cache, pages: jax.Array, contents: Cache) -> Cache:
    return _store(layout, cache, _places(layout, cache, pages), contents)


def _places(layout: Layout, cache: Cache, pages: jax.Array) -> jax.Array:
    """Where these pages lie in every layer. A page of -1 is padding."""
    layers, page = layout.arch.num_layers, layout.sizes.page
    places = jnp.arange(layers)[:, None, None] * (len(cache[0]) // layers) + pages[:, None] * page + jnp.arange(page)
    return jnp.where(pages[:, None] < 0, NOWHERE, places).ravel()


def _store(layout: Layout, cache: Cache, places: jax.Array, contents: Cache) -> Cache:
    stored = [array.at[places].set(content, mode="drop") for array, content in zip(cache, contents, strict=True)]
    return layout.pin(stored, attention.CACHE)
