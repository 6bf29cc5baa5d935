"""A model that trains all its weights, or one rank's part of them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

import numpy as np
import torch

from tinsmith.backends.optimizer import adamw_step
from tinsmith.devices.offload import Parked
from tinsmith.models.decoder import Decoder
from tinsmith.models.loading import Placement, local, local_weights
from tinsmith.protocol.training import Adam
from tinsmith.weights.parameters import ModelSpec, Part


class FullModel:
    """Weights, moments and gradients in float32, beside a decoder of its own that computes in the device's type."""

    def __init__(self, decoder: Decoder, spec: ModelSpec, base: Mapping[str, np.ndarray]) -> None:
        """It starts from the whole tensors in `base`. A value head that is not among them starts at zero."""
        self.decoder, self.spec, self.placement = decoder, spec, Placement(decoder)
        self.names = list(self.placement.places)
        self._parts: dict[Part, dict[str, torch.Tensor]] = {
            part: {name: torch.zeros_like(own, dtype=torch.float32) for name, own in local_weights(decoder).items()}
            for part in get_args(Part)
        }
        self._parked = Parked([])
        self.write_part("weights", [(name, base[name]) for name in self.names if name in base])

    @property
    def gradients(self) -> list[torch.Tensor]:
        return list(self._parts["gradients"].values())

    @property
    def offloaded_bytes(self) -> int:
        return self._parked.nbytes

    def tensor(self, part: Part, name: str) -> torch.Tensor:
        return self.placement.view(self._parts[part], name)

    def write_part(self, part: Part, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        self.placement.write(self._parts[part], tensors)
        if part == "weights":
            self._refresh_decoder()

    def read_part(self, part: Part) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, self.tensor(part, name).to("cpu", copy=True).numpy()) for name in self.names)

    def collect_gradients(self) -> None:
        """Add up a finished backward pass in float32. One that failed halfway has then left no trace."""
        for name, parameter in self.decoder.named_parameters():
            self._parts["gradients"][name].add_(local(parameter.grad))
            parameter.grad = None

    def step(self, adam: Adam, number: int, norm: float) -> None:
        """Update, unless the gradient's `norm` is not finite, and clear the gradient."""
        if math.isfinite(norm):
            order: tuple[Part, ...] = ("weights", "gradients", "first_moments", "second_moments")
            weights, gradients, first, second = ([t for t in self._parts[part].values() if t.numel()] for part in order)
            adamw_step(weights, gradients, first, second, adam, number, norm)
            self._refresh_decoder()
        torch._foreach_zero_(self.gradients)

    def offload(self) -> None:
        """Nothing else may be called until `restore`."""
        if not self.offloaded_bytes:
            self._parked = Parked(self._tensors())

    def restore(self) -> None:
        self._parked.restore()

    def free(self) -> None:
        """At once: FSDP's hooks form cycles, which would keep the memory until some later collection."""
        for tensor in self._tensors():
            tensor.untyped_storage().resize_(0)

    def _tensors(self) -> list[torch.Tensor]:
        return [tensor for values in (*self._parts.values(), local_weights(self.decoder)) for tensor in values.values()]

    def _refresh_decoder(self) -> None:
        for name, weight in local_weights(self.decoder).items():
            weight.copy_(self._parts["weights"][name])
