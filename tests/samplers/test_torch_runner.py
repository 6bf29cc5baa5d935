"""The scheduler on the real decoder, against one causal pass over each whole sequence."""

import dataclasses

import numpy as np
import pytest
import torch

from tests.support.models import VOCAB, tiny_model
from tests.support.sampling import assert_matches_one_pass, finish, make_sampler, mixed_jobs, random_adapter
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.models.adapter import Adapter
from tinsmith.models.loading import load_decoder
from tinsmith.protocol.sampling import PromptScoring, SampleJob
from tinsmith.protocol.settings import BackendConfig
from tinsmith.samplers.builtin import scoring, torch_runner
from tinsmith.samplers.builtin.build import build_sampler
from tinsmith.weights.parameters import ModelSpec

PROMPT = np.arange(5, 45, dtype=np.int32)


def load(folder):
    return load_decoder(folder, read_description(folder), torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def decoder():
    return load(tiny_model("qwen3"))


@pytest.mark.parametrize(
    "limits",
    [{}, dict(pages=14, prefill_tokens=7), dict(max_sequences=2, snapshots=1), dict(pages=16, overlap=True)],
    ids=["roomy", "preempting", "few slots", "overlapped"],
)
def test_a_mixed_batch_matches_one_pass(decoder, limits):
    sampler, adapters = make_sampler(decoder, **limits)
    jobs = mixed_jobs()
    for job, result in zip(jobs, finish(sampler, jobs), strict=True):
        assert_matches_one_pass(decoder, adapters.get(job.snapshot), job, result)
    assert (sampler.gauges()["sequences_preempted"] > 0) == ("pages" in limits)


@pytest.mark.parametrize("bound", [dict(snapshots=1), dict(adapter_bytes=1)], ids=["count", "bytes"])
def test_idle_adapters_wait_in_host_memory_and_come_back(decoder, bound):
    sampler, adapters = make_sampler(decoder, **bound)
    published = list(sampler._runner._adapters.values())
    for index, name in enumerate(adapters):
        job = SampleJob(name, PROMPT, 3, 0)
        assert_matches_one_pass(decoder, adapters[name], job, finish(sampler, [job])[0])
        assert [adapter for adapter in published if not adapter.offloaded_bytes] == [published[index]]


def test_sleep_and_other_jobs_change_no_token(decoder):
    jobs = mixed_jobs()
    alone = [finish(make_sampler(decoder)[0], [job])[0] for job in jobs]
    sampler, _ = make_sampler(decoder, overlap=True, prefill_tokens=16)
    together = finish(sampler, jobs, between=lambda step: sampler.sleep() if step in (1, 6, 9) else None)
    for one, other in zip(alone, together, strict=True):
        assert [c.tokens.tolist() for c in one.completions] == [c.tokens.tolist() for c in other.completions]


def test_a_sleeping_cache_gets_its_memory_back_before_a_snapshot_takes_any(decoder, monkeypatch):
    sampler, _ = make_sampler(decoder)
    sampler.sleep()
    assert sampler._runner._unallocated_bytes()
    unallocated = []

    def new_adapter(*arguments):
        unallocated.append(sampler._runner._unallocated_bytes())
        return Adapter(*arguments)

    monkeypatch.setattr(torch_runner, "Adapter", new_adapter)
    sampler.publish("new", *random_adapter(decoder.arch, 2))
    assert unallocated == [0]


def test_every_prompt_score_is_right_in_chunks_and_after_a_cache_hit(decoder, monkeypatch):
    monkeypatch.setattr(scoring, "CHUNK_LOGITS", 3 * VOCAB)
    sampler, adapters = make_sampler(decoder, prefill_tokens=7)
    for first, cached in [(1, 0), (1, 0), (16, 12), (17, 16), (39, 36), (40, 39)]:
        targets = np.random.default_rng(first).integers(-1, 3, (len(PROMPT) - first, 2), np.int32)
        job = SampleJob("a", PROMPT, 1, 0, temperature=0.7, scoring=PromptScoring(first, 3, targets, 4))
        [result] = finish(sampler, [job])
        assert result.cached_tokens == cached
        assert_matches_one_pass(decoder, adapters["a"], job, result)
        assert first > 1 or len({tuple(column) for column in result.prompt.alternatives.ids.T}) == 4


@pytest.mark.parametrize("overlap", [False, True])
def test_a_nan_snapshot_harms_nobody_beside_or_after_it(decoder, overlap):
    sampler, adapters = make_sampler(decoder, pages=24, overlap=overlap)
    spec, tensors = random_adapter(decoder.arch, rank=2)
    sampler.publish("nan", spec, [(name, tensor * np.nan) for name, tensor in tensors])
    bad = SampleJob("nan", np.arange(88, dtype=np.int32), 4, 0, 2, top_p=0.5, top_k=5, top_k_logprobs=2)
    jobs = [
        bad,
        dataclasses.replace(bad, prompt=PROMPT[:3]),
        *mixed_jobs(),
        dataclasses.replace(bad, scoring=PromptScoring()),
    ]
    for job, result in zip(jobs, finish(sampler, jobs), strict=True):
        if job.snapshot == "nan":
            assert isinstance(result, UserError) and "not finite" in str(result)
        else:
            assert_matches_one_pass(decoder, adapters.get(job.snapshot), job, result)


def test_the_cache_size_sets_the_longest_job(decoder):
    page_bytes = 2 * 4 * 2 * 16 * 32 * 4
    sampler = build_sampler(decoder, tiny_model("qwen3"), BackendConfig(), 5 * page_bytes)
    [result] = finish(sampler, [SampleJob(None, PROMPT, 8, 0, num_samples=3)])
    assert [len(completion.tokens) for completion in result.completions] == [8, 8, 8]
    with pytest.raises(UserError, match="40 tokens plus max_tokens 9 exceeds the 48"):
        sampler.submit(0, SampleJob(None, PROMPT, 9, 0))


def test_an_adapter_wider_than_the_decoding_buffers_is_refused(decoder):
    with pytest.raises(UserError, match="rank 65 is above this server's max_lora_rank of 64"):
        make_sampler(decoder)[0].publish("wide", ModelSpec(65), [])
