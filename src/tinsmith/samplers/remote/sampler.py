"""The `Sampler` that the worker calls when the sampling is done by inference servers."""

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
"""How long a step waits for an event, so that the worker's loop does not spin."""
LINGER_SECONDS = 10.0
"""A server may read an adapter's files again for a request that was just abandoned, and would crash without them."""


class FollowerSampler(NoSampler):
    """The sampler of a rank other than 0. It talks to no server, and only helps to gather published weights."""

    def publish(self, snapshot: str, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> None:
        for _ in tensors:
            pass

    def submit(self, job_id: int, job: SampleJob) -> None:
        pass


@dataclass(frozen=True)
class RunningJob:
    """A job that has been submitted and has not ended."""

    snapshot: Snapshot
    future: Future[None]


class RemoteSampler:
    """Rank 0's sampler. It writes snapshots to disk, and hands jobs to a pool of inference servers.

    A thread of its own talks to them, so that training never waits. Every rank must refuse the same calls, so what
    only this one knows is never raised: it fails a job through `step`.
    """

    def __init__(self, fleet: ServerPool, store: SnapshotStore, folder: Path) -> None:
        self._pool = fleet
        self._store = store
        self._vocabulary = Vocabulary(folder)
        self._snapshots: dict[str | None, Snapshot] = {None: store.base}
        self._jobs: dict[int, RunningJob] = {}
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._unforeseen_error: BaseException | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=self._pool.name.lower(), daemon=True)
        self._thread.start()
        try:
            self.max_tokens = asyncio.run_coroutine_threadsafe(self._pool.connect(), self._loop).result()
        except BaseException:
            self.close()
            raise
        self._spawn(self._pool.keep())

    def publish(self, snapshot: str, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> None:
        written = self._store.write(spec, tensors)
        self.drop(snapshot)
        self._snapshots[snapshot] = written
        if spec.is_lora and not written.problem:
            for connection in self._pool.connections:
                self._spawn(connection.preload(written))

    def drop(self, snapshot: str) -> None:
        dropped = self._snapshots.pop(snapshot, None)
        if dropped:
            dropped.dropped = True
            self._free_if_unused(dropped)

    def submit(self, job_id: int, job: SampleJob) -> None:
        snapshot = self._snapshots.get(job.snapshot)
        if snapshot is None:
            snapshot = Snapshot(Path(), problem=f"The sampler holds no snapshot {job.snapshot}.")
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
        if self._unforeseen_error:
            raise self._unforeseen_error
        # A job that was cancelled may have left events behind.
        events = [(job_id, event) for job_id, event in self._take_events() if job_id in self._jobs]
        for job_id, event in events:
            if not isinstance(event, SampleProgress):
                self._end(job_id)
        return events

    def sleep(self) -> None:
        """A server's memory is its own."""

    def gauges(self) -> dict[str, float]:
        prefix = self._pool.name.lower()
        return {
            f"{prefix}_servers_up": len(self._pool.connections),
            f"{prefix}_jobs": len(self._jobs),
            f"{prefix}_jobs_retried": self._pool.retries,
        }

    def close(self) -> None:
        """Cancel all jobs, close the connections and end the thread."""

        async def finish() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self._pool.close()

        asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _take_events(self) -> list[Event]:
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=STEP_SECONDS))
        events += [self._events.get() for _ in range(self._events.qsize())]
        return events

    def _spawn(self, work: Coroutine[Any, Any, None]) -> Future[None]:
        """Run `work` on the sampler's thread. An error that nobody foresaw ends the worker, at its next step."""

        def keep_error(future: Future[None]) -> None:
            if not future.cancelled() and future.exception():
                self._unforeseen_error = future.exception()

        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        future.add_done_callback(keep_error)
        return future

    async def _run(self, job_id: int, request: SampleJob, snapshot: Snapshot) -> None:
        job = RemoteJob(request, self._vocabulary, report=lambda progress: self._events.put((job_id, progress)))
        try:
            if snapshot.problem:
                raise UserError(snapshot.problem)
            if "" in request.stop_strings:
                raise UserError("A stop string must not be empty.")
            result = await self._pool.run(request, snapshot, job.run)
            self._events.put((job_id, result))
        except UserError as error:
            self._events.put((job_id, error))

    def _end(self, job_id: int) -> None:
        snapshot = self._jobs.pop(job_id).snapshot
        snapshot.jobs -= 1
        self._free_if_unused(snapshot)

    def _free_if_unused(self, snapshot: Snapshot) -> None:
        if snapshot.dropped and not snapshot.jobs:
            self._spawn(self._free(snapshot))

    async def _free(self, snapshot: Snapshot) -> None:
        await asyncio.gather(*(connection.unload(snapshot) for connection in self._pool.connections))
        if not snapshot.weights:
            await asyncio.sleep(LINGER_SECONDS)
        await asyncio.to_thread(self._store.delete, snapshot)
