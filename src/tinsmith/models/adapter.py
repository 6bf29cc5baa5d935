"""A LoRA adapter as one matrix, so that it is stepped, copied and offloaded in one piece."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch

from tinsmith.devices.offload import Offloadable
from tinsmith.devices.tensors import as_tensor
from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import INPUTS, UNEMBEDDING, VALUE_HEAD, FusedLinear, lora_names
from tinsmith.kernels.routing import Site, padded_rank
from tinsmith.weights.parameters import ModelSpec, at_one_scale, trainable_shapes


@dataclass(frozen=True)
class Sites:
    """Where each fused linear module of a model finds its rows in an adapter's matrix."""

    layers: list[dict[str, Site]]
    """For each layer, by the name of the `FusedLinear`."""
    unembedding: Site


@cache
def sites_of(arch: ModelDescription, layers: tuple[int, ...] | None = None) -> Sites:
    """For all the layers, or for those of one pipeline stage."""
    by_layer = []
    row = 0
    for index in range(arch.num_layers) if layers is None else layers:
        sites = {}
        for block in arch.layers[index].blocks:
            for projection in block.projections:
                sites[projection.name] = _site_at(row, projection)
                row = sites[projection.name].end_row
        by_layer.append(sites)
    return Sites(by_layer, Site(row, arch.hidden_size, (arch.vocab_size,)))


def _site_at(row: int, projection: FusedLinear) -> Site:
    outputs = tuple(linear.outputs for linear in projection.linears)
    site = Site(row, projection.linears[0].inputs, outputs, projection.adapted)
    if not projection.experts:
        return site
    if projection.split_axis == INPUTS:
        return replace(site, a_copies=projection.experts)
    return replace(site, b_copies=projection.experts)


@dataclass(frozen=True)
class _Place:
    rows: slice
    """Of the tensor, or of its first expert. The others follow."""
    columns: int
    transposed: bool


class AdapterLayout:
    """Where each named tensor of an adapter lies in its [rows, rank] matrix.

    Modules that are not trained, and the rank's padding, are zero in both A and B. Their gradients are then exactly
    zero too, so they stay so. A value head takes the place of the output layer's A.

    A pipeline stage holds only some `layers`, and only the last stage has the `output_layer`.
    """

    def __init__(
        self, arch: ModelDescription, spec: ModelSpec, layers: tuple[int, ...] | None = None, output_layer: bool = True
    ) -> None:
        sites = sites_of(arch, layers)
        places: dict[str, _Place] = {}
        ranks = {module.name: module.rank for module in spec.modules}

        def place_module(module: str, site: Site, index: int) -> None:
            a_name, b_name = lora_names(module)
            rank = ranks.get(module, spec.rank)
            places[a_name] = _Place(site.down(index), rank, transposed=True)
            places[b_name] = _Place(site.up(index), rank, transposed=False)

        numbers = range(arch.num_layers) if layers is None else layers
        for number, layer_sites in zip(numbers, sites.layers, strict=True):
            for block in arch.layers[number].blocks:
                for projection in block.projections:
                    for index, linear in enumerate(projection.linears):
                        place_module(f"model.layers.{number}.{linear.module}", layer_sites[projection.name], index)

        head = sites.unembedding
        self.rows = head.first_row
        if output_layer and spec.head == "value":
            places[VALUE_HEAD] = _Place(head.down(0), 1, transposed=True)
            self.rows = head.first_up_row
        elif output_layer:
            place_module(arch.tensors[UNEMBEDDING].module, head, 0)
            self.rows = head.end_row
        self._shapes = trainable_shapes(arch, spec)
        self._places = {name: places[name] for name in self._shapes if name in places}
        self.names = list(self._places)

    def view(self, matrix: Any, name: str) -> Any:
        """A tensor in PEFT's shape, as a view of a torch or NumPy matrix."""
        place = self._places[name]
        *experts, _, _ = self._shapes[name]
        height = place.rows.stop - place.rows.start
        values = matrix[place.rows.start : place.rows.start + height * math.prod(experts), : place.columns]
        values = values.reshape(*experts, height, place.columns)
        return values.mT if place.transposed else values

    def write(self, matrix: torch.Tensor, tensors: Iterable[tuple[str, np.ndarray | torch.Tensor]]) -> None:
        for name, tensor in tensors:
            self.view(matrix, name).copy_(as_tensor(tensor))


class Adapter(Offloadable):
    """A LoRA adapter as the kernels read it, in the model's own type. It starts at zero.

    A `Routing` holds its address, which offloading changes. So build one only once the adapter is on the device.
    """

    def __init__(
        self,
        arch: ModelDescription,
        spec: ModelSpec,
        device: torch.device,
        dtype: torch.dtype,
        layout: AdapterLayout | None = None,
    ) -> None:
        """By default it has every layer."""
        super().__init__()
        self.layout = layout or AdapterLayout(arch, spec)
        self._arch = arch
        self._spec = spec
        self.scale = spec.scale
        self.matrix = torch.zeros(self.layout.rows, padded_rank(spec.rank, device), device=device, dtype=dtype)
        self.gradient: torch.Tensor | None = None
        """In training, the float32 buffer that the backward pass adds to."""

    def is_like(self, arch: ModelDescription, spec: ModelSpec, weight: torch.Tensor) -> bool:
        """Whether it is what such a model would make for itself, with the device and the type of its `weight`."""
        is_beside = self.matrix.device == weight.device and self.matrix.dtype == weight.dtype
        return is_beside and self._arch == arch and self._spec == spec

    def copy(self) -> "Adapter":
        """The weights as they are now, on the same device."""
        other = Adapter(self._arch, self._spec, self.matrix.device, self.matrix.dtype, self.layout)
        other.matrix.copy_(self.matrix)
        return other

    def write(self, tensors: Iterable[tuple[str, np.ndarray | torch.Tensor]]) -> None:
        self.layout.write(self.matrix, at_one_scale(self._spec, tensors))

    def move(self, device: torch.device) -> None:
        self.matrix = self.matrix.to(device)

    def device_tensors(self) -> list[torch.Tensor]:
        return [self.matrix]


@dataclass(frozen=True)
class AdapterStream(Iterator[tuple[str, torch.Tensor]]):
    """The named `tensors` of an adapter that one device holds whole. A reader beside it may copy it in one piece."""

    tensors: Iterator[tuple[str, torch.Tensor]]
    adapter: Adapter

    def __next__(self) -> tuple[str, torch.Tensor]:
        return next(self.tensors)
