"""A LoRA adapter as one matrix, so that it is stepped, copied and moved in one piece."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from tinsmith.devices.tensors import as_tensor
from tinsmith.families.tensors import VALUE_HEAD, lora_names
from tinsmith.kernels.routing import Site, padded_rank
from tinsmith.weights.architecture import Architecture
from tinsmith.weights.parameters import ModelSpec, layer_linears, trainable_shapes

FUSED = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "output": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
"""A layer's projections, and the Hugging Face modules that each stands for."""


@dataclass(frozen=True)
class Sites:
    layers: list[dict[str, Site]]
    unembedding: Site


@cache
def sites_of(arch: Architecture) -> Sites:
    shapes, layers, row = layer_linears(arch), [], 0
    for _ in range(arch.num_layers):
        layer = {}
        for name, modules in FUSED.items():
            layer[name] = Site(row, shapes[modules[0]][1], tuple(shapes[module][0] for module in modules))
            row = layer[name].end_row
        layers.append(layer)
    return Sites(layers, Site(row, arch.hidden_size, (arch.vocab_size,)))


class AdapterLayout:
    """Where each named tensor lies in a [rows, rank] matrix.

    Modules that are not trained, and the rank's padding, are zero in both A and B. Their gradients are then exactly
    zero too, so they stay so. A value head takes the place of the output layer's A.
    """

    def __init__(self, arch: Architecture, spec: ModelSpec) -> None:
        sites = sites_of(arch)
        head = sites.unembedding
        modules = {"lm_head": (head, 0)}
        for number, layer in enumerate(sites.layers):
            for name, site in layer.items():
                modules |= {f"model.layers.{number}.{part}": (site, index) for index, part in enumerate(FUSED[name])}
        places = {VALUE_HEAD: (head.down(0), 1, True)}
        for module, (site, index) in modules.items():
            down, up = lora_names(module)
            places |= {down: (site.down(index), spec.rank, True), up: (site.up(index), spec.rank, False)}
        self._places = {name: places[name] for name in trainable_shapes(arch, spec)}
        self.names = list(self._places)
        self.rows = head.first_up_row if spec.head == "value" else head.end_row

    def view(self, matrix: Any, name: str) -> Any:
        """A tensor in PEFT's shape, as a view of a torch or NumPy matrix."""
        rows, columns, transposed = self._places[name]
        return matrix[rows, :columns].T if transposed else matrix[rows, :columns]

    def write(self, matrix: torch.Tensor, tensors: Iterable[tuple[str, np.ndarray | torch.Tensor]]) -> None:
        for name, tensor in tensors:
            self.view(matrix, name).copy_(as_tensor(tensor))


class Adapter:
    """What the kernels read, in the model's own type. It starts at zero."""

    def __init__(self, arch: Architecture, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> None:
        self.layout = AdapterLayout(arch, spec)
        self.scale = spec.scale
        self.matrix = torch.zeros(self.layout.rows, padded_rank(spec.rank, device), device=device, dtype=dtype)
        self.gradient: torch.Tensor | None = None

    def write(self, tensors: Iterable[tuple[str, np.ndarray | torch.Tensor]]) -> None:
        self.layout.write(self.matrix, tensors)

    def move(self, device: torch.device) -> None:
        """To host memory or back. A routing holds addresses, so build it afterwards."""
        self.matrix = self.matrix.to(device)
