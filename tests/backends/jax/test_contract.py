"""The contract on the JAX backend: whole on one device, and its numbers on each mesh."""

import pytest

from tests.contract import parity, sampler, trainer
from tests.contract.tools import (
    LORA,
    STEPS,
    TOLERANCE,
    VALUE,
    Contract,
    Tenant,
    assert_scores_close,
    assert_tensors_close,
    make_examples,
    trained_weights,
)
from tests.support.models import tiny_model
from tests.support.worker import Worker

pytestmark = pytest.mark.slow

STATE = "weights", "first_moments", "second_moments"
MESHES = {
    "qwen2": dict(tensor_parallel_size=4, max_tokens_per_micro_batch=64, sample_max_num_sequences=2),
    "llama-linear": dict(fully_sharded_data_parallel_size=2, train_micro_batch_size=2, max_lora_adapters=1),
    "llama": dict(fully_sharded_data_parallel_size=2, tensor_parallel_size=2, gradient_checkpointing=True),
    "qwen3": dict(fully_sharded_data_parallel_size=2, tensor_parallel_size=2, num_processes=2),
}
"""Qwen2 has fewer key heads than shards. Each also splits a batch in its own way, which must not change the numbers."""


@pytest.fixture(scope="module")
def worker():
    with Worker(tiny_model("qwen3"), "jax") as worker:
        yield worker


class TestTrainer(parity.LoraParity, trainer.TrainerContract):
    pass


class TestFullWeights(parity.FullWeightsParity, parity.FullWeightsSamplerParity, trainer.FullWeightsContract):
    pass


@pytest.mark.long
class TestUnevenLora(parity.UnevenLoraParity):
    pass


class TestValueHead(parity.ValueHeadParity, trainer.ValueHeadContract):
    pass


class TestSampler(parity.SamplerParity, sampler.SamplerContract):
    pass


class TestBesideFsdp(Contract):
    @pytest.mark.parametrize("spec", [LORA, VALUE], ids=["policy", "critic"])
    def test_three_steps_agree_and_each_continues_the_others_run(self, folder, create, fsdp, spec):
        tenants = create(spec), Tenant(fsdp, spec)
        tenants[1].load(tenants[0].save("weights"), "weights")
        swapped = create(spec, new=True), Tenant(fsdp, spec)
        for number, adam in enumerate(STEPS):
            examples = make_examples(folder, spec, seed=number)
            if number == 1:
                for tenant, other in zip(swapped, reversed(tenants), strict=True):
                    tenant.load(other.save(*STATE), *STATE)
                tenants += swapped
            ours, *others = [(tenant.run(examples), tenant.step(adam), tenant.read()) for tenant in tenants]
            for scores, norm, weights in others:
                assert_scores_close(ours[0], scores)
                assert ours[1] == pytest.approx(norm, rel=TOLERANCE)
                assert_tensors_close(ours[2], weights, since=trained_weights(folder, spec))

    @pytest.fixture(scope="class")
    @classmethod
    def fsdp(cls):
        with Worker(tiny_model("qwen3")) as worker:
            yield worker


class OnEveryMesh:
    @pytest.fixture(scope="class", params=MESHES)
    @classmethod
    def worker(cls, request):
        with Worker(tiny_model(request.param), "jax", **MESHES[request.param]) as worker:
            yield worker


@pytest.mark.long
class TestAdaptersOnMeshes(OnEveryMesh, parity.LoraParity, parity.SamplerParity):
    test_a_shared_pass = trainer.TrainerContract.test_tenants_ranks_losses_and_widths_share_a_pass


@pytest.mark.long
class TestFullWeightsOnMeshes(OnEveryMesh, parity.FullWeightsParity, parity.FullWeightsSamplerParity):
    pass


@pytest.mark.long
class TestFullValueOnMeshes(OnEveryMesh, parity.FullValueParity):
    pass


@pytest.mark.long
class TestWindowsOnAMesh(parity.LoraParity, parity.SamplerParity):
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        mesh = dict(fully_sharded_data_parallel_size=2, tensor_parallel_size=2)
        with Worker(tiny_model("qwen2-windows"), "jax", **mesh) as worker:
            yield worker


@pytest.mark.long
class TestRewardModel(parity.ValueHeadParity, trainer.RewardModelContract):
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        with Worker(tiny_model("llama", classifier=True), "jax") as worker:
            yield worker
