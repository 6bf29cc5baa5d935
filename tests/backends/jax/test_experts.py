"""The contract on mixtures of experts, on one device and with expert parallelism."""

import pytest

from tests.backends.jax import test_contract
from tests.contract import parity, sampler, trainer
from tests.contract.experts import ExpertsParity
from tests.support.models import tiny_model
from tests.support.worker import Worker
from tinsmith.weights.parameters import ModelSpec

pytestmark = pytest.mark.slow

EP2 = dict(expert_parallel_size=2)
TP2 = dict(tensor_parallel_size=2)
FSDP2 = dict(fully_sharded_data_parallel_size=2)
PLAIN = {
    "gpt-oss": ("gpt-oss", {}),
    "gpt-oss-ep2": ("gpt-oss", EP2),
    "qwen3": ("qwen3-moe", {}),
    "qwen3-ep2": ("qwen3-moe", EP2),
    "qwen3.5": ("qwen3.5-moe", {}),
    "qwen3.5-ep2": ("qwen3.5-moe", EP2),
}
COMBINED = {
    "mixed": ("qwen3-moe-mixed", {}),
    "mixed-ep4": ("qwen3-moe-mixed", dict(expert_parallel_size=4)),
    "gpt-oss-ep2-tp2-fsdp2": ("gpt-oss", EP2 | TP2 | FSDP2),
    "qwen3.5-ep2-tp2": ("qwen3.5-moe-text", EP2 | TP2),
    "qwen3-ep2-two-hosts": ("qwen3-moe", EP2 | dict(num_processes=2, max_lora_adapters=1)),
}
"""In the last, each host has half the experts, and must gather the rest to move an idle adapter off its device."""
UNEVEN_LORA = ModelSpec(
    rank=6,
    seed=4,
    alpha=12.0,
    modules=(
        ("model.layers.0.mlp.experts.down_proj", 2, 32.0),
        ("model.layers.0.mlp.experts.up_proj", 6, 12.0),
        ("model.layers.3.mlp.experts.gate_proj", 3, 2.0),
        ("model.layers.3.mlp.experts.up_proj", 1, 10.0),
        ("model.layers.3.mlp.experts.down_proj", 4, 8.0),
    ),
)


def start(variant, config):
    return Worker(tiny_model(variant), "jax", **config)


class TestOnTwoDevices(parity.LoraParity):
    test_sampling = parity.SamplerParity.test_after_a_step_sampled_logprobs_equal_the_trainers

    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        with start("gpt-oss", EP2) as worker:
            yield worker


@pytest.mark.long
class TestWholeContract:
    @pytest.fixture(scope="module", params=PLAIN)
    @classmethod
    def worker(cls, request):
        with start(*PLAIN[request.param]) as worker:
            yield worker

    class TestTrainer(parity.LoraParity, trainer.TrainerContract, ExpertsParity):
        pass

    class TestFullWeights(parity.FullWeightsParity, parity.FullWeightsSamplerParity, trainer.FullWeightsContract):
        pass

    class TestValueHead(parity.ValueHeadParity, trainer.ValueHeadContract):
        pass

    class TestSampler(parity.SamplerParity, sampler.SamplerContract):
        pass


@pytest.mark.long
class TestCombined:
    @pytest.fixture(scope="module", params=COMBINED)
    @classmethod
    def worker(cls, request):
        with start(*COMBINED[request.param]) as worker:
            yield worker

    class TestAdapters(parity.LoraParity, parity.SamplerParity, ExpertsParity):
        test_a_nan_tenant = trainer.TrainerContract.test_a_nan_tenant_harms_neither_its_neighbours_nor_its_successor

    class TestFullWeights(parity.FullWeightsParity, parity.FullWeightsSamplerParity):
        pass


@pytest.mark.long
class TestFurtherModels:
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        with start("gpt-oss", EP2) as worker:
            yield worker

    class TestUnevenLora(parity.UnevenLoraParity):
        spec = UNEVEN_LORA

    class TestFullValue(parity.FullValueParity):
        pass


@pytest.mark.long
class TestBesideFsdp(test_contract.TestBesideFsdp):
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        with start("gpt-oss", EP2) as worker:
            yield worker

    @pytest.fixture(scope="class")
    @classmethod
    def fsdp(cls):
        with Worker(tiny_model("gpt-oss")) as worker:
            yield worker
