"""A decoder's operations. Each `x.py` is the plain-torch reference and the CPU path; `x_triton.py` is the GPU's."""

import numpy as np
import torch

TRITON_DEVICES = {"cuda"}
"""Tests add "cpu", to run the Triton kernels in Triton's interpreter."""


def uses_triton(device: torch.device) -> bool:
    return device.type in TRITON_DEVICES


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy on the device, made without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.array(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def refill(table: torch.Tensor, rows: np.ndarray) -> None:
    """Overwrite a table whose address a CUDA graph holds. The rest of it becomes zeros, which kernels skip."""
    padded = np.zeros(table.shape, rows.dtype)
    padded[: len(rows)] = rows
    source = torch.from_numpy(padded)
    table.copy_(source.pin_memory() if table.is_cuda else source, non_blocking=True)
