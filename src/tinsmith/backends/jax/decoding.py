"""The sampler's compiled pass through the model, for prefill and decoding alike."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tinsmith.backends.jax import attention
from tinsmith.backends.jax.adapters import SCALES, ByToken
from tinsmith.backends.jax.blocks import DeltaNet, PagedSequences
from tinsmith.backends.jax.decoder import embed, final_norm, logits, period_layers
from tinsmith.backends.jax.delta_net import StateRows
from tinsmith.backends.jax.kv_cache import KV_ARRAYS, NOWHERE, Cache, pages_per_layer
from tinsmith.backends.jax.layout import Layout, Traced, compiled
from tinsmith.backends.jax.stacking import Arrays, stacking_of
from tinsmith.backends.jax.state_cache import states_per_layer


class Rows(NamedTuple):
    """The input of a prefill call or a decoding step. Each row is consecutive tokens of one sequence. All are int32."""

    tokens: Traced
    """[rows, tokens], where -1 stands for the token that was last drawn for the row's sequence."""
    positions: Traced
    """[rows, tokens], with -1 for padding."""
    pages: Traced
    """[rows, pages]: the page table."""
    slots: Traced
    """[rows]: the slot of each row's adapter."""
    sequence_slots: Traced
    """[rows]: the slot of each row's sequence in the running batch."""
    states: Traced | None = None
    """[rows, 2]: the recurrent state that each row goes on from, and the one that it ends in."""


@compiled(donate=("cache",))
def advance(
    layout: Layout, weights: Arrays, cache: Cache, last_drawn: jax.Array, rows: Rows
) -> tuple[jax.Array, Cache]:
    """Cache the tokens, and return what the output layer takes. `weights` includes the adapter slots' arrays."""
    stacking = stacking_of(layout)
    # The scan would copy all of a layer's experts out of their arrays, where a step needs only the chosen ones.
    experts, _ = stacking.split({key: array for key, array in weights.items() if key in stacking.expert_keys})
    stacked, outer = stacking.split({key: array for key, array in weights.items() if key not in stacking.expert_keys})
    page_size = layout.sizes.page
    drawn = jnp.take(last_drawn, rows.sequence_slots, mode="clip")
    tokens = jnp.where(rows.tokens < 0, drawn[:, None], rows.tokens)
    is_padding = rows.positions < 0
    positions = jnp.maximum(rows.positions, 0)
    cells = jnp.take_along_axis(rows.pages, positions // page_size, axis=1) * page_size + positions % page_size
    layers = period_layers(layout, positions, ByToken(outer[SCALES], rows.slots[:, None]))

    def paged_sequences(cache_layer: jax.Array, window: jax.Array | None) -> PagedSequences:
        first_page = cache_layer * pages_per_layer(layout, cache)
        layer_cells = jnp.where(is_padding, NOWHERE, first_page * page_size + cells)
        return PagedSequences(rows.positions, first_page + rows.pages, layer_cells, window)

    def state_rows(cache_layer: jax.Array) -> StateRows:
        assert rows.states is not None
        sources, targets = (cache_layer * states_per_layer(layout, cache[KV_ARRAYS:]) + rows.states).T
        return StateRows(rows.positions, sources, jnp.where(is_padding[:, 0], NOWHERE, targets))

    def run_period(carry: tuple[jax.Array, Cache], inputs: Any) -> tuple[tuple[jax.Array, Cache], None]:
        x, cache = carry
        repeat, *by_layer = inputs
        for layer, own_experts, scanned, window, cache_layer in zip(layers, experts, *by_layer, strict=True):
            if isinstance(layer.mixer, DeltaNet):
                x, cache = layer.paged(scanned | own_experts, x, state_rows(cache_layer), cache, repeat)
            else:
                x, cache = layer.paged(scanned | own_experts, x, paged_sequences(cache_layer, window), cache, repeat)
            x = layout.pin(x)
        return (x, cache), None

    cache_layers = jnp.array([layout.arch.mixer_index(index) for index in range(layout.arch.num_layers)])
    stacked_cache_layers = [cache_layers[index :: len(layers)] for index in range(len(layers))]
    x = layout.pin(embed(layout, outer, tokens))
    by_repeat = (jnp.arange(stacking.repeats), stacked, stacking.windows, stacked_cache_layers)
    (x, cache), _ = jax.lax.scan(run_period, (x, cache), by_repeat)
    return layout.pin(final_norm(layout, outer, x)), layout.pin(cache, attention.CACHE)


@compiled()
def output_layer(layout: Layout, weights: Arrays, hidden: jax.Array, slots: jax.Array) -> jax.Array:
    """From [rows, 1, channels] to logits of [rows, vocabulary]."""
    adapt = ByToken(weights[SCALES], slots[:, None])
    return layout.pin(logits(layout, weights, hidden, adapt)[:, 0])
