"""What the ranks of a worker compute together. A `group` of `None` is all of them, or one process that has no group."""

import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from tinsmith.backends.optimizer import squared_norm
from tinsmith.families.tensors import Shape
from tinsmith.models.sharding import Region

COLLECTIVE_TIMEOUT = timedelta(minutes=10)
"""A rank that waits longer for the others fails, and the worker starts again. Every new group must be given this."""
BUCKET_BYTES = 16 << 20


class Share(NamedTuple):
    """A rank that holds nothing of the tensor, or only a copy of another's piece, brings `None`."""

    name: str
    shape: Shape
    region: Region
    piece: torch.Tensor | None


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def world_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@cache
def neighbours(size: int) -> ProcessGroup:
    """This rank's group, when all are cut into groups of `size` consecutive ranks. All make the first call together."""
    return dist.new_subgroups(size, timeout=COLLECTIVE_TIMEOUT)[0]


def smallest(*values: int) -> list[int]:
    """The least of each value over all ranks, so that all decide alike from what each has measured."""
    agreed = torch.tensor(values, dtype=torch.int64)
    if world_size() > 1:
        dist.all_reduce(agreed, dist.ReduceOp.MIN)
    return agreed.tolist()


def from_every_rank(value: Any) -> list[Any]:
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def sum_together(tensors: Sequence[torch.Tensor], group: ProcessGroup | None = None) -> None:
    """Replace small tensors or views by their sums over the group, in one collective."""
    if tensors and world_size() > 1:
        bucket = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(bucket, group=group)
        for tensor, total in zip(tensors, bucket.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))


def assemble_all(shares: Iterable[Share], device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """Whole float32 tensors on every rank: the sums of the pieces that the ranks bring, each in its region.

    That one rule gathers the shards of any layout, and adds up partial gradients. Small tensors travel together.
    """
    bucket: list[Share] = []
    size = 0
    for share in shares:
        if bucket and 4 * (size + math.prod(share.shape)) > BUCKET_BYTES:
            yield from _assemble(bucket, device)
            bucket, size = [], 0
        bucket.append(share)
        size += math.prod(share.shape)
    yield from _assemble(bucket, device)


def _assemble(bucket: list[Share], device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    sizes = [math.prod(share.shape) for share in bucket]
    numbers = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
    wholes = {share.name: part.view(share.shape) for share, part in zip(bucket, numbers.split(sizes), strict=True)}
    for share in bucket:
        if share.piece is not None:
            wholes[share.name][share.region].copy_(share.piece)
    if world_size() > 1:
        dist.all_reduce(numbers)
    return iter(wholes.items())


def global_norm(owned: Iterable[torch.Tensor], device: torch.device) -> float:
    """The norm of a whole gradient, to which each rank brings the pieces that no other one does."""
    total = sum(map(squared_norm, owned), torch.zeros((), dtype=torch.float64, device=device))
    if world_size() > 1:
        dist.all_reduce(total)
    return total.sqrt().item()
