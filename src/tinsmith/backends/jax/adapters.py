"""The adapters of many tenants side by side in arrays of one shape, so that any mix runs the same compiled code."""

import sys
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tinsmith.backends.jax.layout import Layout, compiled, power_of_two
from tinsmith.backends.jax.operations import product
from tinsmith.backends.jax.stacking import Arrays, stacking_of
from tinsmith.backends.jax.tensors import numbers_per_device, pin_arrays, stacked_shapes, to_devices, zeros
from tinsmith.families.tensors import VALUE_HEAD
from tinsmith.weights.parameters import ModelSpec, trainable_shapes

SCALES = "scales"
"""The key of each slot's LoRA scale."""
NO_SLOT = 1 << 20
"""For padding and for models without an adapter."""
SMALLEST_RANK = 32
Name = TypeVar("Name", bound=Hashable)


class AdapterSlots:
    """A cache of adapters on the device, in slots of one rank. The trainer and the sampler each have one.

    An adapter of lower rank is padded with zeros, and the least recently used one gives up its slot.
    `arrays` has an adapter's keys and `SCALES`. The slots are the axis after the repeats and experts, if any.
    """

    def __init__(self, layout: Layout, dtype: np.dtype, most_slots: int, most_bytes: int = sys.maxsize) -> None:
        self._layout = layout
        self._dtype = dtype
        self._most_slots = most_slots
        self._most_bytes = most_bytes
        self._rank = 0
        self._held: OrderedDict[Hashable, int] = OrderedDict()
        """The slot of each adapter, least recently used first."""
        self.slots = 0
        self.arrays: Arrays = {}

    def fit(self, specs: Iterable[ModelSpec]) -> None:
        """Take the rank that these models need. Give all that exist, so that the rank does not follow each batch."""
        rank = power_of_two(max([SMALLEST_RANK, *(spec.rank for spec in specs)]))
        if rank == self._rank:
            return
        layout = self._layout
        shapes = stacked_shapes(layout, trainable_shapes(layout.arch, ModelSpec(rank)))
        shapes[VALUE_HEAD] = layout.arch.tensors[VALUE_HEAD].shape
        shapes[SCALES] = ()
        slot_bytes = numbers_per_device(layout, shapes) * self._dtype.itemsize
        self.slots = max(1, min(self._most_slots, self._most_bytes // slot_bytes))
        self._rank = rank
        self._held.clear()
        self.arrays = {}
        for key, shape in shapes.items():
            axis = _slot_axis(layout, key)
            dtype = np.dtype(np.float32) if key == SCALES else self._dtype
            mesh_axes = stacking_of(layout).axes.get(key, ())
            self.arrays[key] = zeros(layout, (*shape[:axis], self.slots, *shape[axis:]), dtype, mesh_axes)

    def place(self, adapters: Mapping[Name, tuple[Arrays, float]]) -> dict[Name, int]:
        """Load the adapters, given as weights and a scale, that are not in a slot yet. Returns the slot of each."""
        for name in adapters:
            if name in self._held:
                self._held.move_to_end(name)
        for name, (weights, scale) in adapters.items():
            if name not in self._held:
                slot = self._take_slot()
                on_devices = to_devices(self._layout, weights)
                self.arrays = _load(self._layout, self.arrays, on_devices, np.float32(scale), slot)
                self._held[name] = slot
        return {name: self._held[name] for name in adapters}

    def forget(self, name: Hashable) -> None:
        """Free the slot of an adapter that has changed or gone."""
        self._held.pop(name, None)

    def _take_slot(self) -> int:
        free = set(range(self.slots)) - set(self._held.values())
        if free:
            return min(free)
        _, slot = self._held.popitem(last=False)
        return slot


def pick(array: jax.Array, slots: jax.Array) -> jax.Array:
    """Each slot's part of an array, and zeros for `NO_SLOT`."""
    return jnp.take(array, slots, axis=0, mode="fill", fill_value=0)


class ByBlock:
    """Implements `Adapt` for training: each token block is multiplied by its own adapter. `slots` is [rows, blocks].

    No product mixes two blocks, so neither a gradient nor a NaN can reach another tenant.
    """

    def __init__(self, scales: jax.Array | None, slots: jax.Array) -> None:
        self._scales = scales
        self._slots = slots

    def __call__(self, x: jax.Array, lora_a: jax.Array, lora_b: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._scale(self._product(x, lora_a)), pick(lora_b, self._slots).astype(x.dtype)

    def through_a(self, x: jax.Array, lora_a: jax.Array) -> jax.Array:
        return self._scale(self._product(x, lora_a)).reshape(*x.shape[:2], -1)

    def through_b(self, low_rank: jax.Array, lora_b: jax.Array) -> jax.Array:
        return self._scale(self._product(low_rank, lora_b)).reshape(*low_rank.shape[:2], -1)

    def token_slots(self, tokens: int) -> jax.Array:
        return self._slots.repeat(tokens // self._slots.shape[1], axis=1)

    def _product(self, x: jax.Array, matrices: jax.Array) -> jax.Array:
        blocks = x.reshape(*self._slots.shape, -1, x.shape[-1])
        return jnp.einsum("rnti,rnki->rntk", blocks, pick(matrices, self._slots).astype(x.dtype))

    def _scale(self, blocks: jax.Array) -> jax.Array:
        assert self._scales is not None
        return (blocks * pick(self._scales, self._slots)[..., None, None]).astype(blocks.dtype)


class ByToken:
    """Implements `Adapt` for sampling: all adapters are applied as one wide adapter. `slots` is [rows, tokens or 1].

    After the product with every A, a token selects its own slot's part and zeros for the others. Those zeros are
    multiplied by the other slots' B, which is safe because `_load` keeps every B finite.
    """

    def __init__(self, scales: jax.Array, slots: jax.Array) -> None:
        self._scales = scales
        self._slots = slots
        self._is_own = (slots[..., None] == jnp.arange(len(scales)))[..., None]

    def __call__(self, x: jax.Array, lora_a: jax.Array, lora_b: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._wide_factors(self._select(jnp.einsum("rti,ski->rtsk", x, lora_a)), lora_b)

    def through_a(self, x: jax.Array, lora_a: jax.Array) -> jax.Array:
        return self._select(jnp.einsum("rti,ski->rtsk", x, lora_a)).sum(axis=2)

    def through_b(self, low_rank: jax.Array, lora_b: jax.Array) -> jax.Array:
        return product(*self._wide_factors(self._select(low_rank[:, :, None]), lora_b))

    def token_slots(self, tokens: int) -> jax.Array:
        return jnp.broadcast_to(self._slots, (len(self._slots), tokens))

    def _select(self, low_rank: jax.Array) -> jax.Array:
        """[rows, tokens, slots, rank], scaled, with zeros for the other slots."""
        return jnp.where(self._is_own, low_rank * self._scales[:, None], 0).astype(low_rank.dtype)

    @staticmethod
    def _wide_factors(selected: jax.Array, lora_b: jax.Array) -> tuple[jax.Array, jax.Array]:
        outputs = lora_b.shape[1]
        return selected.reshape(*selected.shape[:2], -1), lora_b.swapaxes(0, 1).reshape(outputs, -1)


def stacked_ratios(layout: Layout, spec: ModelSpec) -> Arrays:
    """The spec's `relative_scales`, shaped to multiply the arrays of its B matrices."""
    stacking = stacking_of(layout)
    ratios: Arrays = {}
    for name, ratio in spec.relative_scales.items():
        placement = stacking.placements[name]
        if placement.repeat is None:
            ratios[placement.key] = np.float32(ratio)
        else:
            shape = (stacking.repeats, 1, 1, 1) if placement.key in stacking.expert_keys else (stacking.repeats, 1, 1)
            ratios.setdefault(placement.key, np.ones(shape, np.float32))[placement.repeat] = ratio
    return ratios


@compiled()
def rescale(layout: Layout, weights: Arrays, ratios: Arrays) -> Arrays:
    return pin_arrays(layout, weights | {key: weights[key] * ratio for key, ratio in ratios.items()})


@compiled(donate=("total",))
def add_gradients(layout: Layout, total: Arrays, of_bank: Arrays, slot: int, ratios: Arrays | None = None) -> Arrays:
    """Add one slot's gradients to its adapter's, without the padding and the modules that it does not train.

    `ratios` are those by which the adapter was rescaled on its way into the slot.
    """
    sums = {}
    for key, array in total.items():
        padded = jax.lax.dynamic_index_in_dim(of_bank[key], slot, _slot_axis(layout, key), keepdims=False)
        unpadded = tuple(slice(size) for size in array.shape)
        gradient = padded[unpadded]
        if ratios and key in ratios:
            gradient = gradient * ratios[key]
        sums[key] = array + gradient
    return pin_arrays(layout, sums)


@compiled(donate=("all_slots",))
def _load(layout: Layout, all_slots: Arrays, weights: Arrays, scale: jax.Array, slot: int) -> Arrays:
    """Overwrite a slot with an adapter.

    In `ByToken` other tenants' zeros are multiplied by this B, so a NaN in it would spread. Such a B is loaded as
    zeros with a scale of NaN, which only the adapter's own tokens select.
    """
    lora_b = {key: array for key, array in weights.items() if key in stacking_of(layout).lora_b_keys}
    is_finite = jnp.array([jnp.isfinite(array).all() for array in lora_b.values()]).all()
    weights = weights | {key: jnp.where(is_finite, array, 0) for key, array in lora_b.items()}
    weights[SCALES] = jnp.where(is_finite, scale, jnp.nan)
    loaded = {}
    for key, array in all_slots.items():
        axis = _slot_axis(layout, key)
        content = jnp.zeros(array.shape[:axis] + array.shape[axis + 1 :], array.dtype)
        if key in weights:
            content = jax.lax.dynamic_update_slice(content, weights[key], (0,) * content.ndim)
        loaded[key] = jax.lax.dynamic_update_index_in_dim(array, content, slot, axis)
    return pin_arrays(layout, loaded)


def _slot_axis(layout: Layout, key: str) -> int:
    stacking = stacking_of(layout)
    return (key in stacking.stacked_keys) + (key in stacking.expert_keys)
