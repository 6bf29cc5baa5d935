"""Sampling from models with sliding windows, far beyond the window and across pages, against transformers."""

import numpy as np
import pytest
import torch

from tests.contract.tools import LORA, check_logprobs, frozen_reference, make_job, trained_weights
from tests.support.models import tiny_model
from tests.support.sampling import finish, make_sampler
from tinsmith.families import read_description
from tinsmith.models.loading import load_decoder
from tinsmith.protocol.sampling import PromptScoring
from tinsmith.protocol.settings import BackendConfig
from tinsmith.samplers.builtin.build import build_sampler


@pytest.fixture(scope="module", params=["mistral", "qwen2-windows"])
def folder(request):
    return tiny_model(request.param)


def load(folder):
    return load_decoder(folder, read_description(folder), torch.device("cpu"), torch.float32)


def sampler_for(folder, **limits):
    sampler, _ = make_sampler(load(folder), **limits)
    sampler.publish("lora", LORA, trained_weights(folder, LORA).items())
    return sampler


def check(folder, jobs, results):
    for job, result in zip(jobs, results, strict=True):
        check_logprobs(frozen_reference(folder, LORA if job.snapshot else None), job, result)


def test_forked_replies_and_the_scores_of_a_prompt_in_chunks(folder):
    jobs = [make_job("lora", 50, 30, num_samples=3), make_job(None, 43, 20, scoring=PromptScoring())]
    results = finish(sampler_for(folder, prefill_tokens=7), jobs)
    check(folder, jobs, results)
    prompt = jobs[1].prompt
    expected = frozen_reference(folder, None).logprobs(prompt)[np.arange(42), prompt[1:]]
    np.testing.assert_allclose(results[1].prompt.logprobs, expected, atol=1e-4, rtol=0)


def test_preemption_and_sleep(folder):
    sampler = sampler_for(folder, pages=14, overlap=True, prefill_tokens=9)
    jobs = [make_job("lora", 6, 45, num_samples=4), make_job(None, 21, 30)]
    preempted_for_room = []

    def sleep_once(step):
        if step == 35:
            preempted_for_room.append(sampler.gauges()["sequences_preempted"])
            sampler.sleep()

    check(folder, jobs, finish(sampler, jobs, between=sleep_once))
    assert preempted_for_room[0] > 0


def test_a_second_turn_is_cached(folder):
    sampler = sampler_for(folder, overlap=True)
    first = make_job("lora", 21, 41)
    [result] = finish(sampler, [first])
    second = make_job("lora", [*first.prompt, *result.completions[0].tokens, 7, 8, 9], 20, num_samples=2)
    [result] = finish(sampler, [second])
    assert result.cached_tokens == 21 + 41 - 1
    check(folder, [second], [result])


def test_a_long_reply_holds_bounded_memory_only_if_every_layer_has_a_window(folder):
    sampler = build_sampler(load(folder), folder, BackendConfig(), 2**21)
    jobs = [make_job(None, 20, 100)]
    used = []
    results = finish(sampler, jobs, between=lambda _: used.append(sampler.gauges()["kv_cache_used_fraction"]))
    check(folder, jobs, results)
    all_windowed = read_description(folder).family == "mistral"
    assert round(max(used) * sampler.limits.pages) == (2 if all_windowed else 8)
