"""Taking one model's jobs through the worker, for the first time or in a replay.

Passes and steps are sent without waiting for answers, and their outcomes are told in order. So when a pass fails, or
the worker dies, no client has seen anything that came after it, and the model is simply built again from its origin.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tinsmith.engine import requests
from tinsmith.engine.catalog.checkpoints import Checkpoints, Source
from tinsmith.engine.catalog.runs import Activity, Runs
from tinsmith.engine.errors import WorkerError
from tinsmith.engine.outcomes import Created, Failure, Loaded, SamplerMade, Scored, Stepped
from tinsmith.engine.sampling.samplers import Samplers, sampler_id
from tinsmith.engine.sampling.snapshots import Snapshot, Snapshots
from tinsmith.engine.sessions import session_of
from tinsmith.engine.supervisor.worker import Call, CrashRecord, Worker
from tinsmith.engine.tasks import Tasks, is_cancelled
from tinsmith.engine.training.passes import Passes, Work
from tinsmith.engine.training.recovery import ReplayBudget, ReplayCost
from tinsmith.engine.training.request_log import Job, RequestLog
from tinsmith.engine.training.scoring import score
from tinsmith.errors import UserError
from tinsmith.protocol.commands import Create, Delete, Save, Step
from tinsmith.store.folder import StateFolder, digest
from tinsmith.weights.parameters import Part

log = logging.getLogger(__name__)
WEIGHTS: tuple[Part, ...] = ("weights",)
WITH_OPTIMIZER: tuple[Part, ...] = (*WEIGHTS, "first_moments", "second_moments")
WRITES = 2
"""How many saves of one model may be under way before its next one waits for the disk."""
RETRY_SECONDS: tuple[float, ...] = (1, 4, 15, 40)
"""The pauses before a failed replay is tried again. Its reason, such as a crowded device, may pass."""


@dataclass(frozen=True)
class Shared:
    """What the drivers of all models work with."""

    state: StateFolder
    worker: Worker
    passes: Passes
    checkpoints: Checkpoints
    snapshots: Snapshots
    samplers: Samplers
    runs: Runs
    budget: ReplayBudget
    tasks: Tasks


class Driver:
    def __init__(
        self, request_log: RequestLog, owner: str, activity: Activity, shared: Shared, unload: Callable[[Job], None]
    ) -> None:
        self.request_log = request_log
        self.activity = activity
        self._owner = owner
        self._shared = shared
        self._worker = shared.worker
        self._unload = unload
        self._tasks = Tasks()
        self._restoring = CrashRecord()
        self._snapshotting = CrashRecord()
        self._snapshot_seconds = 0.0
        self._failed_replays = 0
        if request_log.broken:
            self._mark_corrupted()
        self.restart()

    def stop(self) -> None:
        self._tasks.cancel()
        self._shared.passes.withdraw(self.request_log.id)

    def restart(self, pause: float = 0) -> None:
        """Forget how far the model had come, and start again from its origin."""
        self.stop()
        self._next_seq = self.request_log.origin.seq + 1
        self._last_work: Work | None = None
        self._last_computation: asyncio.Task[None] | None = None
        self._writes: set[asyncio.Task[None]] = set()
        self._debt = ReplayCost()
        self._has_gradients = "gradients" in self.request_log.origin.parts
        self._loss, self._tokens = 0.0, 0
        self._tasks.spawn(self._drive(pause))

    async def _drive(self, pause: float) -> None:
        request_log = self.request_log
        await asyncio.sleep(pause)
        while not request_log.runnable:  # A model that nobody comes back to is never replayed.
            await self._grown()
        await self._worker.wait_until_started()
        await self._guard(None, self._restore)
        while not is_cancelled():
            while self._next_seq == request_log.next_seq:
                await self._grown()
            job = request_log.jobs[self._next_seq - request_log.origin.seq - 1]
            self._next_seq += 1
            await self._guard(job, partial(self._start, job))
            self._debt.requests += 1
            self._debt.bytes += job.size
            if self._shared.budget.is_spent(self._debt, self._snapshot_seconds) and not (
                request_log.broken or is_cancelled()
            ):
                await self._take_snapshot()

    async def _grown(self) -> None:
        self.request_log.grew.clear()
        await self.request_log.grew.wait()

    async def _guard(self, job: Job | None, action: Callable[[], Awaitable[None]]) -> None:
        """A failed job fails alone, unless the model cannot be what its client was told without it."""
        try:
            await action()
        except Exception as error:
            failure, expected = Failure.of(error), isinstance(error, UserError | WorkerError)
            if not expected:
                log.exception("A request of %s failed unexpectedly.", self.request_log.id)
            replaying = job is None or job.concluding
            if replaying and expected and self._failed_replays < len(RETRY_SECONDS):
                log.warning("The replay of %s failed, and is tried again. %s", self.request_log.id, failure.message)
                self.restart(RETRY_SECONDS[self._failed_replays])
                self._failed_replays += 1
            elif replaying or not expected:
                self._break(Failure(f"The model could not be recovered. {failure.message}", by_user=False))
            elif job and job.seq == 0:
                self._break(failure)
            if job:
                self.request_log.fail(job, failure)

    def _break(self, failure: Failure) -> None:
        if not self.request_log.broken:
            log.warning("%s is unusable. %s", self.request_log.id, failure.message)
            self.request_log.broken = failure
            self._mark_corrupted()
            self._worker.call(Delete(self.request_log.id))
            self.restart()

    def _mark_corrupted(self) -> None:
        self.activity.corrupted = True
        self._shared.runs.changed.add(self.activity)

    def _follow(self, job: Job, action: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        return self._tasks.spawn(self._guard(job, action))

    def _follow_in_order(self, job: Job, action: Callable[[], Awaitable[None]]) -> None:
        async def after(previous: asyncio.Task[None] | None) -> None:
            if previous:
                await asyncio.wait([previous])  # A plain `await` would have a cancel recurse down the whole chain.
            await action()

        self._last_computation = self._follow(job, partial(after, self._last_computation))

    async def _computed(self) -> None:
        """Wait until all that has been sent is known to have worked."""
        if self._last_computation:
            await self._last_computation

    async def _restore(self) -> None:
        request_log, origin = self.request_log, self.request_log.origin
        if request_log.broken:
            return
        self._worker.call(Delete(request_log.id))
        if origin.seq >= 0:
            create = Create(request_log.id, origin.spec, request_log.folder_of(origin.seq), origin.parts)
            await self._worker.call(create, self._restoring).value()
            self._restoring = CrashRecord()
        elif request_log.jobs[0].request is None:
            self._break(Failure("The model could not be created.", by_user=True))

    async def _start(self, job: Job) -> None:
        if job.concluding and not requests.changes_model(job.request):
            return
        if self.request_log.broken and not isinstance(job.request, requests.Unload):
            self.request_log.fail(job, self.request_log.broken)
            return
        match job.request:
            case requests.Forward() as forward:
                self._start_forward(job, forward)
            case requests.Optimize() as optimize:
                await self._start_step(job, optimize)
            case requests.Begin():
                await self._worker.call(
                    Create(self.request_log.id, self.request_log.origin.spec), job.crash_record
                ).value()
                self.request_log.tell(job, Created(self.request_log.id))
                self.request_log.finish(job)
            case requests.Load() as load:
                await self._load(job, load)
            case requests.SaveCheckpoint() as save:
                await self._ready_to_write()
                parts = WITH_OPTIMIZER if save.kind == "weights" else WEIGHTS
                self._write(job, parts, job.crash_record, partial(self._keep_checkpoint, job, save))
            case requests.MakeSampler() as make:
                await self._make_sampler(job, make)
            case requests.Unload():
                await self._all_finished_before(job, object)
                self._unload(job)

    def _start_forward(self, job: Job, request: requests.Forward) -> None:
        job.crash_record.raise_if_poison()
        self._last_work = work = Work(
            self.request_log.id, request.examples, request.backward, job.crash_record, job.shareable
        )
        self._has_gradients |= request.backward
        self._shared.passes.add(work)
        self._follow_in_order(job, partial(self._finish_forward, job, request, work))

    async def _finish_forward(self, job: Job, request: requests.Forward, work: Work) -> None:
        await work.ended.wait()
        if work.failure and work.failed_in_shared_pass:
            job.shareable = False
            self.restart()
        elif work.failure:
            if request.backward and work.passes > 1:  # Its other passes have added gradients.
                self.restart()
            raise (UserError if work.failure.by_user else WorkerError)(work.failure.message)
        else:
            outcome = await score(request, work.scores)
            if request.backward:
                self._debt.seconds += work.seconds
                self._loss += outcome.metrics["loss:sum"] if isinstance(outcome, Scored) else math.nan
                self._tokens += len(request.examples.tokens)
            self.request_log.tell(job, outcome)
            self._finish(job)

    def _finish(self, job: Job) -> None:
        if not job.concluding:  # Any replay has come to its end.
            self._failed_replays = 0
        self.request_log.finish(job)

    async def _start_step(self, job: Job, request: requests.Optimize) -> None:
        if self._last_work:
            await self._last_work.dispatched.wait()
        else:  # Only passes take turns, so a run of steps must not pile up in the worker.
            await self._computed()
        call = self._worker.call(Step(self.request_log.id, request.adam), job.crash_record)
        self._last_work, self._has_gradients = None, False
        self._follow_in_order(job, partial(self._finish_step, job, request, call))

    async def _finish_step(self, job: Job, request: requests.Optimize, call: Call) -> None:
        try:
            norm = await call.value()
        except (UserError, WorkerError):
            self._has_gradients = True
            raise
        self._debt.seconds += call.seconds
        self.activity.history.add(job.seq, self._loss, self._tokens, norm, request.adam.learning_rate)
        self._shared.runs.changed.add(self.activity)
        self._loss, self._tokens = 0.0, 0
        if math.isfinite(norm):
            self.request_log.tell(job, Stepped({"grad_norm": norm}))
        else:
            skipped = f"The gradient norm is not finite ({norm}), so this step was skipped and its gradients dropped."
            self.request_log.tell(job, Failure(skipped, by_user=True))
        self._finish(job)

    async def _all_finished_before(self, job: Job, kind: type) -> None:
        for earlier in [other for other in self.request_log.unfinished if other.seq < job.seq]:
            if isinstance(earlier.request, kind):
                await earlier.finished.wait()

    async def _load(self, job: Job, request: requests.Load) -> None:
        """The model keeps its own copy of the checkpoint, so a replay does not depend on what became of that."""
        request_log, checkpoints = self.request_log, self._shared.checkpoints
        await self._computed()
        await self._all_finished_before(job, requests.SaveCheckpoint)
        folder, spec = request_log.folder_of(job.seq, loaded=True), request_log.origin.spec
        try:
            if not job.concluding and not folder.exists():
                checkpoint = await checkpoints.loadable(self._owner, request.path, request.optimizer)
                await checkpoints.fetch(Source.of(checkpoint), folder)
            parts = WITH_OPTIMIZER if request.optimizer else WEIGHTS
            await self._worker.call(Create(request_log.id, spec, folder, parts), job.crash_record).value()
        except UserError as error:
            raise type(error)(f"{request.path} cannot be loaded. {error}") from None
        self._has_gradients, self._loss, self._tokens = False, 0.0, 0
        request_log.tell(job, Loaded(request_log.id, request.path))
        request_log.finish(job)

    async def _ready_to_write(self) -> None:
        await self._computed()
        while len(self._writes) >= WRITES:
            _, self._writes = await asyncio.wait(self._writes, return_when=asyncio.FIRST_COMPLETED)

    def _write(
        self,
        job: Job | None,
        parts: tuple[Part, ...],
        crash_record: CrashRecord,
        keep: Callable[[Call, Path], Awaitable[None]],
    ) -> asyncio.Task[None]:
        """Have the model saved as it is now into a draft, which `keep` deals with in the background."""
        state, draft = self._shared.state, self._shared.state.draft()
        call = self._worker.call(Save(self.request_log.id, draft, parts), crash_record)
        task = self._tasks.spawn(self._guard(job, partial(keep, call, draft)))
        task.add_done_callback(lambda _: call.answer.add_done_callback(lambda _: state.discard(draft)))
        self._writes.add(task)
        return task

    async def _keep_checkpoint(self, job: Job, request: requests.SaveCheckpoint, call: Call, draft: Path) -> None:
        blob = digest(f"{self.request_log.origin.key}:{job.seq}")
        try:
            await call.value()
        except (UserError, WorkerError):
            if not await self._shared.checkpoints.has(blob):  # The server may have died just after committing it.
                raise
        await self._all_finished_before(job, requests.SaveCheckpoint)
        job.concluding = True
        self._tasks.hand_over(self._shared.tasks)
        try:
            saved = await self._shared.checkpoints.commit(self._owner, self.request_log.id, request, blob, draft)
        except Exception as error:
            await self.request_log.conclude(job, Failure.of(error))
        else:
            await self.request_log.conclude(job, saved)

    async def _make_sampler(self, job: Job, request: requests.MakeSampler) -> None:
        """The client is told once the weights are in the sampler's memory. The job lasts until they are on disk."""
        samplers, name = self._shared.samplers, sampler_id(session_of(job.id), request.number)
        await self._ready_to_write()
        if name not in samplers:
            raise UserError(f"The sampler {name} no longer exists.")
        sampler, snapshot = samplers[name], samplers.own_snapshot(samplers[name])
        try:
            await self._shared.snapshots.publish(snapshot, job.crash_record)
        except (UserError, WorkerError):
            samplers.remove(name)
            raise
        samplers.published(sampler)
        self.request_log.tell(job, SamplerMade(name))
        self._write(job, WEIGHTS, job.crash_record, partial(self._keep_snapshot, job, snapshot))

    async def _keep_snapshot(self, job: Job, snapshot: Snapshot, call: Call, draft: Path) -> None:
        try:
            await call.value()
            await self._shared.snapshots.keep(snapshot, draft)
        except (UserError, WorkerError) as error:
            log.warning("A sampler's weights from %s are in memory only. %s", self.request_log.id, error)
        self.request_log.finish(job)

    async def _take_snapshot(self) -> None:
        """Save all of the model's state, so that the journal before this point can go."""
        await self._ready_to_write()
        if (
            self._shared.budget.checkpoint_under_way
            or self._snapshotting.is_poison
            or self._next_seq <= self.request_log.trimmed
        ):
            return
        parts: tuple[Part, ...] = (*WITH_OPTIMIZER, "gradients") if self._has_gradients else WITH_OPTIMIZER
        covered = [job for job in self.request_log.jobs if job.seq < self._next_seq]
        self._debt = ReplayCost()
        self._shared.budget.watch(self._write(None, parts, self._snapshotting, partial(self._trim, covered, parts)))

    async def _trim(self, covered: list[Job], parts: tuple[Part, ...], call: Call, draft: Path) -> None:
        try:
            await call.value()
            self._snapshotting, self._snapshot_seconds = CrashRecord(), time.perf_counter() - call.sent
            await self.request_log.trim(covered, draft, parts)
        except (UserError, WorkerError) as error:
            log.warning(
                "The recovery snapshot of %s failed, so its journal keeps growing. %s", self.request_log.id, error
            )
