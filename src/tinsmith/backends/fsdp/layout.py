"""The ranks as replicas x FSDP shards x tensor-parallel parts (which vary fastest), and decoders laid over them."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tinsmith.models.collectives import COLLECTIVE_TIMEOUT
from tinsmith.models.decoder import Decoder
from tinsmith.models.loading import allocate, local_weights
from tinsmith.models.sharding import TensorShard
from tinsmith.models.split_decoder import make_decoder
from tinsmith.protocol.settings import BackendConfig


class Layout:
    def __init__(self, config: BackendConfig, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self.shards = config.fully_sharded_data_parallel_size
        grid = torch.arange(dist.get_world_size()).view(-1, self.shards, config.tensor_parallel_size)
        self.data = _groups_along(grid.flatten(0, 1), 0)
        """The ranks that hold the same part of an adapter, and each get their own datums."""
        self.replicas = _groups_along(grid, 0)
        """The ranks that hold the same part of a full model."""
        self._mesh = DeviceMesh.from_group(_groups_along(grid, 1), device.type) if self.shards > 1 else None

    def new_decoder(self, shard: TensorShard, trained: bool) -> Decoder:
        """With weights of zero. FSDP cuts them up before they exist, so no rank ever holds more than its share."""
        decoder = make_decoder(shard, self._device, self._dtype)
        if self._mesh is None:
            return allocate(decoder).requires_grad_(trained)
        decoder.to(self._dtype).requires_grad_(trained)
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
        for module in (*decoder.layers, decoder):
            # The root's weights stay gathered after its forward pass, because the head uses them then.
            sharded = fully_shard(
                module, mesh=self._mesh, mp_policy=policy, reshard_after_forward=module is not decoder
            )
            sharded.set_gradient_divide_factor(1.0)  # Gradients are sums, where FSDP would take the mean.
            sharded.set_force_sum_reduction_for_comms(True)
        decoder.to_empty(device=self._device)
        for weight in local_weights(decoder).values():
            weight.zero_()
        return decoder


def _groups_along(grid: torch.Tensor, axis: int) -> dist.ProcessGroup:
    lines = grid.movedim(axis, -1).reshape(-1, grid.shape[axis]).tolist()
    return dist.new_subgroups_by_enumeration(lines, timeout=COLLECTIVE_TIMEOUT)[0]
