"""`--exact` on a whole backend: in bfloat16 on a GPU, and in float32 in Triton's interpreter."""

import dataclasses

import numpy as np
import pytest
import torch

from tests.contract.experts import as_datums
from tests.support.models import tiny_model
from tests.support.sampling import finish
from tests.support.tenants import add_tenant
from tinsmith import kernels
from tinsmith.backends.base import Ranks
from tinsmith.backends.fsdp import build, exactness
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.kernels import exact, softmax
from tinsmith.launch import LocalServer
from tinsmith.protocol.sampling import PromptScoring, SampleJob, Steering
from tinsmith.protocol.settings import RemoteSamplerSettings, WorkerSettings
from tinsmith.protocol.training import ROUTES, Segment
from tinsmith.weights.parameters import ModelSpec

SMALL = {
    "qwen3": dict(num_hidden_layers=1),
    "gpt-oss": dict(num_hidden_layers=1),
    "qwen3.5-moe-text": dict(
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        num_experts=4,
    ),
}
"""Few layers, for the interpreter's sake."""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def start(request, monkeypatch):
    """Builds an exact backend for a variant. Its trial at start is part of the test."""
    monkeypatch.setattr(kernels, "TRITON_DEVICES", {request.param})
    monkeypatch.setattr(exact, "ENABLED", False)  # So that it is put back.
    if request.param == "cpu":
        monkeypatch.setattr(exactness, "PROMPT_TOKENS", 3)
        monkeypatch.setattr(exactness, "REPLY_TOKENS", 1)
        monkeypatch.setattr(exactness, "SAMPLES", (1,))

    def start(variant):
        folder = tiny_model(variant, **SMALL[variant] if request.param == "cpu" else {})
        return folder, build(WorkerSettings(str(folder), exact=True, device=request.param), folder, Ranks())

    return start


@pytest.mark.long
@pytest.mark.parametrize("variant", SMALL)
def test_logprobs_are_the_trainers_under_any_load(start, variant):
    folder, backend = start(variant)
    trainer, sampler = backend.trainer, backend.sampler
    for rank in (4, 40):
        spec, _, other_work = add_tenant(trainer, folder, rank, [5])
        sampler.publish(str(rank), spec, trainer.weights(str(rank)))
    trainer.create("base", ModelSpec(2))
    prompt = np.arange(10, 44, dtype=np.int32)
    job = SampleJob("4", prompt, 3, seed=1, num_samples=2, scoring=PromptScoring())
    (alone,) = finish(sampler, [job])

    # The prefix cache has the prompt now, until the sleep, which also preempts every sequence.
    steered = SampleJob("4", prompt, 2, seed=2, steering=Steering(presence_penalty=1.0))
    jobs = [
        SampleJob("40", prompt[:5], 3, 3),
        dataclasses.replace(job, scoring=None),
        steered,
        SampleJob(None, prompt[:9], 2, 4),
    ]
    results = finish(sampler, jobs, between=lambda step: sampler.sleep() if step == 1 else None)
    for one, other in zip(alone.completions, results[1].completions, strict=True):
        assert np.array_equal(one.tokens, other.tokens)
        assert np.array_equal(one.logprobs, other.logprobs)

    replies = [*results[1].completions, *results[2].completions]
    group = as_datums([np.append(prompt, reply.tokens) for reply in replies])
    assert ROUTES not in group.inputs  # The trainer's own router must agree.
    (base_reply,) = results[3].completions
    tempered = dataclasses.replace(other_work, examples=dataclasses.replace(other_work.examples, temperature=0.5))
    segments = [tempered, Segment("4", group), Segment("base", as_datums([np.append(prompt[:9], base_reply.tokens)]))]
    for backward in (False, True):
        _, scores, base_scores = trainer.run(segments, backward)
        wanted = np.concatenate([np.append(alone.prompt.logprobs, reply.logprobs) for reply in replies])
        assert np.array_equal(scores[:, 0], wanted)
        assert np.array_equal(base_scores[8:, 0], base_reply.logprobs)
    with pytest.raises(UserError, match="not for a model that trains all its weights"):
        trainer.create("full", ModelSpec(0))


@pytest.mark.long
def test_the_start_is_refused_if_its_trial_differs(start, monkeypatch):
    right = softmax.log_normalizers
    monkeypatch.setattr(softmax, "log_normalizers", lambda logits: right(logits) + 1e-6)  # Only in the trainer.
    with pytest.raises(
        UserError, match=r"--exact cannot keep its promise on .* differed from the trainer's by up to [19]"
    ):
        start("qwen3")


def test_what_cannot_be_exact_is_refused_by_name():
    folder = tiny_model("qwen3")
    with pytest.raises(UserError, match="--exact needs a GPU"):
        build(WorkerSettings(str(folder), exact=True, device="cpu"), folder, Ranks())
    with pytest.raises(UserError, match="--exact needs one GPU, but this layout has 2 ranks"):
        exactness.enable_exact(read_description(folder), torch.device("cuda"), ranks=2)
    with pytest.raises(UserError, match="The jax backend cannot honour --exact"):
        WorkerSettings("model", "jax", exact=True)
    with pytest.raises(UserError, match="--exact needs the built-in sampler"):
        WorkerSettings("model", remote_sampler=RemoteSamplerSettings(), exact=True)
    assert not exact.ENABLED


@pytest.mark.slow
def test_the_flag_reaches_the_worker():
    with (
        pytest.raises(UserError, match="--exact needs a GPU"),
        LocalServer(str(tiny_model("qwen3")), "--exact", "--device", "cpu"),
    ):
        pass
