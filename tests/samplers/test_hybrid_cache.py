"""Which prefixes a model with recurrent states can reuse, on the scheduler's toy model."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.samplers.test_scheduler import job, plain, toy
from tests.support.models import tiny_model
from tests.support.sampling import finish
from tinsmith import kernels
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.kernels.delta_net_common import StateCache
from tinsmith.protocol.sampling import SampleJob
from tinsmith.samplers.builtin.sizing import room_for_states, state_bytes

ROOMY = dict(states=64, page_size=4, pages=200, prefill_tokens=1000)


def follow(prompt, *parts, **options):
    return SampleJob(
        None, np.concatenate([prompt, *parts]).astype(np.int32), options.pop("max_tokens", 1), 0, **options
    )


def test_a_prompt_is_computed_once_for_a_group_also_when_it_comes_as_separate_requests():
    sampler, runner = toy(**ROOMY)
    results = finish(sampler, [job("a", 44, seed=seed) for seed in range(6)] + [job("b", 44, num_samples=6)])
    assert [result.cached_tokens for result in results] == [0, 40, 40, 40, 40, 40, 0]
    assert runner.prefilled == 2 * 43 + 5 * 3


@pytest.mark.parametrize("overlap", [False, True])
def test_the_next_turn_goes_on_from_the_end_of_the_reply(overlap):
    sampler, runner = toy(**ROOMY, overlap=overlap)
    [first] = finish(sampler, [job(length=10, max_tokens=13)])
    second = follow(np.arange(10), first.completions[0].tokens, [1, 2, 3])
    [result] = finish(sampler, [second])
    assert (result.cached_tokens, runner.prefilled) == (22, 9 + 3)
    assert plain(result) == plain(finish(toy(**ROOMY)[0], [second])[0])


@pytest.mark.parametrize("length", range(30, 34))
def test_a_turn_whose_template_dropped_the_thinking_goes_on_from_the_prompt(length):
    sampler, _ = toy(**ROOMY)
    finish(sampler, [job(length=length)])
    [result] = finish(sampler, [follow(np.arange(length - 4), [50] * 9)])
    assert result.cached_tokens == (length - 4) // 4 * 4


def test_a_shared_system_prompt_is_computed_twice_however_many_follow_it():
    sampler, _ = toy(**ROOMY)
    results = finish(sampler, [follow(np.arange(20), [50 + number] * 15) for number in range(5)])
    assert [result.cached_tokens for result in results] == [0, 0, 20, 20, 20]


def test_a_preempted_sequence_is_not_computed_again():
    sampler, runner = toy(**ROOMY, max_sequences=4)
    sampler.submit(0, job(max_tokens=30, num_samples=4, session="ada"))
    for _ in range(7):
        sampler.step()
    sampler.submit(1, job(length=1, max_tokens=2, session="bob"))
    while sampler.busy:
        sampler.step()
    assert sampler.gauges()["sequences_preempted"] > 0
    assert runner.prefilled == 8


@settings(max_examples=100)
@given(
    st.lists(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 6), st.integers(1, 5)), max_size=3), max_size=6),
    st.integers(4, 12),
    st.integers(14, 40),
    st.booleans(),
)
def test_conversations_that_branch_get_what_they_get_alone(rounds, states, pages, overlap):
    """Each job goes on from an earlier one's prompt and reply, less some tokens."""
    sampler, _ = toy(states=states, pages=pages, page_size=4, prefill_tokens=9, overlap=overlap)
    texts = [np.arange(6)]
    for requests in rounds:
        jobs = []
        for parent, dropped, max_tokens in requests:
            text = texts[parent % len(texts)]
            kept = text[: max(1, len(text) - dropped // 3)]
            jobs.append(follow(kept, [5] * (dropped % 3), max_tokens=max_tokens, num_samples=2, stop_tokens=(3, 4, 5)))
        for request, result in zip(jobs, finish(sampler, jobs), strict=True):
            assert plain(result) == plain(finish(toy(**ROOMY)[0], [request])[0])
            texts.append(np.concatenate([request.prompt, result.completions[0].tokens]))
    assert sampler.gauges()["kv_cache_used_fraction"] == 0


def test_states_bound_the_running_batch_and_leave_room_for_pages():
    arch = read_description(tiny_model("qwen3.5"))
    each = state_bytes(arch, itemsize=2)
    assert each == 3 * (4 * 4 * 16 * 24 + 2 * 3 * 160)
    room = room_for_states(arch, 2, max_sequences=512, cache_bytes=100 * each)
    assert (room.states, room.max_sequences, room.page_bytes) == (69, 60, 30 * each)
    with pytest.raises(UserError, match="needs at least"):
        room_for_states(arch, 2, max_sequences=512, cache_bytes=7 * each)


@pytest.mark.parametrize("triton", [False, True])
def test_states_take_the_bytes_that_were_set_aside_for_them(triton, monkeypatch):
    monkeypatch.setattr(kernels, "TRITON_DEVICES", {"cpu"} if triton else set())
    arch = read_description(tiny_model("qwen3.5"))
    room = room_for_states(arch, 2, max_sequences=512, cache_bytes=10**6, pending_updates=triton)
    cache = StateCache(arch, room.states + 1, torch.device("cpu"), torch.bfloat16)
    assert cache.unallocated_bytes == sum(tensor.nbytes for tensor in cache.allocate()) == 10**6 - room.page_bytes
