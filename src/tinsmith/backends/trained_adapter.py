"""An adapter in training, and which of many stay on the device."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

import numpy as np
import torch

from tinsmith.backends.optimizer import adamw_step
from tinsmith.models.adapter import Adapter
from tinsmith.protocol.training import Adam
from tinsmith.weights.architecture import Architecture
from tinsmith.weights.parameters import ModelSpec, Part

HOST = torch.device("cpu")


class TrainedAdapter(Adapter):
    """Weights, moments and gradients in float32, beside the copy of the weights that the kernels read."""

    def __init__(self, arch: Architecture, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(arch, spec, device, dtype)
        self.spec, self.names = spec, self.layout.names
        self.has_gradient = False
        self._adopt({part: torch.zeros_like(self.matrix, dtype=torch.float32) for part in get_args(Part)})

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes + sum(values.nbytes for values in self.parts.values())

    @property
    def gradients(self) -> list[torch.Tensor]:
        return [self.parts["gradients"]]

    def move(self, device: torch.device) -> None:
        self._adopt({part: _copy(values, device) for part, values in self.parts.items()})

    def write_part(self, part: Part, tensors: Iterable[tuple[str, np.ndarray | torch.Tensor]]) -> None:
        self.layout.write(self.parts[part], tensors)
        self.has_gradient |= part == "gradients"
        self.matrix.copy_(self.parts["weights"])

    def read_part(self, part: Part) -> Iterator[tuple[str, np.ndarray]]:
        values = _copy(self.parts[part], HOST).numpy()
        return ((name, self.layout.view(values, name)) for name in self.layout.names)

    def tensor(self, part: Part, name: str) -> torch.Tensor:
        return self.layout.view(self.parts[part], name)

    def step(self, adam: Adam, number: int, norm: float) -> None:
        """Update, unless the gradient's `norm` is not finite, and clear the gradient."""
        weights, gradients = self.parts["weights"], self.parts["gradients"]
        if math.isfinite(norm):
            moments = [self.parts["first_moments"]], [self.parts["second_moments"]]
            adamw_step([weights], [gradients], *moments, adam, number, norm)
            self.matrix.copy_(weights)
        gradients.zero_()
        self.has_gradient = False

    def _adopt(self, parts: dict[Part, torch.Tensor]) -> None:
        self.matrix = parts["weights"].to(self.matrix.dtype)
        self.parts, self.gradient = parts, parts["gradients"]


def _copy(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Through pinned memory when it leaves a GPU, which is several times faster."""
    return torch.empty(values.shape, device=device, pin_memory=values.is_cuda and device == HOST).copy_(values)


class Residents:
    """Keeps the adapters that were used last on the device. The others wait in host memory."""

    def __init__(self, device: torch.device, max_bytes: int, max_count: int | None) -> None:
        self._device, self._max_bytes, self._max_count = device, max_bytes, max_count
        self._present: OrderedDict[TrainedAdapter, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._present)

    def fit(self, adapters: Iterable[TrainedAdapter]) -> bool:
        distinct = set(adapters)
        too_many = self._max_count is not None and len(distinct) > self._max_count
        return not too_many and sum(adapter.nbytes for adapter in distinct) <= self._max_bytes

    def require(self, adapters: Sequence[TrainedAdapter]) -> None:
        for other in [other for other in self._present if other not in adapters]:
            if self.fit([*self._present, *adapters]):
                break
            self._evict(other)
        for adapter in adapters:
            if adapter.matrix.device != self._device:
                adapter.move(self._device)
            self._present[adapter] = None
            self._present.move_to_end(adapter)

    def evict_all(self, but: Sequence[TrainedAdapter] = ()) -> None:
        for adapter in [adapter for adapter in self._present if adapter not in but]:
            self._evict(adapter)

    def forget(self, adapter: TrainedAdapter) -> None:
        self._present.pop(adapter, None)

    def _evict(self, adapter: TrainedAdapter) -> None:
        if self._device != HOST:
            adapter.move(HOST)
        self.forget(adapter)
