"""Moving named tensors into and out of the stacked, padded and sharded arrays that compiled functions take."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tinsmith.backends.jax.layout import Axes, Layout, compiled
from tinsmith.backends.jax.stacking import Arrays, stacking_of
from tinsmith.families.tensors import Shape


def pin_arrays(layout: Layout, arrays: Arrays) -> Arrays:
    """Inside a compiled function, fix each array to the split that its tensors have."""
    axes = stacking_of(layout).axes
    return {key: layout.pin(array, axes.get(key, ())) for key, array in arrays.items()}


def stacked_shapes(layout: Layout, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """From the shapes of named tensors to those of the arrays that hold them. Layers may differ in their LoRA rank."""
    stacking = stacking_of(layout)
    stacked: dict[str, Shape] = {}
    for name, shape in shapes.items():
        placement = stacking.placements[name]
        if placement.is_padded:
            shape = (layout.vocab_size, *shape[1:])
        if placement.repeat is not None:
            shape = (stacking.repeats, *shape)
        stacked[placement.key] = max(shape, stacked.get(placement.key, shape))
    return stacked


def numbers_per_device(layout: Layout, shapes: Mapping[str, Shape]) -> int:
    """How many numbers each device holds of arrays with these keys and shapes."""
    axes = stacking_of(layout).axes
    return sum(math.prod(layout.sharding(axes.get(key, ())).shard_shape(shape)) for key, shape in shapes.items())


def load_arrays(layout: Layout, stored: Mapping[str, np.ndarray], dtype: np.dtype) -> Arrays:
    """Put memory-mapped tensors on the devices. A process reads only its own shards."""
    stacking = stacking_of(layout)
    names_by_key = defaultdict(list)
    for name in stored:
        names_by_key[stacking.placements[name].key].append(name)

    def read_shard(key: str, shard_shape: Shape, index: Any) -> np.ndarray:
        shard = np.zeros(shard_shape, dtype)
        for name in names_by_key[key]:
            repeat = stacking.placements[name].repeat
            if repeat is None:
                unpadded = stored[name][index]
                shard[: len(unpadded)] = unpadded
            else:
                shard[repeat] = stored[name][index[1:]]
        return shard

    arrays = {}
    shapes = {name: tensor.shape for name, tensor in stored.items()}
    for key, shape in stacked_shapes(layout, shapes).items():
        sharding = layout.sharding(stacking.axes[key])
        read = partial(read_shard, key, sharding.shard_shape(shape))
        arrays[key] = jax.make_array_from_callback(shape, sharding, read)
    return arrays


def to_devices(layout: Layout, arrays: Arrays) -> Arrays:
    """Give each device its part of those arrays that are still on the host."""
    placed = dict(arrays)
    for key, array in arrays.items():
        if isinstance(array, np.ndarray):
            sharding = layout.sharding(stacking_of(layout).axes[key])
            placed[key] = jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
    return placed


def zeros(layout: Layout, shape: Shape, dtype: np.dtype, axes: Axes = ()) -> jax.Array:
    return jnp.zeros(shape, dtype, device=layout.sharding(axes))


class AdapterTensors:
    """An adapter's weights, gradients or moments, which move between host and device.

    Each host has all of them. So has each device, except for the matrices of other devices' experts.
    """

    def __init__(self, layout: Layout, shapes: Mapping[str, Shape], dtype: np.dtype) -> None:
        self._layout = layout
        self._shapes = shapes
        self._placements = stacking_of(layout).placements
        self.arrays: Arrays = {key: np.zeros(shape, dtype) for key, shape in stacked_shapes(layout, shapes).items()}

    def write(self, name: str, tensor: Any) -> None:
        if not isinstance(self.arrays[self._placements[name].key], np.ndarray):
            self.to_host()
        self._view(self.arrays, name)[...] = tensor

    def read(self) -> Iterator[tuple[str, np.ndarray]]:
        arrays = self._fetch()
        for name in self._shapes:
            yield name, self._view(arrays, name).copy()

    def to_host(self) -> None:
        self.arrays = {key: np.array(array) for key, array in self._fetch().items()}

    def on_device(self) -> Arrays:
        self.arrays = to_devices(self._layout, self.arrays)
        return self.arrays

    def _fetch(self) -> Arrays:
        """The arrays on the host. Those of which other hosts' devices hold parts are gathered, one at a time."""
        arrays = dict(self.arrays)
        for key, array in self.arrays.items():
            if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
                arrays[key] = np.array(_gather(self._layout, array))
        return jax.device_get(arrays)

    def _view(self, host_arrays: Arrays, name: str) -> np.ndarray:
        placement = self._placements[name]
        array = host_arrays[placement.key]
        if placement.repeat is not None:
            array = array[placement.repeat]
        return array[tuple(slice(size) for size in self._shapes[name])]


class ShardedTensors:
    """A whole model's weights, gradients or moments, split over the mesh. Only one tensor at a time is gathered.

    The arrays that are not `given` start at zero.
    """

    def __init__(self, layout: Layout, shapes: Mapping[str, Shape], dtype: np.dtype, given: Arrays) -> None:
        self._layout = layout
        self._shapes = shapes
        self._stacking = stacking_of(layout)
        self.arrays: Arrays = {}
        for key, shape in stacked_shapes(layout, shapes).items():
            if key in given:
                self.arrays[key] = given[key]
            else:
                self.arrays[key] = zeros(layout, shape, dtype, self._stacking.axes[key])

    def write(self, name: str, tensor: Any) -> None:
        placement = self._stacking.placements[name]
        key = placement.key
        self.arrays[key] = _insert(self._layout, self.arrays[key], tensor, placement.repeat, self._stacking.axes[key])
        # Waiting bounds the tensors in flight, and frees the caller to reuse this one.
        self.arrays[key].block_until_ready()

    def read(self) -> Iterator[tuple[str, jax.Array]]:
        for name, shape in self._shapes.items():
            placement = self._stacking.placements[name]
            yield name, _extract(self._layout, self.arrays[placement.key], placement.repeat, shape[0])

    def on_device(self) -> Arrays:
        return self.arrays


@compiled(static=("axes",), donate=("array",))
def _insert(layout: Layout, array: jax.Array, tensor: jax.Array, repeat: int | None, axes: Axes) -> jax.Array:
    index = slice(len(tensor)) if repeat is None else repeat
    return layout.pin(array.at[index].set(tensor.astype(array.dtype)), axes)


@compiled()
def _gather(layout: Layout, array: jax.Array) -> jax.Array:
    return layout.pin(array)


@compiled(static=("rows",))
def _extract(layout: Layout, array: jax.Array, repeat: int | None, rows: int) -> jax.Array:
    index = slice(rows) if repeat is None else repeat
    return layout.pin(array[index])
