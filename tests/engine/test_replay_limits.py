"""Replays that must end, and recovery checkpoints that must neither stop nor be written in vain."""

import contextlib
import sqlite3

import pytest

from tests.engine.fake_worker import HOLD
from tests.engine.rig import ME, STEP, eventually, forward, job
from tinsmith.engine import core
from tinsmith.engine.outcomes import Failure, Sampled, Scored
from tinsmith.engine.requests import MakeSampler
from tinsmith.engine.sampling import samplers
from tinsmith.engine.supervisor import server_deaths
from tinsmith.engine.training import driver, recovery, request_log
from tinsmith.errors import NotFoundError

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("inline_worker")]


async def kill_whenever(rig, is_reached, is_over):
    """Kill the server each time that the worker is given the killer. Returns how often."""
    kills = 0
    seen = 0
    while True:
        await eventually(lambda: is_reached() > seen or is_over())  # noqa: B023
        if is_over():
            return kills
        seen = is_reached()
        kills += 1
        assert kills <= server_deaths.FATAL_DEATHS + 1
        await rig.kill_server()


async def test_a_request_that_kills_the_server_at_each_replay_fails_alone(rig):
    faulty, other = await rig.model(), await rig.model()
    await rig.do(faulty, forward([2]))
    rig.switch("hold", True)
    killer = await rig.submit(faulty, forward([HOLD]))
    step = await rig.submit(faulty, STEP)
    innocent = await rig.submit(other, forward([5]))
    await kill_whenever(rig, lambda: len(rig.commands("Hold")), lambda: not rig.engine.futures.is_pending(killer))
    assert f"killed 6 times while it ran {killer}" in (await rig.outcome(killer)).message
    assert (await rig.outcome(step)).metrics == {"grad_norm": 2}
    assert isinstance(await rig.outcome(innocent), Scored)


async def test_a_finished_request_that_kills_each_replay_ends_its_model_by_name(rig, monkeypatch):
    monkeypatch.setattr(driver, "RETRY_SECONDS", ())
    model = await rig.model()
    await rig.do(model, forward([HOLD]))
    rig.switch("hold", True)
    step = await rig.submit(model, STEP, 3)
    await rig.kill_server()
    await rig.submit(model, STEP, 2)
    await kill_whenever(rig, lambda: len(rig.commands("Hold")) - 1, lambda: not rig.engine.futures.is_pending(step))
    assert f"while it ran {model}:1" in (await rig.outcome(step)).message


async def test_a_sample_that_kills_the_server_at_each_start_fails_alone(rig):
    sampler = await rig.base_sampler()
    rig.switch("hold", True)
    killer = (await rig.ask(sampler, job(HOLD))).request_id
    innocent = (await rig.ask(sampler, job(1))).request_id
    await kill_whenever(
        rig, lambda: rig.commands("Sample").count([[HOLD]]), lambda: not rig.engine.futures.is_pending(killer)
    )
    assert "killed 6 times" in (await rig.outcome(killer)).message
    assert isinstance(await rig.outcome(innocent), Sampled)


async def test_kills_count_neither_before_a_request_runs_nor_once_it_has_ended(rig, monkeypatch):
    monkeypatch.setattr(server_deaths, "FATAL_DEATHS", 2)
    model = await rig.model()
    blocked = await rig.submit(model, forward([1]), 99)
    for _ in range(4):
        await rig.kill_server()
        seq = rig.engine.training.models[model].log.next_seq
        assert isinstance(await rig.outcome(await rig.submit(model, forward([1]), seq)), Scored)
    assert rig.engine.futures.is_pending(blocked)


async def test_orderly_stops_count_against_nobody(rig, monkeypatch):
    monkeypatch.setattr(server_deaths, "FATAL_DEATHS", 1)
    sampler = await rig.base_sampler()
    rig.switch("hold", True)
    slow = await rig.ask(sampler, job(HOLD))
    for starts in range(1, 4):
        await eventually(lambda: len(rig.commands("Sample")) == starts)  # noqa: B023
        await rig.stop()
        await rig.start()
    rig.switch("hold", False)
    assert isinstance(await rig.outcome(slow.request_id), Sampled)


async def test_after_a_restart_in_flight_samplers_follow_only_saves_that_succeed(rig):
    model = await rig.model()
    first = await rig.sampler(model, inflight=True)
    await rig.do(model, forward([2]), STEP)
    doomed = await rig.submit(model, MakeSampler(99, inflight=True), 5)
    await eventually(lambda: rig.stat("queued_training_requests") == 1)
    await rig.kill_server(lambda: rig.switch("refuse-publish", True))
    await rig.submit(model, STEP, 4)
    assert isinstance(await rig.outcome(doomed), Failure)
    assert await rig.sampler_weight(first) == 1


async def test_recovery_checkpoints_resume_after_one_has_crashed_the_worker(rig, monkeypatch):
    monkeypatch.setattr(recovery, "REQUESTS", 3)
    model = await rig.model()
    tenant = rig.engine.training.models[model].tenant
    rig.switch("crash-saves", True)
    while not tenant.checkpoint_setbacks:
        await rig.do(model, STEP)
    rig.switch("crash-saves", False)
    for _ in range(20):
        await rig.do(model, STEP)
    await eventually(lambda: tenant.log.origin.has_checkpoint)


async def test_requests_that_change_nothing_cause_no_recovery_checkpoint_and_do_not_pile_up(rig, monkeypatch):
    monkeypatch.setattr(recovery, "REQUESTS", 5)
    monkeypatch.setattr(request_log, "DONE_KEPT", 1)
    model = await rig.model()
    for request in (forward([2]), STEP):
        await rig.do(model, *[forward([1], backward=False)] * 10, request)
    await rig.weight(model)
    log = rig.engine.training.models[model].log
    log._forgot_at = 0
    await eventually(lambda: [one.seq for one in log.jobs] == [0, 11, 22])
    await rig.stop()
    with contextlib.closing(sqlite3.connect(next(rig.state.glob("live/*/journal.db")))) as journal:
        assert journal.execute("SELECT count(*) FROM entries WHERE kind = 'finished'").fetchone() == (3,)
    await rig.start()
    assert await rig.submit(model, forward([9]), 23) == f"{model}:23"  # A repeat, which must not run.
    assert (await rig.outcome(await rig.submit(model, STEP, 24))).metrics == {"grad_norm": 0}
    assert await rig.weight(model) == 1 + 2 + 2 / 2
    assert not rig.commands("Save")


async def test_an_ended_session_costs_nothing_while_it_lingers(rig, monkeypatch):
    releases = []
    await rig.base_sampler()
    await rig.engine.sessions.finish(ME, rig.session, "success")
    monkeypatch.setattr(samplers.Samplers, "release", lambda _, session: releases.append(session))
    await eventually(lambda: rig.engine.sessions.live[rig.session].silence > 10 * core.TICK_SECONDS)
    assert len(releases) <= 1


async def test_an_unload_or_a_delete_that_is_sent_again_after_a_kill_succeeds(rig):
    model = await rig.model()
    path = await rig.save(model, "a")
    await rig.engine.checkpoints.delete(ME, path)
    unload = await rig.engine.training.unload(ME, model)
    await rig.outcome(unload)
    await eventually(lambda: not rig.engine.training._closing)
    await rig.kill_server()
    assert await rig.engine.training.unload(ME, model) == unload
    await rig.engine.checkpoints.delete(ME, path)
    for owner, missing in ((ME, path + "x"), ("stranger", path)):
        with pytest.raises(NotFoundError):
            await rig.engine.checkpoints.delete(owner, missing)
