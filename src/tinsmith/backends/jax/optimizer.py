"""AdamW from optax, with settings that may change on every step without a new compilation."""

import jax
import jax.numpy as jnp
import optax

from tinsmith.backends.jax.layout import Layout, compiled
from tinsmith.backends.jax.stacking import Arrays
from tinsmith.backends.jax.tensors import pin_arrays


@compiled()
def norm(layout: Layout, gradients: Arrays) -> jax.Array:
    return layout.pin(optax.tree.norm(gradients))


@compiled(donate=("gradients",))
def cleared(layout: Layout, gradients: Arrays) -> Arrays:
    return pin_arrays(layout, optax.tree.zeros_like(gradients))


@compiled(donate=("state",))
def adamw(
    layout: Layout, state: list[Arrays], gradients: Arrays, adam: dict[str, float], clip_factor: float, number: int
) -> list[Arrays]:
    """`state` is the weights and their two moments, and `adam` has the fields of `Adam`."""
    weights, first, second = state
    scale_by_adam = optax.scale_by_adam(adam["beta1"], adam["beta2"], adam["eps"])
    moments = optax.ScaleByAdamState(jnp.int32(number - 1), first, second)
    directions, moments = scale_by_adam.update(optax.tree.scale(clip_factor, gradients), moments)
    updates = {}
    for key, direction in directions.items():
        # With an eps of 0, a number that has never had a gradient would move by 0 / 0.
        is_undefined = (moments.nu[key] == 0) & (adam["eps"] == 0)
        updates[key] = jnp.where(is_undefined, 0, direction) + adam["weight_decay"] * weights[key]
    weights = optax.apply_updates(weights, optax.tree.scale(-adam["learning_rate"], updates))
    return [pin_arrays(layout, arrays) for arrays in (weights, moments.mu, moments.nu)]
