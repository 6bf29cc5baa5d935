"""How the tensor table maps onto the arrays that the decoder scans over.

The period is the shortest run of layers that the model repeats: one layer for a dense model. The decoder compiles one
period and scans over its repeats, so each tensor of the period is stacked over them, in one array. Windows are scanned
as numbers beside the weights, and so do not lengthen the period.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tinsmith.backends.jax.layout import EP, FSDP, TP, Axes, Layout
from tinsmith.families.blocks import AttentionConfig
from tinsmith.families.description import ModelDescription
from tinsmith.families.layer import LayerConfig
from tinsmith.families.tensors import OUTPUTS, TensorSpec, lora_tensors

Arrays = dict[str, Any]
"""By key: a tensor's `local_name`, or for a layer's tensor the `layer_key`."""
STACKED = "layers."
NO_WINDOW = 1 << 30
"""The window of a layer that has none, where it is scanned together with layers that have one."""


@dataclass(frozen=True)
class Placement:
    """Where one named tensor lies among the arrays."""

    key: str
    repeat: int | None
    """Its index in the stacked array, or `None` if it belongs to no layer and has the array to itself."""
    is_padded: bool
    """Whether its first axis is the vocabulary, which the array pads."""


class Stacking:
    """A model's period, and the place of every tensor that the model or an adapter on it can have."""

    def __init__(self, arch: ModelDescription) -> None:
        self.period = find_period(arch.layers)
        self.repeats = arch.num_layers // len(self.period)
        self.windows = [_stack_windows(arch.layers[index :: len(self.period)]) for index in range(len(self.period))]
        """For each layer of the period: int32 [repeats], or `None` if it has a window in no repeat."""
        self.placements: dict[str, Placement] = {}
        """By tensor name."""
        self.axes: dict[str, Axes] = {}
        """By key."""
        self.stacked_keys: set[str] = set()
        self.expert_keys: set[str] = set()
        """Those of the stacked arrays whose second axis counts experts."""
        self.lora_b_keys: set[str] = set()
        self.lora_names: dict[str, tuple[str, str]] = {}
        """From the local name of a weight to those of its adapter's A and B."""
        for tensor in arch.tensors.values():
            self._add(tensor, _mesh_axes(tensor))
            if tensor.lora_group is not None:
                # Only expert parallelism splits an adapter, and its places do not depend on its rank.
                a, b = lora_tensors(tensor, rank=1)
                self._add(a, ())
                self._add(b, ())
                self.lora_names[tensor.local_name] = (a.local_name, b.local_name)
                self.lora_b_keys.add(self.placements[b.name].key)

    def _add(self, tensor: TensorSpec, axes: Axes) -> None:
        key = tensor.local_name
        repeat = None
        if tensor.by_expert:
            axes = (EP, *axes)
        if tensor.layer is not None:
            repeat, index = divmod(tensor.layer, len(self.period))
            key = layer_key(index, tensor.local_name)
            axes = (None, *axes)
            self.stacked_keys.add(key)
        if tensor.by_expert:
            self.expert_keys.add(key)
        is_padded = tensor.split is not None and tensor.split.padded
        self.placements[tensor.name] = Placement(key, repeat, is_padded)
        self.axes[key] = axes

    def split(self, arrays: Arrays) -> tuple[list[Arrays], Arrays]:
        """What to scan over, by local name for each layer of the period; and the arrays outside the layers."""
        layers: list[Arrays] = [{} for _ in self.period]
        outer = {}
        for key, array in arrays.items():
            if key in self.stacked_keys:
                index, local_name = key.removeprefix(STACKED).split(".", 1)
                layers[int(index)][local_name] = array
            else:
                outer[key] = array
        return layers, outer

    def join(self, layers: Sequence[Arrays], outer: Arrays) -> Arrays:
        """The reverse of `split`."""
        arrays = dict(outer)
        for index, layer in enumerate(layers):
            arrays |= {layer_key(index, local_name): array for local_name, array in layer.items()}
        return arrays


@functools.cache
def stacking_of(layout: Layout) -> Stacking:
    return Stacking(layout.arch)


def layer_key(index: int, local_name: str) -> str:
    """The key of a tensor of the period's layer number `index`."""
    return f"{STACKED}{index}.{local_name}"


def find_period(layers: Sequence[LayerConfig]) -> list[LayerConfig]:
    """The fewest layers that make up the model when repeated, with their windows left out."""
    plain = [_without_window(layer) for layer in layers]
    for length in range(1, len(plain)):
        if plain[:length] * (len(plain) // length) == plain:
            return plain[:length]
    return plain


def _without_window(layer: LayerConfig) -> LayerConfig:
    if isinstance(layer.mixer, AttentionConfig):
        return replace(layer, mixer=replace(layer.mixer, window=None))
    return layer


def _stack_windows(layers: Sequence[LayerConfig]) -> np.ndarray | None:
    windows = [layer.mixer.window for layer in layers if isinstance(layer.mixer, AttentionConfig)]
    if all(window is None for window in windows):
        return None
    return np.array([min(window or NO_WINDOW, NO_WINDOW) for window in windows], np.int32)


def _mesh_axes(tensor: TensorSpec) -> Axes:
    """A matrix that tensor parallelism splits one way is split by FSDP the other way. Other tensors stay whole.

    For a stack of experts, these are the axes of one expert's tensor.
    """
    first_axis = 1 if tensor.by_expert else 0
    if tensor.split is None or len(tensor.shape[first_axis:]) != 2:
        return ()
    return (TP, FSDP) if tensor.split.axis == first_axis + OUTPUTS else (FSDP, TP)
