"""The contract on the default backend and sampler, on one device."""

import dataclasses

import pytest

from tests.contract import parity, prefixes, sampler, trainer
from tests.support.models import VARIANTS, tiny_model
from tests.support.worker import FailedError, Worker

SPLITS = {
    "qwen2": dict(max_tokens_per_micro_batch=24, gradient_checkpointing=True, sample_max_num_sequences=2),
    "llama": dict(train_micro_batch_size=2, max_lora_adapters=1, offload=True),
}
"""Ways to split a batch, which must not change the numbers."""


@pytest.fixture(scope="module")
def worker():
    with Worker(tiny_model("qwen3")) as worker:
        yield worker


class TestTrainer(parity.LoraParity, trainer.TrainerContract, prefixes.SharedPrefixes):
    pass


class TestUnevenLora(parity.UnevenLoraParity):
    def test_its_checkpoint_fits_no_model_with_other_scales(self, create):
        *others, last = self.spec.modules
        rescaled = dataclasses.replace(self.spec, modules=(*others, last._replace(alpha=1.0)))
        with pytest.raises(FailedError, match="ranks or alphas"):
            create(rescaled, new=True).load(create(self.spec).save("weights"), "weights")


class TestValueHead(parity.ValueHeadParity, trainer.ValueHeadContract):
    pass


class TestSampler(parity.SamplerParity, sampler.SamplerContract):
    pass


@pytest.mark.slow
class TestFamilies(parity.LoraParity, parity.SamplerParity):
    @pytest.fixture(scope="class", params=[variant for variant in VARIANTS if variant != "qwen3"])
    @classmethod
    def worker(cls, request):
        with Worker(tiny_model(request.param), **SPLITS.get(request.param, {})) as worker:
            yield worker

    test_a_shared_pass = trainer.TrainerContract.test_tenants_ranks_losses_and_widths_share_a_pass


@pytest.mark.slow
class TestRewardModel(parity.ValueHeadParity, trainer.RewardModelContract):
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        with Worker(tiny_model("llama", classifier=True)) as worker:
            yield worker
