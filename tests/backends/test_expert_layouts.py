"""Mixtures of experts in the layouts of the fsdp backend."""

import pytest

from tests.contract import experts, parity, prefixes, trainer
from tests.support.models import tiny_model
from tests.support.worker import Worker

pytestmark = pytest.mark.slow
EP2 = dict(expert_parallel_size=2)
TP2 = dict(tensor_parallel_size=2)
LAYOUTS = {
    "qwen3-moe-ep2": ("qwen3-moe", dict(EP2, max_tokens_per_micro_batch=40, max_lora_adapters=1)),
    "qwen3.5-moe-ep2": ("qwen3.5-moe", dict(EP2, gradient_checkpointing=True, sampler_tensor_parallel_size=2)),
    "gpt-oss-ep2": ("gpt-oss", EP2),
    "gpt-oss-ep2-tp2": ("gpt-oss", dict(EP2, **TP2, sampler_tensor_parallel_size=2)),
    "qwen3.5-moe-text-tp2": ("qwen3.5-moe-text", dict(TP2, sampler_tensor_parallel_size=2)),
    "qwen3-moe-mixed-fsdp2-ep2": ("qwen3-moe-mixed", dict(EP2, fully_sharded_data_parallel_size=2)),
    "qwen3-moe-dp2-ep2": ("qwen3-moe", dict(EP2, data_parallel_size=2)),
}
ORDINARY = "qwen3-moe-ep2"


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.long] * (name != ORDINARY)) for name in LAYOUTS]
)
def worker(request):
    variant, config = LAYOUTS[request.param]
    with Worker(tiny_model(variant), **config) as worker:
        yield worker


class TestLora(parity.LoraParity, parity.SamplerParity, experts.ExpertsParity):
    test_a_shared_pass = trainer.TrainerContract.test_tenants_ranks_losses_and_widths_share_a_pass
    test_isolation = trainer.TrainerContract.test_a_nan_tenant_harms_neither_its_neighbours_nor_its_successor


@pytest.mark.long
class TestSharedPrefixes(prefixes.SharedPrefixes):
    pass


@pytest.mark.long
class TestFullWeights(parity.FullWeightsParity, parity.FullWeightsSamplerParity):
    pass


@pytest.mark.long
class TestValueHead(parity.ValueHeadParity):
    pass


@pytest.mark.long
class TestReplay(experts.ReplayContract):
    pass
