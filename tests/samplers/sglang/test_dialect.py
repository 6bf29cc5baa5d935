"""SGLang's routes, fields and habits, against a fake server. vLLM's tests cover what the two share."""

import dataclasses

import numpy as np
import pytest

from tests.samplers.remote.driver import FULL, LORA, Driver, drivers, make_job
from tests.samplers.remote.fake import MAX_TOKENS, logprobs_after
from tests.samplers.sglang.fake import ADMIN_KEY, STOCK, FakeSglang
from tests.samplers.vllm.fake import FakeVllm
from tinsmith.errors import UserError
from tinsmith.protocol.sampling import PromptScoring, Steering
from tinsmith.samplers.sglang.dialect import NO_TOP_K, SglangPool
from tinsmith.samplers.vllm.dialect import VllmPool
from tinsmith.weights.parameters import ModelSpec

either_server = pytest.mark.parametrize("settings", [{}, STOCK], ids=["extended", "stock"])


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", ADMIN_KEY)
    with drivers(tmp_path, FakeSglang, SglangPool) as start:
        yield start


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"version": "0.5.9"}, r"SGLang 0\.5\.9, and Tinsmith works with SGLang 1\.0\.x"),
        ({"max_host_loras": 8}, "without --max-host-loras"),
        ({"speculative_algorithm": "NGRAM"}, "without --speculative-algorithm"),
        ({"lora_backend": "torch_native"}, "--prefill-max-requests 1"),
        ({"lora_backend": "ascend", "prefill_max_requests": 1, "enable_mixed_chunk": True}, "--enable-mixed-chunk"),
    ],
)
def test_a_server_that_would_give_wrong_numbers_is_refused_at_start(start, settings, message):
    with pytest.raises(UserError, match=f"The fake cannot be used.*{message}"):
        start(**settings)


def test_a_wrong_key_is_named(start, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "another")
    with pytest.raises(UserError, match="refused Tinsmith's key"):
        start()


@pytest.mark.parametrize(
    ("fake", "pool", "message"), [(FakeSglang, VllmPool, "add --sampler sglang"), (FakeVllm, SglangPool, "no /server")]
)
def test_a_server_of_the_other_kind_is_refused(tmp_path, fake, pool, message):
    with drivers(tmp_path, fake, pool) as start, pytest.raises(UserError, match=message):
        start()


@either_server
def test_a_stream_has_each_token_once(start, settings):
    driver = start(**settings)
    job = make_job(driver.publish("a", LORA), temperature=0.5, top_k_logprobs=3, stream=True)
    (reply,) = driver.finish(job)
    assert [piece.tokens.tolist() for piece in driver.pieces] == [[token] for token in reply]
    for last, piece in zip([job.prompt[-1], *reply], driver.pieces, strict=False):
        assert piece.top_k.ids.tolist() == [np.argsort(-logprobs_after(last, driver.tensors["a"]))[:3].tolist()]


def test_what_a_server_cannot_honour_is_refused_by_name(start):
    driver = start(**STOCK, tempered=False)
    jobs = {
        "top_k and top_p together": make_job(top_k=3, top_p=0.5),
        "temperature other than 0 or 1": make_job(temperature=0.5),
        "frequency_penalty": make_job(steering=Steering(frequency_penalty=1.0)),
        "rank 9": make_job(driver.publish("wide", ModelSpec(rank=9))),
        f"exceeds the {MAX_TOKENS} tokens": make_job(max_tokens=MAX_TOKENS),
        f"exceeds the {MAX_TOKENS - 6} that": make_job(prompt=[1] * (MAX_TOKENS - 5), max_tokens=1),
    }
    for message, job in jobs.items():
        with pytest.raises(UserError, match=message):
            driver.finish(job)
    for options in ({"top_k": 3}, {"top_p": 0.5}, {"top_k": 3, "top_p": 0.5, "temperature": 0.0}):
        driver.finish(make_job(**options))
    assert driver.sampler.gauges() == {"sglang_servers_up": 1, "sglang_jobs": 0, "sglang_jobs_retried": 0}


def test_top_logprobs_that_a_stock_server_cannot_hold_are_refused(start):
    driver = start(**STOCK)
    driver.finish(make_job(temperature=0.01, top_k_logprobs=1))
    with pytest.raises(UserError, match="100 top logprobs at this temperature"):
        driver.finish(make_job(temperature=0.01, top_k_logprobs=100))


@either_server
def test_only_a_stock_server_is_made_to_sort_for_every_draw(start, settings):
    driver = start(**settings)
    driver.finish(make_job())
    assert (driver.fake.requests[-1]["sampling_params"]["top_k"] == NO_TOP_K) == (settings != STOCK)


def test_a_top_k_of_one_leaves_the_temperature_in_the_logprobs(start):
    driver = start()
    assert driver.finish(make_job(temperature=2.0, top_k=1)) == driver.finish(make_job(temperature=0.0))


@either_server
def test_a_reply_goes_on_past_an_end_token_that_is_no_stop(start, settings):
    driver = start(**settings)
    (free,) = driver.finish(make_job())
    driver.fake.end_tokens = {free[0], free[2], free[5]}
    assert driver.finish(make_job()) == [free]
    for stop, length in ((free[2], 3), (free[4], 5), (max(free) + 1, 6)):
        assert driver.finish(make_job(stop_tokens=(stop,))) == [free[:length]]


def test_a_prompt_is_scored_from_its_first_wanted_position(start):
    driver = start()
    targets = np.int32([[7, -1], [8, 9]])
    scoring = PromptScoring(first=2, top_k=2, targets=targets, alternatives=3)
    job_id = driver.submit(make_job(driver.publish("a", LORA), (1, 2, 3, 4), scoring=scoring))
    driver.until(lambda: job_id in driver.answers)
    scores = driver.answers[job_id].prompt
    expected = np.array([logprobs_after(last, driver.tensors["a"]) for last in (2, 3)])
    np.testing.assert_allclose(scores.logprobs, expected[[0, 1], [3, 4]], atol=1e-4)
    np.testing.assert_allclose(scores.top_k.logprobs, -np.sort(-expected)[:, :2], atol=1e-4)
    np.testing.assert_allclose(scores.targets, np.take_along_axis(expected, targets, 1) * (targets >= 0), atol=1e-4)
    drawn = scores.alternatives
    np.testing.assert_allclose(drawn.logprobs, np.take_along_axis(expected, drawn.ids, 1), atol=1e-4)


def test_an_aborted_reply_is_never_taken_for_a_whole_one(start):
    driver = start()
    unbroken = driver.finish(make_job())
    driver.fake.abort_once = (3, None)
    assert driver.finish(make_job()) == unbroken
    assert driver.sampler.gauges()["sglang_jobs_retried"] == 1
    driver.fake.abort_once = (3, 400)
    with pytest.raises(UserError, match=r"SGLang refused: Out of luck\.$"):
        driver.finish(make_job())


def test_an_adapter_that_a_late_request_brought_back_is_unloaded_again(start):
    driver = start()
    before = set(driver.fake.adapters)
    driver.finish(make_job(driver.publish("a", LORA)))
    (name,) = set(driver.fake.adapters) - before
    driver.sampler.drop("a")
    driver.until(lambda: name not in driver.fake.adapters)
    driver.fake.revive(name)
    driver.finish(make_job(driver.publish("b", LORA)))
    assert name not in driver.fake.adapters


@pytest.mark.parametrize("spec", [LORA, FULL])
def test_a_restart_that_nobody_saw_gives_no_other_weights(start, spec):
    driver = start()
    job = make_job(driver.publish("a", spec))
    before = driver.finish(job)
    driver.fake.forget()
    assert driver.finish(job) == before
    driver.finish(dataclasses.replace(job, snapshot=None))


def test_full_weights_that_an_earlier_worker_left_are_undone(start, tmp_path):
    earlier = start()
    assert earlier.fake.swaps == 0
    earlier.finish(make_job(earlier.publish("a", FULL)))
    later = Driver(tmp_path / "later", earlier.fakes, SglangPool)
    try:
        later.finish(make_job())
        assert len(later.fake.adapters) == 1
    finally:
        later.sampler.close()
