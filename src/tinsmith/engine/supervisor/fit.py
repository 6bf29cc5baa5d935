"""Refusing a base model that cannot fit on this machine, from its config alone, before its weights are downloaded.

This is a lower bound against a device's whole memory. The worker checks again, against what is free.
"""

import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import psutil

from tinsmith.engine.supervisor.device_plan import count_devices, weight_bytes
from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.families.quantization import QuantizeFlag
from tinsmith.protocol.device_share import GIB, PROCESS_BYTES
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.weights.parameters import count_adapter_weights
from tinsmith.weights.quantized import unpacking_bytes

BACKENDS = ("fsdp", "megatron", "jax")
"""Those whose layouts `weight_bytes` knows."""
GPU_QUERY = ("nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits")
QUERY_SECONDS = 10
OTHER_ACCELERATORS = (
    Path("/dev/nvidiactl"),
    Path("/dev/dxg"),
    Path("/dev/kfd"),
    Path("/dev/accel0"),
    Path("/dev/vfio"),
)
"""Where one of these exists there may be a GPU or a TPU, although `nvidia-smi` reports none."""
SMALLEST_RANK = 32
"""On a GPU the torch backends pad every adapter to this rank, and make one when they start."""
ADAPTER_BYTES_PER_WEIGHT = 22
"""In float32 the weight, Adam's two moments, the gradient and a copy of it; and the weight that passes read."""
SNAPSHOT_BYTES_PER_WEIGHT = 2
DENSE_ADAPTER_SHARE = 0.7
SPARSE_ADAPTER_SHARE = 0.86
"""Of what the frozen weights leave, the most that the memory plan gives an adapter. The rest is cache and logits."""
ADVISED_SHARE = 0.95
"""Flags are advised only if what is needed then takes at most this much of a device."""
ADVISED_SIZES = (2, 4, 8, 16, 32, 64)
EXPERT_ALIGNMENT = 8
"""The grouped product needs a rank's part of an expert to be a multiple of this many numbers wide."""


@dataclass(frozen=True)
class Memory:
    """All the memory of the largest GPU, or of the host."""

    nbytes: int
    on_gpu: bool


def require_fit(worker: WorkerSettings, arch: ModelDescription) -> None:
    """Lets the model pass if the size of this machine's devices cannot be told."""
    memory = find_memory(worker) if worker.backend in BACKENDS else None
    if memory is None:
        return
    needed = _needed_bytes(worker, arch, memory)
    if needed <= memory.nbytes:
        return
    where = "on each GPU, and the largest here" if memory.on_gpu else "of host memory, and this machine"
    remedies = [f"give {flags}" for flags in _helpful_flags(worker, arch, memory)]
    raise UserError(
        f"{worker.base_model} needs at least {needed / GIB:.1f} GiB {where} has {memory.nbytes / GIB:.1f} GiB; "
        f"{', or '.join([*remedies, 'serve a smaller model'])}."
    )


def find_memory(worker: WorkerSettings) -> Memory | None:
    """What the worker will compute in. The server asks the driver's own tool, since it loads neither torch nor JAX."""
    if worker.device == "cpu":
        return _host_memory()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        listed = subprocess.run(GPU_QUERY, capture_output=True, text=True, timeout=QUERY_SECONDS, check=True).stdout
        return Memory(max(int(mebibytes) for mebibytes in listed.split()) << 20, on_gpu=True)
    except (OSError, subprocess.SubprocessError, ValueError):  # A GPU that shares the host's memory lists no number.
        may_have_accelerator = worker.device == "cuda" or any(path.exists() for path in OTHER_ACCELERATORS)
        return None if may_have_accelerator else _host_memory()


def _host_memory() -> Memory:
    return Memory(psutil.virtual_memory().total, on_gpu=False)


def _needed_bytes(worker: WorkerSettings, arch: ModelDescription, memory: Memory) -> int:
    if memory.on_gpu:
        return weight_bytes(worker, arch) + _working_bytes(worker, arch) + PROCESS_BYTES
    local_ranks = 1 if worker.config.coordinator_address else count_devices(worker)
    return local_ranks * weight_bytes(replace(worker, dtype=worker.dtype or "float32"), arch)


def _working_bytes(worker: WorkerSettings, arch: ModelDescription) -> int:
    """The least that a torch backend needs beside the frozen weights, to train one adapter and sample from it."""
    if worker.backend == "jax":
        return 0
    config = worker.config
    part = arch.quantized(worker.quantize).narrowed(config.tensor_parallel_size, config.expert_parallel_size)
    unpacking = unpacking_bytes(part, 2) if worker.backend == "fsdp" else 0
    training = ADAPTER_BYTES_PER_WEIGHT * count_adapter_weights(part, SMALLEST_RANK) // config.pipeline_parallel_size
    if arch.classifier or worker.remote_sampler:
        return unpacking + training
    sampled = arch.narrowed(config.sampler_tensor_parallel_size)
    snapshot = SNAPSHOT_BYTES_PER_WEIGHT * count_adapter_weights(sampled, SMALLEST_RANK)
    share = SPARSE_ADAPTER_SHARE if arch.mixtures else DENSE_ADAPTER_SHARE
    return unpacking + int((training + snapshot) / share)


def _helpful_flags(worker: WorkerSettings, arch: ModelDescription, memory: Memory) -> Iterator[str]:
    """Each of these would make room by itself."""

    def leaves_room(changed: WorkerSettings) -> bool:
        return _needed_bytes(changed, arch, memory) <= ADVISED_SHARE * memory.nbytes

    if leaves_room(replace(worker, dtype="bfloat16")):
        yield "--dtype bfloat16"
    if worker.backend == "fsdp" and not worker.remote_sampler:
        for quantize in get_args(QuantizeFlag):
            if leaves_room(replace(worker, quantize=quantize)):
                yield f"--quantize {quantize}"
                break
    if not memory.on_gpu:
        return
    for size in ADVISED_SIZES:
        keys = _keys_to_spread(worker, arch, size)
        spread = replace(worker, config=worker.config.model_copy(update=keys))
        if keys and leaves_room(spread):
            config = json.dumps(spread.config.model_dump(exclude_defaults=True))
            yield f"--backend-config '{config}' on {count_devices(spread)} GPUs"
            break
    if worker.device == "auto" and _needed_bytes(worker, arch, _host_memory()) < _host_memory().nbytes:
        yield "--device cpu, which is slow"


def _keys_to_spread(worker: WorkerSettings, arch: ModelDescription, size: int) -> dict[str, int]:
    """The keys that divide the weights among `size` devices, or none if the model cannot be divided so."""
    if worker.backend == "jax":
        return {} if arch.hidden_size % size else {"fully_sharded_data_parallel_size": size}
    try:
        for layer in arch.layers:
            for block in layer.blocks:
                block.require_divisible(size, "tensor_parallel_size")
    except UserError:
        return {}
    if any(mixture.intermediate_size % (EXPERT_ALIGNMENT * size) for mixture in arch.mixtures):
        return {}
    if arch.classifier:
        return {"tensor_parallel_size": size}
    return {"tensor_parallel_size": size, "sampler_tensor_parallel_size": size}
