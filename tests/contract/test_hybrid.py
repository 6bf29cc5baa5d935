"""The contract on models with delta nets, on the default backend and sampler."""

import pytest

from tests.contract import hybrid, parity, sampler, trainer
from tests.support.models import tiny_model
from tests.support.worker import Worker
from tinsmith.backends.base import Ranks
from tinsmith.errors import UserError
from tinsmith.protocol.settings import RemoteSamplerSettings, WorkerSettings
from tinsmith.worker.remote_sampler import build_with_remote_sampler

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def worker():
    with Worker(tiny_model("qwen3.5")) as worker:
        yield worker


class TestTrainer(parity.LoraParity, hybrid.HybridParity, trainer.TrainerContract):
    pass


class TestValueHead(parity.ValueHeadParity):
    pass


class TestFullWeights(parity.FullWeightsParity, parity.FullWeightsSamplerParity):
    pass


class TestSampler(parity.SamplerParity, sampler.SamplerContract):
    pass


@pytest.mark.long
class TestUntiedAndSplit(parity.LoraParity, parity.SamplerParity):
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        splits = dict(max_tokens_per_micro_batch=24, gradient_checkpointing=True, sample_max_num_sequences=2)
        with Worker(tiny_model("qwen3.5-text"), **splits) as worker:
            yield worker


def test_vllm_is_refused_by_name():
    settings = WorkerSettings("model", remote_sampler=RemoteSamplerSettings())
    with pytest.raises(UserError, match="vLLM cannot yet sample for a qwen3_5 model"):
        build_with_remote_sampler(None, settings, tiny_model("qwen3.5"), Ranks())
