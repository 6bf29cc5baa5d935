"""The contract on mixtures of experts, on the default backend and sampler."""

import pytest

from tests.contract import experts, parity, sampler, trainer
from tests.support.models import MIXTURES, tiny_model
from tests.support.worker import Worker

pytestmark = pytest.mark.slow
SPLITS = {"qwen3-moe-mixed": dict(max_tokens_per_micro_batch=24, gradient_checkpointing=True)}
ORDINARY = "qwen3.5-moe"
"""The ordinary set has gpt-oss among the quantised models, and qwen3-moe among the layouts."""


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.long] * (name != ORDINARY)) for name in MIXTURES]
)
def worker(request):
    with Worker(tiny_model(request.param), **SPLITS.get(request.param, {})) as worker:
        yield worker


class TestLora(parity.LoraParity, parity.SamplerParity, experts.ExpertsParity, experts.ReplayContract):
    test_a_shared_pass = trainer.TrainerContract.test_tenants_ranks_losses_and_widths_share_a_pass
    test_isolation = trainer.TrainerContract.test_a_nan_tenant_harms_neither_its_neighbours_nor_its_successor


@pytest.mark.long
class TestFullWeights(parity.FullWeightsParity, parity.FullWeightsSamplerParity, trainer.FullWeightsContract):
    pass


@pytest.mark.long
class TestValueHead(parity.ValueHeadParity, trainer.ValueHeadContract):
    pass


@pytest.mark.long
class TestWholeContract(trainer.TrainerContract, sampler.SamplerContract):
    pass
