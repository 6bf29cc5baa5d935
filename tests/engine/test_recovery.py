"""What survives when the worker or the server dies, or a request or the disk fails."""

import asyncio
import errno
import os
import signal
import sqlite3
import threading
import time

import pytest

from tests.engine.fake_worker import CRASH, HANG, HOLD, REFUSE
from tests.engine.rig import ME, STEP, eventually, forward, job
from tests.support.models import tiny_model
from tinsmith.engine import Engine
from tinsmith.engine.errors import BusyError
from tinsmith.engine.outcomes import Failure, Sampled, Saved, Scored
from tinsmith.engine.requests import Forward, Load, MakeSampler, Rejected, SaveCheckpoint
from tinsmith.engine.supervisor import worker
from tinsmith.engine.training import driver, recovery
from tinsmith.engine.training.request_log import ORIGIN, RequestLog
from tinsmith.errors import NotFoundError, UserError
from tinsmith.protocol.commands import Delete
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.store.errors import StoreError
from tinsmith.store.journal import Journal

pytestmark = pytest.mark.anyio
either_kill = pytest.mark.parametrize("kill", ["kill_worker", "kill_server"])


@either_kill
@pytest.mark.parametrize("requests_per_snapshot", [1000, 2, 3])
async def test_weights_moments_gradients_and_pending_futures_come_back(rig, kill, requests_per_snapshot, monkeypatch):
    monkeypatch.setattr(recovery, "REQUESTS", requests_per_snapshot)
    model = await rig.model()
    for request in (forward([2]), STEP, Rejected("Bad."), forward([REFUSE]), forward([3])):
        await rig.do(model, request)
    unfetched = await rig.submit(model, forward([9], backward=False))
    await rig.settled()
    rig.switch("hold", True)
    pending = [await rig.submit(model, request) for request in (forward([HOLD]), STEP)]
    await getattr(rig, kill)()
    rig.switch("hold", False)
    assert await rig.submit(model, forward([HOLD]), 7) == pending[0]
    assert (await rig.outcome(unfetched)).scores[0, 0] == -3
    assert (await rig.outcome(pending[1])).metrics == {"grad_norm": 3 + HOLD}
    assert await rig.weight(model) == 1 + 2 + (2 / 2 + 3 + HOLD)
    assert len(await rig.engine.runs.history(ME, model)) == 2


@either_kill
async def test_a_snapshot_holds_accumulated_gradients_and_spares_the_replay(rig, kill, monkeypatch):
    monkeypatch.setattr(recovery, "REQUESTS", 4)
    model = await rig.model()
    await rig.do(model, forward([2]), STEP, forward([3]))
    await eventually(lambda: rig.engine.training.models[model].log.origin.seq == 3)
    await getattr(rig, kill)()
    await rig.do(model, STEP)
    assert len(rig.commands("Run")) == 2
    assert await rig.weight(model) == 1 + 2 + (2 / 2 + 3)


async def test_old_recovery_snapshots_and_journal_entries_go(rig, monkeypatch):
    monkeypatch.setattr(recovery, "REQUESTS", 4)
    model = await rig.model()
    request_log = rig.engine.training.models[model].log
    async with asyncio.timeout(60):
        while request_log.origin.seq < 30:
            await rig.do(model, forward([1]), STEP)
    await rig.stop()
    assert len(list(request_log.folder.iterdir())) <= 2
    with sqlite3.connect(next(rig.state.glob("live/*/journal.db"))) as journal:
        kept = journal.execute("SELECT name FROM entries WHERE kind IN ('request', 'finished')").fetchall()
    assert all(int(name.rpartition(":")[2]) > 30 for (name,) in kept)


async def test_a_replay_never_takes_the_journal_back_to_before_a_trim_that_it_interrupted(rig, monkeypatch):
    model, apply = await rig.model(), Journal._apply
    trimming, go_on = threading.Event(), threading.Event()

    def slow_to_trim(journal, batch):
        if (model, ORIGIN) in batch.changes:
            trimming.set()
            go_on.wait(60)
        apply(journal, batch)

    monkeypatch.setattr(Journal, "_apply", slow_to_trim)
    monkeypatch.setattr(recovery, "REQUESTS", 5)
    await rig.do(model, forward([2]), STEP, forward([3]), STEP)
    await eventually(trimming.is_set)
    await rig.kill_worker()
    go_on.set()
    monkeypatch.setattr(recovery, "REQUESTS", 3)  # The replay finds a snapshot due sooner, as timings vary.
    weight = await rig.weight(model)
    budget = rig.engine.runtime._budget
    await eventually(lambda: not budget.checkpoint_under_way)
    await rig.kill_server()
    assert not rig.engine.training.models[model].log.early
    assert await rig.weight(model) == weight == 1 + 2 + (2 / 2 + 3)


async def test_a_deep_backlog_survives_the_workers_death(rig, monkeypatch):
    monkeypatch.setattr(recovery, "REQUESTS", 10**6)
    model = await rig.model()
    await rig.hold_worker()
    await asyncio.gather(*(rig.submit(model, forward([1]), seq) for seq in range(1, 1201)))
    await rig.kill_worker()
    rig.switch("hold", False)
    assert (await rig.do(model, STEP)).metrics == {"grad_norm": 1200}


async def test_requests_behind_a_gap_come_back(rig):
    model = await rig.model()
    second = await rig.submit(model, forward([2]), 2)
    await rig.kill_server()
    await rig.submit(model, forward([1]), 1)
    assert isinstance(await rig.outcome(second), Scored)
    assert (await rig.do(model, STEP)).metrics == {"grad_norm": 3}


@either_kill
async def test_a_replay_neither_needs_nor_revives_a_deleted_checkpoint(rig, kill):
    model = await rig.model()
    await rig.do(model, forward([2]), STEP)
    path = await rig.save(model, "a")
    resumed = (await rig.outcome(await rig.engine.training.resume(ME, rig.session, 99, path, True))).model_id
    await rig.do(model, forward([50]), STEP, forward([60]), Load(path, optimizer=False))
    await rig.engine.checkpoints.delete(ME, path)
    await getattr(rig, kill)()
    for one in (resumed, model):
        await rig.do(one, forward([4]), STEP)
    assert (await rig.weight(resumed), await rig.weight(model)) == (3 + (2 / 2 + 4), 3 + 4)
    assert await rig.engine.checkpoints.of_run(ME, model) == []


@either_kill
async def test_an_interrupted_save_holds_the_weights_of_its_place_in_the_order(rig, kill):
    model = await rig.model()
    rig.switch("hold-saves", True)
    save = await rig.submit(model, SaveCheckpoint("sampler_weights", "a"))
    await rig.do(model, forward([2]), STEP)
    await getattr(rig, kill)()
    rig.switch("hold-saves", False)
    assert await rig.sampler_weight(await rig.base_sampler((await rig.outcome(save)).path)) == 1


@either_kill
async def test_samplers_and_pending_samples_come_back_whether_or_not_their_weights_were_on_disk(rig, kill):
    model = await rig.model()
    saved, inflight = await rig.sampler(model), await rig.sampler(model, inflight=True)
    await rig.settled()
    rig.switch("hold-saves", True)
    await rig.do(model, forward([2]), STEP)
    unsaved = await rig.sampler(model)
    await rig.do(model, forward([3]), STEP)
    await rig.sampler(model, inflight=True)
    await rig.do(model, forward([50]), STEP)
    rig.switch("hold", True)
    pending = await rig.ask(unsaved, job(HOLD))
    await getattr(rig, kill)()
    rig.switch("hold", False)
    assert (await rig.outcome(pending.request_id)).result.completions[0].logprobs[0] == -3
    assert [await rig.sampler_weight(sampler) for sampler in (saved, unsaved, inflight)] == [1, 3, 7]


async def test_a_model_that_recovers_first_drops_no_snapshot_that_a_later_one_has_yet_to_publish(rig, monkeypatch):
    first, second = await rig.model(), await rig.model()
    recover = RequestLog.recover

    async def recover_once_the_others_are_idle(log):
        await rig.settled()
        return await recover(log)

    rig.switch("hold-saves", True)
    await rig.sampler(first)
    superseded = await rig.sampler(second, inflight=True)
    await rig.do(second, forward([2]), STEP)
    await rig.sampler(second, inflight=True)
    monkeypatch.setattr(RequestLog, "recover", recover_once_the_others_are_idle)
    await rig.kill_server(lambda: rig.switch("hold-saves", False))
    assert await rig.sampler_weight(superseded) == 3


@pytest.mark.parametrize("poison", [CRASH, REFUSE])
async def test_a_bad_request_fails_alone_and_adds_no_gradient(rig, poison):
    faulty, other = await rig.model(), await rig.model()
    await rig.hold_worker()
    requests = (forward([2]), forward([1] * 15, [poison], [1] * 16), STEP)
    before, bad, step = [await rig.submit(faulty, request) for request in requests]
    await rig.submit(other, forward([5]))
    await rig.submit(other, STEP)
    rig.switch("hold", False)
    assert ("crashed" if poison == CRASH else "memory") in (await rig.outcome(bad)).message
    assert isinstance(await rig.outcome(before), Scored)
    assert (await rig.outcome(step)).metrics == {"grad_norm": 2}
    assert any(len({model for model, _ in segments}) > 1 for segments, _ in rig.commands("Run"))
    await rig.kill_server()
    assert (await rig.weight(faulty), await rig.weight(other)) == (3, 6)


async def test_a_sample_that_crashes_the_worker_fails_alone_in_a_crowd(rig):
    sampler = await rig.base_sampler()
    rig.switch("hold", True)
    submitted = await asyncio.gather(*(rig.ask(sampler, job(CRASH if index == 33 else HOLD)) for index in range(40)))
    await eventually(lambda: rig.stat("worker_restarts_total") == 2)
    rig.switch("hold", False)
    outcomes = [await rig.outcome(ids.request_id) for ids in submitted]
    assert [index for index, outcome in enumerate(outcomes) if not isinstance(outcome, Sampled)] == [33]
    assert rig.stat("worker_restarts_total") <= 4


async def test_chance_kills_do_not_convict_a_request(rig):
    model = await rig.model()
    rig.switch("hold", True)
    request = await rig.submit(model, forward([HOLD]))
    for attempts in range(1, 5):
        await eventually(lambda: len(rig.commands("Run")) == attempts)  # noqa: B023
        await rig.kill_worker()
    rig.switch("hold", False)
    assert isinstance(await rig.outcome(request), Scored)


async def test_hosts_that_come_and_go_neither_end_the_first_start_nor_condemn_a_request(idle_rig):
    rig = idle_rig
    (rig.folder / "lose-rank-at-start").write_text("1")
    (rig.folder / "lose-rank-in-run").write_text("3")
    await rig.start()
    assert isinstance(await rig.do(await rig.model(), forward([2])), Scored)
    assert len(rig.commands("Start")) == 5


async def test_a_hung_worker_is_restarted(idle_rig):
    rig = idle_rig
    await rig.start(worker_timeout=0.7)
    model = await rig.model()
    assert "hung" in (await rig.do(model, forward([2]), forward([HANG], backward=False))).message
    assert (await rig.do(model, STEP)).metrics == {"grad_norm": 2}


async def test_a_stopped_worker_is_restarted_long_before_the_timeout(rig, monkeypatch):
    monkeypatch.setattr(worker, "FROZEN_SECONDS", 0.2)
    model = await rig.model()
    os.kill(rig.commands("Start")[0][0], signal.SIGSTOP)
    assert await rig.weight(model) == 1


async def test_only_the_first_worker_gives_up_starting(idle_rig):
    rig = idle_rig
    rig.switch("refuse-start", True)
    await rig.start()
    with pytest.raises(UserError, match="No such device"):
        await rig.engine.wait_until_ready()
    await rig.kill_server(lambda: rig.switch("refuse-start", False))
    model = await rig.model()
    rig.switch("refuse-start", True)
    await rig.kill_worker()
    await eventually(lambda: len(rig.commands("Start")) >= 4)
    assert not rig.engine.ready
    rig.switch("refuse-start", False)
    assert await rig.weight(model) == 1


async def test_a_corrupt_journal_entry_stops_its_model_by_name_and_no_other(rig):
    damaged, other = await rig.model(), await rig.model()
    for model in (damaged, other):
        await rig.do(model, forward([2]), STEP)

    def corrupt():
        journal = sqlite3.connect(next(rig.state.glob("live/*/journal.db")))
        with journal:
            journal.execute("UPDATE entries SET value = zeroblob(99) WHERE name = ?", [f"{damaged}:1"])
        journal.close()

    await rig.kill_server(corrupt)
    assert f"{damaged}:1 is corrupt" in (await rig.do(damaged, STEP)).message
    assert (await rig.engine.runs.get(ME, damaged)).run.corrupted
    assert await rig.weight(other) == 3


async def test_a_corrupt_recovery_snapshot_is_never_trained_on(rig, monkeypatch):
    monkeypatch.setattr(driver, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(recovery, "REQUESTS", 3)
    model = await rig.model()
    request_log = rig.engine.training.models[model].log
    await rig.do(model, forward([2]), STEP)
    await eventually(lambda: request_log.origin.seq == 2)
    (request_log.folder_of(2) / "model.json").write_text("")
    await rig.kill_worker()
    assert "could not be recovered" in (await rig.do(model, forward([2]), STEP)).message
    assert (await rig.engine.runs.get(ME, model)).run.corrupted


async def test_saves_that_find_the_disk_full_damage_nothing(rig, monkeypatch):
    monkeypatch.setattr(recovery, "REQUESTS", 2)
    model = await rig.model()
    path = await rig.save(model, "a")
    rig.switch("disk-full", True)
    failure = await rig.do(model, forward([2]), STEP, SaveCheckpoint("weights", "a", overwrite=True))
    assert "No space" in failure.message
    sampler = await rig.sampler(model)
    await rig.settled()
    assert await rig.sampler_weight(sampler) == 3
    await rig.kill_worker()
    assert "could not be written" in (await rig.sample(sampler)).message
    assert await rig.weight(model) == 3
    assert await rig.sampler_weight(await rig.base_sampler(path)) == 1


async def test_a_save_that_a_full_disk_failed_never_comes_back_to_replace_a_later_one(rig):
    model, latest = await rig.model(), SaveCheckpoint("weights", "latest", overwrite=True)
    rig.switch("hold-saves", True)
    doomed = await rig.submit(model, latest)
    with rig.full_disk():
        rig.switch("hold-saves", False)
        assert isinstance(await rig.outcome(doomed), Failure)
    path = (await rig.do(model, forward([2]), STEP, latest)).path
    await rig.kill_server()
    await rig.settled()
    assert await rig.sampler_weight(await rig.base_sampler(path)) == 3


async def test_a_save_that_was_committed_before_a_kill_does_not_fail_in_the_replay(rig, monkeypatch):
    model, committed = await rig.model(), asyncio.Event()

    async def never(*_):
        committed.set()
        await asyncio.Future()

    with monkeypatch.context() as patch:
        patch.setattr(RequestLog, "conclude", never)
        save = await rig.submit(model, SaveCheckpoint("weights", "a"))
        await committed.wait()
    await rig.kill_server(lambda: rig.switch("disk-full", True))
    assert isinstance(await rig.outcome(save), Saved)


async def test_an_unfetched_outcome_that_found_the_disk_full_outlasts_the_server(rig, monkeypatch):
    monkeypatch.setattr(recovery, "REQUESTS", 3)
    model = await rig.model()
    await rig.hold_worker()
    unfetched = await rig.submit(model, forward([2]))
    with rig.full_disk():
        rig.switch("hold", False)
        await rig.settled()
        with pytest.raises(StoreError):
            await rig.engine.runtime.journal.write({})
    await rig.do(model, STEP)
    await eventually(lambda: rig.engine.training.models[model].log.origin.seq == 2)
    await rig.kill_server()
    assert isinstance(await rig.outcome(unfetched), Scored)


async def test_a_replay_that_fails_for_a_passing_reason_is_tried_again(rig, monkeypatch):
    monkeypatch.setattr(driver, "RETRY_SECONDS", (0.01,) * 10**4)
    model = await rig.model()
    await rig.do(model, forward([2]), STEP)
    rig.switch("refuse-run", True)
    await rig.kill_worker()
    weight = asyncio.create_task(rig.weight(model))
    await eventually(lambda: len(rig.commands("Create")) > 3 or weight.done())
    rig.switch("refuse-run", False)
    assert await weight == 3


async def test_a_request_that_a_full_disk_refused_leaves_no_gap(rig):
    model = await rig.model()
    with rig.full_disk():
        assert "journal could not be written" in (await rig.do(model, forward([50]))).message
    await rig.do(model, forward([2]), STEP)
    await rig.kill_server()
    assert not rig.engine.training.models[model].log.early
    assert await rig.weight(model) == 3


@pytest.mark.parametrize("is_stored", [True, False])
async def test_a_pass_runs_while_it_is_written_and_counts_only_if_that_works(rig, is_stored, monkeypatch):
    model = await rig.model()
    await rig.do(model, forward([2]))
    step = await rig.submit(model, STEP, seq=3)
    sampler = await rig.submit(model, MakeSampler(next(rig.numbers), False), seq=4)
    disk_answers = threading.Event()
    apply = Journal._apply

    def slow(journal, batch):
        if batch.changes.get((f"{model}:2", "request")):
            disk_answers.wait()
            if not is_stored:
                raise OSError(errno.ENOSPC, "No space left on device")
        apply(journal, batch)

    monkeypatch.setattr(Journal, "_apply", slow)
    submitting = asyncio.create_task(rig.submit(model, forward([50]), seq=2))
    try:
        await eventually(lambda: rig.commands("Step"))
        await rig.engine.runtime.worker.call(Delete("no model")).value()  # So the worker has answered both.
        assert not submitting.done()
        assert all(rig.engine.futures.is_pending(request) for request in (f"{model}:2", step, sampler))
    finally:
        disk_answers.set()
    assert isinstance(await rig.outcome(await submitting), Scored if is_stored else Failure)
    weight = 3 + 50 * is_stored
    assert await rig.sampler_weight((await rig.outcome(sampler)).sampler_id) == weight
    assert await rig.weight(model) == weight
    await rig.kill_server()
    assert await rig.weight(model) == weight


async def test_only_the_first_pass_that_a_nearly_full_disk_refuses_is_undone_by_a_replay(rig, monkeypatch):
    model = await rig.model()
    await rig.do(model, forward([2]), STEP)
    apply = Journal._apply

    def takes_no_large_pass(journal, batch):
        if any(isinstance(value, Forward) and len(value.examples.tokens) > 1 for value in batch.changes.values()):
            time.sleep(0.05)
            raise OSError(errno.ENOSPC, "No space left on device")
        apply(journal, batch)

    monkeypatch.setattr(Journal, "_apply", takes_no_large_pass)
    for _ in range(3):
        assert isinstance(await rig.do(model, forward([5, 5])), Failure)
        await rig.sampler(model)
    assert await rig.weight(model) == 3
    assert len(rig.commands("Step")) == 2


async def test_a_second_server_on_the_state_folder_is_refused(rig):
    with pytest.raises(UserError, match="Another server"):
        Engine(rig.settings)


async def test_a_start_with_the_wrong_database_is_refused_and_deletes_nothing(rig):
    model = await rig.model()
    await rig.do(model, forward([2]), STEP, Load(await rig.save(model, "a"), optimizer=False))
    await rig.stop()
    with pytest.raises(UserError, match="--database-url"):
        await rig.start(database_url=f"sqlite:///{rig.folder}/other.db")
    await rig.stop()
    await rig.start(database_url=None)
    assert await rig.weight(model) == 1


async def test_draining_finishes_acknowledged_work_and_refuses_more(rig):
    model = await rig.model()
    rig.switch("hold-saves", True)
    save = await rig.submit(model, SaveCheckpoint("weights", "a"))
    draining = asyncio.create_task(rig.engine.drain())
    await eventually(lambda: rig.engine.sessions.draining and rig.commands("Save"))
    with pytest.raises(BusyError):
        await rig.submit(model, STEP)
    assert not draining.done()
    rig.switch("hold-saves", False)
    await draining
    assert isinstance(await rig.engine.futures.wait(ME, save, 0), Saved)


async def test_serving_another_base_model_leaves_the_work_of_this_one_alone(rig):
    model, first = await rig.model(), rig.settings.worker
    await rig.do(model, forward([2]), STEP)
    path = await rig.save(model, "a")
    await rig.stop()
    await rig.start(worker=WorkerSettings(str(tiny_model("llama"))))
    with pytest.raises(NotFoundError):
        await rig.submit(model, STEP)
    with pytest.raises(UserError, match="was trained on"):
        await rig.base_sampler(path, await rig.engine.sessions.create(ME))
    await rig.stop()
    await rig.start(worker=first)
    assert await rig.weight(model) == 3
