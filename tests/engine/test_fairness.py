"""What one tenant does, or is suspected of, costs the others nothing."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.fake_worker import CRASH, HOLD
from tests.engine.rig import ME, STEP, eventually, forward, job
from tinsmith.engine.outcomes import Sampled, Stepped
from tinsmith.engine.training import passes, scoring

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
