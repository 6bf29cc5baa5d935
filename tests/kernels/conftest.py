"""Every kernel test runs twice: in Triton's interpreter on the CPU, and under the `gpu` marker on a real device."""

import pytest
import torch

from tinsmith import kernels
from tinsmith.kernels import tiles


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """A device on which operations take their Triton path."""
    monkeypatch.setattr(kernels, "TRITON_DEVICES", {request.param})
    return torch.device(request.param)


@pytest.fixture
def small_gpu(monkeypatch):
    """Kernels take the tiles that they have for a T4 or an MI300."""
    monkeypatch.setattr(tiles, "shared_memory", lambda device: tiles.SMALL_MEMORY)
