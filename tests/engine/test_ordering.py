"""The order of training requests, their futures, and how they share passes."""

import asyncio
import random

import pytest

from tests.engine.fake_worker import NAN, TOKENS_PER_PASS
from tests.engine.rig import ME, STEP, eventually, forward
from tinsmith.engine import futures
from tinsmith.engine.catalog.history import POINTS, History
from tinsmith.engine.errors import BusyError, GoneError
from tinsmith.engine.outcomes import Failure, Scored, Unloaded
from tinsmith.engine.requests import Rejected
from tinsmith.engine.training import service
from tinsmith.errors import NotFoundError, UserError
from tinsmith.weights.parameters import ModelSpec

pytestmark = pytest.mark.anyio


async def test_requests_run_once_and_by_number_however_they_arrive(rig):
    model = await rig.model()
    numbered = list(
        enumerate([forward([1]), forward([2]), STEP, forward([100], backward=False), forward([4]), STEP], 1)
    )
    arrivals = random.Random(0).sample(numbered * 3, k=18)
    ids = await asyncio.gather(*(rig.submit(model, request, seq) for seq, request in arrivals))
    assert len(set(ids)) == 6
    assert await rig.submit(model, STEP, 6) in ids
    assert await rig.weight(model) == 1 + 3 + (3 / 2 + 4)


async def test_a_repeated_creation_makes_one_model(rig):
    ids = await asyncio.gather(*(rig.engine.training.create(ME, rig.session, 7, ModelSpec(4)) for _ in range(3)))
    assert {(await rig.outcome(request_id)).model_id for request_id in ids} == {f"{rig.session}:train:7"}
    assert len(rig.commands("Create")) == 1


@pytest.mark.parametrize(("spec", "word"), [(ModelSpec(257), "max_lora_rank"), (ModelSpec(4, head="value"), "value")])
async def test_what_the_backend_cannot_train_is_refused(rig, spec, word):
    await rig.engine.wait_until_ready()
    with pytest.raises(UserError, match=word):
        await rig.engine.training.create(ME, rig.session, 0, spec)


async def test_a_rejected_request_fails_at_once_and_uses_up_its_number(rig):
    model = await rig.model()
    assert await rig.outcome(await rig.submit(model, Rejected("Bad."), 2)) == Failure("Bad.", by_user=True)
    await rig.submit(model, forward([5]), 1)
    assert (await rig.outcome(await rig.submit(model, STEP, 3))).metrics == {"grad_norm": 5}


async def test_a_number_that_never_comes_is_skipped_and_fails_if_it_comes_late(idle_rig):
    rig = idle_rig
    await rig.start(gap_timeout=0.2)
    model = await rig.model()
    assert isinstance(await rig.outcome(await rig.submit(model, forward([5]), 3)), Scored)
    assert "skipped" in (await rig.outcome(await rig.submit(model, forward([7]), 1))).message
    assert (await rig.do(model, STEP)).metrics == {"grad_norm": 5}


async def test_a_large_request_is_split_at_whole_datums(rig):
    datums = [[1] * 7, [2] * 7, [3] * 7, [4] * 40, [5]]
    scored = await rig.do(await rig.model(), forward(*datums))
    assert [len(segments[0][1]) for segments, _ in rig.commands("Run")] == [14, 7, 40, 1]
    assert scored.scores.shape == (62, 1)
    assert scored.metrics == {"loss:sum": 62}


async def test_requests_that_arrive_during_a_pass_share_the_next(rig):
    models = [await rig.model() for _ in range(3)]
    await rig.hold_worker()
    ids = [await rig.submit(model, forward([1, 2])) for model in models * 2]
    ids.append(await rig.submit(models[0], forward([9], backward=False)))
    rig.switch("hold", False)
    await asyncio.gather(*map(rig.outcome, ids))
    assert [(len(segments), backward) for segments, backward in rig.commands("Run")] == [
        (1, True),
        (6, True),
        (1, False),
    ]


async def test_a_backlog_does_not_starve_a_small_tenant(rig):
    big, small = await rig.model(), await rig.model()
    await rig.hold_worker()
    backlog = [await rig.submit(big, forward(*[[1] * TOKENS_PER_PASS] * 10)) for _ in range(10)]
    request = await rig.submit(small, forward([2]))
    rig.switch("hold", False)
    await asyncio.gather(*map(rig.outcome, [*backlog, request]))
    assert [segments[0][0] for segments, _ in rig.commands("Run")].index(small) <= 3


async def test_a_backlog_of_steps_does_not_starve_a_small_tenant(rig):
    big, small = await rig.model(), await rig.model()
    await rig.hold_worker()
    for _ in range(20):
        await rig.submit(big, STEP)
    await rig.submit(small, STEP)
    rig.switch("hold", False)
    await rig.settled()
    assert rig.commands("Step").index([small]) <= 1


@pytest.mark.parametrize("reason", ["full", "draining"])
async def test_a_number_is_not_skipped_while_the_server_holds_up_its_batch(rig, monkeypatch, reason):
    """The SDK sends a batch's first chunk only once all the others have been accepted."""
    model = await rig.model()
    await rig.hold_worker()
    await rig.submit(model, forward([2]), 2)
    with monkeypatch.context() as patch:
        if reason == "full":
            patch.setattr(service, "SERVER_BYTES", 1)
        else:
            patch.setattr(rig.engine.sessions, "draining", True)
        for _ in range(3):
            with pytest.raises(BusyError):
                await rig.submit(model, forward([3]), 3)
            rig.engine.training.sweep(30)
    rig.switch("hold", False)
    for seq in (3, 1):
        await rig.submit(model, forward([seq]), seq)
    assert (await rig.do(model, STEP)).metrics == {"grad_norm": 6}


async def test_a_full_queue_pushes_back_but_lets_in_the_number_it_waits_for(rig, monkeypatch):
    monkeypatch.setattr(service, "MODEL_BYTES", 20)
    model, other = await rig.model(), await rig.model()
    await rig.submit(model, forward([1, 2]), 2)
    with pytest.raises(BusyError):
        await rig.submit(model, STEP, 3)
    assert isinstance(await rig.do(other, forward([1])), Scored)
    await rig.submit(model, forward([4]), 1)
    await rig.settled()
    assert (await rig.outcome(await rig.submit(model, STEP, 3))).metrics == {"grad_norm": 7}
    with pytest.raises(UserError, match="ahead"):
        await rig.submit(model, STEP, 10**18)


async def test_a_tenant_is_told_of_numbers_that_are_not_finite_and_can_go_on(rig):
    model = await rig.model()
    assert "Datum 0" in (await rig.do(model, forward([NAN]))).message
    assert "skipped" in (await rig.do(model, STEP)).message
    await rig.do(model, forward([2]), STEP)
    await rig.kill_worker()
    assert await rig.weight(model) == 3
    assert [point["grad_norm"] for point in await rig.engine.runs.history(ME, model)] == [None, 2]


async def test_outcomes_outlast_delivery_for_a_while(rig, monkeypatch):
    monkeypatch.setattr(futures, "DELIVERED_TRAINING", 2)
    model = await rig.model()
    unfetched, first = await rig.submit(model, forward([1])), await rig.submit(model, forward([2]))
    assert await rig.outcome(first) is await rig.outcome(first)
    await rig.do(model, STEP, STEP)
    with pytest.raises(GoneError):
        await rig.outcome(first)
    assert isinstance(await rig.outcome(unfetched), Scored)


async def test_samples_push_out_no_training_outcome(rig, monkeypatch):
    monkeypatch.setattr(futures, "DELIVERED_TRAINING", 2)
    monkeypatch.setattr(futures, "DELIVERED_SAMPLES", 2)
    step, sampler = await rig.submit(await rig.model(), STEP), await rig.base_sampler()
    stepped = await rig.outcome(step)
    for _ in range(3):
        await rig.sample(sampler)
    assert await rig.outcome(step) is stepped


async def test_unfetched_outcomes_are_bounded_in_bytes(rig, monkeypatch):
    monkeypatch.setattr(futures, "UNCLAIMED_BYTES", 100)  # Each has 80 bytes of scores and losses.
    model = await rig.model()
    oldest, *others = [await rig.submit(model, forward([1] * 10)) for _ in range(3)]
    await rig.settled()
    with pytest.raises(GoneError):
        await rig.outcome(oldest)
    assert all([isinstance(await rig.outcome(other), Scored) for other in others])


async def test_unloading_follows_the_earlier_requests(rig):
    model = await rig.model()
    earlier = await rig.submit(model, forward([1]))
    assert await rig.outcome(await rig.engine.training.unload(ME, model)) == Unloaded(model)
    assert isinstance(await rig.outcome(earlier), Scored)
    await eventually(lambda: rig.stat("fake_models") == 0)
    with pytest.raises(NotFoundError):
        await rig.submit(model, STEP)


def test_history_is_bounded_evenly_spread_and_ends_at_the_latest_step():
    history = History()
    for seq in [*range(1, 5002), 17]:
        history.add(seq, loss=seq, tokens=1, grad_norm=1, learning_rate=1)
    steps = [point["step"] for point in history.points]
    assert len(steps) <= POINTS
    assert steps == [*range(8, 5001, 8), 5001]
