"""What the backend cannot do is refused at the start, by name and with the numbers."""

import pytest

from tests.support.models import tiny_model
from tests.support.worker import FailedError, Worker
from tinsmith.backends.base import Ranks
from tinsmith.backends.jax import build
from tinsmith.errors import UserError
from tinsmith.protocol.settings import BackendConfig, WorkerSettings


@pytest.mark.parametrize(
    "config", [{"offload": True}, {"pipeline_parallel_size": 2}, {"gradient_checkpointing": False}]
)
def test_a_key_that_would_be_ignored(tmp_path, config):
    with pytest.raises(UserError, match=next(iter(config))):
        build(WorkerSettings("any", "jax", BackendConfig(**config)), tmp_path, Ranks())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tensor_parallel_size": 3}, "tensor_parallel_size 3 does not divide the model's 4 attention heads"),
        ({"num_processes": 2}, "needs 1 devices, but JAX finds 2 in 2 processes"),
    ],
)
def test_a_mesh_that_does_not_fit(config, message):
    with pytest.raises(FailedError, match=message), Worker(tiny_model("qwen3"), "jax", **config):
        pass
