"""The whole contract, on one rank, and the numbers of every other variant of a model."""

import pytest

from tests.contract import parity, sampler, trainer
from tests.support.models import VARIANTS, tiny_model
from tests.support.worker import Worker

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def worker():
    with Worker(tiny_model("qwen3"), "megatron") as worker:
        yield worker


class TestTrainer(parity.LoraParity, trainer.TrainerContract):
    pass


class TestFullWeights(parity.FullWeightsParity, trainer.FullWeightsContract):
    pass


class TestValueHead(parity.ValueHeadParity, trainer.ValueHeadContract):
    pass


class TestSampler(parity.SamplerParity, sampler.SamplerContract):
    pass


class TestFamilies(parity.LoraParity, parity.SamplerParity):
    @pytest.fixture(scope="class", params=[variant for variant in VARIANTS if variant != "qwen3"])
    @classmethod
    def worker(cls, request):
        with Worker(tiny_model(request.param), "megatron") as worker:
            yield worker
