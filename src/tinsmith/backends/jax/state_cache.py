"""The recurrent states of a model's delta nets on the devices.

They are two arrays: the memories [states, value heads, key_dim, value_dim], and the convolutions' latest inputs
[states, numbers]. The delta nets' states lie one layer after another, as the KV cache's pages do.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from tinsmith.backends.jax.attention import CACHE
from tinsmith.backends.jax.kv_cache import NOWHERE, Cache
from tinsmith.backends.jax.layout import Layout, compiled
from tinsmith.backends.jax.tensors import zeros


def allocate(layout: Layout, count: int) -> Cache:
    """No arrays for a model without delta nets."""
    delta_nets = layout.arch.delta_nets
    if not delta_nets:
        return []
    state = delta_nets[0].state
    entries = len(delta_nets) * count
    memory = zeros(layout, (entries, *state.memory_shape), np.dtype(np.float32), CACHE)
    conv_inputs = zeros(layout, (entries, math.prod(state.conv_shape)), layout.dtype, CACHE)
    return [memory, conv_inputs]


def states_per_layer(layout: Layout, states: Cache) -> int:
    return len(states[0]) // len(layout.arch.delta_nets)


@compiled()
def read_states(layout: Layout, states: Cache, numbers: jax.Array, layer: jax.Array) -> Cache:
    """Those of one delta net. Like `read_pages`, it is compiled apart from the writing."""
    entries = _entries(layout, states, numbers, layer)
    return layout.pin([jnp.take(array, entries, axis=0, mode="clip") for array in states], CACHE)


@compiled(donate=("states",))
def write_states(layout: Layout, states: Cache, numbers: jax.Array, layer: jax.Array, contents: Cache) -> Cache:
    entries = _entries(layout, states, numbers, layer)
    written = [array.at[entries].set(content, mode="drop") for array, content in zip(states, contents, strict=True)]
    return layout.pin(written, CACHE)


def _entries(layout: Layout, states: Cache, numbers: jax.Array, layer: jax.Array) -> jax.Array:
    """A number of -1 is padding."""
    return jnp.where(numbers < 0, NOWHERE, layer * states_per_layer(layout, states) + numbers)
