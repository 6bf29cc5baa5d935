"""Full fine-tuning on one device, and how it shares the memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from tinker import types

from tests.contract import parity, trainer
from tests.contract.tools import (
    FULL,
    LORA,
    assert_scores_close,
    assert_tensors_close,
    expected_pass,
    frozen_reference,
    make_job,
    trained_weights,
)
from tests.support.models import tiny_model
from tests.support.tenants import backend_for
from tests.support.worker import Worker
from tinsmith.backends import fsdp
from tinsmith.devices import device
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.kernels import rotated_attention
from tinsmith.protocol.commands import Call, Create, Done, Failed, Run
from tinsmith.protocol.training import Segment
from tinsmith.weights.checkpoint import write_checkpoint
from tinsmith.worker.executor import Executor

FULL_MODEL_BYTES = 8_100_000
"""What the tiny Qwen3 claims in float32, roughly."""


@pytest.fixture(scope="module")
def worker():
    with Worker(tiny_model("qwen3")) as worker:
        yield worker


class TestFullWeights(parity.FullWeightsParity, parity.FullWeightsSamplerParity, trainer.FullWeightsContract):
    pass


class TestFullValue(parity.FullValueParity):
    pass


@pytest.mark.slow
def test_the_sdk_trains_all_the_weights_and_samples_them(service, server):
    tokens = list(range(5, 15))
    inputs = {"target_tokens": np.array(tokens[1:]), "weights": np.ones(9, np.float32)}
    data = [types.Datum(types.ModelInput.from_ints(tokens[:-1]), inputs)]
    client = service.create_lora_training_client(server.base_model, rank=0).result()
    before = client.forward_backward(data, "cross_entropy").result().loss_fn_outputs[0]["logprobs"].to_numpy()
    client.optim_step(types.AdamParams(learning_rate=1e-3)).result()
    after = client.forward(data, "cross_entropy").result().loss_fn_outputs[0]["logprobs"].to_numpy()
    assert after.sum() > before.sum() + 1
    sampler = client.save_weights_and_get_sampling_client().result()
    sampled = sampler.compute_logprobs(types.ModelInput.from_ints(tokens))
    assert_scores_close(np.float32(sampled.result()[1:]), after)


@pytest.fixture
def folder():
    return tiny_model("qwen3")


def with_room_for(monkeypatch, folder, full_models):
    plan_memory = fsdp.plan_memory

    def small_plan(*arguments, **options):
        plan = plan_memory(*arguments, **options)
        tokens = int(full_models * FULL_MODEL_BYTES / plan.token_bytes)
        return replace(plan, activation_tokens=tokens, adapter_bytes=0)

    monkeypatch.setattr(fsdp, "plan_memory", small_plan)
    return backend_for(folder)


def add_full_model(backend, folder):
    backend.trainer.create("full", FULL)
    backend.trainer.write("full", "weights", trained_weights(folder, FULL).items())


def finish(sampler, job_ids):
    results = {}
    while sampler.busy:
        results |= dict(sampler.step())
    return [results[job_id].completions[0].tokens.tolist() for job_id in job_ids]


def test_a_full_model_that_does_not_fit_is_refused_until_another_goes(monkeypatch, folder):
    backend = with_room_for(monkeypatch, folder, 2.5)
    for name in "ab":
        backend.trainer.create(name, FULL)
    with pytest.raises(UserError, match=r"needs [\d.]+ GiB on each device, and [\d.]+ GiB are left .* 2 other"):
        backend.trainer.create("c", FULL)
    backend.trainer.create("adapter", LORA)
    backend.trainer.delete("a")
    backend.trainer.create("c", FULL)


def test_the_only_full_model_that_fits_loads_a_checkpoint(monkeypatch, folder, tmp_path):
    arch, replies, expected = read_description(folder), [], expected_pass(folder, FULL)
    executor = Executor(with_room_for(monkeypatch, folder, 1.5), str(folder), arch, replies.append, lambda: None)
    entries = (("weights", *item) for item in trained_weights(folder, FULL).items())
    write_checkpoint(tmp_path / "saved", str(folder), arch, FULL, 0, entries)
    absent, saved = (Create("a", FULL, tmp_path / name, ("weights",)) for name in ("absent", "saved"))
    run = Run([Segment("a", expected.examples)], False)
    for command in (Create("a", FULL), Create("b", FULL), absent, run, saved, run):
        executor.execute(Call(0, command))
    assert [type(reply) for reply in replies] == [Done, Failed, Failed, Done, Done, Done]
    assert_scores_close(replies[-1].value[0], expected.scores)


@pytest.mark.parametrize(("room", "sleeps"), [(1.2, True), (20, False)])
def test_the_sampler_sleeps_only_while_a_pass_needs_its_memory(monkeypatch, folder, room, sleeps):
    backend, job = with_room_for(monkeypatch, folder, room), make_job(temperature=0.0)
    add_full_model(backend, folder)
    backend.sampler.submit(1, job)
    backend.sampler.step()
    expected = expected_pass(folder, FULL)
    assert_scores_close(backend.trainer.run([Segment("full", expected.examples)], True)[0], expected.scores)
    assert backend.sampler.gauges()["sequences_running"] == (0 if sleeps else 1)
    assert finish(backend.sampler, [1]) == [frozen_reference(folder, None).greedy(job.prompt, job.max_tokens)]


def test_a_backward_pass_that_runs_out_of_memory_counts_once(monkeypatch, folder):
    backend, attention, failures = backend_for(folder), rotated_attention.packed_attention, []
    add_full_model(backend, folder)

    def fail(grad):
        if len(grad) > 60:
            failures.append(len(grad))
            raise torch.OutOfMemoryError

    def failing(*arguments):
        output = attention(*arguments)
        output.register_hook(fail)
        return output

    monkeypatch.setattr(rotated_attention, "packed_attention", failing)
    expected = expected_pass(folder, FULL)
    backend.trainer.run([Segment("full", expected.examples)], True)
    assert failures
    assert_tensors_close(dict(backend.trainer.read("full", "gradients")), expected.gradients)


def test_full_snapshots_take_turns_and_reuse_dropped_memory_but_not_its_cache(monkeypatch, folder):
    backend, job = backend_for(folder), make_job(prompt=40, temperature=0.0)
    sampler, base = backend.sampler, frozen_reference(folder, None)
    sampler.publish("old", FULL, base.read().items())
    sampler.publish("adapter", LORA, trained_weights(folder, LORA).items())
    sampler.submit(0, replace(job, snapshot="old"))
    finish(sampler, [0])
    sampler.publish("kept", FULL, base.read().items())

    monkeypatch.setattr(device, "free_bytes", lambda _: 1000)
    with pytest.raises(UserError, match=r"snapshot number 3 .* GiB on each device, where .* GiB are free"):
        sampler.publish("new", FULL, trained_weights(folder, FULL).items())
    sampler.drop("old")
    sampler.publish("new", FULL, trained_weights(folder, FULL).items())
    specs = {"new": FULL, "kept": None, "adapter": LORA}
    for job_id, snapshot in enumerate(specs):
        sampler.submit(job_id, replace(job, snapshot=snapshot))
    expected = [frozen_reference(folder, spec).greedy(job.prompt, job.max_tokens) for spec in specs.values()]
    assert finish(sampler, range(3)) == expected


def test_a_base_model_that_does_not_fit_is_refused(monkeypatch, folder):
    monkeypatch.setattr(device, "free_bytes", lambda _: 1000)
    with pytest.raises(UserError, match=r"base model would take [\d.]+ GiB .* raise tensor_parallel_size"):
        backend_for(folder)
