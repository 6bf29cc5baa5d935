"""The scheduler over a toy model whose every draw depends on all that its pages hold, so that any mix-up shows."""

import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import tiny_model
from tests.support.sampling import LIMITS, finish
from tinsmith.errors import NotFoundError, UserError
from tinsmith.protocol.sampling import PromptScores, PromptScoring, SampleJob, SampleProgress
from tinsmith.samplers.builtin.runner import BASE, DecodeOutput, Limits
from tinsmith.samplers.builtin.scheduler import Scheduler
from tinsmith.weights.parameters import ModelSpec

ADAPTER, FULL = ModelSpec(rank=1), ModelSpec(rank=0)


class ToyRunner:
    """Two layers. The first caches tokens, and the second caches a digest of what each token sees in the first.

    With `keep_pages`, it does not tell the scheduler of its window. With `states` among its limits, a recurrent layer
    lies before both, whose state is a digest of all the tokens so far.
    """

    def __init__(self, window=None, keep_pages=False, **limits):
        self.window = window
        self.limits = Limits(**LIMITS | limits, window=None if keep_pages else window)
        self.bases, self.prefilled, self.batches, self.last = {BASE: BASE}, 0, [], {}
        self.sleep()

    def publish(self, snapshot, spec, tensors):
        self.bases[snapshot] = BASE if spec.is_lora else snapshot
        return self.bases[snapshot]

    def drop(self, snapshot):
        del self.bases[snapshot]

    def sleep(self):
        self.cache = np.full((2, self.limits.pages, self.limits.page_size), -1)
        self.states = np.full(self.limits.states, 7)

    def copy_pages(self, sources, targets):
        self.cache[:, list(targets)] = self.cache[:, list(sources)]

    def copy_states(self, sources, targets):
        assert len(set(targets)) == len(targets)
        self.states[list(targets)] = self.states[list(sources)]

    def prefill(self, chunks):
        self._check({chunk.snapshot for chunk in chunks})
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.limits.prefill_tokens
        spans = [(c.snapshot, c.start, c.tokens, c.source_state, c.target_state) for c in chunks]
        rows = [
            (chunk.snapshot, chunk.pages, position, token)
            for chunk, tokens in zip(chunks, self._recur(spans), strict=True)
            for position, token in enumerate(tokens, chunk.start)
        ]
        self.prefilled += len(rows)
        self._forward(rows)
        return [self._score(chunk) if chunk.scoring else None for chunk in chunks]

    def decode(self, batch):
        self._check({snapshot for snapshot, _ in batch.runs})
        self.batches.append(batch.runs)
        snapshots = np.repeat(*zip(*batch.runs, strict=True))
        inputs = [
            self.last[slot] if token < 0 else token for slot, token in zip(batch.slots, batch.tokens, strict=True)
        ]
        if self.limits.states:
            spans = zip(snapshots, batch.positions, np.array(inputs)[:, None], batch.states, batch.states, strict=True)
            inputs = [token for [token] in self._recur(list(spans))]
        self._forward(list(zip(snapshots, batch.pages, batch.positions, inputs, strict=True)))
        states = np.array([self._read(1, *row) for row in zip(batch.pages, batch.positions, strict=True)])
        tokens = ((states + (batch.keys >> 40).astype(int)) % 12).astype(np.int32)
        self.last |= dict(zip(batch.slots, tokens, strict=True))
        return lambda: DecodeOutput(tokens, -states.astype(np.float32))

    def _check(self, snapshots):
        assert len({self.bases[snapshot] for snapshot in snapshots}) == 1
        assert len(snapshots - {BASE}) <= self.limits.snapshots

    def _recur(self, spans):
        """Takes (snapshot, start, tokens, source, target), and gives what stands for each of those tokens."""
        if not self.limits.states:
            return [tokens for _, _, tokens, _, _ in spans]
        targets = {target for *_, target in spans}
        assert len(targets) == len(spans)
        assert all(source == target or source not in targets for *_, source, target in spans)
        outputs = []
        for snapshot, start, tokens, source, target in spans:
            outputs.append([int(self.states[source]) if start else 0])
            for token in tokens:
                outputs[-1].append(zlib.crc32(np.int64([snapshot, token]), outputs[-1][-1]))
            self.states[target] = outputs[-1][-1]
        return [digests[1:] for digests in outputs]

    def _forward(self, rows):
        for snapshot, pages, position, token in rows:
            self._write(0, pages, position, 100 * snapshot + token)
        for _, pages, position, _ in rows:
            self._write(1, pages, position, self._read(0, pages, position))

    def _write(self, layer, pages, position, value):
        page, offset = divmod(position, self.limits.page_size)
        self.cache[layer, pages[page], offset] = value

    def _read(self, layer, pages, position):
        first = max(0, position + 1 - self.window) if self.window else 0
        return zlib.crc32(self.cache[layer, pages].ravel()[first : position + 1], int(position)) % 2**20

    def _score(self, chunk):
        end = chunk.start + len(chunk.tokens)
        tokens = chunk.scoring.next_tokens
        assert len(tokens) <= len(chunk.tokens)
        states = [self._read(1, chunk.pages, position) for position in range(end - len(tokens), end)]
        return PromptScores(-(states + tokens).astype(np.float32))


def toy(**limits):
    runner = ToyRunner(**limits)
    sampler = Scheduler(runner, tiny_model("qwen3"))
    for name, spec in [("a", ADAPTER), ("b", ADAPTER), ("full", FULL)]:
        sampler.publish(name, spec, [])
    return sampler, runner


def job(snapshot=None, length=9, max_tokens=5, seed=0, **options):
    return SampleJob(snapshot, np.arange(length, dtype=np.int32), max_tokens, seed, **options)


def plain(result):
    completions = [(c.tokens.tolist(), c.logprobs.tolist(), c.stop_reason) for c in result.completions]
    return completions, result.prompt and result.prompt.logprobs.tolist()


@st.composite
def random_jobs(draw):
    prompt = np.arange(draw(st.integers(1, 14)), dtype=np.int32)
    prompt[draw(st.integers(0, 14)) :] += 1
    return SampleJob(
        draw(st.sampled_from([None, "a", "a", "b", "full"])),
        prompt,
        max_tokens=draw(st.integers(1, 10)),
        seed=draw(st.sampled_from([0, 1, 2**63 - 1])),
        num_samples=draw(st.integers(1, 5)),
        stop_tokens=draw(st.sampled_from([(), (3,), (*range(20, 30), 3)])),
        scoring=draw(st.none() | st.builds(PromptScoring, st.integers(1, len(prompt)))),
        stream=draw(st.booleans()),
        session=draw(st.sampled_from(["ada", "ada", "bob", "eve"])),
    )


@st.composite
def tight_limits(draw):
    page_size = draw(st.sampled_from([1, 2, 4]))
    sizes = {
        name: draw(st.integers(1, most)) for name, most in dict(max_sequences=9, snapshots=3, prefill_tokens=20).items()
    }
    pages = 24 // page_size + draw(st.integers(1, 12))
    return dict(pages=pages, page_size=page_size, overlap=draw(st.booleans()), **sizes)


ACTIONS = st.lists(random_jobs() | st.integers(1, 6) | st.sampled_from(["sleep", "cancel"]), min_size=4)
"""Each is a job to submit, a number of steps to run, or what it says."""


@settings(max_examples=200)
@given(tight_limits(), ACTIONS)
def test_no_schedule_changes_a_result_or_loses_a_page(limits, actions):
    check_schedule(limits, actions, window=None)


@settings(max_examples=200)
@given(tight_limits(), ACTIONS, st.integers(1, 10))
def test_releasing_pages_behind_a_window_changes_no_result_and_loses_no_page(limits, actions, window):
    check_schedule(limits, actions, window)


@settings(max_examples=300)
@given(tight_limits(), ACTIONS, st.integers(4, 30))
def test_no_schedule_mixes_up_or_loses_a_recurrent_state(limits, actions, states):
    check_schedule(limits | dict(states=states), actions, window=None)


def check_schedule(limits, actions, window):
    """Each job must get what it gets alone, from a roomy cache that releases nothing."""
    sampler, runner = toy(window=window, **limits)
    jobs, results, streamed = {}, {}, {}

    def run(steps):
        for _ in range(steps):
            for number, news in sampler.step() if sampler.busy else ():
                assert number in jobs and number not in results
                if isinstance(news, SampleProgress):
                    streamed.setdefault((number, news.index), []).append(news.piece)
                else:
                    results[number] = news

    for number, action in enumerate(actions):
        if isinstance(action, SampleJob):
            jobs[number] = action
            sampler.submit(number, action)
        elif action == "sleep":
            sampler.sleep()
        elif action != "cancel":
            run(action)
        elif unfinished := sorted(jobs.keys() - results):
            sampler.cancel(unfinished[0])
            del jobs[unfinished[0]]
    for name in ("a", "b", "full"):
        sampler.drop(name)
    run(100 * len(jobs))

    assert not sampler.busy and list(runner.bases) == [BASE]
    assert sampler.gauges()["kv_cache_used_fraction"] == sampler.gauges()["sequences_waiting"] == 0
    for number, request in jobs.items():
        alone, _ = toy(window=window, keep_pages=True, states=64 if "states" in limits else 0)
        assert plain(results[number]) == plain(finish(alone, [request])[0])
        for index, completion in enumerate(results[number].completions):
            *body, last = tokens = completion.tokens.tolist()
            assert not set(body) & set(request.stop_tokens)
            assert completion.stop_reason == ("stop" if last in request.stop_tokens else "length")
            assert completion.stop_reason == "stop" or len(tokens) == request.max_tokens
            if request.stream:
                pieces = streamed[number, index]
                assert np.concatenate([piece.tokens for piece in pieces]).tolist() == tokens
                assert [piece.stop_reason for piece in pieces] == [None] * len(body) + [completion.stop_reason]


def test_a_prompt_is_computed_once_for_a_group_and_for_jobs_that_arrive_together():
    sampler, runner = toy()
    results = finish(sampler, [job("a", 17, num_samples=6), job("a", 17, seed=1), job("b", 17)])
    assert runner.prefilled == 2 * 16
    assert [result.cached_tokens for result in results] == [0, 16, 0]


def test_requests_with_a_prefix_in_common_decode_as_neighbours_in_whatever_order_they_came(monkeypatch):
    sampler, runner = toy()
    batches, decode = [], runner.decode
    monkeypatch.setattr(runner, "decode", lambda batch: batches.append(batch) or decode(batch))
    systems_and_tasks = [(1, 3), (2, 5), (1, 4), (2, 5), (1, 3), (1, 4)]
    finish(sampler, [SampleJob(None, np.int32([*pair, 0]).repeat(4), 3, 0) for pair in systems_and_tasks])
    pages = max((batch.pages for batch in batches), key=len)
    assert len(pages) == 6
    assert [np.count_nonzero(np.diff(pages[:, depth])) + 1 for depth in (0, 1)] == [2, 3]


@pytest.mark.parametrize("reply", [1, 2, 10, 11, 12, 13])
def test_the_next_turn_of_a_conversation_finds_the_reply_cached(reply):
    sampler, _ = toy()
    [first] = finish(sampler, [job(max_tokens=reply)])
    history = np.concatenate([job().prompt, first.completions[0].tokens])
    turn = SampleJob(None, np.concatenate([history, job().prompt]), 5, 0)
    [second] = finish(sampler, [turn])
    assert second.cached_tokens == len(history) - 1
    assert plain(second) == plain(finish(toy()[0], [turn])[0])


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("steps_later", [0, 1, 6])
def test_a_prompt_that_is_being_answered_needs_no_prefill(steps_later, overlap):
    """It ends within a page, which the first reply goes on to fill."""
    sampler, runner = toy(overlap=overlap)
    sampler.submit(100, job(length=19, max_tokens=20))
    for _ in range(1 + steps_later):
        sampler.step()
    again = job(length=19, seed=1)
    sampler.submit(101, again)
    results = {}
    while sampler.busy:
        results.update(sampler.step())
    assert runner.prefilled == results[101].cached_tokens == 18
    assert plain(results[101]) == plain(finish(toy()[0], [again])[0])


def test_a_page_that_was_cached_as_partial_is_cached_again_when_it_is_full():
    sampler, _ = toy()
    [first] = finish(sampler, [job(length=7, max_tokens=9)])
    parted = np.concatenate([job(length=7).prompt, first.completions[0].tokens[:6], [0, 1, 0]]).astype(np.int32)
    assert finish(sampler, [SampleJob(None, parted, 1, 0)])[0].cached_tokens == 12


def pages_in_use(sampler):
    return round(sampler.gauges()["kv_cache_used_fraction"] * sampler.limits.pages)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("window", "pages_each"), [(2, 2), (5, 2), (6, 3), (9, 3), (10, 4)])
def test_long_replies_hold_only_the_pages_of_their_window(window, pages_each, overlap):
    # Without the window, one of these sequences would fill the cache.
    sampler, _ = toy(window=window, pages=21, overlap=overlap)
    request = job(length=30, max_tokens=50, num_samples=5)
    held = []
    [result] = finish(sampler, [request], between=lambda _: held.append(pages_in_use(sampler)))
    assert max(held) == 5 * pages_each
    assert sampler.gauges()["sequences_preempted"] == 0
    assert plain(result) == plain(finish(toy(window=window, keep_pages=True)[0], [request])[0])


def test_a_page_is_not_given_away_within_the_prefill_that_fills_it():
    # The second job fits only in pages that the first has used.
    jobs = [job("a", 33, scoring=PromptScoring()), job("b", 25)]
    results = finish(toy(window=5, pages=12)[0], jobs)
    expected = finish(toy(window=5, keep_pages=True)[0], jobs)
    assert [plain(result) for result in results] == [plain(result) for result in expected]


def test_a_long_prompt_gives_up_its_pages_chunk_by_chunk():
    sampler, _ = toy(window=5, prefill_tokens=16)
    held = []
    finish(sampler, [job(length=65)], between=lambda _: held.append(pages_in_use(sampler)))
    assert held[:4] == [13, 9, 5, 2]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("window", [3, 5, 6])
def test_the_next_turn_needs_only_the_last_window_of_a_reply(window, overlap):
    def roomy():
        return toy(window=window, keep_pages=True)[0]

    tokens = finish(roomy(), [job(max_tokens=40)])[0].completions[0].tokens.tolist()
    for stop in set(tokens):  # With overlap, a stop comes while the step after it is in flight.
        sampler, _ = toy(window=window, overlap=overlap)
        [first] = finish(sampler, [job(max_tokens=40, stop_tokens=(stop,))])
        history = np.concatenate([job().prompt, first.completions[0].tokens])
        turn = SampleJob(None, np.concatenate([history, job().prompt]), 3, 0)
        [second] = finish(sampler, [turn])
        assert second.cached_tokens == len(history) - 1
        assert plain(second) == plain(finish(roomy(), [turn])[0])


def test_a_name_that_is_published_again_finds_nothing_cached():
    sampler, runner = toy()
    finish(sampler, [job("a")])
    sampler.publish("a", ADAPTER, [])
    assert finish(sampler, [job("a")])[0].cached_tokens == 0
    assert len(runner.bases) == 4


@pytest.mark.parametrize("snapshots", [1, 2])
def test_a_backlog_does_not_starve_another_snapshot(snapshots):
    sampler, runner = toy(max_sequences=4, snapshots=snapshots)
    for number in range(100):
        sampler.submit(number, job("a", seed=number))
    sampler.step()
    sampler.submit(100, job("b"))
    while 100 not in dict(sampler.step()):
        assert len(runner.batches) < 25


BACKLOGS = {
    "many requests": (40, dict(max_tokens=60), {}),
    "large groups": (2, dict(max_tokens=60, num_samples=64), {}),
    "a full cache": (40, dict(length=40, max_tokens=60), dict(pages=100)),
    "prompts of two chunks": (20, dict(length=30, max_tokens=1), dict(prefill_tokens=16)),
    "long prompts": (4, dict(length=700, max_tokens=1), dict(pages=800, prefill_tokens=16)),
}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("backlog", BACKLOGS)
def test_a_small_sample_does_not_wait_for_the_backlogs_of_other_sessions(backlog, overlap):
    count, options, limits = BACKLOGS[backlog]
    sampler, _ = toy(overlap=overlap, **{"pages": 1000} | limits)
    for number in range(3 * count):
        request = job(seed=number, session=f"busy {number // count}", **options)
        request.prompt[0] = number
        sampler.submit(number, request)
    for _ in range(20):
        sampler.step()
    length = 100 if backlog == "a full cache" else 9
    small = job(length=length, max_tokens=4, num_samples=2, session="small")
    small.prompt[0] = 999
    sampler.submit(-1, small)
    ended = dict(event for _ in range(7 + overlap) for event in sampler.step())
    assert plain(ended[-1]) == plain(finish(toy()[0], [small])[0])


def test_a_reply_does_not_wait_for_a_batch_of_other_sessions_prefill_at_every_token():
    sampler, runner = toy(prefill_tokens=16, pages=800)
    sampler.submit(0, job(max_tokens=18, session="small"))
    sampler.submit(1, job("a", length=700, session="busy"))
    while 0 not in dict(sampler.step()):
        pass
    assert runner.prefilled == 2 * 16


def test_sessions_get_equal_shares_of_the_batch_and_keep_them():
    sampler, runner = toy(max_sequences=12, pages=2000)
    for first, (session, snapshot) in enumerate([("ada", None), ("bob", "a"), ("eve", "b")]):
        for number in range(first, 60, 3):
            sampler.submit(number, job(snapshot, max_tokens=100, seed=number, session=session))
        for _ in range(10):
            sampler.step()
    assert [[rows for _, rows in runs] for runs in runner.batches[9::10]] == [[12], [6, 6], [4, 4, 4]]
    assert sampler.gauges()["sequences_preempted"] == 6 + 4


def test_snapshots_that_take_turns_still_fill_their_batches():
    sampler, runner = toy(max_sequences=4, snapshots=1)
    finish(sampler, [job("ab"[number % 2]) for number in range(16)])
    assert len(runner.batches) == 4 * 5


def test_a_stop_string_ends_a_sample_at_the_token_that_completes_it():
    tokens = finish(toy()[0], [job(max_tokens=30)])[0].completions[0].tokens.tolist()
    stop = "{} t{} t{} t".format(*tokens[10:13])
    [result] = finish(toy(overlap=True)[0], [job(max_tokens=30, stop_strings=("never", stop))])
    assert (result.completions[0].tokens.tolist(), result.completions[0].stop_reason) == (tokens[:14], "stop")


def test_refusals_leave_nothing_behind(tmp_path):
    sampler = Scheduler(ToyRunner(), tmp_path)
    with pytest.raises(NotFoundError, match="no snapshot gone"):
        sampler.submit(0, job("gone"))
    with pytest.raises(UserError, match=r"tokenizer\.json"):
        sampler.submit(0, job(stop_strings=("x",)))
    with pytest.raises(UserError, match="empty"):
        sampler.submit(0, job(stop_strings=("",)))
    sampler.cancel(0)
    sampler.drop("gone")
    assert not sampler.busy


def test_the_scheduler_needs_no_torch():
    code = "import sys, tinsmith.samplers.builtin.scheduler; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
