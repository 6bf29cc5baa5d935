"""A gated delta net's convolution and recurrence, over packed rows in training and over cached states in sampling.

Where one sequence ends and the next begins, values are selected, never multiplied by zero, as they may be NaN.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.kv_cache import Cache
from tinsmith.families.delta_net import L2_EPS, DeltaNetConfig

CHUNK = 64
"""The most tokens that the recurrence takes in one step."""


class DeltaInputs(NamedTuple):
    """What a delta net has worked out for each token by itself. All are [rows, tokens, ...]."""

    qkv: jax.Array
    """[rows, tokens, channels], before the convolution."""
    log_decay: jax.Array
    """float32 [rows, tokens, value heads]"""
    beta: jax.Array
    """float32 [rows, tokens, value heads]"""


class StateRows(NamedTuple):
    """Which cached state each row of consecutive tokens goes on from, and in which it ends. All are int32."""

    positions: jax.Array
    """[rows, tokens], with -1 for padding. At position 0 the state is zero, whatever the source holds."""
    sources: jax.Array
    """[rows]"""
    targets: jax.Array
    """[rows], with `NOWHERE` for a row of padding."""


def packed(config: DeltaNetConfig, filters: jax.Array, inputs: DeltaInputs, starts: jax.Array, tile: int) -> jax.Array:
    """What each token reads, as [rows, tokens, value heads, value_dim]. `starts` is where each one's sequence starts.

    No `tile` of tokens holds two tenants'.
    """
    rows, tokens, channels = inputs.qkv.shape
    positions = jnp.arange(tokens) - starts
    earlier = jnp.zeros((rows, config.conv_width - 1, channels), inputs.qkv.dtype)
    mixed = _convolve(jnp.concatenate([earlier, inputs.qkv], axis=1), filters, positions)
    memory = jnp.zeros((rows, *config.state.memory_shape), jnp.float32)
    output, _ = _recur(config, memory, mixed, inputs, positions, min(tile, CHUNK))
    return output


def cached(
    config: DeltaNetConfig, filters: jax.Array, inputs: DeltaInputs, rows: StateRows, states: Cache
) -> tuple[jax.Array, Cache]:
    """The same in sampling, and the `states` with these tokens in them."""
    if inputs.qkv.shape[1] == 1:  # In a decoding step, every row is another sequence.
        return _continue_rows(config, filters, inputs, rows, states)

    def one_row(states: Cache, row: tuple[DeltaInputs, StateRows]) -> tuple[Cache, jax.Array]:
        """In a prefill, a row may go on from the one before it."""
        own_inputs, own_row = jax.tree.map(lambda array: array[None], row)
        output, states = _continue_rows(config, filters, own_inputs, own_row, states)
        return states, output[0]

    states, output = jax.lax.scan(one_row, states, (inputs, rows))
    return output, states


def _continue_rows(
    config: DeltaNetConfig, filters: jax.Array, inputs: DeltaInputs, rows: StateRows, states: Cache
) -> tuple[jax.Array, Cache]:
    count, tokens, channels = inputs.qkv.shape
    memory, earlier = (jnp.take(array, rows.sources, axis=0, mode="clip") for array in states)
    conv_inputs = jnp.concatenate([earlier.reshape(count, -1, channels), inputs.qkv], axis=1)

    # Padding goes on its row's sequence, and neither decays the memory nor writes to it.
    is_real = rows.positions >= 0
    positions = jnp.maximum(rows.positions[:, :1], 0) + jnp.arange(tokens)
    rates = [jnp.where(is_real[..., None], rate, 0) for rate in (inputs.log_decay, inputs.beta)]
    mixed = jnp.where(is_real[..., None], _convolve(conv_inputs, filters, positions), 0)
    output, memory = _recur(config, memory, mixed, DeltaInputs(inputs.qkv, *rates), positions, min(tokens, CHUNK))

    latest = is_real.sum(axis=1, keepdims=True) + jnp.arange(config.conv_width - 1)
    later = jnp.take_along_axis(conv_inputs, latest[..., None], axis=1).reshape(count, -1)
    stored = zip(states, (memory, later), strict=True)
    return output, [array.at[rows.targets].set(content, mode="drop") for array, content in stored]


def _convolve(conv_inputs: jax.Array, filters: jax.Array, positions: jax.Array) -> jax.Array:
    """The depthwise convolution and its SiLU, in float32. `conv_inputs` begins `conv_width - 1` tokens early."""
    tokens = positions.shape[1]
    width = filters.shape[-1]
    total = jnp.zeros((), jnp.float32)
    for tap in range(width):
        is_in_sequence = positions[..., None] >= width - 1 - tap
        values = jnp.where(is_in_sequence, conv_inputs[:, tap : tap + tokens], 0)
        total += values.astype(jnp.float32) * filters[:, 0, tap].astype(jnp.float32)
    return jax.nn.silu(total)


def _recur(
    config: DeltaNetConfig, memory: jax.Array, mixed: jax.Array, inputs: DeltaInputs, positions: jax.Array, chunk: int
) -> tuple[jax.Array, jax.Array]:
    """What the tokens read, and the memory after them. `mixed` is the convolution's output."""
    rows, tokens, _ = mixed.shape
    keys, _, _ = config.qkv_widths
    q, k, v = jnp.split(mixed, [keys, 2 * keys], axis=-1)
    q = _unit_heads(config, q) * config.key_dim**-0.5
    k = _unit_heads(config, k)
    v = v.reshape(rows, tokens, config.num_value_heads, config.value_dim)

    def by_chunk(array: jax.Array) -> jax.Array:
        """From [rows, tokens, heads, ...] to [chunks, rows, heads, chunk, ...]."""
        return jnp.moveaxis(array.reshape(rows, -1, chunk, *array.shape[2:]), (1, 2), (0, 3))

    chunks = [by_chunk(array) for array in (q, k, v, inputs.log_decay, inputs.beta, positions[..., None])]
    with jax.default_matmul_precision("highest"):  # The memory adds up its rounding errors over a whole sequence.
        memory, read = jax.lax.scan(lambda memory, parts: _delta_rule(memory, *parts), memory, chunks)
    return jnp.moveaxis(read, (0, 3), (1, 2)).reshape(v.shape).astype(inputs.qkv.dtype), memory


def _unit_heads(config: DeltaNetConfig, x: jax.Array) -> jax.Array:
    """Queries or keys of length 1, repeated for each value head that they serve."""
    heads = x.reshape(*x.shape[:2], config.num_key_heads, config.key_dim)
    heads *= jax.lax.rsqrt((heads * heads).sum(axis=-1, keepdims=True) + L2_EPS)
    return heads.repeat(config.num_value_heads // config.num_key_heads, axis=2)


def _delta_rule(
    memory: jax.Array,  # [rows, heads, key_dim, value_dim]
    q: jax.Array,  # [rows, heads, chunk, key_dim]
    k: jax.Array,  # [rows, heads, chunk, key_dim]
    v: jax.Array,  # [rows, heads, chunk, value_dim]
    log_decay: jax.Array,  # [rows, heads, chunk]
    beta: jax.Array,  # [rows, heads, chunk]
    positions: jax.Array,  # [rows, 1, chunk]: each token's, in its own sequence
) -> tuple[jax.Array, jax.Array]:
    """The memory after a chunk, and what its tokens read, as in `tinsmith.kernels.delta_net`.

    Here a chunk may hold several sequences. Only the first can go on from the memory, and only the last leaves one.
    """
    steps = jnp.arange(positions.shape[-1])
    memory = jnp.where(positions[..., :1, None] > 0, memory, 0)
    distance = steps[:, None] - steps
    is_visible = (distance >= 0) & (distance <= positions[..., None])
    began_earlier = positions > steps

    total = jnp.cumsum(log_decay, axis=-1)
    decay_between = jnp.exp(jnp.where(is_visible, total[..., :, None] - total[..., None, :], -jnp.inf))
    decay_since_start = jnp.where(began_earlier, jnp.exp(total), 0)[..., None]
    decay_until_end = decay_between[..., -1, :, None]
    beta = beta[..., None]

    updates = beta * (v - decay_since_start * (k @ memory))
    if len(steps) > 1:
        overlaps = beta * decay_between * (k @ k.mT)
        updates = jax.lax.linalg.triangular_solve(overlaps, updates, left_side=True, lower=True, unit_diagonal=True)

    output = decay_since_start * (q @ memory) + (decay_between * (q @ k.mT)) @ updates
    memory = decay_since_start[..., -1:, :] * memory + (decay_until_end * k).mT @ updates
    return memory, output
