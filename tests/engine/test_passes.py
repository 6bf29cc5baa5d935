"""How requests are cut into passes, on a worker that answers each token with itself."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.batching.test_prefixes import group
from tests.support.trees import plain_examples
from tinsmith.engine.supervisor.isolation import CrashRecord
from tinsmith.engine.training import gathering
from tinsmith.engine.training.passes import Passes, Work
from tinsmith.protocol.commands import Done, GraphLimits

pytestmark = pytest.mark.anyio


class EchoWorker:
    tokens_per_pass = 600
    tokens_per_group = 750
    graph_limits = GraphLimits()

    def __init__(self, shares_prefixes=True):
        self.shares_prefixes = shares_prefixes
        self.passes = []
        """For each, its segments' models and counts of datums."""

    def call(self, run, *_):
        self.passes.append([(segment.model_id, len(segment.examples.lengths)) for segment in run.segments])
        answer = asyncio.get_running_loop().create_future()
        answer.set_result(Done(0, [segment.examples.inputs["weights"] for segment in run.segments]))
        return SimpleNamespace(answer=answer, seconds=600.0)


async def passes_for(*requests, shares_prefixes=True):
    """Each request is a model and its datums. Every one must get its scores in the order in which it sent them."""
    worker = EchoWorker(shares_prefixes)
    passes = Passes(worker)
    works = [Work(model_id, plain_examples(datums), True, CrashRecord(), True) for model_id, datums in requests]
    for work in works:
        passes.add(work)
    for work in works:
        await work.ended.wait()
        np.testing.assert_array_equal(np.concatenate(work.scores), work.examples.inputs["weights"])
    return worker.passes


async def test_a_group_with_a_long_prompt_fits_one_pass():
    request = "a", group(0, prompt=1000, replies=32)
    assert await passes_for(request) == [[("a", 32)]]
    assert await passes_for(request, shares_prefixes=False) == [[("a", 1)]] * 32


@pytest.mark.parametrize(("replies", "sizes"), [(16, [16]), (17, [12, 5])])
async def test_a_group_that_is_a_little_too_large_goes_whole(replies, sizes):
    """Its prompt is too short to stretch the pass."""
    assert await passes_for(("a", group(0, prompt=100, replies=replies))) == [[("a", size)] for size in sizes]


async def test_passes_end_between_groups_even_if_those_came_shuffled():
    datums = [datum for seed in range(5) for datum in group(seed, prompt=100, replies=4)]
    shuffled = [datums[index] for index in np.random.default_rng(0).permutation(20)]
    assert await passes_for(("a", shuffled)) == [[("a", 8)], [("a", 8)], [("a", 4)]]


async def test_a_group_that_came_in_two_requests_has_one_pass():
    datums = group(0, prompt=100, replies=6) + group(1, prompt=150, replies=8)
    assert await passes_for(("a", datums[:9]), ("a", datums[9:])) == [[("a", 6)], [("a", 3), ("a", 5)]]


async def test_each_tenant_pays_for_its_own_copy_of_a_prompt():
    datums = group(0, prompt=200, replies=2)
    assert await passes_for(*((model_id, datums) for model_id in "abc")) == [[("a", 2), ("b", 2)], [("c", 2)]]


async def one_by_one(passes, model_ids, tokens=20, after_each=lambda: None):
    """The requests come far enough apart that an idle worker could start on each."""
    works = [Work(model_id, plain_examples([[1] * tokens]), True, CrashRecord(), True) for model_id in model_ids]
    for work in works:
        passes.add(work)
        for _ in range(5):
            await asyncio.sleep(0)
        after_each()
    for work in works:
        await work.ended.wait()


@pytest.fixture
def patient(monkeypatch):
    """No clock ends a wait."""
    monkeypatch.setattr(gathering, "RECENT_SECONDS", 600)
    monkeypatch.setattr(gathering, "LONGEST_PAUSE", 600)


@pytest.mark.parametrize(("tokens", "sizes"), [(20, [1, 1, 1, 3, 3]), (100, [1] * 9)])
async def test_tenants_that_train_in_step_share_a_pass_if_their_requests_are_small(patient, tokens, sizes):
    worker = EchoWorker()
    passes = Passes(worker)
    await one_by_one(passes, "abc", tokens=100)
    for _ in range(2):
        await one_by_one(passes, "abc", tokens)
    assert [len(each) for each in worker.passes] == sizes


async def test_a_tenant_that_stays_away_is_waited_for_only_once(patient, monkeypatch):
    passes = Passes(EchoWorker())
    await one_by_one(passes, "ab", tokens=100)
    with monkeypatch.context() as briefly:
        briefly.setattr(gathering, "LONGEST_PAUSE", 0.001)
        await one_by_one(passes, "a")
    async with asyncio.timeout(60):
        await one_by_one(passes, "a")


class SimulatedTime:
    """Stands in for the event loop's clock and timers."""

    def __init__(self):
        self.now = 0.0
        self.timers = []

    def time(self):
        return self.now

    def call_at(self, when, callback):
        timer = SimpleNamespace(when=when, callback=callback, cancel=lambda: self.timers.remove(timer))
        self.timers.append(timer)
        return timer

    def pass_by(self, seconds):
        self.now += seconds
        for timer in [timer for timer in self.timers if timer.when <= self.now]:
            timer.callback()


@pytest.fixture
def clock(monkeypatch):
    simulated = SimulatedTime()
    monkeypatch.setattr(gathering, "asyncio", SimpleNamespace(get_running_loop=lambda: simulated))
    return simulated


@pytest.mark.parametrize(
    ("pass_ms", "pauses_ms", "arrivals", "gathered"),
    [
        (200, [20] * 7, "bcdefgh", 8),
        (200, [20, 20, 60, 20], "bcde", 3),
        (200, [45] * 7, "bcdefgh", 5),
        (20, [5, 11], "bc", 2),
        (200, [30, 30], "ab", 2),
    ],
    ids=["one client sends for eight", "a long pause", "the last pass's time", "a short pass", "one sends twice"],
)
def test_the_wait_goes_on_while_expected_tenants_keep_coming(clock, pass_ms, pauses_ms, arrivals, gathered):
    waiting = gathering.Gathering(on_timeout=lambda: None)
    waiting.note_pass("abcdefgh", pass_ms / 1000)
    waiting.begin()
    waiting.note_arrival("a")

    requests = 1
    for pause, model_id in zip(pauses_ms, arrivals, strict=True):
        clock.pass_by(pause / 1000)
        requests += waiting.is_waiting
        waiting.note_arrival(model_id)
    assert (requests, waiting.is_waiting, clock.timers) == (gathered, False, [])


ONE_REQUEST = GraphLimits(tokens=20, datums=1, models=1)


@pytest.mark.parametrize(
    ("limits", "pause_ms", "sizes"),
    [
        (ONE_REQUEST, 6, [1, 3]),
        (ONE_REQUEST, 12, [1, 1, 2]),
        (ONE_REQUEST, 4, [4]),
        (replace(ONE_REQUEST, tokens=19), 12, [4]),
        (replace(ONE_REQUEST, datums=0), 12, [4]),
        (replace(ONE_REQUEST, models=0), 12, [4]),
    ],
    ids=["a long wait", "a longer one", "a short one", "too many tokens", "too many datums", "too many models"],
)
async def test_a_long_wait_is_filled_with_passes_that_fit_a_graph(patient, clock, limits, pause_ms, sizes):
    worker = EchoWorker()
    worker.graph_limits = limits
    passes = Passes(worker)
    await one_by_one(passes, "abcd", tokens=100)

    rounds = []
    for _ in range(3):
        worker.passes.clear()
        async with asyncio.timeout(60):
            await one_by_one(passes, "abcd", after_each=lambda: clock.pass_by(pause_ms / 1000))
        rounds.append([len(each) for each in worker.passes])
    assert rounds == [[4], sizes, sizes]


@pytest.mark.parametrize(("images", "fits"), [((), True), ((object(),), False)])
async def test_a_request_with_images_fits_no_graph(images, fits):
    worker = EchoWorker(shares_prefixes=False)
    worker.graph_limits = ONE_REQUEST
    passes = Passes(worker)
    passes.add(Work("a", replace(plain_examples([[1] * 20]), images=images), True, CrashRecord(), True))
    assert passes._fit_a_graph() == fits
    passes.withdraw("a")


def test_a_quick_pass_does_not_shorten_the_wait_and_a_time_out_forgets_only_the_absent(clock):
    waiting = gathering.Gathering(on_timeout=lambda: None)
    waiting.note_pass("abc", 0.2)
    waiting.begin()
    for model_id in "abc":
        clock.pass_by(0.02)
        waiting.note_arrival(model_id)
    waiting.note_pass("abc", 0.2)

    waiting.begin()
    waiting.note_arrival("a")
    assert waiting.will_wait_long
    waiting.note_pass("a", 0.002)
    waiting.note_arrival("b")
    clock.pass_by(0.04)
    assert waiting.is_waiting
    clock.pass_by(0.02)
    assert not waiting.is_waiting

    waiting.begin()
    assert waiting.is_waiting and not waiting.will_wait_long
    waiting.note_arrival("a")
    assert not waiting.is_waiting
