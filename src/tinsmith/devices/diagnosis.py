"""Why a machine's GPU cannot be used, in words that say what to change."""

import os
import shutil
from pathlib import Path

import torch

from tinsmith.errors import UserError

DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/dev/dxg"), Path("/dev/kfd"))
"""One of these exists where there is a GPU: under NVIDIA's driver, under WSL, and under AMD's."""


def has_unused_gpu() -> bool:
    """For when torch finds none. A GPU that `CUDA_VISIBLE_DEVICES` hides on purpose does not count."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(path.exists() for path in DRIVER_FILES)


def why_no_gpu() -> str:
    """For when torch finds none."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built for the CPU only"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return " ".join(str(error).split()).rstrip(".")
    return "torch finds no GPU"


def require_c_compiler() -> None:
    """Triton builds a launcher for its kernels when they first run, and looks for a compiler in this order."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(shutil.which(name) for name in names):
        raise UserError(
            f"The GPU kernels need a C compiler, and there is no {' or '.join(names)}; "
            "install one, as with `apt install gcc libc6-dev`, or name one in CC."
        )


def require_shared_memory(device: torch.device) -> None:
    """Refuse a GPU into which not even the kernels' smallest tiles fit. Asking Triton takes the C compiler."""
    from tinsmith.kernels import tiles  # It imports Triton, which a machine without a GPU may lack.

    available = tiles.shared_memory(device)
    if available < tiles.SMALL_MEMORY:
        raise UserError(
            f"The GPU kernels need {tiles.SMALL_MEMORY >> 10} KiB of shared memory, and the "
            f"{torch.cuda.get_device_name(device)} has {available >> 10}; use a newer GPU, or --device cpu."
        )
