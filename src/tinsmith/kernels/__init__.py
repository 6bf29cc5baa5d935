"""A decoder's operations.

Each `x.py` has the plain-torch reference, which is also the CPU path, and hands over to `x_triton.py` on a GPU.
A Triton module never imports its reference: what both need lies in a module below them.
"""

from collections.abc import Callable

import numpy as np
import torch

TRITON_DEVICES = {"cuda"}
"""Tests add "cpu", to run the Triton kernels in Triton's interpreter."""


def uses_triton(device: torch.device) -> bool:
    return device.type in TRITON_DEVICES


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy on the device, made without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.array(array))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


def download(*tensors: torch.Tensor) -> Callable[[], list[np.ndarray]]:
    """Start copying to the host, and return a function that waits for that, but not for work that is queued later."""
    copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
    arrived = None
    if tensors[0].is_cuda:
        arrived = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait() -> list[np.ndarray]:
        if arrived is not None:
            arrived.synchronize()
        return [copy.numpy().copy() for copy in copies]

    return wait


def refill(table: torch.Tensor, rows: np.ndarray) -> None:
    """Overwrite a table whose address a CUDA graph holds. The rest of it becomes zeros, which kernels skip."""
    padded = np.zeros(table.shape, rows.dtype)
    padded[: len(rows)] = rows
    source = torch.from_numpy(padded)
    if table.is_cuda:
        source = source.pin_memory()
    table.copy_(source, non_blocking=True)
