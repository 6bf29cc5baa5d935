"""Retries, routing and refusals, against a fake server."""

import errno
import tracemalloc

import numpy as np
import pytest

from tests.samplers.remote.driver import FULL, LORA, drivers, make_job
from tests.samplers.remote.fake import MAX_TOKENS, TABLE
from tests.samplers.vllm.fake import FakeVllm
from tests.support.models import tiny_model
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.protocol.sampling import Grammar, PromptScoring, Steering
from tinsmith.samplers.remote import connection, pool, sampler, snapshots
from tinsmith.samplers.vllm import dialect
from tinsmith.weights.parameters import ModelSpec


@pytest.fixture
def start(tmp_path):
    with drivers(tmp_path, FakeVllm, dialect.VllmPool) as start:
        yield start


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": TABLE.T}, "does not hold the base model"),
        ({"mode": "logits"}, "reports logits"),
        ({"lora": False}, "needs --enable-lora"),
        ({"adapts": False}, "ignores the output layer"),
    ],
)
def test_a_server_that_would_give_wrong_numbers_is_refused_at_start(start, options, message):
    with pytest.raises(UserError, match=f"The fake cannot be used.*{message}"):
        start(**options)


@pytest.mark.parametrize(
    ("mode", "honoured", "refused"),
    [
        ("raw", {"top_k": 3, "top_p": 0.5}, [{"temperature": 0.5}]),
        ("processed", {"temperature": 0.5}, [{"top_k": 3}, {"top_p": 0.5}, {"temperature": 0.001}]),
    ],
)
def test_what_a_stock_server_cannot_honour_is_refused_by_name(start, mode, honoured, refused):
    driver = start(mode=mode)
    driver.finish(make_job(driver.publish("adapter", LORA), **honoured))
    driver.finish(make_job(temperature=0.0, top_k=3))
    jobs = [(next(iter(options)), make_job(**options)) for options in refused]
    jobs += [("prompt logprobs", make_job(scoring=PromptScoring())), ("full", make_job(driver.publish("full", FULL)))]
    for name, job in jobs:
        with pytest.raises(UserError, match=f"cannot honour.*{name}"):
            driver.finish(job)


def test_steering_is_refused_by_name(start):
    steering = Steering(frequency_penalty=1.0, grammar=Grammar('start: "a"', (0,), 10, "response_format"))
    with pytest.raises(UserError, match="cannot honour frequency_penalty or response_format"):
        start().finish(make_job(steering=steering))


@pytest.mark.parametrize("mode", ["extended", "raw"])
def test_a_job_that_cannot_run_fails_alone(start, mode):
    driver = start(mode=mode)
    driver.sampler.publish("nan", LORA, [("tensor", np.float32([1, np.nan]))])
    jobs = {
        "holds no snapshot": make_job("unknown"),
        "not finite": make_job("nan"),
        "rank 9": make_job(driver.publish("wide", ModelSpec(rank=9))),
        f"exceeds the {MAX_TOKENS}": make_job(max_tokens=MAX_TOKENS),
        "must not be empty": make_job(stop_strings=("",)),
    }
    for message, job in jobs.items():
        with pytest.raises(UserError, match=message):
            driver.finish(job)
    driver.finish(make_job())
    assert driver.sampler.gauges() == {"vllm_servers_up": 1, "vllm_jobs": 0, "vllm_jobs_retried": 0}


def test_a_hidden_cap_on_replies_is_reported(start):
    driver = start()
    driver.fake.cap = 4
    with pytest.raises(UserError, match="after 4 of 6 tokens"):
        driver.finish(make_job())


def test_neighbouring_seeds_share_no_sample(start):
    driver = start()
    replies = [reply for seed in range(3) for reply in driver.finish(make_job(seed=seed, num_samples=3))]
    assert len(set(map(tuple, replies))) == 9


def test_a_stop_string_or_a_cancel_ends_the_request_in_the_server(start):
    driver = start()
    (free,) = driver.finish(make_job())
    driver.hold_after(4)
    assert driver.finish(make_job(stop_strings=(f"t{free[1]} t{free[2]}",))) == [free[:3]]
    driver.until(lambda: not driver.fake.generating)
    job_id = driver.submit(make_job(num_samples=2))
    driver.until(lambda: driver.fake.generating == 2)
    driver.sampler.cancel(job_id)
    driver.until(lambda: not driver.fake.generating)
    assert not driver.sampler.busy and job_id not in driver.answers


def test_a_group_goes_to_one_server_and_moves_when_that_is_lost(start):
    driver = start(servers=2)
    jobs = [make_job(driver.publish("a", LORA), [token], num_samples=2) for token in range(8)]
    for fake in driver.fakes:
        fake.requests.clear()
    replies = [driver.finish(job) for job in jobs * 2][:8]
    first, second = ({request["prompt"][0] for request in fake.requests} for fake in driver.fakes)
    assert first and second and first.isdisjoint(second)
    driver.fake.stop()
    assert [driver.finish(job) for job in jobs] == replies


@pytest.mark.parametrize("spec", [LORA, FULL])
def test_jobs_go_on_after_a_crash(start, spec):
    driver = start()
    plain, streamed = make_job(driver.publish("a", spec), num_samples=2), make_job("a", stream=True)
    unbroken = driver.finish(plain)
    driver.hold_after(3)
    ids = driver.submit(plain), driver.submit(streamed)
    driver.until(lambda: len(driver.pieces) == driver.fake.generating == 3)
    driver.fake.stop()
    driver.until(lambda: not driver.sampler.gauges()["vllm_servers_up"])
    late = make_job(driver.publish("b", LORA))
    driver.fake.before_token = None
    driver.fake.start()
    assert driver.finish(plain, ids[0]) == unbroken
    assert driver.finish(streamed, ids[1]) == [[piece.tokens[0] for piece in driver.pieces]]
    assert len(driver.pieces) == 6
    driver.finish(late)


def test_a_restart_that_nobody_saw_gives_no_other_weights(start):
    driver = start()
    job = make_job(driver.publish("full", FULL))
    before = driver.finish(job)
    driver.fake.forget()
    assert driver.finish(job) == before


def test_a_server_that_returns_with_another_model_is_not_used(start, monkeypatch):
    driver = start()
    driver.fake.forget()
    driver.fake.table = TABLE.T
    job_id = driver.submit(job := make_job(driver.publish("a", LORA)))
    driver.until(lambda: sum("prompt_logprobs" in request for request in driver.fake.requests) > 2)
    assert job_id not in driver.answers
    monkeypatch.setattr(pool, "OUTAGE_SECONDS", 0.01)
    with pytest.raises(UserError, match=r"has been down.*does not hold the base model"):
        driver.finish(make_job())
    driver.fake.table = TABLE
    driver.finish(job, job_id)


def test_a_job_that_keeps_breaking_the_server_is_given_up(start):
    driver = start()

    async def crash(count):
        if count == 3:
            raise ConnectionResetError

    driver.fake.before_token = crash
    with pytest.raises(UserError, match=f"lost {pool.ATTEMPTS} times"):
        driver.finish(make_job())
    driver.finish(make_job(max_tokens=2))


def test_a_hung_server_is_restarted(start, monkeypatch):
    monkeypatch.setattr(connection, "WATCH_SECONDS", 0.01)
    driver = start()
    monkeypatch.setattr(dialect, "ANSWER_SECONDS", 0)
    driver.until(lambda: driver.restarts)


def test_full_weights_take_turns_and_never_change_under_a_job(start):
    driver = start()
    names = [driver.publish("a", FULL), driver.publish("b", FULL), None, driver.publish("adapter", LORA)]
    driver.hold_after(2)
    jobs = [make_job(name) for name in names * 3]
    ids = [driver.submit(job) for job in jobs]
    driver.until(lambda: driver.fake.generating)
    driver.sampler.drop("b")
    driver.fake.before_token = None
    for job, job_id in zip(jobs, ids, strict=True):
        driver.finish(job, job_id)
    assert driver.fake.swaps <= 4


def test_a_server_does_not_go_back_to_base_weights_that_have_been_replaced(start):
    def refuse():
        raise UserError("The folder holds another model.")

    driver = start()
    driver.finish(make_job(driver.publish("a", FULL)))
    driver.store.check_base = refuse
    with pytest.raises(UserError, match="another model"):
        driver.finish(make_job())
    driver.finish(make_job("a"))
    driver.store.check_base = lambda: None
    driver.finish(make_job())


def test_a_dropped_snapshot_leaves_the_server_and_the_disk_after_its_jobs(start):
    driver = start()
    before = set(driver.root.iterdir()), set(driver.fake.adapters)
    driver.hold_after(2)
    job_id = driver.submit(job := make_job(driver.publish("a", LORA)))
    driver.publish("full", FULL)
    for name in ("a", "full"):
        driver.sampler.drop(name)
    driver.until(lambda: driver.fake.generating)
    assert len(driver.fake.adapters) == 2
    driver.fake.before_token = None
    driver.finish(job, job_id)
    driver.until(lambda: (set(driver.root.iterdir()), set(driver.fake.adapters)) == before)


def test_full_weights_pass_through_memory_a_tensor_at_a_time(tmp_path):
    store, size = snapshots.SnapshotStore(tmp_path, read_description(tiny_model("qwen3"))), 1 << 20
    tracemalloc.start()
    snapshot = store.write(FULL, ((str(index), np.ones(size // 4, np.float32)) for index in range(20)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * size
    assert sum(file.stat().st_size for file in snapshot.weights.iterdir()) > 20 * size


def test_a_full_disk_fails_the_snapshot_and_keeps_the_ranks_in_step(start, monkeypatch):
    driver = start()

    def write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(snapshots, "write_safetensors", write)
    for rank in (driver.sampler, sampler.FollowerSampler()):
        stream = iter([("tensor", np.ones(1, np.float32))] * 3)
        rank.publish("a", FULL, stream)
        assert next(stream, None) is None
    with pytest.raises(UserError, match="No space left"):
        driver.finish(make_job("a"))
