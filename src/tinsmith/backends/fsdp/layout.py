"""The ranks as replicas x FSDP shards x tensor-parallel parts (which vary fastest), and decoders laid over them."""

from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tinsmith.devices.collectives import COLLECTIVE_TIMEOUT, world_size
from tinsmith.models.decoder import Decoder
from tinsmith.models.loading import allocate, local_weights
from tinsmith.models.sharding import TensorShard
from tinsmith.models.split_decoder import make_decoder
from tinsmith.protocol.settings import BackendConfig

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule

REPLICAS, SHARDS = 0, 1


class Layout:
    def __init__(self, config: BackendConfig, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self.shards = config.fully_sharded_data_parallel_size
        self._grid = torch.arange(world_size()).view(-1, self.shards, config.tensor_parallel_size)
        self._mesh = DeviceMesh.from_group(self.new_group(SHARDS), device.type) if self.shards > 1 else None

    def new_group(self, *axes: int) -> dist.ProcessGroup:
        """The ranks whose places differ from this one's only along these axes."""
        lines = self._grid.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes)).flatten(0, -2)
        return dist.new_subgroups_by_enumeration(lines.tolist(), timeout=COLLECTIVE_TIMEOUT)[0]

    def new_decoder(self, shard: TensorShard, trained: bool) -> Decoder:
        """With weights of zero. FSDP cuts them up before they exist, so no rank ever holds more than its share."""
        decoder = make_decoder(shard, self._device, self._dtype)
        if self._mesh is None:
            return allocate(decoder).requires_grad_(trained)
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # This takes seconds.

        decoder.to(self._dtype).requires_grad_(trained)
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
        for module in (*decoder.layers, decoder):
            # The root's weights stay gathered after its forward pass, because the head uses them then.
            reshard = module is not decoder
            sharded = fully_shard(module, mesh=self._mesh, mp_policy=policy, reshard_after_forward=reshard)
            sharded.set_gradient_divide_factor(1.0)  # Gradients are sums, where FSDP would take the mean.
            sharded.set_force_sum_reduction_for_comms(True)
        decoder.to_empty(device=self._device)
        for weight in local_weights(decoder).values():
            weight.zero_()
        return decoder

    def reshard(self, decoder: Decoder) -> None:
        """Let go of the root's gathered weights, which only a backward pass does by itself."""
        if self._mesh is not None:
            cast("FSDPModule", decoder).reshard()
