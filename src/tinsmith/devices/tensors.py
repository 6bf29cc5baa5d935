"""From NumPy to torch."""

import warnings

import ml_dtypes
import numpy as np
import torch
from numpy.typing import ArrayLike


def as_tensor(array: ArrayLike | torch.Tensor) -> torch.Tensor:
    """A view that is only to be read, also of a bfloat16 or read-only array."""
    if isinstance(array, torch.Tensor):
        return array
    array = np.asarray(array)
    if array.dtype == ml_dtypes.bfloat16:
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array)


def spread_on(device: torch.device, array: ArrayLike | torch.Tensor) -> torch.Tensor:
    """`as_tensor`, but rows that overlap, as those of random weights do, are put on the device as their few numbers."""
    tensor = as_tensor(array)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if not 0 < extent < tensor.numel():
        return tensor
    return tensor.as_strided((extent,), (1,)).to(device).as_strided(tensor.shape, tensor.stride())
