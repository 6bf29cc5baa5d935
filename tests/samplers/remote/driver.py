"""A remote sampler on fake servers, called as the worker calls it."""

import asyncio
import contextlib
import itertools
import time

import numpy as np
import pytest

from tests.samplers.remote.fake import logprobs_after
from tests.support.models import VOCAB, tiny_model
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.protocol.sampling import SampleJob, SampleProgress
from tinsmith.samplers.remote import pool, sampler, snapshots
from tinsmith.samplers.remote.checks import Probe
from tinsmith.weights.parameters import ModelSpec

LORA, FULL = ModelSpec(rank=2), ModelSpec(rank=0)
PROBE = Probe(np.arange(9, dtype=np.int32), np.float32([logprobs_after(token)[token + 1] for token in range(8)]))


def make_job(snapshot=None, prompt=(1, 2, 3), max_tokens=6, seed=0, **options):
    return SampleJob(snapshot, np.int32(prompt), max_tokens, seed, **options)


class Driver:
    """Calls a sampler as the worker does."""

    def __init__(self, root, fakes, pool_class):
        folder = tiny_model("qwen3")
        self.root, self.fakes, self.fake, self.restarts = root, fakes, fakes[0], []
        self.store = store = snapshots.SnapshotStore(root, read_description(folder))
        servers = [pool.Server("The fake", fake.url, lambda: self.restarts.append(None)) for fake in fakes]
        self.sampler = sampler.RemoteSampler(pool_class(servers, store, PROBE, 16), store, folder)
        self.tensors, self.answers, self.pieces, self._ids = {None: []}, {}, [], itertools.count()

    def publish(self, name, spec):
        self.tensors[name] = [np.random.default_rng(len(self.tensors)).normal(size=VOCAB).astype(np.float32)]
        self.sampler.publish(name, spec, [("tensor", self.tensors[name][0])])
        return name

    def submit(self, job):
        self.sampler.submit(job_id := next(self._ids), job)
        return job_id

    def until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            for job_id, news in self.sampler.step():
                if isinstance(news, SampleProgress):
                    self.pieces.append(news.piece)
                else:
                    self.answers[job_id] = news

    def finish(self, job, job_id=None):
        """The replies, whose logprobs must be those of the job's snapshot."""
        job_id = self.submit(job) if job_id is None else job_id
        self.until(lambda: job_id in self.answers)
        if isinstance(result := self.answers[job_id], UserError):
            raise result
        for each in result.completions:
            pairs = itertools.pairwise([job.prompt[-1], *each.tokens])
            expected = [logprobs_after(last, self.tensors[job.snapshot], job.temperature)[new] for last, new in pairs]
            np.testing.assert_allclose(each.logprobs, expected, atol=1e-4)
        return [each.tokens.tolist() for each in result.completions]

    def hold_after(self, tokens):
        """Stall every reply, until `before_token` is cleared."""

        async def hold(count):
            while count == tokens and self.fake.before_token:  # noqa: ASYNC110 (another thread clears it)
                await asyncio.sleep(0.005)

        self.fake.before_token = hold


@contextlib.contextmanager
def drivers(root, fake_class, pool_class):
    """A function that starts fakes with the given options, and returns their `Driver`."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setattr(pool, "RECONNECT_SECONDS", 0.01)
        patch.setattr(sampler, "LINGER_SECONDS", 0.01)

        def start(servers=1, **options):
            fakes = [stack.enter_context(contextlib.closing(fake_class(**options))) for _ in range(servers)]
            driver = Driver(root, fakes, pool_class)
            stack.callback(driver.sampler.close)
            return driver

        yield start
