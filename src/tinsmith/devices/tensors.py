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
