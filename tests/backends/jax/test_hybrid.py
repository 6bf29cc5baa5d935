"""The contract on models with delta nets."""

import pytest

from tests.contract import hybrid, parity, sampler, trainer
from tests.support.models import tiny_model
from tests.support.worker import Worker

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def worker():
    with Worker(
        tiny_model("qwen3.5-text"), "jax", sample_max_num_sequences=8, max_tokens_per_micro_batch=256
    ) as worker:
        yield worker


class TestParity(parity.LoraParity, hybrid.HybridParity):
    pass


@pytest.mark.long
class TestWholeContract(parity.SamplerParity, trainer.TrainerContract):
    pass


@pytest.mark.long
class TestSampler(sampler.SamplerContract):
    pass


@pytest.mark.long
class TestValueHead(parity.ValueHeadParity):
    pass


@pytest.mark.long
class TestFullWeights(parity.FullWeightsParity, parity.FullWeightsSamplerParity):
    pass


@pytest.mark.long
class TestTiedOnAMesh(parity.LoraParity, hybrid.HybridParity):
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        layout = dict(tensor_parallel_size=2, fully_sharded_data_parallel_size=2, sample_max_num_sequences=8)
        with Worker(tiny_model("qwen3.5"), "jax", **layout) as worker:
            yield worker
