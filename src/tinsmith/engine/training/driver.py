"""Keeping one model alive in the worker: the loop that rebuilds it, and the rules for what a failure leads to."""

import logging
from collections.abc import Callable

from tinsmith.engine.errors import WorkerError
from tinsmith.engine.outcomes import Failure
from tinsmith.engine.supervisor.worker import Worker
from tinsmith.engine.tasks import Tasks
from tinsmith.engine.training.attempt import Attempt
from tinsmith.engine.training.dispatcher import Dispatcher, OnUnload
from tinsmith.engine.training.job import Job, RequestState
from tinsmith.engine.training.passes import Passes
from tinsmith.engine.training.tenant import Tenant
from tinsmith.errors import UserError
from tinsmith.protocol.commands import Delete

log = logging.getLogger(__name__)
RETRY_SECONDS: tuple[float, ...] = (1, 4, 15, 40)
"""The pauses before a failed replay is tried again. Its reason, such as a crowded device, may pass."""


class Driver:
    """The supervisor of one tenant. It runs one `Attempt` after another, until it is stopped.

    Whatever finds that the model in the worker can no longer be trusted only aborts the present attempt. The loop in
    `_supervise` is the one place that starts the next.
    """

    def __init__(
        self,
        tenant: Tenant,
        on_unload: OnUnload,
        *,
        worker: Worker,
        passes: Passes,
        tasks: Tasks,
        new_dispatcher: Callable[[Attempt, OnUnload], Dispatcher],
    ) -> None:
        self.tenant = tenant
        self.log = tenant.log
        self._on_unload = on_unload
        self._worker = worker
        self._passes = passes
        self._new_dispatcher = new_dispatcher
        self._pause = 0.0
        """Seconds before the next attempt begins."""
        self._attempt = Attempt(tenant, passes, self._handle_error)
        self._supervisor = tasks.spawn(self._supervise())

    async def _supervise(self) -> None:
        while True:
            attempt = self._attempt
            dispatcher = self._new_dispatcher(attempt, self._on_unload)
            attempt.tasks.spawn(dispatcher.run(self._pause))
            self._pause = 0.0
            await attempt.aborted.wait()
            await attempt.tasks.close()
            self.log.requeue_running()
            self._attempt = Attempt(self.tenant, self._passes, self._handle_error)

    def rebuild(self, pause: float = 0) -> None:
        """Abort the present attempt. After the pause, the next one builds the model again from its origin."""
        self._pause = pause
        self._attempt.abort()

    def stop(self) -> None:
        self._supervisor.cancel()
        self._attempt.abort()

    def _handle_error(self, job: Job | None, error: Exception) -> None:
        """A failed job fails alone, unless without it the model cannot be what its client was told."""
        failure = Failure.of(error)
        if not isinstance(error, UserError | WorkerError):
            log.error("A request of %s failed unexpectedly.", self.tenant.id, exc_info=error)
            self._give_up(_unrecoverable(failure))
        elif job is None or job.state is RequestState.APPLIED:
            self._retry_replay(failure)
        elif job.seq == 0:  # The model was never created.
            self._give_up(failure)
        if job:
            self.tenant.record_failure(failure)
            self.log.fail(job, failure)

    def _retry_replay(self, failure: Failure) -> None:
        if self.tenant.failed_replays >= len(RETRY_SECONDS):
            self._give_up(_unrecoverable(failure))
            return
        log.warning("The replay of %s failed, and is tried again. %s", self.tenant.id, failure.message)
        self.rebuild(RETRY_SECONDS[self.tenant.failed_replays])
        self.tenant.failed_replays += 1

    def _give_up(self, failure: Failure) -> None:
        """The next attempt finds the model broken, and only fails its requests."""
        if self.log.broken:
            return
        self.tenant.mark_broken(failure)
        self._worker.call(Delete(self.tenant.id))
        self.rebuild()


def _unrecoverable(failure: Failure) -> Failure:
    return Failure(f"The model could not be recovered. {failure.message}", by_user=False)
