"""The compiled forward and backward passes of one micro-batch.

The loss lies between them, on the host. The forward pass keeps each layer's input and its attention's results, and the
backward pass works out the rest again. `trained` is a bank of adapters over the `frozen` base model, or a whole model.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tinsmith.backends.jax import attention
from tinsmith.backends.jax.adapters import SCALES, by_block, pick
from tinsmith.backends.jax.decoder import Decoder, embed, final_norm, logits, output_key
from tinsmith.backends.jax.layout import FSDP, TP, Layout, compiled
from tinsmith.backends.jax.packing import Batch
from tinsmith.backends.jax.tensors import STACKED, Arrays, pin_arrays, split_layers
from tinsmith.families.tensors import EMBEDDING, VALUE_HEAD

ROWS = (FSDP,)


class Kept(NamedTuple):
    """All but `final` have the layers first."""

    inputs: jax.Array
    attended: Any
    final: jax.Array


@compiled(static=("head",))
def forward(layout: Layout, frozen: Arrays, trained: Arrays, batch: Batch, head: str) -> tuple[jax.Array, Kept]:
    """The scores, as [rows, length, K] on every device, and what `backward` needs."""
    layers, rest = split_layers(frozen | trained)
    decoder = _decoder(layout, rest, batch)

    def run_layer(x: jax.Array, layer: Arrays) -> tuple[jax.Array, Any]:
        attended = attention.packed(layout, batch.starts, *decoder.before_attention(layer, x))
        return layout.pin(decoder.after_attention(layer, x, attended[0]), ROWS), (x, attended)

    final, (inputs, attended) = jax.lax.scan(run_layer, layout.pin(embed(layout, rest, batch.tokens), ROWS), layers)
    rest = _gather_output_layer(layout, rest, head)
    blocks = _blocks(batch, final, batch.targets, batch.slots)
    scores = _rows(jax.lax.map(lambda block: _scores(layout, rest, head, *block), blocks))
    kept = Kept(layout.pin(inputs, (None, FSDP)), layout.pin(attended, (None, *attention.HEADS)), final)
    return layout.pin(scores), kept


@compiled(static=("head",))
def backward(
    layout: Layout, frozen: Arrays, trained: Arrays, batch: Batch, kept: Kept, of_scores: jax.Array, head: str
) -> Arrays:
    """The gradients of `trained`."""
    (frozen_layers, frozen_rest), (layers, rest) = split_layers(frozen), split_layers(trained)
    decoder = _decoder(layout, rest, batch)
    of_final, gradients = _back_through_head(layout, frozen_rest, rest, batch, kept.final, of_scores, head)

    def run_layer(of_output: jax.Array, inputs: Any) -> tuple[jax.Array, Arrays]:
        fixed, layer, x, attended = inputs
        qkv, before = jax.vjp(lambda layer, x: decoder.before_attention(fixed | layer, x), layer, x)
        _, after = jax.vjp(lambda layer, *rest: decoder.after_attention(fixed | layer, *rest), layer, x, attended[0])
        of_late, of_residual, of_attended = after(of_output)
        of_early, of_x = before(
            attention.packed_gradients(layout, batch.starts, batch.stops, qkv, attended, of_attended)
        )
        return layout.pin(of_x + of_residual, ROWS), _add(of_early, of_late)

    inputs = frozen_layers, layers, kept.inputs, kept.attended
    of_embedded, of_layers = jax.lax.scan(run_layer, layout.pin(of_final, ROWS), inputs, reverse=True)
    if EMBEDDING in trained:
        gradients[EMBEDDING] = gradients[EMBEDDING].at[batch.tokens].add(of_embedded.astype(jnp.float32))
    return pin_arrays(layout, gradients | {STACKED + key: array for key, array in of_layers.items()})


@compiled(donate=("total",))
def accumulate(layout: Layout, total: Arrays, gradients: Arrays) -> Arrays:
    return pin_arrays(layout, _add(total, gradients))


def _decoder(layout: Layout, weights: Arrays, batch: Batch) -> Decoder:
    positions = jnp.arange(batch.starts.shape[1]) - batch.starts
    return Decoder.at(layout, positions, by_block(weights.get(SCALES), batch.slots))


def _scores(layout: Layout, weights: Arrays, head: str, x: jax.Array, targets: jax.Array, slots: jax.Array) -> Any:
    """For one block of each row."""
    normed = final_norm(layout, weights, x)
    if head == "value":
        vector = pick(weights[VALUE_HEAD], slots[:, 0]) if SCALES in weights else weights[VALUE_HEAD]
        return (normed.astype(jnp.float32) * vector).sum(axis=-1, keepdims=True)
    every = layout.pin(logits(layout, weights, normed, by_block(weights.get(SCALES), slots)), (FSDP, None, TP))
    return jnp.take_along_axis(every, targets, axis=-1, mode="clip") - jax.nn.logsumexp(every, axis=-1, keepdims=True)


def _back_through_head(
    layout: Layout, frozen: Arrays, trained: Arrays, batch: Batch, final: jax.Array, of_scores: jax.Array, head: str
) -> tuple[jax.Array, Arrays]:
    frozen, trained = (_gather_output_layer(layout, weights, head) for weights in (frozen, trained))

    def run_block(total: Arrays, block: Any) -> tuple[Arrays, jax.Array]:
        x, targets, slots, gradient = block
        _, back = jax.vjp(lambda own, x: _scores(layout, frozen | own, head, x, targets, slots), trained, x)
        of_trained, of_x = back(gradient)
        return _add(total, of_trained), of_x

    blocks = _blocks(batch, final, batch.targets, batch.slots, of_scores)
    gradients, of_final = jax.lax.scan(run_block, jax.tree.map(jnp.zeros_like, trained), blocks)
    return _rows(of_final), gradients


def _gather_output_layer(layout: Layout, weights: Arrays, head: str) -> Arrays:
    """Once, and not again for every block."""
    key = output_key(layout)
    return weights | {key: layout.pin(weights[key], (TP,))} if head == "logits" and key in weights else weights


def _blocks(batch: Batch, *arrays: Any) -> list[jax.Array]:
    """From [rows, length, ...] to [blocks, rows, block, ...]."""
    return [array.reshape(*batch.slots.shape, -1, *array.shape[2:]).swapaxes(0, 1) for array in arrays]


def _rows(blocks: jax.Array) -> jax.Array:
    return blocks.swapaxes(0, 1).reshape(blocks.shape[1], -1, blocks.shape[3])


def _add(first: Arrays, second: Arrays) -> Arrays:
    return jax.tree.map(jnp.add, first, second)
