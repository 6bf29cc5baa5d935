"""Background tasks that are kept alive, cancelled together, and whose unexpected failures are logged."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from tinsmith.engine.errors import WorkerError
from tinsmith.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")


class Tasks:
    """A group of background tasks. A `UserError` or `WorkerError` is left for whoever awaits the task to report."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._adopt(task)
        return task

    def _adopt(self, task: asyncio.Task[Any]) -> None:
        self._running.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if task.cancelled():
            return
        error = task.exception()
        if error and not isinstance(error, UserError | WorkerError):
            log.error("A background task failed.", exc_info=error)

    def hand_over(self, other: "Tasks") -> None:
        """Move the current task to another group."""
        task = asyncio.current_task()
        assert task
        task.remove_done_callback(self._reap)
        self._running.remove(task)
        other._adopt(task)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def cancel_others(self) -> None:
        """Cancel all but the current task."""
        current = asyncio.current_task()
        for task in self._running:
            if task is not current:
                task.cancel()

    async def close(self) -> None:
        """Cancel all, and wait until they have ended."""
        self.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
