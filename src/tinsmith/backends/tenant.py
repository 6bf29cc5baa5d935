"""What a tenant holds on one rank of a torch backend, and how it is written, read and stepped in any layout."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import get_args

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from tinsmith.backends.gather import LocalShard, all_gather_tensors
from tinsmith.backends.optimizer import adamw_step, squared_norm
from tinsmith.devices.collectives import neighbours, sum_together, world_rank, world_size
from tinsmith.devices.offload import Offloadable, pin_ahead
from tinsmith.devices.tensors import as_tensor
from tinsmith.models.adapter import Adapter, AdapterLayout
from tinsmith.models.sharding import Region, TensorShard
from tinsmith.protocol.training import Adam
from tinsmith.weights.parameters import ModelSpec, Part, trainable_shapes

Buffers = Mapping[str, torch.Tensor]
"""The few large tensors in which a rank keeps a tenant's named ones."""


@dataclass(frozen=True)
class TenantRanks:
    """How the ranks share a tenant. A group of `None` is this rank alone.

    Between steps, a gradient is the sum of what its holders have. They add it up once for a step, not in every pass.
    """

    shard: TensorShard
    replicas: ProcessGroup | None = None
    """The ranks that hold the same buffers, and train them on other tokens."""
    model_group: ProcessGroup | None = None
    """The ranks that together hold one replica."""
    expert_group: ProcessGroup | None = None
    """Those among them that differ only in their experts and their tokens."""

    def owns(self, name: str) -> bool:
        """Whether this rank's shard of a tensor is the copy that counts, within its replica."""
        return self.shard.owns(name)

    def is_partial(self, name: str) -> bool:
        """Whether the copies within a replica each have a term of the gradient, and not the whole of it."""
        return self.shard.is_partial(name)

    def keeps_sum(self, name: str) -> bool:
        """Whether this rank keeps a whole gradient. Of the copies that a step adds up, only one may."""
        if self.replicas is not None and self.replicas.rank() > 0:
            return False
        if self.shard.expert_rank > 0 and self.shard.is_on_every_expert_rank(name):
            return False
        return self.owns(name) or not self.is_partial(name)

    def sum_gradients(self, tenant: "TenantState") -> None:
        """Give every copy of each gradient the whole sum."""
        if self.replicas is not None and self.replicas.size() > 1:
            for buffer in tenant.gradients:
                dist.all_reduce(buffer, group=self.replicas)
        if self.shard.expert_size > 1:
            copied = filter(self.shard.is_on_every_expert_rank, tenant.names)
            for _, names in groupby(copied, self.shard.layer_of):
                sum_together([tenant.tensor("gradients", name) for name in names], self.expert_group)
        if self.shard.size == 1:
            return
        by_copies = defaultdict(list)
        for name in tenant.names:
            copies = self.shard.copies(name)
            if copies > 1 and self.is_partial(name):
                by_copies[copies].append(tenant.tensor("gradients", name))
        for copies, gradients in by_copies.items():
            sum_together(gradients, neighbours(copies))


class TenantState(Offloadable):
    """One rank's part of what a tenant trains: an adapter, or all the weights.

    It keeps float32 weights, gradients and Adam's two moments, shaped like the buffers that passes compute on, which
    are in the device's type. A subclass says where those buffers are, and where each named tensor lies in them.
    With several ranks, all of them call `read_part`, `whole_tensors` and `step` together.
    """

    adapter: Adapter | None = None
    """What the LoRA kernels read. A full model has none."""

    def __init__(self, spec: ModelSpec, names: Iterable[str], ranks: TenantRanks) -> None:
        """`names` are the tensors of which this rank holds a shard."""
        super().__init__()
        self.spec = spec
        self.names = list(names)
        self.ranks = ranks
        self.has_gradient = False
        self.parts: dict[Part, dict[str, torch.Tensor]] = {
            part: {key: torch.zeros_like(buffer, dtype=torch.float32) for key, buffer in self.compute_buffers().items()}
            for part in get_args(Part)
        }

    @abstractmethod
    def compute_buffers(self) -> Buffers:
        """The weights that passes read."""

    @abstractmethod
    def view(self, buffers: Buffers, name: str) -> torch.Tensor:
        """This rank's shard of a tensor, without padding, within buffers that are shaped like those."""

    def region(self, name: str) -> Region:
        """Which part of the whole tensor that shard is."""
        return self.ranks.shard.region(name)

    @property
    def gradients(self) -> list[torch.Tensor]:
        return list(self.parts["gradients"].values())

    def tensor(self, part: Part, name: str) -> torch.Tensor:
        return self.view(self.parts[part], name)

    def device_tensors(self) -> list[torch.Tensor]:
        return [buffer for buffers in (self.compute_buffers(), *self.parts.values()) for buffer in buffers.values()]

    def write_part(self, part: Part, tensors: Iterable[tuple[str, np.ndarray | torch.Tensor]]) -> None:
        """Keep this rank's shards of whole tensors. Of a memory map, no more than those is read."""
        elsewhere = trainable_shapes(self.ranks.shard.arch, self.spec).keys() - self.names
        for name, whole in tensors:
            if name in elsewhere:
                continue
            if part == "gradients" and not self.ranks.keeps_sum(name):
                self.tensor(part, name).zero_()
            else:
                self.tensor(part, name).copy_(as_tensor(whole[self.region(name)]))
        if part == "weights":
            self.refresh()
        if part == "gradients":
            self.has_gradient = True

    def read_part(self, part: Part) -> Iterator[tuple[str, np.ndarray]]:
        """Whole tensors as copies on the host. Ranks other than 0 take part, and yield nothing."""
        for name, whole in self.whole_tensors(part):
            if world_rank() == 0:
                yield name, whole.to("cpu", copy=True).numpy()

    def whole_tensors(self, part: Part) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole tensors on the device, on every rank. Each is only to be read, and valid until the next."""
        if part != "gradients":
            yield from self._gather(part)
            return
        self.ranks.sum_gradients(self)
        try:
            yield from self._gather(part)
        finally:  # Or the step would add the sum up again.
            for name in self.names:
                if not self.ranks.keeps_sum(name):
                    self.tensor(part, name).zero_()

    def step(self, adam: Adam, number: int) -> float:
        """Update, unless the gradient's norm is not finite, and clear the gradient. Returns that norm."""
        self.ranks.sum_gradients(self)
        squared = self._squared_gradient_norm()
        if self._is_sharded:
            dist.all_reduce(squared, group=self.ranks.model_group)
        norm = squared.sqrt().item()
        if math.isfinite(norm):
            filled = {part: [each for each in buffers.values() if each.numel()] for part, buffers in self.parts.items()}
            moments = filled["first_moments"], filled["second_moments"]
            adamw_step(filled["weights"], filled["gradients"], *moments, adam, number, norm)
            self.refresh()
        torch._foreach_zero_(self.gradients)
        self.has_gradient = False
        return norm

    def refresh(self) -> None:
        """Round the float32 weights into the buffers that passes read."""
        for key, buffer in self.compute_buffers().items():
            buffer.copy_(self.parts["weights"][key])

    @property
    def _is_sharded(self) -> bool:
        return self.ranks.model_group is not None and self.ranks.model_group.size() > 1

    @property
    def _device(self) -> torch.device:
        return self.gradients[0].device

    def _gather(self, part: Part) -> Iterator[tuple[str, torch.Tensor]]:
        if self.ranks.model_group is None or not self._is_sharded:
            return ((name, self.tensor(part, name)) for name in self.names)
        owned = filter(self.ranks.owns, self.names)
        shards = {name: LocalShard(self.region(name), self.tensor(part, name)) for name in owned}
        shapes = trainable_shapes(self.ranks.shard.arch, self.spec)
        return all_gather_tensors(shapes, shards, self.ranks.model_group, self._device)

    def _squared_gradient_norm(self) -> torch.Tensor:
        """Of the shards that this rank owns."""
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        for name in filter(self.ranks.owns, self.names):
            total += squared_norm(self.tensor("gradients", name))
        return total


class TrainedAdapter(TenantState):
    """A LoRA adapter in training. Its one buffer is the adapter's matrix, so most operations are a single kernel.

    Where a module has a scale of its own, the kernels read its B times a ratio, and add up the gradient of that
    product. The gradient of B itself is the ratio times as large.
    """

    adapter: Adapter

    def __init__(
        self,
        ranks: TenantRanks,
        spec: ModelSpec,
        device: torch.device,
        dtype: torch.dtype,
        layout: AdapterLayout | None = None,
    ) -> None:
        """A pipeline stage gives the `layout` of its own layers."""
        self.adapter = Adapter(ranks.shard.local, spec, device, dtype, layout)
        super().__init__(spec, self.adapter.layout.names, ranks)
        self.adapter.gradient = self.parts["gradients"]["matrix"]
        self._ratios = spec.relative_scales
        if device.type == "cuda" and world_size() == 1:  # A recovery checkpoint would stall in the midst of a run.
            pin_ahead(self.adapter.gradient.nbytes, count=len(self.parts))

    def compute_buffers(self) -> Buffers:
        return {"matrix": self.adapter.matrix}

    def view(self, buffers: Buffers, name: str) -> torch.Tensor:
        return self.ranks.shard.unpad(name, self.adapter.layout.view(buffers["matrix"], name))

    def refresh(self) -> None:
        super().refresh()
        for name in self._ratios.keys() & self.names:
            self.view(self.compute_buffers(), name).copy_(self.tensor("weights", name) * self._ratios[name])

    def step(self, adam: Adam, number: int) -> float:
        for name in self._ratios.keys() & self.names:
            self.tensor("gradients", name).mul_(self._ratios[name])
        return super().step(adam, number)

    def write_part(self, part: Part, tensors: Iterable[tuple[str, np.ndarray | torch.Tensor]]) -> None:
        if part == "gradients" and self._ratios:
            tensors = ((name, tensor / self._ratios.get(name, 1.0)) for name, tensor in tensors)
        super().write_part(part, tensors)

    def read_part(self, part: Part) -> Iterator[tuple[str, np.ndarray]]:
        tensors = self._read_buffer(part)
        if part == "gradients" and self._ratios:
            return ((name, tensor * self._ratios.get(name, 1.0)) for name, tensor in tensors)
        return tensors

    def _read_buffer(self, part: Part) -> Iterator[tuple[str, np.ndarray]]:
        if world_size() > 1:
            return super().read_part(part)
        # One copy of the whole matrix through pinned memory is several times faster than one for each tensor.
        matrix = self.parts[part]["matrix"]
        copy = torch.empty(matrix.shape, pin_memory=matrix.is_cuda).copy_(matrix).numpy()
        return ((name, self.adapter.layout.view(copy, name)) for name in self.names)

    def _squared_gradient_norm(self) -> torch.Tensor:
        if self._is_sharded:
            return super()._squared_gradient_norm()
        return squared_norm(self.parts["gradients"]["matrix"])
