"""Background tasks that are kept alive, cancelled together, and whose unexpected failures are logged."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from tinsmith.engine.errors import WorkerError
from tinsmith.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")


def is_cancelled() -> bool:
    """A task that cancels its own group goes on until it next waits, unless it asks."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._adopt(task := asyncio.create_task(work))
        return task

    def _adopt(self, task: asyncio.Task[Any]) -> None:
        self._running.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, UserError | WorkerError):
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

    async def close(self) -> None:
        self.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
