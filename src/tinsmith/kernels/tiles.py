"""A GPU's shared memory and multiprocessors, which decide how large a kernel's tiles should be.

The tiles are tuned on an H100. A GPU with less shared memory gets smaller ones wherever those would not fit.
`tests/kernels/test_compiling.py` compiles every kernel for each kind of GPU, and checks that it fits.
"""

from functools import cache

import torch
import triton
from triton.language.target_info import cuda_capability_geq

from tinsmith.kernels.early_launch import HOPPER

HUGE_MEMORY = 227 << 10
"""An H100 or a B200 gives one program this many bytes."""
LARGE_MEMORY = 160 << 10
"""An A100."""
MEDIUM_MEMORY = 99 << 10
"""An A10, L4, L40S, or an RTX card from the 3090 on."""
SMALL_MEMORY = 64 << 10
"""A T4 or an MI300. No tiles are made for less."""
SHORT_PIPELINE = 2
H100_MULTIPROCESSORS = 132
BULK_ALIGNMENT = 16


@cache
def shared_memory(device: torch.device) -> int:
    """The most bytes that one program may use, which is the limit that Triton holds a launch to."""
    if triton.knobs.runtime.interpret:
        return HUGE_MEMORY
    return _properties(device)["max_shared_mem"]


@cache
def multiprocessors(device: torch.device) -> int:
    if triton.knobs.runtime.interpret:
        return H100_MULTIPROCESSORS
    return _properties(device)["multiprocessor_count"]


def _properties(device: torch.device) -> dict[str, int]:
    driver = triton.runtime.driver.active
    index = driver.get_current_device() if device.index is None else device.index
    return driver.utils.get_device_properties(index)


def has_memory(device: torch.device, nbytes: int) -> bool:
    return shared_memory(device) >= nbytes


@cache
def is_hopper(device: torch.device) -> bool:
    """Whether it is of the H100's generation."""
    return cuda_capability_geq(HOPPER.value) and not cuda_capability_geq(HOPPER.value + 1)


def copies_in_bulk(matrix: torch.Tensor) -> bool:
    """Whether the GPU can copy this matrix's tiles by itself, given a tensor descriptor. That came with Hopper."""
    is_aligned = matrix.data_ptr() % BULK_ALIGNMENT == 0 and matrix.stride(0) * matrix.itemsize % BULK_ALIGNMENT == 0
    return is_aligned and (triton.knobs.runtime.interpret or cuda_capability_geq(HOPPER.value))


def fit_pipeline(settings: dict[str, int], device: torch.device) -> dict[str, int]:
    """A kernel's settings, with fewer stages on a small GPU. Each stage holds one step's loads in shared memory."""
    if has_memory(device, MEDIUM_MEMORY):
        return settings
    return settings | {"num_stages": min(settings["num_stages"], SHORT_PIPELINE)}
