"""The decoder's arithmetic, for trainer and sampler alike. Activations are [rows, tokens, channels]."""

from typing import Any

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.blocks import MIXERS, MLPS, PackedSequences, PagedSequences
from tinsmith.backends.jax.delta_net import StateRows
from tinsmith.backends.jax.kv_cache import Cache
from tinsmith.backends.jax.layout import Layout
from tinsmith.backends.jax.operations import Adapt, float32_product, lora_factors, rms_norm
from tinsmith.backends.jax.stacking import Arrays, stacking_of
from tinsmith.families.layer import LayerConfig
from tinsmith.families.tensors import EMBEDDING, FINAL_NORM, UNEMBEDDING


class DecoderLayer:
    """A pre-norm layer of the model's period, made for one batch. Each repeat calls it with its own weights."""

    def __init__(self, layout: Layout, config: LayerConfig, positions: jax.Array, adapt: Adapt) -> None:
        self._layout = layout
        self._mixer_norm, self._mlp_norm = (f"{norm.module}.weight" for norm in config.norms)
        self.mixer = MIXERS[type(config.mixer)](layout, config.mixer, positions, adapt)
        self.mlp = MLPS[type(config.mlp)](layout, config.mlp, adapt)

    def packed(
        self, weights: Arrays, x: jax.Array, sequences: PackedSequences, attended: Any = None, routes: Any = None
    ) -> tuple[jax.Array, Any, Any]:
        """In training: the output, and what the mixer and the MLP save. Given those again, it can be differentiated."""
        normed = rms_norm(self._layout, x, weights[self._mixer_norm])
        mixed, attended = self.mixer.packed(weights, normed, sequences, attended)
        x += mixed
        y, routes = self.mlp.packed(weights, rms_norm(self._layout, x, weights[self._mlp_norm]), routes)
        return x + y, attended, routes

    def paged(
        self, weights: Arrays, x: jax.Array, sequences: PagedSequences | StateRows, cache: Cache, repeat: jax.Array
    ) -> tuple[jax.Array, Cache]:
        """In sampling: the output, and the cache with these tokens in it."""
        normed = rms_norm(self._layout, x, weights[self._mixer_norm])
        mixed, cache = self.mixer.paged(weights, normed, sequences, cache)
        x += mixed
        y = self.mlp.paged(weights, rms_norm(self._layout, x, weights[self._mlp_norm]), repeat)
        return x + y, cache


def period_layers(layout: Layout, positions: jax.Array, adapt: Adapt) -> list[DecoderLayer]:
    """The layers that one step of the scan runs, for a batch with these positions and adapters."""
    return [DecoderLayer(layout, config, positions, adapt) for config in stacking_of(layout).period]


def embed(layout: Layout, weights: Arrays, tokens: jax.Array) -> jax.Array:
    return jnp.take(weights[EMBEDDING], tokens, axis=0, mode="clip").astype(layout.dtype)


def final_norm(layout: Layout, weights: Arrays, x: jax.Array) -> jax.Array:
    return rms_norm(layout, x, weights[FINAL_NORM])


def output_key(layout: Layout) -> str:
    """The key of the output layer's weight."""
    return EMBEDDING if layout.arch.tied_embeddings else UNEMBEDDING


def logits(layout: Layout, weights: Arrays, normed: jax.Array, adapt: Adapt) -> jax.Array:
    """In float32, with minus infinity for the padding of the vocabulary."""
    padded = float32_product(normed, weights[output_key(layout)].astype(normed.dtype))
    factors = lora_factors(layout, weights, UNEMBEDDING, normed, adapt)
    if factors is not None:
        padded += float32_product(*factors).reshape(padded.shape)
    return jnp.where(jnp.arange(layout.vocab_size) < layout.arch.vocab_size, padded, -jnp.inf)
