"""How the loop shares its time, on a clock that only the backend moves."""

from types import SimpleNamespace

import pytest

from tests.worker.helpers import sample
from tinsmith.backends.base import Backend
from tinsmith.protocol.commands import Call, DropSnapshot, Run
from tinsmith.worker import loop


@pytest.fixture
def play(monkeypatch):
    def play(arrivals, *, run=0.3, decode=0.003, rounds=1000, remote=False):
        """The backend's calls, when `arrivals` maps the loop's rounds to the commands that come before them."""
        log, clock = [], SimpleNamespace(now=0.0, round=-1)
        monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock.now))

        def take(patience):
            clock.round += 1
            if clock.round == rounds:
                raise EOFError
            return [Call(0, command) for command in arrivals.get(clock.round, [])]

        def method(name, seconds=0.0):
            def call(*_):
                log.append(name)
                clock.now += seconds
                sampler.busy |= name == "submit"
                return []

            return call

        trainer = SimpleNamespace(run=method("run", run), idle=method("idle"), gauges=dict)
        sampler = SimpleNamespace(step=method("decode", decode), submit=method("submit"), drop=method("drop"))
        sampler.busy, sampler.gauges = False, dict
        link = SimpleNamespace(take=take, send=lambda *_: None)
        with pytest.raises(EOFError):
            loop.Loop(link, Backend(trainer, sampler, None), "", None, remote).run()
        return log

    return play


@pytest.mark.parametrize(("run", "decode"), [(0.3, 0.003), (0.003, 0.3)])
def test_passes_and_the_sampler_get_equal_time(play, run, decode):
    log = play({0: [sample(1)], 100: [Run([], True)] * 2000}, run=run, decode=decode, rounds=2100)[101:]
    assert log[0] == "run"
    assert log.count("run") * run == pytest.approx(log.count("decode") * decode, abs=0.31)
    assert "idle" not in log


def test_a_remote_sampler_gets_one_step_between_passes(play):
    assert play({0: [sample(1), *[Run([], True)] * 3]}, remote=True)[:7] == ["submit", *["run", "decode"] * 3]


def test_a_burst_is_submitted_whole_and_ahead_of_waiting_passes(play):
    log = play({0: [Run([], True), Run([], True), *[sample(1)] * 50]})
    assert log[:51] == ["submit"] * 50 + ["run"]


def test_a_sample_keeps_its_place_behind_a_change_to_its_snapshot(play):
    log = play({0: [Run([], True), DropSnapshot("a"), sample(1, "a"), sample(1, "a"), Run([], True)]})
    assert log[:4] == ["run", "drop", "submit", "submit"]


def test_the_trainer_is_told_once_that_it_is_idle_while_sampling_goes_on(play):
    log = play({0: [sample(1), Run([], True)]})
    assert log.count("idle") == 1
    assert (log.index("idle") - log.index("run")) * 0.003 == pytest.approx(loop.IDLE_SECONDS, abs=0.01)
