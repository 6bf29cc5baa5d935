"""Named tensors as the compiled functions take them: layers stacked, the vocabulary padded, and split over the mesh."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tinsmith.backends.jax.layout import FSDP, TP, Axes, Layout, compiled
from tinsmith.families.tensors import EMBEDDING, UNEMBEDDING, Shape

Arrays = dict[str, Any]
"""By key: a tensor's name without PEFT's prefix, and with `STACKED` in place of `model.layers.N.`."""
STACKED = "layers."
NAME = re.compile(r"(?:base_model\.model\.)?(?:model\.layers\.(\d+)\.)?(.+)")
VOCABULARY_FIRST = (EMBEDDING, UNEMBEDDING, "lm_head.lora_B.weight")


def locate(name: str) -> tuple[str, int | None]:
    """A tensor's key, and its layer if it has one."""
    [(layer, rest)] = NAME.findall(name)
    return (STACKED + rest, int(layer)) if layer else (rest, None)


def split_layers(arrays: Arrays) -> tuple[Arrays, Arrays]:
    """What to scan over, under names such as `mlp.up_proj.weight`, and the rest."""
    layers = {key.removeprefix(STACKED): array for key, array in arrays.items() if key.startswith(STACKED)}
    return layers, {key: array for key, array in arrays.items() if not key.startswith(STACKED)}


def axes_of(key: str) -> Axes:
    """The base model's matrices are split both ways. Adapters, norms and biases are whole on every device."""
    if key in (EMBEDDING, UNEMBEDDING):
        return TP, FSDP
    if key.endswith(("o_proj.weight", "down_proj.weight")):
        return None, FSDP, TP
    return (None, TP, FSDP) if key.endswith("_proj.weight") else ()


def pin_arrays(layout: Layout, arrays: Arrays) -> Arrays:
    return {key: layout.pin(array, axes_of(key)) for key, array in arrays.items()}


def stacked_shapes(layout: Layout, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    stacked = {}
    for name, shape in shapes.items():
        key, layer = locate(name)
        if key in VOCABULARY_FIRST:
            shape = (layout.vocab_size, *shape[1:])
        stacked[key] = shape if layer is None else (layout.arch.num_layers, *shape)
    return stacked


def load_arrays(layout: Layout, stored: Mapping[str, np.ndarray], dtype: np.dtype) -> Arrays:
    """Memory-mapped tensors, in the order of their layers, on the devices. A process reads only its own shards."""
    sources: dict[str, list[np.ndarray]] = {}
    for name, tensor in stored.items():
        sources.setdefault(locate(name)[0], []).append(tensor)

    def shard(key: str, shape: Shape, index: Any) -> np.ndarray:
        content = np.zeros(layout.sharding(axes_of(key)).shard_shape(shape), dtype)
        if key.startswith(STACKED):
            for layer, tensor in enumerate(sources[key]):
                content[layer] = tensor[index[1:]]
        else:
            unpadded = sources[key][0][index]
            content[: len(unpadded)] = unpadded
        return content

    return {
        key: jax.make_array_from_callback(shape, layout.sharding(axes_of(key)), partial(shard, key, shape))
        for key, shape in stacked_shapes(layout, {name: tensor.shape for name, tensor in stored.items()}).items()
    }


def zeros(layout: Layout, shape: Shape, dtype: np.dtype, axes: Axes = ()) -> jax.Array:
    return jnp.zeros(shape, dtype, device=layout.sharding(axes))


class AdapterTensors:
    """Tensors small enough to be whole everywhere. They move between host and device as they are needed."""

    def __init__(self, layout: Layout, shapes: Mapping[str, Shape], dtype: np.dtype) -> None:
        self._layout, self._shapes = layout, shapes
        self.arrays: Arrays = {key: np.zeros(shape, dtype) for key, shape in stacked_shapes(layout, shapes).items()}

    def write(self, name: str, tensor: Any) -> None:
        key, layer = locate(name)
        if not isinstance(self.arrays[key], np.ndarray):
            self.to_host()
        self._window(self.arrays[key], name, layer)[...] = tensor

    def read(self) -> Iterator[tuple[str, np.ndarray]]:
        arrays = jax.device_get(self.arrays)
        for name in self._shapes:
            key, layer = locate(name)
            yield name, self._window(arrays[key], name, layer).copy()

    def to_host(self) -> None:
        self.arrays = {key: np.array(array) for key, array in self.arrays.items()}

    def on_device(self) -> Arrays:
        for key, array in self.arrays.items():
            if isinstance(array, np.ndarray):
                self.arrays[key] = jax.make_array_from_callback(array.shape, self._layout.sharding(), array.__getitem__)
        return self.arrays

    def _window(self, array: np.ndarray, name: str, layer: int | None) -> np.ndarray:
        return array[: self._shapes[name][0]] if layer is None else array[layer]


class ShardedTensors:
    """A whole model's tensors, of which only one at a time is ever gathered. Those not `given` start at zero."""

    def __init__(self, layout: Layout, shapes: Mapping[str, Shape], dtype: np.dtype, given: Arrays) -> None:
        self._layout, self._shapes = layout, shapes
        self.arrays: Arrays = {
            key: given[key] if key in given else zeros(layout, shape, dtype, axes_of(key))
            for key, shape in stacked_shapes(layout, shapes).items()
        }

    def write(self, name: str, tensor: Any) -> None:
        key, layer = locate(name)
        # Waiting bounds the tensors in flight, and frees the caller to reuse this one.
        self.arrays[key] = _insert(self._layout, self.arrays[key], tensor, layer, axes_of(key)).block_until_ready()

    def read(self) -> Iterator[tuple[str, jax.Array]]:
        for name, shape in self._shapes.items():
            key, layer = locate(name)
            yield name, _extract(self._layout, self.arrays[key], layer, shape[0])

    def on_device(self) -> Arrays:
        return self.arrays


@compiled(static=("axes",), donate=("array",))
def _insert(layout: Layout, array: jax.Array, tensor: jax.Array, layer: int | None, axes: Axes) -> jax.Array:
    window = array.at[: len(tensor)] if layer is None else array.at[layer]
    return layout.pin(window.set(tensor.astype(array.dtype)), axes)


@compiled(static=("rows",))
def _extract(layout: Layout, array: jax.Array, layer: int | None, rows: int) -> jax.Array:
    return layout.pin(array[:rows] if layer is None else array[layer])
