"""Random tenants, deaths, full disks and damaged files, held against a model of what each outcome must be.

The long set runs 200 seeds, and TINSMITH_SEEDS=200:900 others.
A seed fixes the choices, but not how the threads interleave.
"""

import asyncio
import contextlib
import errno
import gc
import itertools
import os
import random
import re
import shutil
import sqlite3
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest

from tests.engine.damage import HARMS
from tests.engine.fake_worker import REFUSE
from tests.engine.inline_worker import InlineWorker
from tests.engine.rig import ME, PATIENCE_SECONDS, STEP, eventually, forward, job
from tinsmith.engine import core
from tinsmith.engine.errors import GoneError
from tinsmith.engine.outcomes import Failure
from tinsmith.engine.requests import Forward, Load, MakeSampler, Optimize, Rejected, SaveCheckpoint
from tinsmith.engine.sampling import snapshots
from tinsmith.engine.sessions import session_of
from tinsmith.engine.supervisor import server_deaths, worker
from tinsmith.engine.training import recovery, request_log
from tinsmith.errors import UserError
from tinsmith.protocol import commands
from tinsmith.store import database
from tinsmith.store.errors import StoreError
from tinsmith.store.journal import Journal
from tinsmith.weights.parameters import ModelSpec

pytestmark = pytest.mark.anyio
SEEDS = range(*map(int, os.environ.get("TINSMITH_SEEDS", "0:2").split(":")))
LONG_SEEDS = [pytest.param(seed, marks=pytest.mark.long) for seed in range(1000, 1200)]
TENANTS = 3
KILLER = 400
"""The server is killed whenever the worker is given this token."""
LOST = re.compile(r"could not be recovered\. The journal.* (is damaged|is corrupt)")


class LostError(Exception):
    """A model has failed, and named the damage that the test did."""


class Worker(InlineWorker):
    """It never answers a pass with the `KILLER`, nor anything after it."""

    met_killer = False

    def send(self, message):
        command = getattr(message, "command", None)
        if isinstance(command, commands.Run) and any(KILLER in one.examples.tokens for one in command.segments):
            self.met_killer = True
        if not (command and self.met_killer):
            super().send(message)


class World:
    """The server as its clients see it, and what befalls it."""

    def __init__(self, rig, rng, log):
        self.rig, self.rng, self.log = rig, rng, log
        self.up, self.calls, self.progress = asyncio.Event(), set(), asyncio.Event()
        self.worker, self.over = None, False
        self.harmed = set()
        """The sessions that damage may have cost their work."""
        self.up.set()

    def new_worker(self):
        self.worker = Worker(self.rig.folder, self.rng)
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
            if task.cancelled():
                continue
            if LOST.search(str(task.exception())):
                raise LostError
            if not isinstance(task.exception(), StoreError):
                return task.result()

    async def outcome(self, request_id):
        outcome = await self.call(lambda engine: engine.futures.wait(ME, request_id, PATIENCE_SECONDS))
        assert outcome, f"{request_id} hangs."
        return self.unless_lost(request_id, outcome)

    def unless_lost(self, request_id, outcome):
        if isinstance(outcome, Failure):
            weights_lost = (
                "lost before the server's restart" in outcome.message and session_of(request_id) in self.harmed
            )
            if weights_lost or LOST.search(outcome.message):
                raise LostError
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
            usual = [self.kill_worker, self.kill_server, self.fill_disk, self.refuse_publishing]
            damage = [
                self.damage_a_spare_file,
                self.damage_the_journal,
                self.damage_an_origin,
                self.damage_the_database,
            ]
            await self.rng.choice([*usual * 6, *damage * 2, self.send_a_killer])()

    async def kill_worker(self):
        self.worker.kill()

    async def kill_server(self, meanwhile=lambda: None):
        self.up.clear()
        for task in self.calls:
            task.cancel()
        await self.rig.kill_server(meanwhile)
        self.up.set()

    def harm(self, *names):
        """Returns the file, and what it held."""
        path = self.rng.choice([path for name in names for path in sorted(self.rig.state.glob(name))])
        content = path.read_bytes()
        self.rng.choice(HARMS)(path, self.rng)
        return path, content

    async def damage_a_spare_file(self):
        await self.kill_server(lambda: self.harm("secret", "lock", "reserve", "*-shm", "*-commits", "live/*/*-commits"))

    async def damage_the_journal(self):
        self.harmed |= {*self.rig.engine.sessions.live}
        await self.kill_server(lambda: self.harm("live/*/journal.db-wal"))

    async def damage_an_origin(self):
        def corrupt():
            with (
                contextlib.closing(sqlite3.connect(next(self.rig.state.glob("live/*/journal.db")))) as journal,
                journal,
            ):
                origins = journal.execute("SELECT rowid, name FROM entries WHERE kind = 'origin'").fetchall()
                for row, model in self.rng.sample(origins, min(1, len(origins))):
                    journal.execute("UPDATE entries SET value = zeroblob(99) WHERE rowid = ?", [row])
                    self.harmed.add(session_of(model))

        await self.kill_server(corrupt)

    async def damage_the_database(self):
        """If the start is refused, the file is restored from a backup."""
        backup = []
        try:
            await self.kill_server(lambda: backup.extend(self.harm("tinsmith.db", "tinsmith.db-wal")))
        except UserError as error:
            assert "tinsmith.db is damaged" in str(error)
            path, content = backup
            path.write_bytes(content)
            await self.rig.start()
            self.up.set()

    async def refuse_publishing(self):
        """Only once the journal has every outcome that a client has seen, as a replay may change any other."""
        if any(job.recovered for log in self.rig.engine.training.logs for job in log.unfinished):
            return
        self.rig.switch("refuse-publish", True)
        await self.wait(8)
        await self.rig.engine.runtime.journal.write({})
        await self.rng.choice([self.kill_worker, self.kill_server])()
        await self.wait(4)
        self.rig.switch("refuse-publish", False)

    async def send_a_killer(self):
        session = await self.rig.engine.sessions.create(ME)
        killer = await self.rig.submit(await self.rig.model(session=session), forward([KILLER]))
        for _ in range(server_deaths.FATAL_DEATHS + 2):
            await eventually(lambda: self.worker.met_killer or not self.rig.engine.futures.is_pending(killer))
            if self.worker.met_killer:
                await self.kill_server()
        assert "The server was killed" in (await self.rig.outcome(killer)).message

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

    async def live(self, rounds):
        self.model = None
        for _ in range(rounds):
            try:
                await self.one_round()
            except LostError:
                await self.give_up()
        await self.finish()

    async def one_round(self):
        if not self.model:
            await self.begin()
        await self.burst()
        await self.ask_again()
        for _ in range(2):
            await self.rng.choice([self.sample] * 6 + [self.delete, self.open_checkpoint, self.move_on])()

    async def give_up(self):
        """Nobody knows whether its last saves were made, so it deletes those."""
        assert self.session in self.world.harmed
        await self.finish()
        if self.model:
            for checkpoint in await self.world.call(lambda engine: engine.checkpoints.of_run(ME, self.model)):
                if checkpoint.name in self.saving:
                    await self.delete(checkpoint.path)
        self.model = None

    async def begin(self):
        self.model = None
        self.saving = set()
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
        if isinstance(request, SaveCheckpoint):
            self.saving.add(request.name)
        await asyncio.sleep(self.rng.choice([0, 0, 0.003]))
        return await self.world.call(lambda engine: engine.training.submit(ME, self.model, seq, request))

    async def burst(self):
        numbered = [(next(self.seqs), self.draw()) for _ in range(self.rng.randint(1, 8))]
        arrivals = numbered + self.rng.choices(numbered, k=2)
        self.rng.shuffle(arrivals)
        for answer in await asyncio.gather(*(self.submit(*arrival) for arrival in arrivals), return_exceptions=True):
            if isinstance(answer, Exception):
                raise answer
        for seq, request in numbered:
            self.expect(request, outcome := await self.world.outcome(f"{self.model}:{seq}"))
            self.told[seq] = request, type(outcome)
        seq, (request, _) = self.rng.choice(list(self.told.items()))  # As if its reply had been lost.
        await self.submit(seq, request)
        self.saving.clear()

    async def ask_again(self):
        async def outcomes(engine):
            return [await engine.futures.wait(ME, f"{self.model}:{seq}", PATIENCE_SECONDS) for seq in self.told]

        kinds = [type(self.world.unless_lost(self.model, outcome)) for outcome in await self.world.call(outcomes)]
        assert kinds == [kind for _, kind in self.told.values()]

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
            case MakeSampler() if isinstance(outcome, Failure):
                assert re.search("Out of memory|no longer exists", outcome.message)  # The second after a kill.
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
        if isinstance(outcome, Failure) and "could not be published again" in outcome.message:
            return
        explained = re.search(f"from {self.model} (are in memory only|could not be published)", self.world.log.text)
        if not disk_failed(outcome) and not (lost and explained):
            assert not isinstance(outcome, Failure), outcome
            assert outcome.result.completions[0].logprobs[0] == np.float32(-self.samplers[sampler])

    async def open_checkpoint(self):
        if self.saved:
            path, number = self.rng.choice(list(self.saved)), next(self.numbers)
            sampler = await self.world.call(lambda engine: engine.samplers.create(ME, self.session, number, path))
            self.samplers[sampler] = self.saved[path].weight
            await self.sample(sampler)

    async def delete(self, path=None):
        if path or self.saved:
            path = path or self.rng.choice(list(self.saved))
            self.saved.pop(path, None)
            for _ in range(self.rng.randint(1, 2)):
                await self.world.call(lambda engine: engine.checkpoints.delete(ME, path))


@pytest.fixture(scope="module", autouse=True)
def quick_starts(shared_statements):
    """The base model is read once, and garbage collection leaves the imported modules alone."""
    pin = core.pin_base_model
    pinned = []

    def pin_once(*arguments, **options):
        if not pinned:
            pinned.append(pin(*arguments, **options))
        return pinned[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(core, "pin_base_model", pin_once)
        gc.freeze()
        yield
        gc.unfreeze()


@pytest.fixture(scope="module")
def migrated_database(tmp_path_factory):
    folder = tmp_path_factory.mktemp("migrated")
    database.Database(folder, None).close()
    return folder


@pytest.mark.parametrize("seed", [*SEEDS, *LONG_SEEDS])
async def test_every_outcome_is_that_of_an_unbroken_run_and_nothing_is_left(
    idle_rig, migrated_database, seed, monkeypatch, caplog
):
    rig, rng = idle_rig, random.Random(seed)
    world = World(rig, random.Random(rng.random()), caplog)
    monkeypatch.setattr(worker, "WorkerProcess", world.new_worker)
    monkeypatch.setattr(worker, "KILL_EVIDENCE", 0)
    monkeypatch.setattr(recovery, "REQUESTS", rng.choice([2, 5, 12]))
    monkeypatch.setattr(request_log, "DONE_KEPT", rng.choice([1, 1000]))
    monkeypatch.setattr(snapshots, "SPARE_ADAPTERS", 1)
    monkeypatch.setattr(core, "TICK_SECONDS", rng.choice([0.02, 0.1]))
    monkeypatch.setattr(core, "STORE_SECONDS", rng.choice([0.1, 1, 1]))
    shutil.copytree(migrated_database, rig.state)
    await rig.start(replay_seconds=rng.choice([0, 60]))
    tenants = [Tenant(world, random.Random(rng.random())) for _ in range(TENANTS)]
    async with asyncio.TaskGroup() as group:
        group.create_task(world.misfortunes())
        await asyncio.wait([group.create_task(tenant.live(rounds=12 if seed in SEEDS else 4)) for tenant in tenants])
        world.over = True
        world.progress.set()

    rig.session = await rig.engine.sessions.create(ME)
    saved = {path: state for tenant in tenants for path, state in tenant.saved.items()}
    assert {checkpoint.path for checkpoint in (await rig.engine.checkpoints.page(ME, 999, 0)).items} == set(saved)
    for path, state in saved.items():
        assert await rig.sampler_weight(await rig.base_sampler(path)) == np.float32(state.weight)
    monkeypatch.setattr(core, "LINGER_SECONDS", 0)
    for session in list(rig.engine.sessions.live):
        await rig.engine.sessions.finish(ME, session, "success")
    if world.harmed:  # The files of a model whose origin was corrupt go at the first start after its session's end.
        await eventually(lambda: not rig.engine.sessions.live)
        await rig.kill_server()
    await eventually(lambda: not rig.engine.sessions.live and not world.worker.models and not rig.folders("models"))
    await rig.stop()
    with contextlib.closing(sqlite3.connect(next(rig.state.glob("live/*/journal.db")))) as journal:
        assert journal.execute("SELECT name, kind FROM entries").fetchall() == []
