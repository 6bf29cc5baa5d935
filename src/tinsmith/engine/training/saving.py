"""Getting a model from the worker to disk and back: drafts, and the requests that save and load named checkpoints."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from tinsmith.engine.catalog.checkpoints import Checkpoints, Source
from tinsmith.engine.errors import WorkerError
from tinsmith.engine.outcomes import Failure, Loaded, Outcome
from tinsmith.engine.requests import Load, SaveCheckpoint
from tinsmith.engine.supervisor.isolation import CrashRecord
from tinsmith.engine.supervisor.worker import Call, Worker
from tinsmith.engine.tasks import Tasks
from tinsmith.engine.training.attempt import Attempt
from tinsmith.engine.training.job import Job, RequestState
from tinsmith.errors import UserError
from tinsmith.protocol.commands import Create, Save
from tinsmith.store.folder import StateFolder, digest
from tinsmith.weights.parameters import Part

WEIGHTS: tuple[Part, ...] = ("weights",)
WITH_OPTIMIZER: tuple[Part, ...] = (*WEIGHTS, "first_moments", "second_moments")
WRITES = 2
"""How many saves of one model may be under way before its next one waits for the disk."""


class DraftWriter:
    """Has the worker save a model into a draft folder, in the background, while the model's next requests go on.

    Named checkpoints, snapshots and recovery checkpoints all begin as such a draft.
    """

    def __init__(self, worker: Worker, state: StateFolder) -> None:
        self._worker = worker
        self._state = state

    async def wait_until_ready(self, attempt: Attempt) -> None:
        """Wait until the model in the worker is known to be right, and the disk has caught up."""
        await attempt.wait_until_computed()
        while len(attempt.saves) >= WRITES:
            _, attempt.saves = await asyncio.wait(attempt.saves, return_when=asyncio.FIRST_COMPLETED)

    def write(
        self,
        attempt: Attempt,
        job: Job | None,
        parts: tuple[Part, ...],
        crash_record: CrashRecord,
        keep: Callable[[Call, Path], Awaitable[None]],
    ) -> asyncio.Task[None]:
        """Save the model as it is now. `keep` gets the worker's call and the draft; what it leaves is discarded."""
        draft = self._state.draft()
        call = self._worker.call(Save(attempt.tenant.id, draft, parts), crash_record)

        def discard_once_answered(_: object) -> None:
            # If the task was cancelled, the worker may still be writing.
            call.answer.add_done_callback(lambda _: self._state.discard(draft))

        task = attempt.spawn(job, partial(keep, call, draft))
        task.add_done_callback(discard_once_answered)
        attempt.saves.add(task)
        return task


class Checkpointer:
    """Carries out the requests that save and load named checkpoints. Each waits for its model's earlier saves."""

    def __init__(self, worker: Worker, drafts: DraftWriter, checkpoints: Checkpoints, tasks: Tasks) -> None:
        self._worker = worker
        self._drafts = drafts
        self._checkpoints = checkpoints
        self._tasks = tasks

    async def save(self, attempt: Attempt, job: Job, request: SaveCheckpoint) -> None:
        """Returns once the worker has been asked. The job finishes in the background."""
        await self._drafts.wait_until_ready(attempt)
        parts = WITH_OPTIMIZER if request.kind == "weights" else WEIGHTS
        self._drafts.write(attempt, job, parts, job.crash_record, partial(self._commit, attempt, job, request))

    async def _commit(self, attempt: Attempt, job: Job, request: SaveCheckpoint, call: Call, draft: Path) -> None:
        tenant = attempt.tenant
        blob = digest(f"{tenant.log.origin.key}:{job.seq}")
        try:
            await call.value()
        except (UserError, WorkerError):
            if not await self._checkpoints.has(blob):  # The server may have died just after committing it.
                raise
        await tenant.log.wait_for_saves_before(job)
        job.move_to(RequestState.COMMITTING)
        attempt.tasks.hand_over(self._tasks)  # From here on, the end of the attempt must not cancel this.
        outcome: Outcome
        try:
            outcome = await self._checkpoints.commit(
                tenant.owner, tenant.id, request, blob, draft, tenant.step_at(job.seq)
            )
        except Exception as error:
            outcome = Failure.of(error)
        await tenant.log.conclude(job, outcome)

    async def load(self, attempt: Attempt, job: Job, request: Load) -> None:
        """The model keeps its own copy of the checkpoint, so a replay does not depend on what became of that."""
        tenant = attempt.tenant
        await attempt.wait_until_computed()
        await tenant.log.wait_for_saves_before(job)
        folder = tenant.log.folder_of(job.seq, loaded=True)
        parts = WITH_OPTIMIZER if request.optimizer else WEIGHTS
        try:
            if job.state is RequestState.RUNNING and not folder.exists():
                checkpoint = await self._checkpoints.loadable(tenant.owner, request.path, request.optimizer)
                await self._checkpoints.fetch(Source.of(checkpoint), folder)
            await self._worker.call(Create(tenant.id, tenant.log.origin.spec, folder, parts), job.crash_record).value()
        except UserError as error:
            raise type(error)(f"{request.path} cannot be loaded. {error}") from None
        tenant.log.resolve(job, Loaded(tenant.id, request.path))
        tenant.log.finish(job)
