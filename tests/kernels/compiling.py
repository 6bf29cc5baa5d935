"""Compiling the Triton kernels, down to machine code, for a GPU that is not there.

`compile_for` changes Triton for good, and needs its interpreter off. So it runs in a process of its own.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from tests.kernels.launches import LAUNCHES
from tests.kernels.races import overwritten_operands
from tinsmith import kernels
from tinsmith.kernels import tiles
from tinsmith.kernels.early_launch import early_launch

TRITONS_OWN_RUN = triton.JITFunction.run


@dataclass(frozen=True)
class Gpu:
    target: GPUTarget
    shared_memory: int
    """The bytes that one program may use."""


GPUS = {
    "T4": Gpu(GPUTarget("cuda", 75, 32), 64 << 10),
    "A100": Gpu(GPUTarget("cuda", 80, 32), 163 << 10),
    "4090": Gpu(GPUTarget("cuda", 89, 32), 99 << 10),  # Also the L4 and the L40S.
    "H100": Gpu(GPUTarget("cuda", 90, 32), 227 << 10),
    "B200": Gpu(GPUTarget("cuda", 100, 32), 227 << 10),
    "5090": Gpu(GPUTarget("cuda", 120, 32), 99 << 10),
    "MI300": Gpu(GPUTarget("hip", "gfx942", 64), 64 << 10),
}


@dataclass(frozen=True)
class Compiled:
    """One launch of a kernel, and what it would take."""

    name: str
    """Its module within `tinsmith.kernels`, a dot, and its function."""
    settings: dict
    """The launch's keyword arguments."""
    shared_memory: int
    tensor_memory_columns: int
    overwritten_operands: list[str]


def compile_for(gpu_name, model):
    """Make the calls in `LAUNCHES`, but compile each kernel where it would be launched."""
    launched = []

    def compile_only(kernel, *args, grid, warmup, **settings):
        code = TRITONS_OWN_RUN(kernel, *args, grid=grid, warmup=True, **settings)
        name = f"{kernel.__module__.removeprefix('tinsmith.kernels.')}.{kernel.__name__}"
        plain_settings = {key: value for key, value in settings.items() if isinstance(value, int)}
        memory = code.metadata.shared, getattr(code.metadata, "tmem_size", None) or 0
        launched.append(Compiled(name, plain_settings, *memory, overwritten_operands(code.asm["ttgir"])))

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(stand_in_driver(gpu_name))
    tiles.shared_memory.cache_clear()
    tiles.is_hopper.cache_clear()
    early_launch.cache_clear()
    kernels.TRITON_DEVICES.add("cpu")
    for launch in LAUNCHES:
        launch(model)
    return launched


def stand_in_driver(gpu_name):
    """All that Triton asks of a driver in order to compile. It keeps a device's kernels under the device's number."""
    gpu = GPUS[gpu_name]
    properties = {"max_shared_mem": gpu.shared_memory, "multiprocessor_count": tiles.H100_MULTIPROCESSORS}
    return SimpleNamespace(
        get_current_device=lambda: list(GPUS).index(gpu_name),
        get_current_stream=lambda device: 0,
        get_current_target=lambda: gpu.target,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
