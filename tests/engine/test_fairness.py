"""What one tenant does, or is suspected of, costs the others nothing."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.fake_worker import CRASH, HOLD
from tests.engine.rig import ME, STEP, eventually, forward, job
from tests.support.models import tiny_model
from tinsmith.engine.outcomes import Sampled, Stepped
from tinsmith.engine.sampling import snapshots
from tinsmith.engine.sampling.limits import SequenceLimits
from tinsmith.engine.training import passes, scoring
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.weights.parameters import ModelSpec, trainable_shapes

pytestmark = pytest.mark.anyio


async def make_suspects(rig, jobs):
    """Have the worker die twice under these samples, of which those with `HOLD` stay under way."""
    sampler = await rig.base_sampler()
    await rig.engine.wait_until_ready()
    rig.switch("hold", True)
    ids = [(await rig.ask(sampler, one)).request_id for one in jobs]
    for life in (1, 2):
        await eventually(lambda: len(rig.commands("Sample")) == life * len(jobs))  # noqa: B023
        await rig.kill_worker()
    await eventually(lambda: len(rig.commands("Sample")) > 2 * len(jobs))
    return sampler, ids


async def test_suspect_samples_hold_up_no_step_and_no_other_sample(rig):
    model = await rig.model()
    sampler, _ = await make_suspects(rig, [job(HOLD)] * 24)
    assert isinstance(await rig.do(model, forward([2]), STEP), Stepped)
    assert isinstance(await rig.sample(sampler), Sampled)
    assert len(rig.commands("Sample")) == 2 * 24 + 1 + 1


async def test_each_suspect_that_is_cleared_lets_in_two_more(rig):
    _, ids = await make_suspects(rig, [job(HOLD)] * 24)
    for cleared, request_id in enumerate(ids[:7], 1):
        rig.engine.sampling.cancel(ME, request_id)
        await eventually(lambda: len(rig.commands("Sample")) == 2 * 24 + 1 + 2 * cleared)  # noqa: B023


async def test_a_suspect_is_not_blamed_for_what_runs_beside_it(rig):
    sampler, [suspect] = await make_suspects(rig, [job(HOLD)])
    poison = await rig.ask(sampler, job(CRASH))
    await eventually(lambda: rig.stat("worker_restarts_total") == 3)
    rig.switch("hold", False)
    assert isinstance(await rig.outcome(suspect), Sampled)
    assert "crashed" in (await rig.outcome(poison.request_id)).message


async def test_the_worker_learns_whose_each_sample_is(rig, monkeypatch):
    worker = rig.engine.runtime.worker
    sent = []
    monkeypatch.setattr(worker, "_send", lambda call, send=worker._send: (sent.append(call), send(call)))
    await rig.sample(await rig.base_sampler())
    async for _ in rig.engine.sampling.generate(ME, None, job()):
        pass
    assert [call.command.job.session for call in sent if call.is_sample] == [rig.session, ME]


@pytest.mark.parametrize(("shared", "expected"), [(False, 12), (True, 4)])
async def test_sessions_divide_the_queue_of_a_remote_sampler(shared, expected):
    limits = SequenceLimits(12, shared)
    inside = []

    async def enter(session):
        async with limits.enter(session, 1):
            inside.append(session)
            await asyncio.Event().wait()

    tasks = [asyncio.create_task(enter(session)) for session in "abc" * 20]
    await asyncio.sleep(0)
    assert [inside.count(session) for session in "abc"] == [expected] * 3
    for task in tasks:
        task.cancel()


async def test_checkpoints_wait_outside_the_worker_to_be_sampled_and_hold_up_no_other_session(idle_rig):
    rig = idle_rig
    await rig.start(adapter_memory_gb=4 * 3000e-9)  # Three of the fake worker's checkpoints.
    model = await rig.model()
    paths = [await rig.save(model, str(number), "sampler_weights") for number in range(12)]
    samplers = [await rig.base_sampler(path) for path in paths[1:]]
    rig.switch("hold", True)
    backlog = [await rig.ask(sampler, job(HOLD)) for sampler in samplers * 2]
    await eventually(lambda: len(rig.commands("Sample")) >= 3 * 2)
    other = await rig.base_sampler(paths[0], session=await rig.engine.sessions.create(ME))
    assert isinstance(await rig.sample(other), Sampled)
    assert len(rig.commands("Sample")) == 3 * 2 + 1
    assert rig.stat("resident_snapshots") <= 3 + snapshots.SPARE_ADAPTERS
    rig.switch("hold", False)
    assert all([isinstance(await rig.outcome(ticket.request_id), Sampled) for ticket in backlog])


async def test_opening_many_checkpoints_at_once_loads_only_a_few(rig):
    model = await rig.model()
    paths = [await rig.save(model, str(number), "sampler_weights") for number in range(9)]
    await rig.hold_worker()
    samplers = await asyncio.gather(*map(rig.base_sampler, paths))
    await eventually(lambda: len(rig.folders("snapshots")) == 9)
    rig.switch("hold", False)
    await rig.do(model, STEP)
    assert len(rig.commands("LoadSnapshot")) <= snapshots.SPARE_ADAPTERS
    assert [await rig.sampler_weight(sampler) for sampler in samplers] == [1] * 9


async def test_adapters_in_training_are_bounded_in_bytes(idle_rig):
    rig = idle_rig
    shapes = trainable_shapes(read_description(tiny_model("qwen3")), ModelSpec(4))
    await rig.start(adapter_memory_gb=2.5 * 24 * sum(map(np.prod, shapes.values())) / 1e9)
    first, _, refusal = await asyncio.gather(*(rig.model() for _ in range(3)), return_exceptions=True)
    assert isinstance(refusal, UserError) and "--adapter-memory-gb" in str(refusal)
    await rig.model(rank=1)
    await rig.outcome(await rig.engine.training.unload(ME, first))
    await rig.model()


def widened(request, width):
    examples = request.examples
    targets = examples.targets.repeat(width, axis=1)
    inputs = {"weights": np.arange(targets.size, dtype=np.float32).reshape(targets.shape)}
    return replace(request, examples=replace(examples, targets=targets, inputs=inputs))


@pytest.mark.parametrize(("extra", "segments"), [(0, [2]), (1, [1, 1])])
async def test_wide_targets_pad_nobody_elses(rig, extra, segments):
    wide, narrow = await rig.model(), await rig.model()
    await rig.hold_worker()
    first = await rig.submit(wide, widened(forward([1]), passes.MOST_SHARED_TARGETS + extra))
    second = await rig.submit(narrow, forward([2]))
    rig.switch("hold", False)
    await rig.outcome(first)
    await rig.outcome(second)
    assert [len(run) for run, _ in rig.commands("Run")[1:]] == segments


async def test_a_loss_that_is_summed_in_parts_is_the_same(monkeypatch):
    monkeypatch.setattr(scoring, "SCORES_AT_ONCE", 6)
    scored = await scoring.score(widened(forward([1] * 5), 3), [np.full((5, 3), -1, np.float32)])
    assert scored.metrics == {"loss:sum": sum(range(15))}
