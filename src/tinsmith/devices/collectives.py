"""Small collectives over a worker's ranks. Each also works in a single process that has no process group."""

from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

COLLECTIVE_TIMEOUT = timedelta(minutes=10)
"""A rank that waits longer for the others fails, and the worker starts again. Every new group must be given this."""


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


def largest(count: int) -> int:
    """The greatest `count` over all ranks."""
    return -smallest(-count)[0]


def from_every_rank(value: Any, group: ProcessGroup | None = None) -> list[Any]:
    """Each rank's `value`, in the order of the group's ranks. By default the group is all of them."""
    values = [value] * (world_size() if group is None else group.size())
    if len(values) > 1:
        dist.all_gather_object(values, value, group=group)
    return values


def sum_together(tensors: Sequence[torch.Tensor], group: ProcessGroup | None = None) -> None:
    """Replace small tensors or views by their sums over the group, in one all-reduce."""
    if not tensors or world_size() == 1:
        return
    bucket = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(bucket, group=group)
    totals = bucket.split([tensor.numel() for tensor in tensors])
    for tensor, total in zip(tensors, totals, strict=True):
        tensor.copy_(total.view(tensor.shape))
