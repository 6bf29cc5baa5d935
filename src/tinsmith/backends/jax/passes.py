"""The compiled forward and backward passes of one micro-batch.

The loss lies between them, on the host. The forward pass saves each layer's input and what its blocks ask for, and
the backward pass recomputes the rest. `trained` is the adapter slots over the `frozen` base model, or a whole model.
The gradient of `x` is named `of_x`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.adapters import SCALES, ByBlock, pick
from tinsmith.backends.jax.blocks import PackedSequences
from tinsmith.backends.jax.decoder import DecoderLayer, embed, final_norm, logits, output_key, period_layers
from tinsmith.backends.jax.layout import DATA, TP, Layout, compiled
from tinsmith.backends.jax.packing import Batch
from tinsmith.backends.jax.stacking import Arrays, stacking_of
from tinsmith.backends.jax.tensors import pin_arrays
from tinsmith.families.tensors import EMBEDDING, VALUE_HEAD

ROWS = (DATA,)
"""How [rows, ...] is split."""


class Activations(NamedTuple):
    """What the forward pass saves for the backward pass.

    The lists have an entry for each layer of the period, stacked over the repeats.
    """

    inputs: list[jax.Array]
    attended: list[Any]
    """What each mixer saved."""
    final: jax.Array
    """The last layer's output."""
    routes: Sequence[Any] = ()
    """What each MLP saved: the experts that each token chose, or nothing."""


@compiled(static=("head",))
def forward(layout: Layout, frozen: Arrays, trained: Arrays, batch: Batch, head: str) -> tuple[jax.Array, Activations]:
    """The scores, as [rows, length, scores] on every device, and what `backward` needs."""
    stacking = stacking_of(layout)
    stacked, outer = stacking.split(frozen | trained)
    layers = period_layers(layout, batch.positions, ByBlock(outer.get(SCALES), batch.slots))

    def run_period(x: jax.Array, scanned: Any) -> tuple[jax.Array, Any]:
        inputs = []
        attended = []
        routes = []
        for layer, weights, window in zip(layers, *scanned, strict=True):
            inputs.append(x)
            x, saved, chosen = layer.packed(weights, x, PackedSequences(batch.starts, batch.stops, window))
            x = layout.pin(x, ROWS)
            attended.append(saved)
            routes.append(chosen)
        return x, (inputs, attended, routes)

    embedded = layout.pin(embed(layout, outer, batch.tokens), ROWS)
    final, (inputs, attended, routes) = jax.lax.scan(run_period, embedded, (stacked, stacking.windows))
    inputs = layout.pin(inputs, (None, *ROWS))
    routes = layout.pin(routes, (None, *ROWS))
    attended = [
        layout.pin(saved, (None, *layer.mixer.saved_axes)) for layer, saved in zip(layers, attended, strict=True)
    ]

    outer = _gather_output_layer(layout, outer, head)
    blocks = _to_blocks(batch, final, batch.targets, batch.slots, batch.inverse_temperatures)
    scores = _to_rows(jax.lax.map(lambda block: _scores(layout, outer, head, *block), blocks))
    return layout.pin(scores), Activations(inputs, attended, final, routes)


@compiled(static=("head",))
def backward(
    layout: Layout, frozen: Arrays, trained: Arrays, batch: Batch, kept: Activations, of_scores: jax.Array, head: str
) -> Arrays:
    """The gradients of `trained`."""
    stacking = stacking_of(layout)
    frozen_stacked, frozen_outer = stacking.split(frozen)
    trained_stacked, trained_outer = stacking.split(trained)
    layers = period_layers(layout, batch.positions, ByBlock(trained_outer.get(SCALES), batch.slots))
    of_final, of_outer = _back_through_head(layout, frozen_outer, trained_outer, batch, kept.final, of_scores, head)

    def run_period(of_x: jax.Array, scanned: Any) -> tuple[jax.Array, list[Arrays]]:
        of_layers: list[Arrays] = []
        in_order = list(zip(layers, *scanned, strict=True))
        for layer, frozen_weights, trained_weights, window, x, *saved in reversed(in_order):
            sequences = PackedSequences(batch.starts, batch.stops, window)
            recompute = partial(_recompute, layer, sequences, saved, frozen_weights)
            _, pull_back = jax.vjp(recompute, trained_weights, x)
            of_weights, of_x = pull_back(of_x)
            of_x = layout.pin(of_x, ROWS)
            of_layers.insert(0, of_weights)
        return of_x, of_layers

    scanned = (frozen_stacked, trained_stacked, stacking.windows, kept.inputs, kept.attended, kept.routes)
    of_embedded, of_stacked = jax.lax.scan(run_period, layout.pin(of_final, ROWS), scanned, reverse=True)
    if EMBEDDING in trained:
        of_outer[EMBEDDING] = of_outer[EMBEDDING].at[batch.tokens].add(of_embedded.astype(jnp.float32))
    return pin_arrays(layout, stacking.join(of_stacked, of_outer))


@compiled(donate=("total",))
def accumulate(layout: Layout, total: Arrays, gradients: Arrays) -> Arrays:
    return pin_arrays(layout, _add(total, gradients))


def _recompute(
    layer: DecoderLayer, sequences: PackedSequences, saved: list[Any], frozen: Arrays, trained: Arrays, x: jax.Array
) -> jax.Array:
    output, _, _ = layer.packed(frozen | trained, x, sequences, *saved)
    return output


def _scores(
    layout: Layout,
    weights: Arrays,
    head: str,
    x: jax.Array,
    targets: jax.Array,
    slots: jax.Array,
    inverse_temperatures: jax.Array | None,
) -> Any:
    """The values, or the targets' logprobs and perhaps the entropy, for one token block of each row."""
    normed = final_norm(layout, weights, x)
    if head == "value":
        vector = weights[VALUE_HEAD]
        if SCALES in weights:
            vector = pick(vector, slots[:, 0])
        return (normed.astype(jnp.float32) * vector).sum(axis=-1, keepdims=True)
    all_logits = logits(layout, weights, normed, ByBlock(weights.get(SCALES), slots))
    all_logits = layout.pin(all_logits, (DATA, None, TP))
    if inverse_temperatures is not None:
        return _logprobs_and_entropy(all_logits * inverse_temperatures, targets)
    target_logits = jnp.take_along_axis(all_logits, targets, axis=-1, mode="clip")
    return target_logits - jax.nn.logsumexp(all_logits, axis=-1, keepdims=True)


def _logprobs_and_entropy(all_logits: jax.Array, targets: jax.Array) -> jax.Array:
    logprobs = jax.nn.log_softmax(all_logits)
    is_padding = jnp.isneginf(logprobs)
    entropy = -(jnp.exp(logprobs) * jnp.where(is_padding, 0, logprobs)).sum(axis=-1, keepdims=True)
    return jnp.concatenate([jnp.take_along_axis(logprobs, targets, axis=-1, mode="clip"), entropy], axis=-1)


def _back_through_head(
    layout: Layout, frozen: Arrays, trained: Arrays, batch: Batch, final: jax.Array, of_scores: jax.Array, head: str
) -> tuple[jax.Array, Arrays]:
    """The gradients of the last layer's output and of `trained`."""
    frozen = _gather_output_layer(layout, frozen, head)
    trained = _gather_output_layer(layout, trained, head)

    def run_block(total: Arrays, block: Any) -> tuple[Arrays, jax.Array]:
        x, *inputs, of_block_scores = block
        _, pull_back = jax.vjp(lambda own, x: _scores(layout, frozen | own, head, x, *inputs), trained, x)
        of_trained, of_x = pull_back(of_block_scores)
        return _add(total, of_trained), of_x

    blocks = _to_blocks(batch, final, batch.targets, batch.slots, batch.inverse_temperatures, of_scores)
    gradients, of_final = jax.lax.scan(run_block, jax.tree.map(jnp.zeros_like, trained), blocks)
    return _to_rows(of_final), gradients


def _gather_output_layer(layout: Layout, weights: Arrays, head: str) -> Arrays:
    """Gather its FSDP shards once, and not again for every token block."""
    key = output_key(layout)
    if head != "logits" or key not in weights:
        return weights
    return weights | {key: layout.pin(weights[key], (TP,))}


def _to_blocks(batch: Batch, *arrays: Any) -> list[jax.Array]:
    """From [rows, length, ...] to [blocks, rows, block, ...]. `None` stays as it is."""
    return jax.tree.map(lambda array: array.reshape(*batch.slots.shape, -1, *array.shape[2:]).swapaxes(0, 1), [*arrays])


def _to_rows(blocks: jax.Array) -> jax.Array:
    """From [blocks, rows, block, width] to [rows, length, width]."""
    _, rows, _, width = blocks.shape
    return blocks.swapaxes(0, 1).reshape(rows, -1, width)


def _add(first: Arrays, second: Arrays) -> Arrays:
    return jax.tree.map(jnp.add, first, second)
