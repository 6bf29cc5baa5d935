"""The `Sampler` that the worker calls. A thread of its own talks to vLLM, so that training never waits for it."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Coroutine, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinsmith.errors import UserError
from tinsmith.protocol.sampling import SampleJob, SampleProgress
from tinsmith.samplers.base import Event, NoSampler
from tinsmith.samplers.builtin.stops import Vocabulary
from tinsmith.samplers.remote.jobs import RemoteJob
from tinsmith.samplers.remote.pool import ServerPool
from tinsmith.samplers.remote.snapshots import Snapshot, SnapshotStore
from tinsmith.weights.parameters import ModelSpec

STEP_SECONDS = 0.002
"""How long a step waits for news, so that the worker's loop does not spin."""
LINGER_SECONDS = 10.0
"""vLLM may read an adapter's files again for a request that was just abandoned, and would crash without them."""


class FollowerSampler(NoSampler):
    """A rank other than 0, which only helps to gather the weights."""

    def publish(self, snapshot: str, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> None:
        for _ in tensors:
            pass

    def submit(self, job_id: int, job: SampleJob) -> None:
        pass


@dataclass(frozen=True)
class RunningJob:
    snapshot: Snapshot
    future: Future[None]


class RemoteSampler:
    """Every rank must refuse the same calls, so what only this one knows fails a job through `step`."""

    def __init__(self, fleet: ServerPool, store: SnapshotStore, folder: Path) -> None:
        self._fleet, self._store, self._vocabulary = fleet, store, Vocabulary(folder)
        self._snapshots: dict[str | None, Snapshot] = {None: store.base}
        self._jobs: dict[int, RunningJob] = {}
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._bug: BaseException | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True)
        self._thread.start()
        try:
            self.max_tokens = asyncio.run_coroutine_threadsafe(fleet.connect(), self._loop).result()
        except BaseException:
            self.close()
            raise
        self._spawn(fleet.keep())

    def publish(self, snapshot: str, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> None:
        written = self._store.write(spec, tensors)
        self.drop(snapshot)
        self._snapshots[snapshot] = written
        if spec.is_lora and not written.problem:
            for connection in self._fleet.connections:
                self._spawn(connection.preload(written))

    def drop(self, snapshot: str) -> None:
        if dropped := self._snapshots.pop(snapshot, None):
            dropped.dropped = True
            self._free_if_unused(dropped)

    def submit(self, job_id: int, job: SampleJob) -> None:
        unknown = f"The sampler holds no snapshot {job.snapshot}."
        snapshot = self._snapshots.get(job.snapshot) or Snapshot(Path(), problem=unknown)
        snapshot.jobs += 1
        self._jobs[job_id] = RunningJob(snapshot, self._spawn(self._run(job_id, job, snapshot)))

    def cancel(self, job_id: int) -> None:
        if job_id in self._jobs:
            self._jobs[job_id].future.cancel()
            self._end(job_id)

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def step(self) -> list[Event]:
        if self._bug:
            raise self._bug
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=STEP_SECONDS))
        events += [self._events.get() for _ in range(self._events.qsize())]
        events = [(job_id, news) for job_id, news in events if job_id in self._jobs]
        for job_id, news in events:
            if not isinstance(news, SampleProgress):
                self._end(job_id)
        return events

    def sleep(self) -> None:
        """vLLM's memory is its own."""

    def gauges(self) -> dict[str, float]:
        return {
            "vllm_servers_up": len(self._fleet.connections),
            "vllm_jobs": len(self._jobs),
            "vllm_jobs_retried": self._fleet.retries,
        }

    def close(self) -> None:
        async def finish() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self._fleet.close()

        asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> Future[None]:
        """An error that nobody foresaw ends the worker, at its next step."""

        def check(future: Future[None]) -> None:
            if not future.cancelled() and future.exception():
                self._bug = future.exception()

        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        future.add_done_callback(check)
        return future

    async def _run(self, job_id: int, request: SampleJob, snapshot: Snapshot) -> None:
        job = RemoteJob(request, self._vocabulary, lambda progress: self._events.put((job_id, progress)))
        try:
            if snapshot.problem:
                raise UserError(snapshot.problem)
            if "" in request.stop_strings:
                raise UserError("A stop string must not be empty.")
            self._events.put((job_id, await self._fleet.run(request, snapshot, job.run)))
        except UserError as error:
            self._events.put((job_id, error))

    def _end(self, job_id: int) -> None:
        snapshot = self._jobs.pop(job_id).snapshot
        snapshot.jobs -= 1
        self._free_if_unused(snapshot)

    def _free_if_unused(self, snapshot: Snapshot) -> None:
        async def free() -> None:
            await asyncio.gather(*(connection.unload(snapshot) for connection in self._fleet.connections))
            await asyncio.sleep(0 if snapshot.weights else LINGER_SECONDS)
            await asyncio.to_thread(self._store.delete, snapshot)

        if snapshot.dropped and not snapshot.jobs:
            self._spawn(free())
