"""Putting whole tensors together from the shards that the ranks hold, whatever the layout."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from tinsmith.devices.collectives import from_every_rank
from tinsmith.families.tensors import Shape
from tinsmith.models.sharding import Region

BUCKET_BYTES = 16 << 20
"""Small tensors travel together, up to this size."""


class LocalShard(NamedTuple):
    """The values of one region of a whole tensor."""

    region: Region
    values: torch.Tensor


Holdings = dict[str, tuple[Region, Shape]]
"""What one rank brings: by a tensor's name, the region and the shape of its shard."""


def all_gather_tensors(
    shapes: Mapping[str, Shape], shards: Mapping[str, LocalShard], group: ProcessGroup, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each float32 tensor of `shapes`, whole, on every rank of the group.

    `shards` are this rank's. Every number of a tensor must be brought by exactly one rank.
    """
    own: Holdings = {name: (shard.region, tuple(shard.values.shape)) for name, shard in shards.items()}
    holdings: list[Holdings] = from_every_rank(own, group)
    for names in _buckets(shapes):
        yield from _gather_bucket({name: shapes[name] for name in names}, shards, holdings, group, device)


def _buckets(shapes: Mapping[str, Shape]) -> Iterator[list[str]]:
    bucket: list[str] = []
    nbytes = 0
    for name, shape in shapes.items():
        size = math.prod(shape) * torch.float32.itemsize
        if bucket and nbytes + size > BUCKET_BYTES:
            yield bucket
            bucket = []
            nbytes = 0
        bucket.append(name)
        nbytes += size
    if bucket:
        yield bucket


def _gather_bucket(
    shapes: Mapping[str, Shape],
    shards: Mapping[str, LocalShard],
    holdings: Sequence[Holdings],
    group: ProcessGroup,
    device: torch.device,
) -> Iterator[tuple[str, torch.Tensor]]:
    counts = [sum(math.prod(held[name][1]) for name in shapes if name in held) for held in holdings]
    received = _all_gather_flat([shards[name].values for name in shapes if name in shards], counts, group, device)
    cursors = [0] * len(holdings)
    for name, shape in shapes.items():
        whole = torch.empty(shape, dtype=torch.float32, device=device)
        filled = 0
        for rank, held in enumerate(holdings):
            if name in held:
                region, shard_shape = held[name]
                count = math.prod(shard_shape)
                whole[region] = received[rank][cursors[rank] : cursors[rank] + count].view(shard_shape)
                cursors[rank] += count
                filled += count
        if filled != whole.numel():
            raise RuntimeError(f"The ranks brought {filled} numbers of {name}, which has {whole.numel()}.")
        yield name, whole


def _all_gather_flat(
    own: Sequence[torch.Tensor], counts: Sequence[int], group: ProcessGroup, device: torch.device
) -> list[torch.Tensor]:
    """Each rank's `own` tensors, laid end to end. `counts` says how many numbers each rank has.

    An all-gather needs equal sizes. Where padding to those would double the traffic, as when a single pipeline stage
    holds a layer, each rank that has anything broadcasts it.
    """
    is_even = max(counts) * len(counts) < 2 * sum(counts)
    sizes = [max(counts)] * len(counts) if is_even else counts
    received = [torch.empty(size, dtype=torch.float32, device=device) for size in sizes]
    sent = received[group.rank()]
    start = 0
    for tensor in own:
        sent[start : start + tensor.numel()].view(tensor.shape).copy_(tensor)
        start += tensor.numel()
    if is_even:
        dist.all_gather(received, sent, group=group)
        return received
    for rank, numbers in enumerate(received):
        if len(numbers):
            dist.broadcast(numbers, dist.get_global_rank(group, rank), group=group)
    return received
