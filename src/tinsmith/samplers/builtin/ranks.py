"""The built-in sampler on all the ranks of a torch backend, whatever the trainer's layout.

Each run of `sampler_tensor_parallel_size` consecutive ranks is one replica, and a job goes to one replica.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from tinsmith.devices.collectives import from_every_rank, smallest, world_rank, world_size
from tinsmith.devices.device import require_room
from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.models.decoder import Decoder
from tinsmith.models.loading import load_decoder
from tinsmith.models.sharding import TensorShard, require_divisible
from tinsmith.models.tower import VisionTower
from tinsmith.protocol.sampling import SampleJob, SampleProgress
from tinsmith.protocol.settings import BackendConfig
from tinsmith.samplers.base import Event, Sampler
from tinsmith.samplers.builtin.build import build_sampler
from tinsmith.samplers.builtin.scheduler import Scheduler
from tinsmith.weights.parameters import ModelSpec
from tinsmith.weights.quantized import frozen_bytes

KEY = "sampler_tensor_parallel_size"


def require_sampler_layout(arch: ModelDescription, config: BackendConfig, ranks: int) -> None:
    """Refuse a `sampler_tensor_parallel_size` that does not suit the model or the number of ranks."""
    size = config.sampler_tensor_parallel_size
    if arch.classifier and size > 1:
        raise UserError(f"{KEY} is {size}, but the base model is a classifier, which cannot be sampled from.")
    if ranks % size:
        raise UserError(f"{KEY} is {size}, which must divide the number of the trainer's ranks, {ranks}.")
    require_divisible(arch, size, KEY)


def load_sampling_decoder(
    folder: Path, arch: ModelDescription, config: BackendConfig, device: torch.device, dtype: torch.dtype
) -> Decoder:
    """This rank's part of the base model."""
    size = config.sampler_tensor_parallel_size
    nbytes = frozen_bytes(TensorShard(arch, 0, size).local, dtype.itemsize)
    require_room(nbytes, device, "The sampler's copy of the base model", f"raise {KEY} above {size}")
    return load_decoder(folder, arch, device, dtype, world_rank() % size, size)


def build_sampler_on_ranks(
    decoder: Decoder, folder: Path, config: BackendConfig, cache_bytes: int, tower: VisionTower | None = None
) -> tuple[Sampler, int]:
    """The sampler, and the longest prompt plus reply that it holds."""
    [common_cache_bytes] = smallest(cache_bytes)
    own = build_sampler(decoder, folder, config, common_cache_bytes, tower)
    ranks_each = decoder.shard.size
    if ranks_each == world_size():
        return own, own.limits.max_tokens
    return Replicas(own, ranks_each), own.limits.max_tokens


class Replicas:
    """A `Sampler` made of several replicas, of which this rank runs one. A job goes to the one with the least load.

    Every rank sees every job and every result, so all choose the same replica without communicating.
    """

    def __init__(self, own: Scheduler, ranks_each: int) -> None:
        self._own = own
        self._index = world_rank() // ranks_each
        self._reports = world_rank() % ranks_each == 0
        """Whether this is its replica's first rank, which tells the others of its events."""
        self._loads = [0] * (world_size() // ranks_each)
        """For each replica, the most tokens that its jobs can come to."""
        self._jobs: dict[int, tuple[int, int]] = {}
        """Each job's replica, and the tokens that it adds to its load."""

    def publish(self, snapshot: str, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> None:
        self._own.publish(snapshot, spec, tensors)

    def drop(self, snapshot: str) -> None:
        self._own.drop(snapshot)

    def submit(self, job_id: int, job: SampleJob) -> None:
        self._own.check(job)
        replica = self._loads.index(min(self._loads))
        tokens = len(job.prompt) + job.num_samples * job.max_tokens
        self._jobs[job_id] = replica, tokens
        self._loads[replica] += tokens
        if replica == self._index:
            self._own.submit(job_id, job)

    def cancel(self, job_id: int) -> None:
        self._own.cancel(job_id)
        if job_id in self._jobs:
            self._close(job_id)

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def step(self) -> list[Event]:
        own_events = self._own.step() if self._own.busy else []
        [all_quiet] = smallest(not own_events)
        if all_quiet:  # Most steps end no job, and then this one small collective is all.
            return []
        reported = own_events if self._reports else []
        events = [event for rank_events in from_every_rank(reported) for event in rank_events]
        for job_id, news in events:
            if not isinstance(news, SampleProgress):
                self._close(job_id)
        return events

    def sleep(self) -> None:
        self._own.sleep()

    def gauges(self) -> dict[str, float]:
        reported = self._own.gauges() if self._reports else {}
        replicas = [gauges for gauges in from_every_rank(reported) if gauges]
        totals = {name: sum(gauges[name] for gauges in replicas) for name in replicas[0]}
        totals["kv_cache_used_fraction"] /= len(replicas)
        return totals

    def _close(self, job_id: int) -> None:
        replica, tokens = self._jobs.pop(job_id)
        self._loads[replica] -= tokens
