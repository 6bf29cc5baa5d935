"""Holding back a small pass for a moment, until the tenants that train in step with it have sent their datums too."""

import asyncio
from collections.abc import Callable, Iterable

RECENT_SECONDS = 1.0
"""A model whose last pass ended no longer ago than this is expected back."""
LONGEST_PAUSE = 0.05
"""In seconds: how long the worker waits for the next tenant. Nor is that longer than half of the last pass."""
LONG_WAIT = 0.015
"""In seconds: more than a further pass costs, if it replays a CUDA graph."""


class Gathering:
    """Which models an idle worker waits for.

    Without this, the first to arrive would have a pass to itself, and the others would be split by luck. A pass of a
    few thousand tokens takes nearly as long as one of twice the size.

    The wait goes on for as long as they keep coming, since one client may need a while to send for all its models.
    It never outlasts the time of the last pass, which is what splitting them would cost.
    """

    def __init__(self, on_timeout: Callable[[], None]) -> None:
        self._on_timeout = on_timeout
        self._pass_ends: dict[str, float] = {}
        """For each model that is expected back, when its last pass ended."""
        self._awaited: set[str] = set()
        """Those of them that this wait is for."""
        self._pass_seconds = 0.0
        self._began = 0.0
        self._last_wait = 0.0
        """How long the last wait took in which all came, or 0 if one has timed out since."""
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_waiting(self) -> bool:
        return self._timer is not None

    @property
    def will_wait_long(self) -> bool:
        """Whether there is time for a quick pass before the last one comes, going by the last wait."""
        return self._began + self._last_wait - _now() >= LONG_WAIT

    def note_pass(self, model_ids: Iterable[str], seconds: float) -> None:
        self._pass_ends |= dict.fromkeys(model_ids, _now())
        if not self.is_waiting:  # A quick pass during the wait says nothing of the one that is gathered.
            self._pass_seconds = seconds

    def begin(self) -> None:
        """Wait for every model that has had a pass lately."""
        earliest = _now() - RECENT_SECONDS
        self._pass_ends = {model_id: end for model_id, end in self._pass_ends.items() if end >= earliest}
        if self._pass_ends and not self.is_waiting:
            self._awaited = set(self._pass_ends)
            self._began = _now()
            self._wait_for_next()

    def note_arrival(self, model_id: str) -> None:
        self._pass_ends.pop(model_id, None)
        if not self.is_waiting or model_id not in self._awaited:
            return
        self._awaited.remove(model_id)
        if self._awaited:
            self._wait_for_next()
        else:
            self._last_wait = _now() - self._began
            self.end()

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _wait_for_next(self) -> None:
        self.end()
        pause = min(LONGEST_PAUSE, self._pass_seconds / 2)
        deadline = self._began + self._pass_seconds
        self._timer = asyncio.get_running_loop().call_at(min(_now() + pause, deadline), self._give_up)

    def _give_up(self) -> None:
        """Those that did not come are not waited for again before their next pass."""
        for model_id in self._awaited:
            self._pass_ends.pop(model_id, None)
        self._last_wait = 0.0
        self.end()
        self._on_timeout()


def _now() -> float:
    return asyncio.get_running_loop().time()
