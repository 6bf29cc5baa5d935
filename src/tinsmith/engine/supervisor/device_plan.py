"""Which base models lie on each device, and how they divide its memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tinsmith.engine.settings import EngineSettings
from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.device_share import DeviceShare
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.weights.quantized import frozen_bytes


def share_devices(bases: Sequence[EngineSettings], archs: Sequence[ModelDescription]) -> list[dict[int, DeviceShare]]:
    """For each base model, its share of each device that others use too, by the local rank that is on it."""
    weights = [weight_bytes(base.worker, arch) for base, arch in zip(bases, archs, strict=True)]
    users: defaultdict[tuple[bool, int], list[int]] = defaultdict(list)  # One that is kept to the CPU shares no GPU.
    for index, base in enumerate(bases):
        for device in _devices_of(base):
            users[base.worker.device == "cpu", device].append(index)
    shares: list[dict[int, DeviceShare]] = [{} for _ in bases]
    for (_, device), indices in users.items():
        if len(indices) == 1:
            continue
        all_weights = sum(weights[index] for index in indices)
        all_shares = sum(bases[index].memory_share for index in indices)
        for index in indices:
            local_rank = _devices_of(bases[index]).index(device)
            fraction = bases[index].memory_share / all_shares
            shares[index][local_rank] = DeviceShare(weights[index], all_weights, len(indices), fraction)
    return shares


def _devices_of(base: EngineSettings) -> Sequence[int]:
    """In the order of its ranks. Without a choice, they are the first ones."""
    worker = base.worker
    config = worker.config
    needed = count_devices(worker)
    if worker.remote_sampler:
        needed = max(needed, config.sampler_tensor_parallel_size)
    if not worker.devices:
        return range(needed)
    if len(set(worker.devices)) < len(worker.devices):
        raise UserError(f"The devices of {base.served_name} name one GPU twice.")
    if len(worker.devices) != needed and not config.coordinator_address:  # With one, some are on other machines.
        raise UserError(f"{base.served_name} has {len(worker.devices)} devices, but its layout takes {needed}.")
    return worker.devices


def count_devices(worker: WorkerSettings) -> int:
    """How many the trainer's layout takes."""
    config = worker.config
    replicas = config.data_parallel_size * config.context_parallel_size * config.expert_parallel_size
    return replicas * _trainer_shards(worker)


def _trainer_shards(worker: WorkerSettings) -> int:
    config = worker.config
    return config.tensor_parallel_size * config.pipeline_parallel_size * config.fully_sharded_data_parallel_size


def weight_bytes(worker: WorkerSettings, arch: ModelDescription) -> int:
    """What a base model's frozen weights take on each of its GPUs, with the sampler's copy if that has its own."""
    config = worker.config
    itemsize = 4 if worker.dtype == "float32" else 2
    arch = arch.quantized(worker.quantize)
    trainer_arch = arch.narrowed(1, config.expert_parallel_size)
    if worker.backend != "fsdp":  # The others unpack a published model.
        trainer_arch = replace(trainer_arch, quantization=None)
    whole = frozen_bytes(arch, itemsize)
    trainer = frozen_bytes(trainer_arch, itemsize) // _trainer_shards(worker)
    same_layout = _trainer_shards(worker) == config.tensor_parallel_size == config.sampler_tensor_parallel_size
    sampler_reads_trainers = worker.backend == "jax" or (
        worker.backend == "fsdp" and same_layout and config.expert_parallel_size == 1
    )
    if arch.classifier or worker.remote_sampler or sampler_reads_trainers:
        return trainer
    return trainer + whole // config.sampler_tensor_parallel_size
