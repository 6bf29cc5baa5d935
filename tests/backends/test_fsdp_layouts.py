"""The contract on the fsdp backend's layouts. Tiny models have 2 key-value heads and a vocabulary of 509.

The Qwens tie their embeddings and the Llamas do not; `llama-linear` has every bias, and `qwen3` has head norms.
"""

import pytest

from tests.contract import parity, prefixes, sampler, trainer
from tests.contract.tools import (
    FULL,
    FULL_VALUE,
    LENGTHS,
    LORA,
    STEPS,
    Contract,
    Tenant,
    assert_tensors_close,
    expected_pass,
    expected_steps,
    trained_weights,
)
from tests.support.models import tiny_model
from tests.support.worker import Worker

KEYS = dict(
    dp="data_parallel_size",
    fsdp="fully_sharded_data_parallel_size",
    tp="tensor_parallel_size",
    sampler="sampler_tensor_parallel_size",
)
SLOW, LONG = pytest.mark.slow, pytest.mark.long


def start(variant, classifier=False, **config):
    return Worker(tiny_model(variant, classifier=classifier), **{KEYS.get(key, key): config[key] for key in config})


def layout(mark, variant, **config):
    name = "-".join([variant, *(f"{key}{config[key]}" for key in KEYS if key in config)])
    return pytest.param((variant, config), id=name, marks=mark)


def on(*layouts, scope="class"):
    """A `worker` fixture for each of the layouts."""

    def worker(request):
        variant, config = request.param
        with start(variant, **config) as worker:
            yield worker

    return pytest.fixture(scope=scope, params=layouts)(staticmethod(worker) if scope == "class" else worker)


worker = on(
    layout(SLOW, "qwen3", tp=2),
    layout(SLOW, "llama-linear", fsdp=2, sampler=2, max_tokens_per_micro_batch=40, offload=True),
    layout(LONG, "llama", tp=2, sampler=2, gradient_checkpointing=True),
    layout(LONG, "qwen2", dp=2, sampler=2, max_lora_adapters=1),
    layout(LONG, "qwen3", fsdp=2, tp=2, sampler=4, gradient_checkpointing=True, train_micro_batch_size=2),
    layout(LONG, "llama-linear", tp=4, sampler=2),
    layout(LONG, "qwen2-windows", dp=2, fsdp=2),
    layout(LONG, "llama-linear", dp=2, tp=2),
    layout(LONG, "qwen3", fsdp=3),
    layout(LONG, "mistral", tp=2, sampler=2),
    scope="module",
)


class TestLora(parity.LoraParity, parity.SamplerParity):
    test_a_shared_pass = trainer.TrainerContract.test_tenants_ranks_losses_and_widths_share_a_pass
    test_many_jobs = sampler.SamplerContract.test_adapters_share_a_batch_and_a_prompt_but_not_its_cache


class TestSharedPrefixes(prefixes.SharedPrefixes):
    pass


class TestFullWeights(parity.FullWeightsParity, parity.FullWeightsSamplerParity):
    test_a_shared_pass = trainer.FullWeightsContract.test_full_models_and_an_adapter_share_a_pass


class TestUnevenLora(parity.UnevenLoraParity):
    pass


class TestValueHead(parity.ValueHeadParity):
    pass


class TestFullValue(parity.FullValueParity):
    pass


class TestIdleness(Contract):
    def test_one_datum_leaves_ranks_without_work_and_a_pause_offloads_if_asked(self, worker, folder, create):
        work = [(create(spec), expected_pass(folder, spec, lengths=(13,))) for spec in (FULL, LORA)]
        for tenant, expected in work:
            tenant.run(expected.examples)
        worker.gauges = None
        offloads = worker.settings.config.offload
        worker.wait_until(lambda: worker.gauges and bool(worker.gauges["offloaded_bytes"]) == offloads)
        for tenant, expected in work:
            tenant.run(expected.examples)
            assert_tensors_close(tenant.read("gradients"), {name: 2 * g for name, g in expected.gradients.items()})


class TestWholeContract(
    parity.LoraParity,
    trainer.TrainerContract,
    trainer.FullWeightsContract,
    trainer.ValueHeadContract,
    sampler.SamplerContract,
):
    worker = on(layout(LONG, "llama", fsdp=2, tp=2, sampler=2))


class TestRewardModel(parity.FullValueParity, trainer.RewardModelContract):
    worker = on(layout(LONG, "llama", classifier=True, fsdp=2, tp=2))


@LONG
def test_a_run_moves_between_layouts_in_mid_batch_as_if_unbroken():
    folder, parts = tiny_model("qwen3"), (*trainer.STATE, "gradients")
    with start("qwen3", fsdp=2) as first, start("qwen3", tp=2) as second, start("qwen3") as third:
        for spec in (LORA, FULL, FULL_VALUE):
            tenants, outcomes = [Tenant(each, spec) for each in (first, second, third)], expected_steps(folder, spec)
            tenant = tenants[0]
            tenant.load(first.checkpoint(spec, trained_weights(folder, spec)), "weights")
            for successor, adam, expected in zip([*tenants[1:], tenants[0]], STEPS, outcomes, strict=True):
                tenant.run(expected.examples.datums(0, 3))
                successor.load(tenant.save(*parts), *parts)
                tenant = successor
                tenant.run(expected.examples.datums(3, len(LENGTHS)))
                tenant.step(adam)
            assert_tensors_close(tenant.read(), outcomes[-1].after["weights"], since=trained_weights(folder, spec))
