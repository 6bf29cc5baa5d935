"""The decoder's arithmetic, for trainer and sampler alike. Activations are [rows, tokens, channels].

A layer comes in two halves, because the trainer and the sampler each put their own attention between them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.layout import Layout
from tinsmith.backends.jax.tensors import Arrays
from tinsmith.families.tensors import EMBEDDING, UNEMBEDDING

Adapt = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
"""From an input and every slot's A and B, the two factors of what the adapters add to a module's output."""


@dataclass(frozen=True)
class Decoder:
    """Holds what is the same for all layers of one batch. Weights are always arguments."""

    layout: Layout
    cos: jax.Array
    sin: jax.Array
    adapt: Adapt

    @classmethod
    def at(cls, layout: Layout, positions: jax.Array, adapt: Adapt) -> "Decoder":
        angles = positions[..., None, None].astype(jnp.float32) * layout.arch.rope.frequencies(layout.arch.head_dim)
        return cls(layout, jnp.cos(angles), jnp.sin(angles), adapt)

    def before_attention(self, layer: Arrays, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries, keys and values, each [rows, tokens, heads, head_dim]."""
        arch = self.layout.arch
        x = rms_norm(self.layout, x, layer["input_layernorm.weight"])
        q, k, v = (
            self._linear(layer, f"self_attn.{name}_proj", x).reshape(*x.shape[:2], -1, arch.head_dim) for name in "qkv"
        )
        if arch.qk_norm:
            q = rms_norm(self.layout, q, layer["self_attn.q_norm.weight"])
            k = rms_norm(self.layout, k, layer["self_attn.k_norm.weight"])
        copies = self.layout.kv_heads // arch.num_kv_heads
        return self._rotate(q), self._rotate(k).repeat(copies, axis=2), v.repeat(copies, axis=2)

    def after_attention(self, layer: Arrays, x: jax.Array, attended: jax.Array) -> jax.Array:
        x = x + self._linear(layer, "self_attn.o_proj", attended.reshape(*x.shape[:2], -1))
        normed = rms_norm(self.layout, x, layer["post_attention_layernorm.weight"])
        gate, up = (self._linear(layer, f"mlp.{name}_proj", normed).astype(jnp.float32) for name in ("gate", "up"))
        return x + self._linear(layer, "mlp.down_proj", (jax.nn.silu(gate) * up).astype(x.dtype))

    def _linear(self, layer: Arrays, module: str, x: jax.Array) -> jax.Array:
        y = _project(layer, module, layer[f"{module}.weight"], x, self.adapt, _product)
        return y + layer[f"{module}.bias"].astype(y.dtype) if f"{module}.bias" in layer else y

    def _rotate(self, x: jax.Array) -> jax.Array:
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        halves = first * self.cos - second * self.sin, second * self.cos + first * self.sin
        return jnp.concatenate(halves, axis=-1).astype(x.dtype)


def embed(layout: Layout, weights: Arrays, tokens: jax.Array) -> jax.Array:
    return jnp.take(weights[EMBEDDING], tokens, axis=0, mode="clip").astype(layout.dtype)


def rms_norm(layout: Layout, x: jax.Array, weight: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + layout.arch.norm_eps)
    return (normed * weight.astype(jnp.float32)).astype(x.dtype)


def final_norm(layout: Layout, weights: Arrays, x: jax.Array) -> jax.Array:
    return rms_norm(layout, x, weights["model.norm.weight"])


def output_key(layout: Layout) -> str:
    return EMBEDDING if layout.arch.tied_embeddings else UNEMBEDDING


def logits(layout: Layout, weights: Arrays, normed: jax.Array, adapt: Adapt) -> jax.Array:
    """In float32, with minus infinity for the padding of the vocabulary."""
    padded = _project(weights, "lm_head", weights[output_key(layout)], normed, adapt, _float32_product)
    return jnp.where(jnp.arange(layout.vocab_size) < layout.arch.vocab_size, padded, -jnp.inf)


def _project(
    arrays: Arrays, module: str, weight: jax.Array, x: jax.Array, adapt: Adapt, product: Callable[..., jax.Array]
) -> jax.Array:
    y = product(x, weight.astype(x.dtype))
    if f"{module}.lora_A.weight" not in arrays:
        return y
    return y + product(*adapt(x, arrays[f"{module}.lora_A.weight"], arrays[f"{module}.lora_B.weight"])).reshape(y.shape)


def _product(x: jax.Array, weight: jax.Array, dtype: type | None = None) -> jax.Array:
    """By one weight [outputs, inputs], or by one for each of the leading indices of `x`."""
    subscripts = "...i,oi->...o" if weight.ndim == 2 else "...ti,...oi->...to"
    return jnp.einsum(subscripts, x, weight, preferred_element_type=dtype)


@jax.custom_vjp
def _float32_product(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Its gradient is rounded on the way in. Otherwise the backward products would widen the whole weight."""
    return _product(x, weight, jnp.float32)


_float32_product.defvjp(
    lambda x, weight: (_product(x, weight, jnp.float32), (x, weight)),
    lambda inputs, gradient: jax.vjp(_product, *inputs)[1](gradient.astype(inputs[0].dtype)),
)
