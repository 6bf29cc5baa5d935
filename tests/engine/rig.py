"""An engine in the test's own process, on the fake worker, with short ways to ask things of it."""

import asyncio
import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
from dataclasses import replace
from unittest import mock

import numpy as np

from tests.engine.fake_worker import HOLD
from tests.support.models import tiny_model
from tinsmith.engine import Engine, EngineSettings
from tinsmith.engine.requests import Forward, MakeSampler, Optimize, SaveCheckpoint
from tinsmith.protocol.sampling import SampleJob
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.protocol.training import Adam, Examples
from tinsmith.store.journal import Journal
from tinsmith.weights.parameters import ModelSpec

ME, STRANGER = "me", "stranger"
STEP = Optimize(Adam(learning_rate=1.0))
"""On the fake worker, the first one adds the sum of the tokens trained on to a weight of 1."""
PATIENCE_SECONDS = 180


def forward(*datums, backward=True):
    tokens = np.concatenate(datums).astype(np.int32)
    lengths, ones = np.array([len(datum) for datum in datums], np.int32), np.ones((len(tokens), 1), np.float32)
    return Forward(Examples(lengths, tokens, tokens[:, None], "cross_entropy", {}, {"weights": ones}), backward)


def job(*prompt, **options):
    return SampleJob(None, np.array(prompt or [1], np.int32), **{"max_tokens": 3, "seed": 0, **options})


async def eventually(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


class Rig:
    def __init__(self, folder):
        self.folder, self.state = folder, folder / "state"
        self.settings = EngineSettings(WorkerSettings(str(tiny_model("qwen3"))), self.state)
        self.numbers = itertools.count()
        self.engine = self.session = None

    async def start(self, **settings):
        self.settings = replace(self.settings, **settings)
        self.engine = Engine(self.settings)
        await self.engine.start()
        self.session = self.session or await self.engine.sessions.create(ME)

    async def stop(self):
        if self.engine:
            await self.engine.close()
            self.engine = None

    async def kill_server(self, meanwhile=lambda: None):
        """Start again from just what is on disk now."""
        journals = [runtime.journal for runtime in self.engine.bases]
        for database in (*journals, self.engine.runs._table._db):  # A copy of a changing file would be torn.
            database._thread.submit(int).result()
        with contextlib.suppress(shutil.Error):  # A thread may be removing a checkpoint.
            shutil.copytree(self.state, self.folder / "at-death", ignore=shutil.ignore_patterns("staging"))
        await self.stop()
        shutil.rmtree(self.state)
        (self.folder / "at-death").rename(self.state)
        meanwhile()
        await self.start()

    async def kill_worker(self):
        restarts = self.stat("worker_restarts_total")
        os.kill(self.commands("Start")[-1][0], signal.SIGKILL)
        await eventually(lambda: self.stat("worker_restarts_total") > restarts)

    def stat(self, name):
        return self.engine.stats().get(name)

    def switch(self, name, on):
        (self.folder / name).touch() if on else (self.folder / name).unlink()

    @contextlib.contextmanager
    def full_disk(self):
        """For the worker's saves and for the journal."""
        self.switch("disk-full", True)
        with mock.patch.object(Journal, "_apply", side_effect=OSError(errno.ENOSPC, "No space left on device")):
            yield
        self.switch("disk-full", False)

    def commands(self, name):
        lines = (self.folder / "commands").read_text().split("\n")[:-1]
        return [entry[1:] for entry in map(json.loads, lines) if entry[0] == name]

    def folders(self, kind):
        return [*self.state.glob(f"live/*/{kind}/*")]

    async def outcome(self, request_id, owner=ME):
        outcome = await self.engine.futures.wait(owner, request_id, PATIENCE_SECONDS)
        assert outcome is not None
        return outcome

    async def model(self, rank=4, session=None):
        created = await self.engine.training.create(ME, session or self.session, next(self.numbers), ModelSpec(rank))
        return (await self.outcome(created)).model_id

    async def submit(self, model, request, seq=None):
        return await self.engine.training.submit(ME, model, seq, request)

    async def do(self, model, *requests):
        """Submit all, then wait for all. Returns the last outcome."""
        submitted = [await self.submit(model, request) for request in requests]
        return [await self.outcome(request_id) for request_id in submitted][-1]

    async def weight(self, model):
        return -(await self.do(model, forward([0], backward=False))).scores[0, 0]

    async def save(self, model, name, kind="weights", **options):
        return (await self.do(model, SaveCheckpoint(kind, name, **options))).path

    async def sampler(self, model, inflight=False):
        return (await self.do(model, MakeSampler(next(self.numbers), inflight))).sampler_id

    async def ask(self, sampler, sample_job=None, **options):
        return await self.engine.sampling.submit(ME, sampler, next(self.numbers), sample_job or job(), **options)

    async def sample(self, sampler, sample_job=None):
        return await self.outcome((await self.ask(sampler, sample_job)).request_id)

    async def sampler_weight(self, sampler):
        return -(await self.sample(sampler)).result.completions[0].logprobs[0]

    async def base_sampler(self, path=None, session=None):
        return await self.engine.samplers.create(ME, session or self.session, next(self.numbers), path)

    async def settled(self):
        await eventually(lambda: not self.stat("queued_training_requests"))

    async def hold_worker(self):
        """Keep the worker on a pass of another model until the switch `hold` is turned off."""
        model = await self.model()
        self.switch("hold", True)
        await self.submit(model, forward([HOLD]))
        await eventually(lambda: self.commands("Run"))
