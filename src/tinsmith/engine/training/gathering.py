"""Holding back a small pass for a moment, until the tenants that train in step with it have sent their datums too."""

import asyncio
import time
from collections.abc import Callable, Iterable

RECENT_SECONDS = 1.0
"""A model whose last pass ended no longer ago than this is expected back."""
LONGEST_WAIT = 0.05
"""In seconds. Nor is a wait longer than half of what the last pass took, which bounds what it can cost."""


class Gathering:
    """Which models an idle worker waits for.

    Without this, the first to arrive would have a pass to itself, and the others would be split by luck. A pass of a
    few thousand tokens takes nearly as long as one of twice the size.
    """

    def __init__(self, on_timeout: Callable[[], None]) -> None:
        self._on_timeout = on_timeout
        self._pass_ends: dict[str, float] = {}
        """For each model that is expected back, when its last pass ended."""
        self._pass_seconds = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_waiting(self) -> bool:
        return self._timer is not None

    def note_pass(self, model_ids: Iterable[str], seconds: float) -> None:
        self._pass_ends |= dict.fromkeys(model_ids, time.monotonic())
        self._pass_seconds = seconds

    def begin(self) -> None:
        """Wait for every model that has had a pass lately."""
        earliest = time.monotonic() - RECENT_SECONDS
        self._pass_ends = {model_id: end for model_id, end in self._pass_ends.items() if end >= earliest}
        if self._pass_ends and not self.is_waiting:
            patience = min(LONGEST_WAIT, self._pass_seconds / 2)
            self._timer = asyncio.get_running_loop().call_later(patience, self._give_up)

    def note_arrival(self, model_id: str) -> None:
        self._pass_ends.pop(model_id, None)
        if not self._pass_ends:
            self.end()

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _give_up(self) -> None:
        """Those that did not come are not waited for again before their next pass."""
        self._pass_ends.clear()
        self.end()
        self._on_timeout()
