"""Taking one model's requests through the worker, for the first time or in a replay."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial

from tinsmith.engine import requests
from tinsmith.engine.errors import WorkerError
from tinsmith.engine.outcomes import Created, Failure, Scored, Stepped
from tinsmith.engine.supervisor.isolation import CrashRecord
from tinsmith.engine.supervisor.server_deaths import ServerDeaths
from tinsmith.engine.supervisor.worker import Call, Worker, error_of
from tinsmith.engine.training import figures
from tinsmith.engine.training.attempt import Attempt
from tinsmith.engine.training.job import Job, RequestState
from tinsmith.engine.training.passes import Passes, Work
from tinsmith.engine.training.publishing import Publisher
from tinsmith.engine.training.recovery import Compactor
from tinsmith.engine.training.saving import Checkpointer
from tinsmith.engine.training.scoring import score
from tinsmith.errors import UserError
from tinsmith.protocol.commands import Create, Delete, Step

OnUnload = Callable[[Job], None]
"""Called when the turn of an `Unload` has come, and all before it have finished. It stops the model's driver."""


class Dispatcher:
    """Walks through a model's log for one `Attempt`, and starts each request in its turn.

    It handles passes and steps itself, and hands on saves, loads, snapshots and recovery checkpoints.
    """

    def __init__(
        self,
        attempt: Attempt,
        on_unload: OnUnload,
        *,
        worker: Worker,
        passes: Passes,
        checkpointer: Checkpointer,
        publisher: Publisher,
        compactor: Compactor,
        deaths: ServerDeaths,
    ) -> None:
        self._attempt = attempt
        self._tenant = attempt.tenant
        self._log = attempt.log
        self._recorder = attempt.tenant.recorder
        self._on_unload = on_unload
        self._worker = worker
        self._passes = passes
        self._checkpointer = checkpointer
        self._publisher = publisher
        self._compactor = compactor
        self._deaths = deaths
        self._last_work: Work | None = None
        """The latest forward request since the last step."""

    async def run(self, pause: float) -> None:
        """Wait for `pause` seconds, and then go on until the attempt is aborted."""
        attempt = self._attempt
        await asyncio.sleep(pause)
        await self._log.wait_until_runnable()  # A model that nobody comes back to is never replayed.
        await self._worker.wait_until_started()
        await attempt.guard(None, self._restore_origin)
        while not attempt.aborted.is_set():
            job = await self._log.wait_for(attempt.next_seq)
            attempt.next_seq = job.seq + 1
            if requests.changes_model(job.request):
                attempt.replay_cost.requests += 1
                attempt.replay_cost.bytes += job.size
            await attempt.guard(job, partial(self._start, job))
            if not attempt.aborted.is_set() and self._compactor.is_due(attempt):
                await attempt.wait_until_computed()
                self._recorder.keep_open_step()
                await self._compactor.compact(attempt)

    async def _restore_origin(self) -> None:
        if self._log.broken:
            return
        origin = self._log.origin
        self._worker.call(Delete(self._tenant.id))
        if origin.has_checkpoint:
            create = Create(self._tenant.id, origin.spec, self._log.folder_of(origin.seq), origin.parts)
            self._deaths.raise_if_fatal(self._tenant.id)
            async with self._deaths.watch(self._tenant.id):
                await self._worker.call(create, self._tenant.restore_crashes).value()
            self._tenant.restore_crashes = CrashRecord()
        elif self._log.job_at(0).state in (RequestState.FAILING, RequestState.DONE):
            self._tenant.mark_broken(Failure("The model could not be created.", by_user=True))

    async def _start(self, job: Job) -> None:
        if job.state is RequestState.WAITING:
            job.move_to(RequestState.RUNNING)
        elif job.state is not RequestState.APPLIED:  # It is settled without a change to the model.
            return
        if self._log.broken and not isinstance(job.request, requests.Unload):
            self._log.fail(job, self._log.broken)
            return
        if job.recovered and not job.ran.is_set():
            self._deaths.raise_if_fatal(job.id)
            await self._deaths.watch_until(job.id, job.ran, self._attempt.tasks)
        match job.request:
            case requests.Forward() as forward:
                self._start_forward(job, forward)
            case requests.Optimize() as optimize:
                await self._start_step(job, optimize)
            case requests.Begin():
                await self._create(job)
            case requests.Load() as load:
                await self._checkpointer.load(self._attempt, job, load)
                self._attempt.has_gradients = False
                await self._recorder.record_load(job.seq, self._tenant.owner, load.path)
            case requests.SaveCheckpoint() as save:
                await self._checkpointer.save(self._attempt, job, save)
            case requests.MakeSampler() as make:
                await self._publish(job, make)
            case requests.Unload():
                await self._log.wait_for_all_before(job)
                self._on_unload(job)

    async def _create(self, job: Job) -> None:
        await self._worker.call(Create(self._tenant.id, self._log.origin.spec), job.crash_record).value()
        self._log.resolve(job, Created(self._tenant.id))
        self._log.finish(job)

    async def _publish(self, job: Job, request: requests.MakeSampler) -> None:
        await self._attempt.wait_until_computed()  # The time of the passes before it is counted as theirs.
        began = time.monotonic()
        await self._publisher.publish(self._attempt, job, request)
        self._recorder.add({"time/publishing": time.monotonic() - began})

    def _start_forward(self, job: Job, request: requests.Forward) -> None:
        job.crash_record.raise_if_poison()
        work = Work(self._tenant.id, request.examples, request.backward, job.crash_record, job.shareable)
        self._last_work = work
        if request.backward:
            self._attempt.has_gradients = True
        self._passes.add(work)
        self._attempt.spawn_in_order(job, partial(self._finish_forward, job, request, work))

    async def _finish_forward(self, job: Job, request: requests.Forward, work: Work) -> None:
        await work.ended.wait()
        if job.written:
            await job.written.wait()
        if work.failure and work.failed_in_shared_pass:  # Another request may be at fault, so this one is rerun alone.
            job.shareable = False
            self._attempt.abort()
            return
        if work.failure:
            if request.backward and work.passes > 1:  # Its other passes have added gradients.
                self._attempt.abort()
            raise error_of(work.failure)
        outcome = await score(request, work.scores)
        if request.backward:
            self._attempt.replay_cost.seconds += work.seconds
        sums = await figures.measure(request, outcome)
        self._recorder.record_pass(job.seq, request, outcome, sums | {"time/passes": work.seconds})
        self._finish(job, outcome)

    async def _start_step(self, job: Job, request: requests.Optimize) -> None:
        if self._last_work:
            await self._last_work.dispatched.wait()
        else:  # Only passes take turns, so a run of steps must not pile up in the worker.
            await self._attempt.wait_until_computed()
        call = self._worker.call(Step(self._tenant.id, request.adam), job.crash_record)
        self._last_work = None
        self._attempt.has_gradients = False
        self._attempt.spawn_in_order(job, partial(self._finish_step, job, request, call))

    async def _finish_step(self, job: Job, request: requests.Optimize, call: Call) -> None:
        try:
            norm = await call.value()
        except (UserError, WorkerError):
            self._attempt.has_gradients = True
            raise
        self._attempt.replay_cost.seconds += call.seconds
        self._recorder.record_step(job.seq, norm, request.adam.learning_rate, call.seconds)
        if math.isfinite(norm):
            self._finish(job, Stepped({"grad_norm": norm}))
        else:
            skipped = f"The gradient norm is not finite ({norm}), so this step was skipped and its gradients dropped."
            self._finish(job, Failure(skipped, by_user=True))

    def _finish(self, job: Job, outcome: Scored | Stepped | Failure) -> None:
        if job.state is RequestState.RUNNING:  # Any replay has come to its end.
            self._tenant.failed_replays = 0
            if isinstance(outcome, Failure):
                self._tenant.record_failure(outcome)
        self._log.resolve(job, outcome)
        self._log.finish(job)
