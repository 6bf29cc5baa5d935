"""A run's curves across crashes and resumes, and their thinning."""

import asyncio
import contextlib
import os
import signal
import time

import numpy as np
import pytest

from tests.engine.fake_worker import HOLD
from tests.engine.rig import ME, STEP, STRANGER, eventually, forward, job
from tinsmith.engine import core
from tinsmith.engine.catalog.thinning import thin
from tinsmith.engine.requests import Load, SaveCheckpoint
from tinsmith.engine.training import recorder, recovery
from tinsmith.store.curves import POINT
from tinsmith.weights.parameters import ModelSpec

pytestmark = pytest.mark.anyio


@pytest.fixture
async def rig(idle_rig, monkeypatch):
    """Its housekeeping never writes a step to the database."""
    monkeypatch.setattr(core, "STORE_SECONDS", 3600)
    await idle_rig.start()
    return idle_rig


async def curve(rig, model, name, owner=ME):
    _, points = await rig.engine.runs.curve(owner, model, name)
    return dict(zip(points["step"].tolist(), points["value"].tolist(), strict=True))


async def overview(rig, model, owner=ME):
    return (await rig.engine.runs.family(owner, model)).run


async def crash(rig):
    await rig.settled()
    await rig.engine.runtime.journal.write({})
    await rig.kill_server()


@pytest.mark.parametrize("requests_per_checkpoint", [1000, 2, 3])
async def test_a_crash_loses_no_step_and_renumbers_none(rig, requests_per_checkpoint, monkeypatch):
    monkeypatch.setattr(recovery, "REQUESTS", requests_per_checkpoint)
    model = await rig.model()
    for length in (1, 2, 3):
        await rig.do(model, forward([1] * length))
        await rig.do(model, STEP)
        if length == 1:
            await rig.engine.runs.flush()
    for _ in range(3):  # Recovery checkpoints fall within the fourth step.
        await rig.do(model, forward([1]))
    await crash(rig)
    assert await curve(rig, model, "step_tokens") == {1: 1, 2: 2, 3: 3}  # Before anything is replayed.
    await rig.do(model, forward([1]))
    await rig.kill_worker()
    await rig.do(model, STEP)
    await crash(rig)
    assert await curve(rig, model, "step_tokens") == {1: 1, 2: 2, 3: 3, 4: 4}
    assert [(point["step"], point["tokens"]) for point in await rig.engine.runs.history(ME, model)] == [
        (step, step) for step in (1, 2, 3, 4)
    ]
    assert (await overview(rig, model)).tokens == 10
    await rig.engine.runtime.journal.write({})
    assert not await rig.engine.runtime.journal.read([rig.session], recorder.STEP)


async def test_each_phase_gets_the_seconds_that_were_spent_in_it_and_no_others(rig):
    """A phase lasts at least as long as the worker is held in it, and at most as long as the script waits for it."""
    held = 0.2
    waited = {}

    @contextlib.contextmanager
    def timed(name):
        began = time.monotonic()
        yield
        waited[name] = time.monotonic() - began

    async def hold(request_ids, command):
        await eventually(lambda: len(rig.commands(command)) == len(request_ids))
        await asyncio.sleep(held)
        rig.switch("hold", False)
        for request_id in request_ids:
            await rig.outcome(request_id)

    model = await rig.model()
    with timed("step"):
        await rig.do(model, STEP)
        with timed("publishing"):
            sampler = await rig.sampler(model)
        with timed("sampling"):  # Samples that overlap count once.
            rig.switch("hold", True)
            await hold([(await rig.ask(sampler, job(HOLD))).request_id for _ in range(4)], "Sample")
        with timed("passes"):
            rig.switch("hold", True)
            await hold([await rig.submit(model, forward([HOLD]))], "Run")
        await asyncio.sleep(held)
        with timed("optimizer"):
            await rig.do(model, STEP)
    waited["other"] = waited["step"] - 2 * held
    at_least = {"sampling": held, "passes": held, "other": held, "step": 3 * held}
    for name, at_most in waited.items():
        assert at_least.get(name, 0) < (await curve(rig, model, f"time/{name}"))[2] <= at_most, name


async def test_a_step_that_the_journal_had_not_yet_marked_is_counted_once(rig):
    model = await rig.model()
    for stored_in_database in (False, True):
        await rig.do(model, forward([1, 1]), STEP)
        if stored_in_database:
            await rig.engine.runs.flush()
        await rig.kill_server()
    await rig.do(model, forward([1]), STEP)
    assert await curve(rig, model, "step_tokens") == {1: 2, 2: 2, 3: 1}


async def test_the_last_steps_of_an_unloaded_model_survive_a_crash(rig):
    model = await rig.model()
    await rig.do(model, forward([1]), STEP)
    await rig.outcome(await rig.engine.training.unload(ME, model))
    await crash(rig)
    assert await curve(rig, model, "step_tokens") == {1: 1}


async def test_a_custom_loss_is_known_for_one_across_a_crash(rig):
    model = await rig.model()
    await rig.do(model, forward([1, 2], backward=False))
    await crash(rig)
    stand_in = forward([1, 2])
    stand_in.examples.inputs["weights"][:] = 0.3
    await rig.do(model, stand_in, STEP)
    await rig.do(model, forward([1, 2], backward=False), forward([1, 2]), STEP)  # An evaluation, then plain training.
    assert list(await curve(rig, model, "loss")) == [2]


async def test_a_checkpoint_has_the_step_of_its_turn(rig):
    model = await rig.model()
    await rig.do(model, *[request for name in "abc" for request in (STEP, SaveCheckpoint("weights", name), STEP)])
    checkpoints = await rig.engine.checkpoints.of_run(ME, model)
    assert {checkpoint.name: checkpoint.step for checkpoint in checkpoints} == {"a": 1, "b": 3, "c": 5}


async def test_a_resumed_run_keeps_its_name_and_steps_unless_it_is_anothers(rig):
    training, runs = rig.engine.training, rig.engine.runs

    async def resume(path, metadata=None, owner=ME):
        session = await rig.engine.sessions.create(owner)
        loading = await training.resume(owner, session, 0, path, True, metadata)
        return (await rig.outcome(loading, owner)).model_id

    parent = (await rig.outcome(await training.create(ME, rig.session, 99, ModelSpec(4), {"name": "first"}))).model_id
    await rig.do(parent, forward([1, 1]), STEP, forward([1]), STEP)
    path = await rig.save(parent, "two")
    await rig.do(parent, forward([1]), STEP)
    await runs.edit(ME, parent, name="renamed", tags=None, hidden=None)
    for metadata, name in [(None, "renamed"), ({"name": "first"}, "renamed"), ({"name": "second"}, "second")]:
        child = await overview(rig, await resume(path, metadata))
        assert (child.name, child.parent_id, child.step, child.tokens) == (name, parent, 2, 3)

    await rig.engine.checkpoints.publish(ME, path, True)
    foreign = await overview(rig, await resume(path, owner=STRANGER), STRANGER)
    assert (foreign.parent_id, foreign.step, foreign.name == "renamed") == (None, 2, False)
    assert len((await runs.family(ME, parent)).children) == 3

    loaded = await rig.model()
    await rig.do(loaded, Load(path, True), forward([1]), STEP)
    await crash(rig)
    await rig.do(loaded, Load(path, True), forward([1]), STEP)  # Going back in mid-run renumbers nothing.
    assert await curve(rig, loaded, "step_tokens") == {3: 1, 4: 1}


async def test_the_silence_of_a_hung_worker_is_reported(rig):
    await rig.model()
    worker = rig.commands("Start")[-1][0]
    os.kill(worker, signal.SIGSTOP)
    await eventually(lambda: rig.stat("worker_silent_seconds") > 2)
    os.kill(worker, signal.SIGCONT)
    await rig.model()
    assert rig.stat("worker_silent_seconds") < 2


def thinned(values, **options):
    points = np.zeros(len(values), POINT)
    points["step"], points["value"] = np.arange(len(values)), values
    return thin(points, points["step"], **{"start": -np.inf, "stop": np.inf, "buckets": 100, "window": 1, **options})


@pytest.mark.parametrize("length", [201, 1234, 100_000])
def test_thinning_keeps_spikes_dips_gaps_and_both_ends(length):
    values = np.random.default_rng(length).normal(size=length)
    marked = {length // 3: 50.0, length // 3 + 1: -50.0, length // 2: np.nan, length - 2: 60.0}
    values[list(marked)] = list(marked.values())
    found = thinned(values)
    assert len(found.x) <= 203 and {0, length - 1, *marked} <= set(found.step)
    np.testing.assert_array_equal(found.value, values[found.step])
    assert thinned(values, start=10, stop=20).step.tolist() == list(range(9, 22))


def test_smoothing_is_over_every_step_and_outlives_a_huge_value():
    values = np.random.default_rng(0).normal(size=10_000)
    values[[100, 5000]] = 1e30, np.nan
    found = thinned(values, window=30)
    expected = [np.nanmean(values[max(0, step - 29) : step + 1]) for step in found.step]
    np.testing.assert_allclose(found.smoothed, expected)
    assert not len(thinned([], window=30).x)
