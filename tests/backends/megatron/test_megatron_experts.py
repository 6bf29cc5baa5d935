"""Mixtures of experts in each layout, against transformers, PEFT and torch."""

import pytest

from tests.contract import experts, parity, prefixes, trainer
from tests.contract.tools import (
    FULL,
    LORA,
    STEPS,
    Tenant,
    assert_scores_close,
    assert_tensors_close,
    expected_steps,
    trained_weights,
)
from tests.support.models import tiny_model
from tests.support.worker import Worker

pytestmark = pytest.mark.slow
EP2 = dict(expert_parallel_size=2)
TP2 = dict(tensor_parallel_size=2)
PP2 = dict(pipeline_parallel_size=2)
CP2 = dict(context_parallel_size=2)


def overriding(**fields):
    return {"override_transformer_config": fields}


ALL_GATHER = overriding(moe_token_dispatcher_type="allgather")
LAYOUTS = {
    "qwen3-moe-one": ("qwen3-moe", {}),
    "qwen3.5-moe-one": ("qwen3.5-moe", {}),
    "gpt-oss-one": ("gpt-oss", {}),
    "qwen3-moe-ep2": ("qwen3-moe", dict(EP2, max_lora_adapters=1, offload=True)),
    "qwen3.5-moe-ep2": ("qwen3.5-moe", dict(EP2, gradient_checkpointing=True, sampler_tensor_parallel_size=2)),
    "gpt-oss-ep2": ("gpt-oss", dict(EP2, max_tokens_per_micro_batch=40)),
    "qwen3-moe-ep2-tp2-pp2": ("qwen3-moe", EP2 | TP2 | PP2),
    "qwen3.5-moe-ep2-tp2-pp2": ("qwen3.5-moe", EP2 | TP2 | PP2),
    "gpt-oss-ep2-tp2-pp2": ("gpt-oss", EP2 | TP2 | PP2),
    "mixed-ep2-pp2-vpp2": ("qwen3-moe-mixed", dict(EP2 | PP2, virtual_pipeline_parallel_size=2)),
    "mixed-ep2-dp2": ("qwen3-moe-mixed", dict(EP2, data_parallel_size=2)),
    "gpt-oss-ep2-cp2": ("gpt-oss", EP2 | CP2),
    "qwen3.5-moe-text-tp2-whole-sequences": ("qwen3.5-moe-text", TP2 | overriding(sequence_parallel=False)),
    "gpt-oss-ep2-tp2-allgather": ("gpt-oss", EP2 | TP2 | ALL_GATHER),
}
ORDINARY = "gpt-oss-ep2"


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.long] * (name != ORDINARY)) for name in LAYOUTS]
)
def worker(request):
    variant, config = LAYOUTS[request.param]
    with Worker(tiny_model(variant), "megatron", **config) as worker:
        yield worker


class TestLora(parity.LoraParity, experts.ExpertsParity):
    test_a_shared_pass = trainer.TrainerContract.test_tenants_ranks_losses_and_widths_share_a_pass
    test_a_nan_tenant = trainer.TrainerContract.test_a_nan_tenant_harms_neither_its_neighbours_nor_its_successor


@pytest.mark.long
class TestSamplingAndSharing(parity.SamplerParity, experts.ReplayContract, prefixes.SharedPrefixes):
    pass


@pytest.mark.long
class TestWholeContract(trainer.TrainerContract):
    pass


@pytest.mark.long
class TestFullWeights(parity.FullWeightsParity, parity.FullWeightsSamplerParity, trainer.FullWeightsContract):
    pass


@pytest.mark.long
class TestValueHead(parity.ValueHeadParity, trainer.ValueHeadContract):
    pass


@pytest.mark.long
def test_a_run_moves_between_the_backends_in_mid_batch():
    """Each step's gradient is begun on one backend, and finished and applied on the other."""
    folder = tiny_model("gpt-oss")
    parts = (*trainer.STATE, "gradients")
    with Worker(folder, "megatron", **EP2, **PP2) as megatron, Worker(folder, "fsdp", **TP2) as fsdp:
        for spec in (LORA, FULL):
            start = trained_weights(folder, spec)
            here, there = Tenant(megatron, spec), Tenant(fsdp, spec)
            here.load(megatron.checkpoint(spec, start), "weights")
            for adam, expected in zip(STEPS, expected_steps(folder, spec), strict=True):
                examples = expected.examples
                here.run(examples.datums(0, 3))
                there.load(here.save(*parts), *parts)
                scores = there.run(examples.datums(3, len(examples.lengths)))
                assert_scores_close(scores, expected.scores[examples.offsets[3] :])
                there.step(adam)
                assert_tensors_close(there.read(), expected.after["weights"], since=start)
                here, there = there, here
