"""The ranks as a grid of replicas x FSDP shards x expert parts x tensor parts, and decoders that are laid over it."""

from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tinsmith.backends.tenant import TenantRanks
from tinsmith.devices.collectives import COLLECTIVE_TIMEOUT, world_size
from tinsmith.errors import UserError
from tinsmith.models.decoder import Decoder
from tinsmith.models.loading import allocate, keep_packed, local_weights
from tinsmith.models.sharding import TensorShard
from tinsmith.models.split_decoder import make_decoder
from tinsmith.protocol.settings import BackendConfig

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule

REPLICAS, SHARDS, TENSOR_PARTS, EXPERT_PARTS = 0, 1, 2, 3
"""The grid's axes. Along the ranks, tensor parts vary fastest, then expert parts, then shards."""
TORCH_THAT_SHARDS_BYTES = "2.12"
"""Before it, FSDP takes only floating-point parameters."""


class Layout:
    """This rank's place in the grid, and its process groups. A group of `None` is this rank alone.

    FSDP shards the base model and full models. Adapters are small, so only tensor and expert parallelism split them.
    """

    def __init__(self, config: BackendConfig, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self.shards = config.fully_sharded_data_parallel_size
        sizes = self.shards, config.expert_parallel_size, config.tensor_parallel_size
        self._grid = torch.arange(world_size()).view(-1, *sizes).transpose(TENSOR_PARTS, EXPERT_PARTS)
        self._groups: dict[tuple[int, ...], dist.ProcessGroup] = {}
        shard_group = self.new_group(SHARDS)
        self._mesh = None if shard_group is None else DeviceMesh.from_group(shard_group, device.type)
        self.data_group = self.new_group(REPLICAS, SHARDS, EXPERT_PARTS)
        """The ranks that each get their own datums."""
        self.expert_group = self.new_group(EXPERT_PARTS)
        """Those among them that share out the experts, and so exchange their tokens."""

    def new_group(self, *axes: int) -> dist.ProcessGroup | None:
        """The ranks whose places differ from this one's only along these axes. All ranks call it together."""
        spread = tuple(axis for axis in axes if self._grid.shape[axis] > 1)
        if not spread:
            return None
        if spread not in self._groups:
            others = [axis for axis in range(self._grid.ndim) if axis not in spread]
            groups = self._grid.permute(*others, *spread).flatten(len(others))
            members = groups.reshape(-1, groups.shape[-1]).tolist()
            self._groups[spread] = dist.new_subgroups_by_enumeration(members, timeout=COLLECTIVE_TIMEOUT)[0]
        return self._groups[spread]

    def adapter_ranks(self, shard: TensorShard) -> TenantRanks:
        replicas = self.new_group(REPLICAS, SHARDS)
        return TenantRanks(shard, replicas, self.new_group(TENSOR_PARTS, EXPERT_PARTS), self.expert_group)

    def full_model_ranks(self, shard: TensorShard) -> TenantRanks:
        replicas = self.new_group(REPLICAS)
        return TenantRanks(shard, replicas, self.new_group(SHARDS, TENSOR_PARTS, EXPERT_PARTS), self.expert_group)

    def new_decoder(self, shard: TensorShard, trained: bool) -> Decoder:
        """With weights of zero. FSDP cuts them up before they exist, so no rank ever holds more than its share."""
        decoder = make_decoder(shard, self._device, self._dtype)
        if not trained:
            keep_packed(decoder)
        if self._mesh is None:
            return allocate(decoder).requires_grad_(trained)
        if shard.arch.packed_tensors and torch.__version__ < TORCH_THAT_SHARDS_BYTES:
            raise UserError(
                f"fully_sharded_data_parallel_size on a quantised base model needs torch {TORCH_THAT_SHARDS_BYTES}; "
                "upgrade it, or use tensor_parallel_size or expert_parallel_size."
            )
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
