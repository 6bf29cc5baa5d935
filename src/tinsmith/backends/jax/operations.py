"""The arithmetic that all blocks share: products with their adapters, and the RMS norm."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.layout import Layout
from tinsmith.backends.jax.stacking import Arrays, stacking_of


class Adapt(Protocol):
    """The adapters of one batch. `lora_a` and `lora_b` are every slot's, and each method applies the LoRA scale."""

    def __call__(self, x: jax.Array, lora_a: jax.Array, lora_b: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The two factors of what the adapters add to a module's output."""

    def through_a(self, x: jax.Array, lora_a: jax.Array) -> jax.Array:
        """Each token's product with its own A, as [rows, tokens, rank]. It is for experts, which each have a B."""

    def through_b(self, low_rank: jax.Array, lora_b: jax.Array) -> jax.Array:
        """Each token's product with its own B, as [rows, tokens, outputs]. It is for experts, which each have an A."""

    def token_slots(self, tokens: int) -> jax.Array:
        """int32 [rows, tokens]"""


def rms_norm(layout: Layout, x: jax.Array, weight: jax.Array) -> jax.Array:
    """It scales by the weight plus the model's `norm_offset`."""
    scale = weight.astype(jnp.float32)
    if layout.arch.norm_offset:
        scale += layout.arch.norm_offset
    return (unit_rms(layout, x) * scale).astype(x.dtype)


def unit_rms(layout: Layout, x: jax.Array) -> jax.Array:
    """In float32, and without a weight."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + layout.arch.norm_eps)


def lora_factors(
    layout: Layout, weights: Arrays, local_name: str, x: jax.Array, adapt: Adapt
) -> tuple[jax.Array, jax.Array] | None:
    """The factors whose `product` the adapters add to that of `x` and a weight, or `None` if there are no adapters."""
    a_name, b_name = stacking_of(layout).lora_names[local_name]
    if a_name not in weights:
        return None
    return adapt(x, weights[a_name], weights[b_name])


def product(x: jax.Array, weight: jax.Array, dtype: type | None = None) -> jax.Array:
    """By one weight [outputs, inputs], or by one for each of the leading indices of `x`."""
    subscripts = "...i,oi->...o" if weight.ndim == 2 else "...ti,...oi->...to"
    return jnp.einsum(subscripts, x, weight, preferred_element_type=dtype)


@jax.custom_vjp
def float32_product(x: jax.Array, weight: jax.Array) -> jax.Array:
    """A `product` whose result is float32, whatever its inputs are."""
    return product(x, weight, jnp.float32)


def _float32_forward(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, Any]:
    return product(x, weight, jnp.float32), (x, weight)


def _float32_backward(inputs: Any, gradient: jax.Array) -> Any:
    x, weight = inputs
    _, pull_back = jax.vjp(product, x, weight)
    # Unless the gradient is rounded first, the backward products widen the whole weight.
    return pull_back(gradient.astype(x.dtype))


float32_product.defvjp(_float32_forward, _float32_backward)
