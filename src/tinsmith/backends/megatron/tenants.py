"""One rank's part of what a tenant trains, under the whole model's tensor names."""

import re
from typing import Any, get_args

import torch

from tinsmith.backends.megatron.memory import largest
from tinsmith.backends.megatron.stage import Stage
from tinsmith.backends.trained_adapter import TrainedAdapter
from tinsmith.models.adapter import AdapterLayout
from tinsmith.weights.parameters import ModelSpec, Part, trainable_shapes

LAYER_NUMBER = re.compile(r"(?<=\.layers\.)\d+")


class _AdapterPieces(AdapterLayout):
    def __init__(self, stage: Stage, spec: ModelSpec) -> None:
        super().__init__(stage.local, spec)
        self._stage = stage
        self._local_names = {
            LAYER_NUMBER.sub(lambda found: str(stage.layers[int(found[0])].layer_number - 1), name): name
            for name in self.names
            if stage.is_last or LAYER_NUMBER.search(name)
        }
        self.names = list(self._local_names)

    def view(self, matrix: Any, name: str) -> Any:
        return self._stage.shard.unpad(name, super().view(matrix, self._local_names[name]))


class _WeightPieces(AdapterLayout):
    def __init__(self, stage: Stage, spec: ModelSpec) -> None:
        self._stage = stage
        self.names = [name for name in trainable_shapes(stage.arch, spec) if name in stage.slots]

    def view(self, matrix: Any, name: str) -> Any:
        return self._stage.piece(matrix, name)


class Tenant(TrainedAdapter):
    """An adapter, or with rank 0 a buffer of weights for the stage as its `matrix`. All ranks make it together."""

    def __init__(self, stage: Stage, spec: ModelSpec) -> None:
        dtype = stage.config.params_dtype
        if spec.is_lora:
            super().__init__(stage.local, spec, stage.device, dtype)
            self.layout = _AdapterPieces(stage, spec)
        else:
            self.spec, self.has_gradient, self.layout = spec, False, _WeightPieces(stage, spec)
            self.matrix = torch.empty(0, dtype=dtype)
            self._adopt({part: torch.zeros(stage.size, device=stage.device) for part in get_args(Part)})
        self.names = self.layout.names
        self._largest = largest(super().nbytes)

    @property
    def nbytes(self) -> int:
        """On the rank that has most, so that all ranks agree on what fits."""
        return self._largest

    @property
    def adapter(self) -> "Tenant | None":
        return self if self.spec.is_lora else None
