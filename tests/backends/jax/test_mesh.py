"""JAX's own mesh builder, on stand-ins for the chips of a TPU pod."""

import itertools
from types import SimpleNamespace

import jax
import pytest

from tests.support.models import tiny_model
from tinsmith.backends.jax import devices
from tinsmith.families import read_description
from tinsmith.protocol.settings import BackendConfig


@pytest.mark.parametrize(("fsdp_size", "tp_size"), [(8, 2), (4, 4), (16, 1)])
def test_a_layout_need_not_follow_the_axes_of_a_v6e_16(monkeypatch, fsdp_size, tp_size):
    chips = [
        SimpleNamespace(id=4 * y + x, coords=(x, y, 0), core_on_chip=0, platform="tpu", device_kind="TPU v6 lite")
        for y, x in itertools.product(range(4), repeat=2)
    ]
    monkeypatch.setattr(jax, "devices", lambda: chips)
    monkeypatch.setattr(devices, "Mesh", lambda grid, axes: grid)  # It takes only real devices.
    config = BackendConfig(fully_sharded_data_parallel_size=fsdp_size, tensor_parallel_size=tp_size)
    grid = devices._mesh(config, read_description(tiny_model("qwen3")))
    assert grid.shape == (fsdp_size, 1, tp_size)
    assert sorted(chip.id for chip in grid.flat) == list(range(16))
