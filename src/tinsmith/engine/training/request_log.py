"""One model's requests in the order of their numbers, and their place in the journal.

The model's state is always its origin plus the jobs after it, so it can be rebuilt at any time.
"""

import asyncio
import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from tinsmith.engine.futures import OUTCOME, Futures
from tinsmith.engine.outcomes import Failure, Outcome
from tinsmith.engine.requests import Forward, Request, changes_model, size_of
from tinsmith.engine.supervisor.worker import CrashRecord
from tinsmith.engine.tasks import Tasks
from tinsmith.store.errors import StoreError
from tinsmith.store.folder import StateFolder
from tinsmith.store.journal import Changes, Damaged, Journal
from tinsmith.weights.parameters import ModelSpec, Part

ORIGIN, REQUEST, FINISHED = "origin", "request", "finished"
"""The kinds of a model's journal entries. A finished request without a `REQUEST` entry left the model unchanged."""
STEP_GAP_SECONDS = 5
"""The SDK sends a step or a save only when it has done with all earlier numbers, so these need not wait long."""


@dataclass(frozen=True)
class Origin:
    """Where a replay starts."""

    spec: ModelSpec
    key: str
    """Random, and the name of the model's folder."""
    seq: int = -1
    """The last request that the recovery snapshot includes. Without one, request 0 creates the model."""
    parts: tuple[Part, ...] = ()


@dataclass(eq=False)
class Job:
    id: str
    seq: int
    request: Request | None
    """`None` once it is certain that a replay can skip it."""
    size: int = 0
    concluding: bool = False
    """Nothing that happens to the worker can change its outcome any more."""
    shareable: bool = True
    crash_record: CrashRecord = field(default_factory=CrashRecord)
    finished: asyncio.Event = field(default_factory=asyncio.Event)


class RequestLog:
    def __init__(
        self, model_id: str, origin: Origin, state: StateFolder, journal: Journal, futures: Futures, tasks: Tasks
    ) -> None:
        self.id = model_id
        self.origin = origin
        self.folder = state.models / origin.key
        self._state = state
        self._journal = journal
        self._futures = futures
        self._tasks = tasks
        self.jobs: list[Job] = []
        """All since the origin, without a gap."""
        self.next_seq = origin.seq + 1
        self.trimmed = origin.seq
        """The last request that may have left the journal. Past the origin, if a trim was cancelled as it wrote."""
        self.early: dict[int, Job] = {}
        """Those behind a gap."""
        self.arriving: dict[int, asyncio.Task[None]] = {}
        """Those that are being journalled."""
        self.unfinished: set[Job] = set()
        self.queued_bytes = 0
        self.grew = asyncio.Event()
        self.broken: Failure | None = None
        self._gap_seconds = 0.0

    async def recover(self) -> Self:
        requests = await self._journal.read([self.id], REQUEST)
        finished = await self._journal.read([self.id], FINISHED)
        for request_id in requests | finished:
            request = requests.get(request_id)
            if isinstance(request, Damaged):
                self.broken, request = Failure(request.message, by_user=False), None
            job = self.job(int(request_id.rpartition(":")[2]), request)
            if request_id in finished:
                job.concluding = True
                job.finished.set()
            self.add(job)
        return self

    def job(self, seq: int, request: Request | None) -> Job:
        return Job(f"{self.id}:{seq}", seq, request, size_of(request))

    def knows(self, seq: int) -> bool:
        return seq < self.next_seq or seq in self.early or seq in self.arriving

    @property
    def free_seq(self) -> int:
        return max([self.next_seq - 1, *self.early, *self.arriving]) + 1

    @property
    def runnable(self) -> bool:
        """Whether unfinished work is not held up by a gap."""
        return any(job.seq < self.next_seq for job in self.unfinished)

    def add(self, job: Job) -> None:
        if not job.finished.is_set():
            self._futures.open(job.id)
            self.unfinished.add(job)
            self.queued_bytes += job.size
        self.early[job.seq] = job
        self.restart_gap_timer()
        while self.next_seq in self.early:
            self.jobs.append(self.early.pop(self.next_seq))
            self.next_seq += 1
            self.grew.set()

    def restart_gap_timer(self) -> None:
        self._gap_seconds = 0.0

    def sweep(self, seconds: float, timeout: float) -> None:
        """Give up on numbers that never came, as when the client failed to send them."""
        if not self.early or self.arriving:
            return
        self._gap_seconds += seconds
        if any(job.request and not isinstance(job.request, Forward) for job in self.early.values()):
            timeout = min(timeout, STEP_GAP_SECONDS)
        if self._gap_seconds >= timeout:
            for seq in range(self.next_seq, min(self.early)):
                self.add(job := self.job(seq, None))
                late = f"Request {seq} was skipped: it came over {timeout:g} seconds after later ones."
                self.fail(job, Failure(late, by_user=True))

    def tell(self, job: Job, outcome: Outcome) -> None:
        """Resolve the future. If a crash comes before the journal has this, a replay gives the outcome again."""
        if self._futures.is_pending(job.id):
            self._journal.write_later({(job.id, OUTCOME): outcome})
            self._futures.resolve(job.id, outcome)

    def finish(self, job: Job) -> None:
        job.crash_record = CrashRecord()
        if not job.concluding:
            job.concluding = True
            self._journal.write_later(self._closing_entries(job))
            self._mark_finished(job)

    async def conclude(self, job: Job, outcome: Outcome) -> None:
        """Finish a job that must never run again, and tell the client only when the journal knows that."""
        job.concluding = True
        told = {(job.id, OUTCOME): outcome} if self._futures.is_pending(job.id) else {}
        with contextlib.suppress(StoreError):
            await self._journal.write({**self._closing_entries(job), **told}, insist=True)
        self._futures.resolve(job.id, outcome)
        self._mark_finished(job)

    def fail(self, job: Job, failure: Failure) -> None:
        """Fail a job that has left the model unchanged, or will have after a replay."""
        if not job.concluding:
            job.concluding, job.request = True, None
            self._tasks.spawn(self.conclude(job, failure))

    def _closing_entries(self, job: Job) -> Changes:
        if changes_model(job.request):
            return {(job.id, FINISHED): True}
        return {(job.id, FINISHED): True, (job.id, REQUEST): None}

    def _mark_finished(self, job: Job) -> None:
        if not changes_model(job.request):  # Only now, as later saves and loads wait for the saves before them.
            job.request = None
        self.unfinished.remove(job)
        self.queued_bytes -= job.size
        job.finished.set()

    def folder_of(self, seq: int, loaded: bool = False) -> Path:
        """For the recovery snapshot after a request, or for the checkpoint that it loads."""
        return self.folder / (f"{seq}-loaded" if loaded else str(seq))

    async def trim(self, covered: list[Job], snapshot: Path, parts: tuple[Part, ...]) -> None:
        """Replace the first jobs by a recovery snapshot of the state after them."""
        for job in covered:
            await job.finished.wait()
        origin = replace(self.origin, seq=covered[-1].seq, parts=parts)
        await self._state.keep(snapshot, self.folder_of(origin.seq))
        entries = {(job.id, kind): None for job in covered for kind in (REQUEST, FINISHED)}
        self.trimmed = origin.seq
        await self._journal.write({(self.id, ORIGIN): origin, **entries})
        self.origin = origin
        del self.jobs[: len(covered)]
        loaded = {self.folder_of(job.seq, loaded=True).name for job in self.jobs}
        self._state.discard_all_but(self.folder, {self.folder_of(origin.seq).name, *loaded})

    async def erase(self) -> None:
        """Take the model out of the journal and off the disk. The outcomes stay for their futures."""
        while self.unfinished:
            await next(iter(self.unfinished)).finished.wait()
        jobs = [*self.jobs, *self.early.values()]
        entries = {(job.id, kind): None for job in jobs for kind in (REQUEST, FINISHED)}
        with contextlib.suppress(StoreError):
            await self._journal.write({(self.id, ORIGIN): None, **entries}, insist=True)
        self._state.discard(self.folder)
