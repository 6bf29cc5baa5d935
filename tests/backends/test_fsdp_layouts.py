"""The contract on each layout of the fsdp backend. Tiny models have 2 key-value heads and a vocabulary of 509."""

import pytest

from tests.contract import parity, trainer
from tests.support.models import tiny_model
from tests.support.worker import Worker

KEYS = dict(
    dp="data_parallel_size",
    fsdp="fully_sharded_data_parallel_size",
    tp="tensor_parallel_size",
    sampler="sampler_tensor_parallel_size",
)


def layout(variant, *marks, model=None, **config):
    name = "-".join([variant, *(f"{key}{config[key]}" for key in KEYS if key in config)])
    config = {KEYS.get(key, key): value for key, value in config.items()}
    return pytest.param((variant, model or {}, config), id=name, marks=marks)


SLOW, LONG = pytest.mark.slow, pytest.mark.long
LAYOUTS = [
    layout("qwen3"),
    layout("llama-linear", SLOW, offload=True, gradient_checkpointing=True, max_tokens_per_micro_batch=24),
    layout("qwen3", SLOW, tp=2),
    layout("llama-linear", SLOW, fsdp=2, sampler=2, max_tokens_per_micro_batch=40, offload=True),
    layout("llama", LONG, tp=2, sampler=2, gradient_checkpointing=True),
    layout("qwen2", LONG, dp=2, sampler=2, max_lora_adapters=1),
    layout("qwen3", LONG, fsdp=2, tp=2, sampler=4, gradient_checkpointing=True, train_micro_batch_size=2),
    layout("llama-linear", LONG, fsdp=2, tp=2),
    layout("qwen2", LONG, dp=2, fsdp=2, sampler=2),
    layout("qwen3", LONG, tp=4, sampler=2),
    layout("llama", LONG, fsdp=3),
]


@pytest.fixture(scope="module", params=LAYOUTS)
def worker(request):
    variant, model, config = request.param
    with Worker(tiny_model(variant, **model), **config) as worker:
        yield worker


class TestFullWeights(parity.FullWeightsParity, trainer.FullWeightsContract):
    pass


class TestFullValue(parity.FullValueParity):
    pass


class TestFullWeightsSampler(parity.FullWeightsSamplerParity):
    pass


class TestLora(parity.LoraParity, parity.SamplerParity):
    test_a_shared_pass = trainer.TrainerContract.test_tenants_ranks_losses_and_widths_share_a_pass


class TestValueHead(parity.ValueHeadParity):
    pass
