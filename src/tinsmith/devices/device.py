"""Choosing the device and the number type that a torch worker computes with, and checking its free memory."""

import ctypes
import logging
import os
import platform
import sys

import psutil
import torch

from tinsmith.devices import diagnosis
from tinsmith.devices.collectives import largest, smallest, world_size
from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.kernels.attention import HEAD_DIMS
from tinsmith.protocol.device_share import OWN_DEVICES, DeviceShare
from tinsmith.protocol.settings import UNUSED_GPU, WorkerSettings

log = logging.getLogger(__name__)

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
"""The numbers of two options of glibc's `mallopt`."""
_shares: dict[torch.device, DeviceShare] = {}
"""This process's part of its device, if other base models use that too. Like the allocator's limit, it is set once."""


def open_device(settings: WorkerSettings, arch: ModelDescription, local_rank: int) -> tuple[torch.device, torch.dtype]:
    """This rank's GPU or the CPU, as the settings ask. Call it before anything is allocated."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # Batches of ever new sizes would fragment fixed segments.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # NCCL must not register the buffers of a captured collective, as expandable segments may move them.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    share = settings.device_shares.get(local_rank)
    if not _uses_gpu(settings):
        if share:
            _shares[torch.device("cpu")] = share
        _keep_freed_memory()
        return torch.device("cpu"), getattr(torch, settings.dtype or "float32")
    count = torch.cuda.device_count()
    if local_rank >= count:
        raise UserError(f"The layout needs at least {local_rank + 1} GPUs on this machine, which has {count}.")
    for head_dim in {attention.head_dim for attention in arch.attentions}:
        if head_dim not in HEAD_DIMS:
            raise UserError(f"On a GPU the attention heads must be {HEAD_DIMS} wide; this model's are {head_dim}.")
    diagnosis.require_c_compiler()
    torch.cuda.set_device(local_rank)
    torch.backends.cudnn.allow_tf32 = False  # Or the vision tower's convolution would round float32 to 10 bits.
    device = torch.device("cuda", local_rank)
    diagnosis.require_shared_memory(device)
    if share:
        _limit_to_share(settings, device, share)
    return device, getattr(torch, settings.dtype or "bfloat16")


def _uses_gpu(settings: WorkerSettings) -> bool:
    """The CPU stands in for a GPU that cannot be used only under `auto`, and never without a word."""
    if settings.device == "cpu":
        return False
    if torch.cuda.is_available():
        return True
    if settings.devices:
        raise UserError(f"Its devices are {list(settings.devices)}, and torch finds no such GPU.")
    if settings.device == "cuda":
        raise UserError(f"--device is cuda, but no GPU can be used: {diagnosis.why_no_gpu()}.")
    if diagnosis.has_unused_gpu():
        log.warning("%s: %s. Give --device cpu if that is meant.", UNUSED_GPU, diagnosis.why_no_gpu())
    return False


def _limit_to_share(settings: WorkerSettings, device: torch.device, share: DeviceShare) -> None:
    """The allocator keeps to the limit, so that no worker takes what another will need, even while that one is down."""
    remote = settings.remote_sampler
    if remote and not remote.urls:
        raise UserError(f"A base model with --sampler {remote.kind} cannot share a GPU with another; {OWN_DEVICES}.")
    if settings.config.coordinator_address:
        raise UserError(f"A base model with a coordinator_address cannot share a GPU with another; {OWN_DEVICES}.")
    _, total = torch.cuda.mem_get_info(device)
    torch.cuda.set_per_process_memory_fraction(share.limit(total) / total, device)
    _shares[device] = share


def describe(device: torch.device, dtype: torch.dtype, count: int) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"{count} x {name}, {str(dtype).removeprefix('torch.')}"


def free_bytes(device: torch.device) -> int:
    """For this rank, within its share if it has one. Those on a CPU are taken to share one machine."""
    share = _shares.get(device)
    if device.type != "cuda":
        available = psutil.virtual_memory().available // world_size()
        return int(available * share.fraction) if share else available
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    if share:
        return min(free, share.limit(total) - torch.cuda.memory_reserved(device))
    return free


def in_gib(nbytes: float) -> str:
    return f"{nbytes / 2**30:.3g} GiB"


def require_room(nbytes: int, device: torch.device, what: str, remedy: str, promised: int = 0) -> None:
    """All ranks refuse together, unless each has the memory. One that needs none just takes part.

    The `promised` bytes are free now, but will be taken again.
    """
    (free,) = smallest(max(0, free_bytes(device) - promised) if nbytes else sys.maxsize)
    needed = largest(nbytes)
    if needed > free:
        raise UserError(f"{what} would take {in_gib(needed)} on each device, where {in_gib(free)} are free; {remedy}.")


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel at once, and each pass would then fault its activations in anew."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 256 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
