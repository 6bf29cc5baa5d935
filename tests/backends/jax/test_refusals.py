"""What the backend cannot do is refused at the start, by name and with the numbers."""

from dataclasses import replace

import pytest

from tests.backends.jax.tools import make_layout
from tests.support.models import tiny_model
from tests.support.worker import FailedError, Worker
from tinsmith.backends.base import Ranks
from tinsmith.backends.jax import build, kv_cache
from tinsmith.backends.jax.devices import choose_layout
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.blocks import MlpConfig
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "message"), [("qwen3", "a qwen3 model has no experts"), ("gpt-oss", "divide the model's 8 experts")]
)
def test_an_expert_parallel_size_that_does_not_fit(variant, message):
    settings = WorkerSettings("any", "jax", BackendConfig(expert_parallel_size=3))
    with pytest.raises(UserError, match=f"expert_parallel_size is 3, .*{message}"):
        choose_layout(settings, read_description(tiny_model(variant)))


@pytest.mark.slow
def test_a_block_that_the_backend_lacks():
    class StrangeConfig(MlpConfig):
        pass

    arch = read_description(tiny_model("qwen3"))
    arch = arch.with_layers([replace(layer, mlp=StrangeConfig(64, 96)) for layer in arch.layers])
    with pytest.raises(UserError, match="jax backend cannot run qwen3 models: it has no Strange block"):
        choose_layout(WorkerSettings("any", "jax"), arch)


@pytest.mark.slow
def test_layers_that_cannot_share_the_kv_cache():
    layout = make_layout(tiny_model("qwen3"))
    first = layout.arch.layers[0]
    arch = layout.arch.with_layers([first, replace(first, mixer=replace(first.mixer, num_kv_heads=4))])
    with pytest.raises(UserError, match="key-value heads of the same number and size"):
        kv_cache.page_bytes(replace(layout, arch=arch))
