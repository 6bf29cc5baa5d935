"""The routed experts of a sparse MLP: each device runs its own experts on the tokens that chose them.

A choice is a token with one of its `top_k` experts. A device sees the tokens of all its expert-parallel peers, and
sorts their choices by expert and then by adapter. There is room for every choice, so none is ever dropped.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tinsmith.backends.jax.grouped import Groups, grouped_product
from tinsmith.backends.jax.layout import EP, FSDP, TP, Layout
from tinsmith.families.experts import ExpertsConfig


class Stack(NamedTuple):
    """The gate, up or down projections of all the experts, in each of some repeats of the model's period."""

    weight: Any
    """[repeats, experts, outputs, inputs]"""
    bias: Any
    """[repeats, experts, outputs], or `None`."""
    lora: Any
    """The adapters' matrix that is each expert's own, as [repeats, experts, slots, ...], or `None`."""


class Routed(NamedTuple):
    """What the experts need of each token besides their input. All are [rows, tokens, ...]."""

    chosen: jax.Array
    """int32 [rows, tokens, top_k]: its experts."""
    shares: jax.Array
    """float32 [rows, tokens, top_k]: their weights in its output."""
    slots: jax.Array
    """int32 [rows, tokens]: its adapter."""
    gate_low_rank: jax.Array | None
    """[rows, tokens, rank]: its product with the A that all the gate projections share, if there are adapters."""
    up_low_rank: jax.Array | None


def choose(config: ExpertsConfig, scores: jax.Array) -> jax.Array:
    """From the router's scores to each token's experts."""
    _, chosen = lax.top_k(scores, config.top_k)
    return chosen


def shares(config: ExpertsConfig, scores: jax.Array, chosen: jax.Array) -> jax.Array:
    """The weights of the chosen experts."""
    if config.normalized:
        return jax.nn.softmax(jnp.take_along_axis(scores, chosen, axis=-1))
    return jnp.take_along_axis(jax.nn.softmax(scores), chosen, axis=-1)


def packed(
    layout: Layout,
    config: ExpertsConfig,
    stacks: list[Stack],  # Gate, up and down of one layer, and so without the axis of repeats.
    x: jax.Array,  # [rows, tokens, channels]
    routed: Routed,
) -> tuple[jax.Array, Any]:
    """Each token's weighted sum of its experts' outputs; and that of their products with the down A, or `None`.

    FSDP splits the rows, and gathers the weights.
    """
    stacks = jax.tree.map(lambda array: array[None], stacks)
    return _on_each_device(layout, config, row_axis=FSDP, channel_axis=None)(*stacks, jnp.int32(0), x, routed)


def paged(
    layout: Layout,
    config: ExpertsConfig,
    stacks: list[Stack],  # Gate, up and down.
    repeat: jax.Array,  # int32 []: which of their repeats to use.
    x: jax.Array,  # [rows, tokens, channels]
    routed: Routed,
) -> tuple[jax.Array, Any]:
    """The same in sampling. The rows are few, so the weights stay where they are, and FSDP splits the channels."""
    return _on_each_device(layout, config, row_axis=None, channel_axis=FSDP)(*stacks, repeat, x, routed)


def _on_each_device(
    layout: Layout, config: ExpertsConfig, row_axis: str | None, channel_axis: str | None
) -> Callable[..., Any]:
    gate_or_up = Stack(weight=(None, EP, TP, channel_axis), bias=(None, EP, TP), lora=(None, EP, None, TP))
    down = Stack(weight=(None, EP, channel_axis, TP), bias=(None, EP, channel_axis), lora=(None, EP, None, None, TP))
    input_axes = (gate_or_up, gate_or_up, down, (), (row_axis, None, channel_axis), (row_axis,))
    return layout.per_shard(partial(_run_own_experts, layout, config, channel_axis), input_axes, (row_axis,))


def _run_own_experts(
    layout: Layout,
    config: ExpertsConfig,
    channel_axis: str | None,
    gate: Stack,
    up: Stack,
    down: Stack,
    repeat: jax.Array,
    x: jax.Array,
    routed: Routed,
) -> tuple[jax.Array, jax.Array | None]:
    choices = _SortedChoices(layout, routed, gate, repeat)
    inputs = choices.spread(x)

    def widen(stack: Stack, low_rank: jax.Array | None) -> jax.Array:
        y = choices.by_expert(inputs, stack.weight).astype(jnp.float32)
        if channel_axis:
            y = lax.psum(y, channel_axis)
        if low_rank is not None:
            y += choices.by_adapter(choices.spread(low_rank), stack.lora)
        if stack.bias is not None:
            y += choices.biases(stack.bias.astype(x.dtype))
        return y

    activated = _activate(config, widen(gate, routed.gate_low_rank), widen(up, routed.up_low_rank)).astype(x.dtype)
    outputs = choices.by_expert(activated, down.weight)
    if down.bias is not None:
        # Every tensor-parallel shard has this bias, and their outputs are summed.
        outputs += jnp.where(lax.axis_index(TP) == 0, choices.biases(down.bias.astype(x.dtype)), 0)
    y = choices.combine(outputs)
    if channel_axis:
        y = lax.all_gather(y, channel_axis, axis=2, tiled=True)
    if down.lora is None:
        return y, None
    return y, choices.combine(choices.by_adapter(activated, down.lora))


def _activate(config: ExpertsConfig, gate: jax.Array, up: jax.Array) -> jax.Array:
    if config.clamped is None:
        return jax.nn.silu(gate) * up
    limit = config.clamped.limit
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(config.clamped.alpha * gate) * (jnp.clip(up, -limit, limit) + 1)


class _SortedChoices:
    """One device's order of the choices, with the products that go by it. Its arrays are [choices, channels].

    The choices of other devices' experts come last and are in no group. Nor is a token without an adapter in any
    adapter's group, so no product mixes two tenants.
    """

    def __init__(self, layout: Layout, routed: Routed, stack: Stack, repeat: jax.Array) -> None:
        experts = stack.weight.shape[1]
        slots = 0 if stack.lora is None else stack.lora.shape[2]
        local = routed.chosen - lax.axis_index(EP) * experts
        local = jnp.where((local >= 0) & (local < experts), local, experts)
        keys_per_expert = slots + 1
        keys = (local * keys_per_expert + jnp.minimum(routed.slots, slots)[..., None]).ravel()
        order = jnp.argsort(keys)
        counts = jnp.bincount(keys, length=experts * keys_per_expert)
        stops = jnp.cumsum(counts).reshape(experts, keys_per_expert)
        starts = stops - counts.reshape(stops.shape)

        def groups(starts: jax.Array, stops: jax.Array) -> Groups:
            return Groups(starts.ravel(), stops.ravel(), repeat * starts.size + jnp.arange(starts.size))

        self._layout = layout
        self._repeat = repeat
        self._shares = routed.shares
        self._order = order
        self._places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        self._experts = local.ravel()[order]
        self._expert_groups = groups(starts[:, 0], stops[:, -1])
        self._adapter_groups = groups(starts[:, :slots], stops[:, :slots])

    def spread(self, x: jax.Array) -> jax.Array:
        """From [rows, tokens, channels] to a copy for each choice."""
        top_k = self._shares.shape[-1]
        return _permute(x.reshape(-1, x.shape[-1]).repeat(top_k, axis=0), self._order)

    def combine(self, y: jax.Array) -> jax.Array:
        """The way back: each token's weighted sum, over the devices that hold its experts or parts of them."""
        by_token = _permute(y, self._places).reshape(*self._shares.shape, -1)
        own_sum = (by_token.astype(jnp.float32) * self._shares[..., None]).sum(axis=2)
        return lax.psum(own_sum, (EP, TP)).astype(y.dtype)

    def by_expert(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        return grouped_product(self._layout, x, weight.reshape(-1, *weight.shape[-2:]), self._expert_groups)

    def by_adapter(self, x: jax.Array, lora: jax.Array) -> jax.Array:
        return grouped_product(self._layout, x, lora.reshape(-1, *lora.shape[-2:]), self._adapter_groups)

    def biases(self, bias: jax.Array) -> jax.Array:
        # In float32, as the gradient of this lookup adds up all of an expert's tokens.
        wide = bias[self._repeat].astype(jnp.float32)
        return jnp.take(wide, self._experts, axis=0, mode="fill", fill_value=0).astype(bias.dtype)


def _permute(x: jax.Array, order: jax.Array) -> jax.Array:
    return x.at[order].get(unique_indices=True, mode="promise_in_bounds")
