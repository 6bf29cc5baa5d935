"""One model's requests in the order of their numbers, and their place in the journal."""

import asyncio
import bisect
import contextlib
import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from tinsmith.engine.futures import OUTCOME, Futures
from tinsmith.engine.outcomes import Failure, Outcome
from tinsmith.engine.requests import Forward, Rejected, Request, changes_model, size_of
from tinsmith.engine.supervisor.isolation import CrashRecord
from tinsmith.engine.tasks import Tasks
from tinsmith.engine.training.job import Job, RequestState
from tinsmith.store.errors import StoreError
from tinsmith.store.folder import StateFolder
from tinsmith.store.journal import Changes, Damaged, Journal
from tinsmith.weights.parameters import ModelSpec, Part

ORIGIN = "origin"
"""The kind of the journal entry that holds a model's `Origin`."""
REQUEST = "request"
"""The kind of the entry that holds a request, for as long as a replay may have to run it."""
FINISHED = "finished"
"""The kind of the entry that marks a request as finished: `APPLIED` beside a `REQUEST` entry, and otherwise `DONE`."""
FINISHED_UP_TO = "finished_up_to"
"""The kind of a model's entry that stands for many marks: up to this number, a request without an entry is `DONE`."""
BROKEN = "broken"
"""The kind of a model's entry that holds why it can never be rebuilt."""
DONE_KEPT = 1000
"""How many more requests a log takes before it forgets those that are `DONE`."""
STEP_GAP_SECONDS = 5
"""The SDK sends a step or a save only when it has done with all earlier numbers, so these need not wait long."""


@dataclass(frozen=True)
class Origin:
    """Where a replay starts: at a recovery checkpoint, or else at the model's creation."""

    spec: ModelSpec
    key: str
    """Random, and the name of the model's folder."""
    seq: int = -1
    """The last request that the recovery checkpoint includes. Without one, request 0 creates the model."""
    parts: tuple[Part, ...] = ()

    @property
    def has_checkpoint(self) -> bool:
        return self.seq >= 0


class RequestLog:
    """The write-ahead log of one model: its origin, and every request since then in the order of their numbers.

    The model is always its origin plus the requests after it, so it can be rebuilt at any time. The log puts arriving
    requests in order, resolves their futures, and keeps the journal in step with their states.
    """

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
        """All since the origin and before the first gap, in order, but for older ones that are `DONE`."""
        self._forgot_at = origin.seq
        self.next_seq = origin.seq + 1
        """The first number that has not arrived."""
        self.trimmed = origin.seq
        """The last request that may have left the journal. Past the origin, if a trim was cancelled as it wrote."""
        self.early: dict[int, Job] = {}
        """Those behind a gap."""
        self.arriving: dict[int, asyncio.Task[None]] = {}
        """The tasks that are checking and journalling the `RECEIVED` ones."""
        self.unfinished: set[Job] = set()
        self.queued_bytes = 0
        self.grew = asyncio.Event()
        """Set whenever `jobs` gains one."""
        self.broken: Failure | None = None
        """Why the model cannot be rebuilt. Every further request fails with this."""
        self._gap_seconds = 0.0

    async def recover(self) -> Self:
        """Read the requests back from the journal. Raises `StoreError` if it cannot tell which numbers it has had."""
        requests = await self._journal.read([self.id], REQUEST)
        finished = await self._journal.read([self.id], FINISHED)
        broken = (await self._journal.read([self.id], BROKEN)).get(self.id)
        if broken:
            self.broken = Failure(broken.message, by_user=False)
        finished_up_to = (await self._journal.read([self.id], FINISHED_UP_TO)).get(self.id, -1)
        if isinstance(finished_up_to, Damaged):
            raise StoreError(finished_up_to.message)
        for request_id in sorted(requests | finished, key=_seq_of):
            request = requests.get(request_id)
            if isinstance(request, Damaged):
                self.broken = Failure(request.message, by_user=False)
                request = Rejected(request.message)
            if request_id not in finished:
                state = RequestState.RECEIVED
            elif changes_model(request):
                state = RequestState.APPLIED
            else:
                state = RequestState.DONE
            seq = _seq_of(request_id)
            self.next_seq = max(self.next_seq, min(seq, finished_up_to + 1))
            self.add(Job(request_id, seq, request, size_of(request), state, recovered=True))
        self.next_seq = max(self.next_seq, finished_up_to + 1)
        return self

    def job(self, seq: int, request: Request | Rejected) -> Job:
        """A new job, which is not in the log until it is added."""
        return Job(f"{self.id}:{seq}", seq, request, size_of(request))

    def job_at(self, seq: int) -> Job:
        """The job with this number or, if that has been forgotten, the next one."""
        return self.jobs[bisect.bisect_left(self.jobs, seq, key=lambda job: job.seq)]

    def knows(self, seq: int) -> bool:
        return seq < self.next_seq or seq in self.early or seq in self.arriving

    @property
    def free_seq(self) -> int:
        """The number after all that have arrived."""
        return max([self.next_seq - 1, *self.early, *self.arriving]) + 1

    @property
    def runnable(self) -> bool:
        """Whether there is unfinished work that no gap holds up."""
        return any(job.seq < self.next_seq for job in self.unfinished)

    def add(self, job: Job) -> None:
        """Put a job in its place, and unblock those that were waiting for its number."""
        if job.state is RequestState.RECEIVED:
            job.move_to(RequestState.BLOCKED)
            self._futures.open(job.id)
            self.unfinished.add(job)
            self.queued_bytes += job.size
        self.early[job.seq] = job
        self.restart_gap_timer()
        while self.next_seq in self.early:
            in_order = self.early.pop(self.next_seq)
            if in_order.state is RequestState.BLOCKED:
                in_order.move_to(RequestState.WAITING)
            self.jobs.append(in_order)
            self.next_seq += 1
            self.grew.set()

    def requeue_running(self) -> None:
        """The model is about to be rebuilt, so what was running waits for its turn again."""
        for job in self.unfinished:
            if job.state is RequestState.RUNNING:
                job.move_to(RequestState.WAITING)

    async def wait_for(self, seq: int) -> Job:
        """As `job_at`, once that job and all before it have arrived."""
        while not self.jobs or seq > self.jobs[-1].seq:
            await self._wait_for_growth()
        return self.job_at(seq)

    async def wait_until_runnable(self) -> None:
        while not self.runnable:
            await self._wait_for_growth()

    async def _wait_for_growth(self) -> None:
        self.grew.clear()
        await self.grew.wait()

    async def wait_for_all_before(self, job: Job) -> None:
        for earlier in self._unfinished_before(job):
            await earlier.finished.wait()

    async def wait_for_saves_before(self, job: Job) -> None:
        for earlier in self._unfinished_before(job):
            if earlier.is_pending_save:
                await earlier.finished.wait()

    def _unfinished_before(self, job: Job) -> list[Job]:
        return [other for other in self.unfinished if other.seq < job.seq]

    def restart_gap_timer(self) -> None:
        self._gap_seconds = 0.0

    def sweep(self, seconds: float, timeout: float) -> None:
        """Give up on numbers that never came, as when the client failed to send them."""
        if not self.early or self.arriving:
            return
        self._gap_seconds += seconds
        held_up = (job.request for job in self.early.values() if isinstance(job.request, Request))
        if any(not isinstance(request, Forward) for request in held_up):
            timeout = min(timeout, STEP_GAP_SECONDS)
        if self._gap_seconds < timeout:
            return
        for seq in range(self.next_seq, min(self.early)):
            message = f"Request {seq} was skipped: it came over {timeout:g} seconds after later ones."
            skipped = self.job(seq, Rejected(message))
            self.add(skipped)
            self.fail(skipped, Failure(message, by_user=True))

    def forget_done(self) -> None:
        """Now and then, drop the jobs that a replay would skip. So they need no recovery checkpoint to get rid of."""
        if self.next_seq - self._forgot_at < DONE_KEPT or self.broken:
            return
        self._forgot_at = self.next_seq
        finished = itertools.takewhile(lambda job: job.finished.is_set(), self.jobs)
        done = [job for job in finished if job.state is RequestState.DONE and job.seq > 0]
        if not done:
            return
        self._journal.write_later({(self.id, FINISHED_UP_TO): done[-1].seq, **_deletions(done)})
        forgotten = set(done)
        self.jobs = [job for job in self.jobs if job not in forgotten]

    def was_answered(self, job: Job) -> bool:
        return not self._futures.is_pending(job.id)

    def resolve(self, job: Job, outcome: Outcome) -> None:
        """Resolve the future. If a crash comes before the journal has this, a replay gives the outcome again."""
        if self._futures.is_pending(job.id):
            self._journal.write_later({(job.id, OUTCOME): outcome})
            self._futures.resolve(job.id, outcome)

    def finish(self, job: Job) -> None:
        """End a job that the worker has carried out. One that was only replayed stays `APPLIED`."""
        job.crash_record = CrashRecord()
        job.ran.set()
        if job.is_settled:
            return
        if changes_model(job.request):
            self._journal.write_later({(job.id, FINISHED): True})
            self._mark_finished(job, RequestState.APPLIED)
        else:
            self._journal.write_later(_done_entries(job))
            self._mark_finished(job, RequestState.DONE)

    def fail(self, job: Job, failure: Failure) -> None:
        """Fail a job that has left the model unchanged, or will have after a replay."""
        if job.is_settled:
            return
        may_change_model = changes_model(job.request) or isinstance(job.request, Rejected)
        if self.broken and job.recovered and may_change_model:
            # Its client may have seen it succeed just before the server died, so no later start may go on without it.
            self._journal.write_later({(self.id, BROKEN): self.broken})
        job.move_to(RequestState.FAILING)
        self._tasks.spawn(self.conclude(job, failure))

    async def conclude(self, job: Job, outcome: Outcome) -> None:
        """End a `COMMITTING` or `FAILING` job. It must never run again, so the journal learns before the client."""
        entries = dict(_done_entries(job))
        if self._futures.is_pending(job.id):
            entries[job.id, OUTCOME] = outcome
        with contextlib.suppress(StoreError):
            await self._journal.write(entries, insist=True)
        self._futures.resolve(job.id, outcome)
        self._mark_finished(job, RequestState.DONE)

    def _mark_finished(self, job: Job, state: RequestState) -> None:
        job.move_to(state)
        self.unfinished.remove(job)
        self.queued_bytes -= job.size

    def folder_of(self, seq: int, loaded: bool = False) -> Path:
        """For the recovery checkpoint after a request or, with `loaded`, for the checkpoint that the request loads."""
        if loaded:
            return self.folder / f"{seq}-loaded"
        return self.folder / str(seq)

    async def trim(self, covered: list[Job], snapshot: Path, parts: tuple[Part, ...]) -> None:
        """Replace the first jobs by a recovery checkpoint of the state after them, whose draft is `snapshot`."""
        for job in covered:
            await job.finished.wait()
        origin = replace(self.origin, seq=covered[-1].seq, parts=parts)
        await self._state.keep(snapshot, self.folder_of(origin.seq))
        self.trimmed = origin.seq
        await self._journal.write({(self.id, ORIGIN): origin, **_deletions(covered)})
        self.origin = origin
        self.jobs = [job for job in self.jobs if job.seq > origin.seq]
        needed = {self.folder_of(job.seq, loaded=True).name for job in self.jobs}
        needed.add(self.folder_of(origin.seq).name)
        self._state.discard_all_but(self.folder, needed)

    async def erase(self) -> None:
        """Take the model out of the journal and off the disk. The outcomes stay for their futures."""
        while self.unfinished:
            await next(iter(self.unfinished)).finished.wait()
        jobs = [*self.jobs, *self.early.values()]
        own_entries = {(self.id, kind): None for kind in (ORIGIN, FINISHED_UP_TO, BROKEN)}
        with contextlib.suppress(StoreError):
            await self._journal.write({**own_entries, **_deletions(jobs)}, insist=True)
        self._state.discard(self.folder)


def _seq_of(request_id: str) -> int:
    return int(request_id.rpartition(":")[2])


def _done_entries(job: Job) -> Changes:
    return {(job.id, FINISHED): True, (job.id, REQUEST): None}


def _deletions(jobs: list[Job]) -> Changes:
    return {(job.id, kind): None for job in jobs for kind in (REQUEST, FINISHED)}
