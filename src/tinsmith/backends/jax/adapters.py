"""The adapters of many tenants side by side in arrays of one shape, so that any mix runs the same compiled code."""

import math
import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tinsmith.backends.jax.decoder import Adapt
from tinsmith.backends.jax.layout import Layout, compiled, power_of_two
from tinsmith.backends.jax.tensors import STACKED, Arrays, stacked_shapes, zeros
from tinsmith.families.tensors import VALUE_HEAD, Shape
from tinsmith.weights.parameters import ModelSpec, trainable_shapes

SCALES = "scales"
NO_SLOT = 1 << 20
"""For padding and for models without an adapter."""
SMALLEST_RANK = 32
Name = TypeVar("Name", bound=Hashable)


class Bank:
    """Slots of one rank, into which adapters of that rank or less are padded with zeros.

    `arrays` has an adapter's keys and `SCALES`, with the slots after the layers, if any, and otherwise first.
    """

    def __init__(self, layout: Layout, dtype: np.dtype, most_slots: int, most_bytes: int = sys.maxsize) -> None:
        self._layout, self._dtype, self._most_slots, self._most_bytes = layout, dtype, most_slots, most_bytes
        self._rank = 0
        self._held: dict[Hashable, int] = {}
        self.slots = 0
        self.arrays: Arrays = {}

    def fit(self, specs: Iterable[ModelSpec]) -> None:
        """Take the rank that these models need. Given all that exist, it does not follow the mix of one batch."""
        rank = power_of_two(max([SMALLEST_RANK, *(spec.rank for spec in specs)]))
        if rank == self._rank:
            return
        arch = self._layout.arch
        shapes = stacked_shapes(self._layout, trainable_shapes(arch, ModelSpec(rank)))
        shapes |= {VALUE_HEAD: (1, arch.hidden_size), SCALES: ()}
        slot_bytes = sum(map(math.prod, shapes.values())) * self._dtype.itemsize
        self.slots = max(1, min(self._most_slots, self._most_bytes // slot_bytes))
        self._rank, self._held, self.arrays = rank, {}, {}
        for key, shape in shapes.items():
            axis = _slot_axis(key)
            dtype = np.dtype(np.float32) if key == SCALES else self._dtype
            self.arrays[key] = zeros(self._layout, (*shape[:axis], self.slots, *shape[axis:]), dtype)

    def place(self, adapters: Mapping[Name, tuple[Arrays, float]]) -> dict[Name, int]:
        """The slot of each of these weights and scales. Those used least recently make room."""
        for name in adapters:
            if name in self._held:
                self._held[name] = self._held.pop(name)
        for name, (weights, scale) in adapters.items():
            if name not in self._held:
                free = set(range(self.slots)) - set(self._held.values())
                slot = min(free) if free else self._held.pop(next(iter(self._held)))
                self.arrays = _load(self._layout, self.arrays, weights, np.float32(scale), slot)
                self._held[name] = slot
        return {name: self._held[name] for name in adapters}

    def forget(self, name: Hashable) -> None:
        self._held.pop(name, None)


def pick(array: jax.Array, slots: jax.Array) -> jax.Array:
    """Each slot's part of a bank's array, and zeros for `NO_SLOT`."""
    return jnp.take(array, slots, axis=0, mode="fill", fill_value=0)


def by_block(scales: jax.Array | None, slots: jax.Array) -> Adapt:
    """For training: `slots` is [rows, blocks]. No product mixes two blocks, so no gradient can reach another tenant."""

    def adapt(x: jax.Array, down: jax.Array, up: jax.Array) -> tuple[jax.Array, jax.Array]:
        assert scales is not None
        blocks = x.reshape(*slots.shape, -1, x.shape[-1])
        low = jnp.einsum("rnti,rnki->rntk", blocks, pick(down, slots).astype(x.dtype))
        return (low * pick(scales, slots)[..., None, None]).astype(x.dtype), pick(up, slots).astype(x.dtype)

    return adapt


def by_token(scales: jax.Array, slots: jax.Array) -> Adapt:
    """For sampling: `slots` is [rows, tokens]. All adapters are applied as one, and each token keeps its own part."""
    own = (slots[..., None] == jnp.arange(len(scales)))[..., None]

    def adapt(x: jax.Array, down: jax.Array, up: jax.Array) -> tuple[jax.Array, jax.Array]:
        low = jnp.where(own, jnp.einsum("rti,ski->rtsk", x, down) * scales[:, None], 0).astype(x.dtype)
        return low.reshape(*x.shape[:2], -1), up.swapaxes(0, 1).reshape(up.shape[1], -1)

    return adapt


@compiled(donate=("total",))
def add_gradients(layout: Layout, total: Arrays, of_bank: Arrays, slot: int) -> Arrays:
    """Add one slot's gradients to its adapter's, without the padding and the modules that it does not train."""

    def own(key: str, shape: Shape) -> jax.Array:
        padded = jax.lax.dynamic_index_in_dim(of_bank[key], slot, _slot_axis(key), keepdims=False)
        return padded[tuple(map(slice, shape))]

    return layout.pin({key: array + own(key, array.shape) for key, array in total.items()})


@compiled(donate=("bank",))
def _load(layout: Layout, bank: Arrays, weights: Arrays, scale: jax.Array, slot: int) -> Arrays:
    # In `by_token` a neighbour's zeros meet this B, so its NaN would spread. It moves into the scale, which is private.
    ups = {key: array for key, array in weights.items() if "lora_B" in key}
    sound = jnp.array([jnp.isfinite(array).all() for array in ups.values()]).all()
    weights = weights | {key: jnp.where(sound, array, 0) for key, array in ups.items()}
    weights[SCALES] = jnp.where(sound, scale, jnp.nan)
    loaded = {}
    for key, array in bank.items():
        axis = _slot_axis(key)
        content = jnp.zeros(array.shape[:axis] + array.shape[axis + 1 :], array.dtype)
        if key in weights:
            content = jax.lax.dynamic_update_slice(content, weights[key], (0,) * content.ndim)
        loaded[key] = jax.lax.dynamic_update_index_in_dim(array, content, slot, axis)
    return layout.pin(loaded)


def _slot_axis(key: str) -> int:
    return int(key.startswith(STACKED))
