"""A tenant that trains all its weights."""

from collections.abc import Mapping

import numpy as np
import torch

from tinsmith.backends.tenant import Buffers, TenantRanks, TenantState
from tinsmith.models.decoder import Decoder
from tinsmith.models.loading import Placement, local, local_weights
from tinsmith.models.sharding import Region
from tinsmith.weights.parameters import ModelSpec


class FullModel(TenantState):
    """One rank's part of a full model. It has a decoder of its own, whose parameters are its buffers."""

    def __init__(
        self, decoder: Decoder, spec: ModelSpec, base: Mapping[str, np.ndarray], ranks: TenantRanks | None = None
    ) -> None:
        """It starts from the whole tensors in `base`. A value head that is not among them starts at zero."""
        self.decoder = decoder
        self.placement = Placement(decoder)
        super().__init__(spec, self.placement.places, ranks or TenantRanks(decoder.shard))
        self.write_part("weights", ((name, base[name]) for name in self.names if name in base))

    def compute_buffers(self) -> Buffers:
        return local_weights(self.decoder)

    def view(self, buffers: Buffers, name: str) -> torch.Tensor:
        return self.placement.view(buffers, name)

    def region(self, name: str) -> Region:
        return self.placement.places[name].region

    def collect_gradients(self) -> None:
        """Add up a finished backward pass in float32. One that failed halfway has then left no trace."""
        for name, parameter in self.decoder.named_parameters():
            self.parts["gradients"][name].add_(local(parameter.grad))
            parameter.grad = None

    def free(self) -> None:
        """At once: FSDP's hooks form cycles, which would keep the memory until some later collection."""
        for tensor in self.device_tensors():
            tensor.untyped_storage().resize_(0)
