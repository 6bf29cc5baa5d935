"""The torch backends' former gathering and memory accounting. `backends.gather` and `backends.memory` replace them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tinsmith.backends.fsdp.memory import full_model_bytes, gathered_weights
from tinsmith.backends.fsdp.trainer import FULL_MODEL_REMEDY
from tinsmith.backends.memory import MemoryPlan, plan_memory
from tinsmith.backends.optimizer import squared_norm
from tinsmith.devices.collectives import sum_together
from tinsmith.devices.offload import DeviceCache
from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import Shape
from tinsmith.models.sharding import Region

HOST = torch.device("cpu")


class Share(NamedTuple):
    """A rank that holds nothing of the tensor, or only a copy of another's piece, brings `None`."""

    name: str
    shape: Shape
    region: Region
    piece: torch.Tensor | None


def assemble_all(shares: Iterable[Share], device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """Whole float32 tensors on every rank: the sums of the pieces that the ranks bring, each in its region."""
    for share in shares:
        whole = torch.zeros(share.shape, device=device)
        if share.piece is not None:
            whole[share.region] = share.piece
        sum_together([whole])
        yield share.name, whole


def global_norm(owned: Iterable[torch.Tensor], device: torch.device) -> float:
    """The norm of a whole gradient, to which each rank brings the pieces that no other one does."""
    total = sum(map(squared_norm, owned), torch.zeros((), dtype=torch.float64, device=device))
    sum_together([total])
    return total.sqrt().item()


class Residents(DeviceCache):
    """A `DeviceCache`. Its entries return to the device that they came from, so it needs no `device` of its own."""

    def __init__(self, device: torch.device, max_bytes: int, max_count: int | None) -> None:
        super().__init__(max_bytes, max_count)


def plan_together(arch: ModelDescription, device: torch.device, dtype: torch.dtype, shards: int) -> MemoryPlan:
    """The plan of the rank that has least, beside what FSDP gathers."""
    set_aside = torch.empty(gathered_weights(arch, shards), device=device, dtype=dtype)
    plan = plan_memory(arch, device, dtype)
    del set_aside
    return plan


@dataclass
class Budget:
    """A `MemoryPlan`, with the full models that have claimed memory from it."""

    plan: MemoryPlan
    arch: ModelDescription
    dtype: torch.dtype
    snapshot_weights: int
    shards: int = 1
    _claims: dict[str, int] = field(default_factory=dict)

    def claim(self, model_id: str, arch: ModelDescription) -> None:
        needed = full_model_bytes(arch, self.dtype, self.shards, self.snapshot_weights)
        self.plan.require_full_model(needed, self._claims.values(), FULL_MODEL_REMEDY)
        self._claims[model_id] = needed

    def release(self, model_id: str) -> None:
        self._claims.pop(model_id, None)

    @property
    def tokens(self) -> int:
        return self.plan.tokens_kept(sum(self._claims.values()))

    def needs_cache(self, longest_datum: int) -> bool:
        return self.plan.needs_cache(sum(self._claims.values()), longest_datum)
