"""Samplers, their weights, and sample requests."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.fake_worker import HOLD
from tests.engine.rig import ME, STEP, STRANGER, eventually, forward, job
from tinsmith.engine import runtime
from tinsmith.engine.errors import BusyError, GoneError, WorkerError
from tinsmith.engine.outcomes import Failure, Sampled
from tinsmith.engine.requests import Forward, MakeSampler, Rejected, Span
from tinsmith.engine.sampling import samplers, service, snapshots, stability
from tinsmith.errors import NotFoundError
from tinsmith.protocol.sampling import SampleProgress, SampleResult
from tinsmith.protocol.training import Examples

pytestmark = pytest.mark.anyio


async def stepwise_samplers(rig, model, count, **options):
    """Returns each sampler with its weight."""
    made = {}
    for _ in range(count):
        await rig.do(model, forward([1]), STEP)
        made[await rig.sampler(model, **options)] = await rig.weight(model)
        await rig.settled()
    return made


async def test_snapshots_never_change_and_few_stay_in_the_worker(rig):
    made = await stepwise_samplers(rig, await rig.model(), 8)
    assert {sampler: await rig.sampler_weight(sampler) for sampler in made} == made
    assert rig.commands("LoadSnapshot")
    assert rig.stat("resident_snapshots") == 1 + snapshots.SPARE_ADAPTERS


async def test_a_large_adapters_older_snapshots_leave_the_worker_and_come_back_when_asked_for(rig, monkeypatch):
    monkeypatch.setattr(snapshots, "LARGE_ADAPTER_BYTES", 1)
    made = await stepwise_samplers(rig, await rig.model(), 3)
    assert rig.stat("resident_snapshots") == 1
    assert {sampler: await rig.sampler_weight(sampler) for sampler in made} == made
    assert len(rig.commands("LoadSnapshot")) == 2


async def test_inflight_samplers_follow_the_latest_inflight_save_only(rig):
    model = await rig.model()
    made = await stepwise_samplers(rig, model, 3, inflight=True)
    await stepwise_samplers(rig, model, 1)
    assert {await rig.sampler_weight(sampler) for sampler in made} == {max(made.values())}
    assert len(rig.folders("snapshots")) == 2


async def test_the_disk_budget_evicts_the_least_recently_used_and_says_so(idle_rig):
    rig = idle_rig
    await rig.start(snapshot_budget_gb=3000e-9)
    model = await rig.model()
    first, second, _ = await stepwise_samplers(rig, model, 3)
    await rig.sample(first)
    await stepwise_samplers(rig, model, 1)
    assert "evicted to keep within --snapshot-budget-gb" in (await rig.sample(second)).message
    assert isinstance(await rig.sample(first), Sampled)
    assert len(rig.folders("snapshots")) == 3


async def test_only_the_last_few_full_snapshots_are_kept(rig):
    oldest, *kept = await stepwise_samplers(rig, await rig.model(rank=0), snapshots.FULL_KEPT + 1)
    assert rig.stat("resident_snapshots") == 1
    assert "were evicted" in (await rig.sample(oldest)).message
    assert all([isinstance(await rig.sample(sampler), Sampled) for sampler in kept])


async def test_a_model_keeps_a_bounded_number_of_samplers_but_a_running_sample_ends_well(rig, monkeypatch):
    monkeypatch.setattr(samplers, "UNNAMED_KEPT", 3)
    model = await rig.model()
    oldest = await rig.sampler(model)
    rig.switch("hold", True)
    running = await rig.ask(oldest, job(HOLD))
    await stepwise_samplers(rig, model, 4)
    await rig.kill_worker()
    rig.switch("hold", False)
    assert isinstance(await rig.outcome(running.request_id), Sampled)
    with pytest.raises(NotFoundError, match="evicted"):
        await rig.ask(oldest)
    await eventually(lambda: len(rig.folders("snapshots")) == 3)


async def test_a_restart_remembers_which_samplers_are_in_use(rig, monkeypatch):
    monkeypatch.setattr(samplers, "UNNAMED_KEPT", 3)
    model = await rig.model()
    reference = await rig.sampler(model)
    unused, _ = await stepwise_samplers(rig, model, 2)
    await rig.sample(reference)
    await rig.do(model, STEP)  # The journal now has no sample left to run again.
    await rig.kill_server()
    await rig.sampler(model)
    assert await rig.sampler_weight(reference) == 1
    with pytest.raises(NotFoundError, match="evicted"):
        await rig.ask(unused)


async def test_inflight_samplers_do_not_follow_a_failed_save_after_a_restart(rig):
    model = await rig.model()
    sampler = await rig.sampler(model, inflight=True)
    await rig.settled()
    rig.switch("refuse-publish", True)
    assert "memory" in (await rig.do(model, MakeSampler(99, inflight=True))).message
    await rig.kill_server()
    assert await rig.sampler_weight(sampler) == 1


async def test_a_sampler_keeps_its_weights_when_its_checkpoint_is_replaced(rig):
    model = await rig.model()
    path = await rig.save(model, "latest", "sampler_weights")
    old = await rig.base_sampler(path)
    await rig.sample(old)
    await rig.do(model, forward([2]), STEP)
    await rig.save(model, "latest", "sampler_weights")
    await rig.kill_server()
    assert (await rig.sampler_weight(old), await rig.sampler_weight(await rig.base_sampler(path))) == (1, 3)


async def test_a_repeated_sample_runs_once_and_a_rejected_one_fails(rig):
    sampler = await rig.base_sampler()
    submitted = [await rig.engine.sampling.submit(ME, sampler, 5, job(num_samples=2)) for _ in range(2)]
    assert submitted[0] == submitted[1]
    assert (
        len(set(submitted[0].sequence_ids)) == len((await rig.outcome(submitted[0].request_id)).result.completions) == 2
    )
    assert len(rig.commands("Sample")) == 1
    assert await rig.sample(sampler, Rejected("Bad.")) == Failure("Bad.", by_user=True)


async def test_a_restart_reruns_only_undelivered_samples(rig):
    sampler = await rig.base_sampler()
    delivered = await rig.ask(sampler, job(1))
    await rig.outcome(delivered.request_id)
    undelivered = await rig.ask(sampler, job(2), layout={"first": 3})
    await rig.kill_server()
    assert (await rig.outcome(undelivered.request_id)).layout == {"first": 3}
    with pytest.raises(GoneError):
        await rig.outcome(delivered.request_id)


async def test_cancelling_reaches_the_worker(rig):
    rig.switch("hold", True)
    await rig.engine.wait_until_ready()
    ids = await rig.ask(await rig.base_sampler(), job(HOLD))
    rig.engine.sampling.cancel(ME, ids.request_id)
    assert "cancelled" in (await rig.outcome(ids.request_id)).message
    await eventually(lambda: rig.commands("Cancel") and not rig.stat("queued_sample_requests"))


async def test_batched_polling_reports_each_client_its_own_requests_even_across_a_restart(rig):
    sampler = await rig.base_sampler()
    clone = await rig.engine.samplers.join(ME, sampler)
    rig.switch("hold", True)
    good, bad, held = [
        (await rig.engine.sampling.submit(ME, sampler, clone * 10**9 + index, request)).request_id
        for index, request in enumerate([job(), Rejected("Bad."), job(HOLD)])
    ]
    await rig.ask(sampler)
    seen, cursor = [], 0
    while len(seen) < 2:
        ended, cursor = await rig.engine.sampling.completions(ME, sampler, clone, cursor, 60)
        seen += ended
    assert sorted(seen) == [(good, True), (bad, False)]
    await rig.kill_server(lambda: rig.switch("hold", False))
    while (held, True) not in seen:
        seen, cursor = await rig.engine.sampling.completions(ME, sampler, clone, cursor, 60)
        assert seen
    assert await rig.engine.samplers.join(ME, sampler) == clone + 1


async def test_a_backlog_of_samples_waits_outside_the_worker_and_is_bounded(idle_rig, monkeypatch):
    monkeypatch.setattr(runtime, "SEQUENCES_PER_SESSION", 8)
    monkeypatch.setattr(service, "TENANT_REQUESTS", 20)
    rig = idle_rig
    await rig.start()
    big, small = await rig.base_sampler(), await rig.base_sampler(session=await rig.engine.sessions.create(ME))
    rig.switch("hold", True)
    backlog = [await rig.ask(big, job(HOLD, num_samples=4)) for _ in range(20)]
    with pytest.raises(BusyError):
        await rig.ask(big)
    await rig.sample(small)
    monkeypatch.setattr(service, "TENANT_REQUESTS", 21)
    await rig.sample(await rig.sampler(await rig.model()))
    assert len(rig.commands("Sample")) == 2 + 2
    rig.switch("hold", False)
    assert all([isinstance(await rig.outcome(ids.request_id), Sampled) for ids in backlog])


async def test_streams_end_with_the_result_and_are_cancelled_when_closed(rig):
    path = await rig.save(await rig.model(), "a", "sampler_weights")
    news = [item async for item in rig.engine.sampling.generate(ME, path, job(stream=True))]
    assert [type(item) for item in news] == [SampleProgress, SampleResult]
    rig.switch("hold", True)
    closed, broken = (rig.engine.sampling.generate(ME, None, job(HOLD, stream=True)) for _ in range(2))
    await asyncio.gather(anext(closed), anext(broken))
    await closed.aclose()
    await eventually(lambda: rig.commands("Cancel"))
    await rig.kill_worker()
    with pytest.raises(WorkerError):
        await anext(broken)


def stable_request(ids, tokens):
    """One prompt position, then the sampled tokens."""
    targets = np.array([7, *tokens], np.int32)
    inputs = {"logprobs": np.zeros((4, 1), np.float32), "advantages": np.array([[0], [1], [1], [1]], np.float32)}
    examples = Examples(np.array([4], np.int32), targets, targets[:, None], "stable_reinforce", {}, inputs)
    return Forward(examples, True, spans=(Span(0, 1, 3, ids.sequence_ids[1], 0),))


async def recorded(rig, sampler, **options):
    ids = await rig.ask(sampler, job(num_samples=2, **options), record=True)
    completion = (await rig.outcome(ids.request_id)).result.completions[1]
    return stable_request(ids, completion.tokens), completion


async def test_stability_records_survive_a_restart_and_enter_the_loss(rig):
    model, sampler = await rig.model(), await rig.base_sampler()
    request, completion = await recorded(rig, sampler)
    assert completion.top_k is None
    assert (await recorded(rig, sampler, top_k_logprobs=2))[1].top_k.ids.shape == (3, 2)
    await rig.do(model, forward([3]), STEP)
    await rig.kill_server()
    scored = await rig.do(model, request)
    assert scored.scores.shape == (4, 1)
    assert scored.metrics["loss:sum"] == pytest.approx(3 * 4, rel=1e-5)  # The trainer agrees with the sampler: q = p.
    await rig.do(model, STEP)
    weight = await rig.weight(model)
    centering = stability.TOP_K * np.exp(-4)
    assert (await rig.do(model, request)).metrics["loss:sum"] == pytest.approx(3 * weight * (1 - centering), rel=1e-5)


async def test_stable_reinforce_refuses_what_it_has_no_record_of(rig, monkeypatch):
    model, sampler = await rig.model(), await rig.base_sampler()
    request, completion = await recorded(rig, sampler)
    other_tokens = replace(request.examples, targets=request.examples.targets + 1)
    unrecorded = stable_request(await rig.ask(sampler, job(num_samples=2)), completion.tokens)
    assert "differ" in (await rig.do(model, replace(request, examples=other_tokens))).message
    assert "provenance span" in (await rig.do(model, replace(request, spans=()))).message
    assert "record_stability_info" in (await rig.do(model, unrecorded)).message

    session = await rig.engine.sessions.create(STRANGER)
    await rig.engine.training.create(STRANGER, session, 0, rig.engine.training.spec(ME, model))
    theirs = await rig.engine.training.submit(STRANGER, f"{session}:train:0", 1, request)
    assert "no stability record" in (await rig.outcome(theirs, STRANGER)).message

    monkeypatch.setattr(stability, "BUDGET_BYTES", stability.LEAST_BYTES)
    await recorded(rig, sampler)
    assert "no stability record" in (await rig.do(model, request)).message
