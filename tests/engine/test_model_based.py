"""Random tenants, deaths and full disks, held against a model of what each outcome must be.

TINSMITH_SEEDS=0:200 runs more seeds. A seed fixes the choices, but not how the threads interleave.
"""

import asyncio
import contextlib
import errno
import itertools
import os
import random
import sqlite3
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest

from tests.engine.fake_worker import REFUSE
from tests.engine.inline_worker import InlineWorker
from tests.engine.rig import ME, PATIENCE_SECONDS, STEP, eventually, forward, job
from tinsmith.engine import core
from tinsmith.engine.errors import GoneError
from tinsmith.engine.outcomes import Failure
from tinsmith.engine.requests import Forward, Load, MakeSampler, Optimize, Rejected, SaveCheckpoint
from tinsmith.engine.sampling import snapshots
from tinsmith.engine.supervisor import worker
from tinsmith.engine.training import recovery
from tinsmith.errors import NotFoundError
from tinsmith.store.errors import StoreError
from tinsmith.store.journal import Journal
from tinsmith.weights.parameters import ModelSpec

pytestmark = pytest.mark.anyio
SEEDS = range(*map(int, os.environ.get("TINSMITH_SEEDS", "0:2").split(":")))
TENANTS, ROUNDS = 3, 12


class World:
    """The server as its clients see it, and what befalls it."""

    def __init__(self, rig, rng, log):
        self.rig, self.rng, self.log = rig, rng, log
        self.up, self.calls, self.progress = asyncio.Event(), set(), asyncio.Event()
        self.worker, self.over = None, False
        self.up.set()

    def new_worker(self):
        self.worker = InlineWorker(self.rig.folder, self.rng)
        return self.worker

    async def call(self, action):
        """As the SDK does, send it again until a server answers."""
        while True:
            while not self.up.is_set():
                await self.up.wait()
            self.calls.add(task := asyncio.ensure_future(action(self.rig.engine)))
            await asyncio.wait([task])
            self.calls.remove(task)
            self.progress.set()
            if not task.cancelled() and not isinstance(task.exception(), StoreError):
                return task.result()

    async def outcome(self, request_id):
        outcome = await self.call(lambda engine: engine.futures.wait(ME, request_id, PATIENCE_SECONDS))
        assert outcome, f"{request_id} hangs."
        return outcome

    async def wait(self, most):
        for _ in range(self.rng.randint(1, most)):
            self.progress.clear()
            if not self.over:
                await self.progress.wait()
        await asyncio.sleep(self.rng.choice([0, 0.001, 0.004]))

    async def misfortunes(self):
        while not self.over:
            await self.wait(20)
            await self.rng.choice([self.kill_worker, self.kill_server, self.fill_disk])()

    async def kill_worker(self):
        self.worker.kill()

    async def kill_server(self):
        self.up.clear()
        for task in self.calls:
            task.cancel()
        await self.rig.kill_server()
        self.up.set()

    async def fill_disk(self):
        """Some writes may still fit."""
        apply, odds = Journal._apply, self.rng.choice([0.3, 1])

        def scarce(journal, batch):
            if batch.changes and self.rng.random() < odds:
                raise OSError(errno.ENOSPC, "No space left on device")
            apply(journal, batch)

        self.rig.switch("disk-full", True)
        with mock.patch.object(Journal, "_apply", scarce):
            await self.wait(8)
            if self.rng.random() < 0.3:
                await self.kill_worker()
        self.rig.switch("disk-full", False)
        with contextlib.suppress(StoreError):  # It may share the last commit that fails.
            await self.rig.engine.runtime.journal.write({})
        await self.rig.engine.runtime.journal.write({})  # A failure is final only once something later is journalled.


@dataclass(frozen=True)
class State:
    weight: float = 1.0
    moment: float = 0.0
    gradient: float = 0.0


def disk_failed(outcome):
    return isinstance(outcome, Failure) and any(sign in outcome.message for sign in ("No space", "server's disk"))


class Tenant:
    def __init__(self, world, rng):
        self.world, self.rng, self.numbers = world, rng, itertools.count()
        self.saved = {}

    async def live(self):
        await self.begin()
        for _ in range(ROUNDS):
            await self.burst()
            await self.ask_again()
            for _ in range(2):
                await self.rng.choice([self.sample] * 6 + [self.delete, self.open_checkpoint, self.move_on])()
        await self.finish()

    async def begin(self):
        self.session = await self.world.call(lambda engine: engine.sessions.create(ME))
        self.seqs, self.told, self.samplers, self.inflight = itertools.count(1), {}, {}, []
        if path := self.rng.choice([None, *self.saved]):
            created = await self.world.call(lambda engine: engine.training.resume(ME, self.session, 0, path, True))
        else:
            created = await self.world.call(lambda engine: engine.training.create(ME, self.session, 0, ModelSpec(4)))
        self.model, self.state = (await self.world.outcome(created)).model_id, self.saved.get(path, State())

    async def finish(self):
        await self.world.call(lambda engine: engine.sessions.finish(ME, self.session, "success"))

    async def move_on(self):
        """A save that was asked for outlasts its session."""
        last = SaveCheckpoint("weights", "last")
        saving = await self.submit(next(self.seqs), last)
        await self.finish()
        self.expect(last, await self.world.outcome(saving))
        await self.begin()

    def draw(self):
        rng = self.rng
        datums = [[rng.randrange(100)] * rng.randint(1, 12) for _ in range(rng.randint(1, 4))]
        return rng.choice(
            [
                *[forward(*datums), STEP] * 4,
                forward(*datums, backward=False),
                forward(*datums, [REFUSE]),
                Rejected("Bad."),
                *[SaveCheckpoint("weights", rng.choice("ab"), overwrite=rng.random() < 0.7)] * 2,
                *[MakeSampler(next(self.numbers), inflight=rng.random() < 0.4)] * 3,
                Load(rng.choice([f"tinker://{self.model}/weights/a", *self.saved]), optimizer=rng.random() < 0.5),
            ]
        )

    async def submit(self, seq, request):
        await asyncio.sleep(self.rng.choice([0, 0, 0.003]))
        return await self.world.call(lambda engine: engine.training.submit(ME, self.model, seq, request))

    async def burst(self):
        numbered = [(next(self.seqs), self.draw()) for _ in range(self.rng.randint(1, 8))]
        arrivals = numbered + self.rng.choices(numbered, k=2)
        self.rng.shuffle(arrivals)
        await asyncio.gather(*(self.submit(*arrival) for arrival in arrivals))
        for seq, request in numbered:
            self.expect(request, outcome := await self.world.outcome(f"{self.model}:{seq}"))
            self.told[seq] = request, type(outcome)
        seq, (request, _) = self.rng.choice(list(self.told.items()))  # As if its reply had been lost.
        await self.submit(seq, request)

    async def ask_again(self):
        async def kinds(engine):
            return [type(await engine.futures.wait(ME, f"{self.model}:{seq}", PATIENCE_SECONDS)) for seq in self.told]

        assert await self.world.call(kinds) == [kind for _, kind in self.told.values()]

    def expect(self, request, outcome):
        state = self.state
        match request:
            case _ if disk_failed(outcome):
                pass
            case Rejected():
                assert outcome.message == "Bad."
            case Forward(examples) if REFUSE in examples.tokens:
                assert "memory" in outcome.message
            case Forward(examples, backward):
                assert outcome.scores.tolist() == [[np.float32(-state.weight)]] * len(examples.tokens)
                self.state = replace(state, gradient=state.gradient + backward * int(examples.tokens.sum()))
            case Optimize():
                assert outcome.metrics == {"grad_norm": state.gradient}
                moment = state.moment / 2 + state.gradient
                self.state = State(state.weight + moment, moment)
            case SaveCheckpoint(_, name, overwrite=False) if f"tinker://{self.model}/weights/{name}" in self.saved:
                assert "already exists" in outcome.message
            case SaveCheckpoint():
                self.saved[outcome.path] = replace(state, gradient=0.0)
            case MakeSampler(inflight=inflight):
                self.inflight += [outcome.sampler_id] * inflight
                self.samplers |= dict.fromkeys(self.inflight if inflight else [outcome.sampler_id], state.weight)
            case Load(path) if path not in self.saved:
                assert "does not exist" in outcome.message
            case Load(path, optimizer):
                assert outcome.path == path
                self.state = self.saved[path] if optimizer else State(self.saved[path].weight)

    async def sample(self, sampler=None):
        if not self.samplers:
            return
        sampler, number = sampler or self.rng.choice(list(self.samplers)), next(self.numbers)
        ids = await self.world.call(lambda engine: engine.sampling.submit(ME, sampler, number, job()))
        try:
            outcome = await self.world.outcome(ids.request_id)
        except GoneError:  # The SDK submits it again.
            await self.sample(sampler)
            return
        lost = isinstance(outcome, Failure) and "lost before the server's restart" in outcome.message
        if not disk_failed(outcome) and not (lost and f"from {self.model} are in memory only" in self.world.log.text):
            assert not isinstance(outcome, Failure), outcome
            assert outcome.result.completions[0].logprobs[0] == np.float32(-self.samplers[sampler])

    async def open_checkpoint(self):
        if self.saved:
            path, number = self.rng.choice(list(self.saved)), next(self.numbers)
            sampler = await self.world.call(lambda engine: engine.samplers.create(ME, self.session, number, path))
            self.samplers[sampler] = self.saved[path].weight
            await self.sample(sampler)

    async def delete(self):
        if self.saved:
            del self.saved[path := self.rng.choice(list(self.saved))]
            with contextlib.suppress(NotFoundError):  # The first attempt may have been enough.
                await self.world.call(lambda engine: engine.checkpoints.delete(ME, path))


@pytest.mark.parametrize("seed", SEEDS)
async def test_every_outcome_is_that_of_an_unbroken_run_and_nothing_is_left(idle_rig, seed, monkeypatch, caplog):
    rig, rng = idle_rig, random.Random(seed)
    world = World(rig, random.Random(rng.random()), caplog)
    monkeypatch.setattr(worker, "WorkerProcess", world.new_worker)
    monkeypatch.setattr(worker, "KILL_EVIDENCE", 0)
    monkeypatch.setattr(recovery, "REQUESTS", rng.choice([2, 5, 12]))
    monkeypatch.setattr(snapshots, "SPARE_ADAPTERS", 1)
    monkeypatch.setattr(core, "TICK_SECONDS", rng.choice([0.01, 0.1]))
    await rig.start(replay_seconds=rng.choice([0, 60]))
    monkeypatch.setattr("alembic.command.upgrade", lambda *_: None)  # Most of the time that a start takes.
    tenants = [Tenant(world, random.Random(rng.random())) for _ in range(TENANTS)]
    misfortunes = asyncio.create_task(world.misfortunes())
    try:
        async with asyncio.TaskGroup() as group:
            for tenant in tenants:
                group.create_task(tenant.live())
    finally:
        world.over = True
        world.progress.set()
        await misfortunes

    saved = {path: state for tenant in tenants for path, state in tenant.saved.items()}
    assert {checkpoint.path for checkpoint in (await rig.engine.checkpoints.page(ME, 999, 0)).items} == set(saved)
    for path, state in saved.items():
        assert await rig.sampler_weight(await rig.base_sampler(path)) == np.float32(state.weight)
    monkeypatch.setattr(core, "LINGER_SECONDS", 0)
    for session in list(rig.engine.sessions.live):
        await rig.engine.sessions.finish(ME, session, "success")
    await eventually(lambda: not rig.engine.sessions.live and not world.worker.models and not rig.folders("models"))
    await rig.stop()
    with contextlib.closing(sqlite3.connect(next(rig.state.glob("live/*/journal.db")))) as journal:
        assert journal.execute("SELECT name, kind FROM entries").fetchall() == []
