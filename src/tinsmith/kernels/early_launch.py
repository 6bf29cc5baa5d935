"""Programmatic dependent launch: from Hopper on, a kernel may be launched while the one before it still runs.

A decode step is hundreds of kernels of a few microseconds each, so the gaps between them count.
A kernel that is launched with `early_launch` must call `await_inputs` before it writes a tensor, or reads one that
a kernel writes.
On other GPUs, nothing here has any effect.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

HOPPER = tl.constexpr(9)
CACHE_LINE_BITS = tl.constexpr(1024)
PREFETCH = tl.constexpr("prefetch.global.L2 [$1]; // $0")


@cache
def early_launch(device: torch.device) -> dict[str, bool]:
    """The options for such a launch."""
    return {"launch_pdl": True} if cuda_capability_geq(HOPPER.value) else {}


@triton.jit
def await_inputs() -> None:
    """Wait until all earlier kernels have ended, and then let the next one be launched."""
    if cuda_capability_geq(HOPPER):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def launch_next() -> None:
    """Let the next kernel be launched at once. It is for the start of a short kernel that a product soon follows."""
    if cuda_capability_geq(HOPPER):
        gdc_launch_dependents()


@triton.jit
def prefetch_rows(starts: tl.tensor, size: tl.tensor, AT_ONCE: tl.constexpr) -> None:
    """Start bringing `size` numbers from each of the `starts` [rows, 1] into L2, `AT_ONCE` cache lines at a time.

    A kernel may do that before `await_inputs`.
    """
    if cuda_capability_geq(HOPPER):
        LINE: tl.constexpr = CACHE_LINE_BITS // starts.dtype.element_ty.primitive_bitwidth
        for done in range(0, size, AT_ONCE * LINE):
            lines = starts + tl.minimum(done + tl.arange(0, AT_ONCE)[None, :] * LINE, size - 1)
            tl.inline_asm_elementwise(PREFETCH, "=r,l", [lines], tl.int32, is_pure=False, pack=1)
