"""The one thread that computes, and how it shares its time between commands and the sampler."""

import math
import time
from collections import Counter, deque
from typing import NoReturn

from tinsmith.backends.base import Backend
from tinsmith.protocol import commands
from tinsmith.protocol.commands import Alive, Call
from tinsmith.weights.architecture import Architecture
from tinsmith.worker.executor import Executor
from tinsmith.worker.link import EngineLink

ALIVE_SECONDS = 1.0
IDLE_SECONDS = 0.25
"""How long after its last work the trainer is told that it is idle: more than a client's round trip."""
USES_TRAINER = (commands.Create, commands.Run, commands.Step, commands.Save, commands.Publish)
CHANGES_SNAPSHOT = (commands.Publish, commands.LoadSnapshot, commands.DropSnapshot)


class Loop:
    """While both have work, commands and the sampler get equal time, however long a piece of either takes.

    A `remote` sampler computes elsewhere, so it is only asked for its news, between commands.
    """

    def __init__(self, link: EngineLink, backend: Backend, base_model: str, arch: Architecture, remote: bool) -> None:
        self._link, self._remote = link, remote
        self._trainer, self._sampler = backend.trainer, backend.sampler
        self._executor = Executor(backend, base_model, arch, link.send, self._pulse)
        self._waiting: deque[Call] = deque()
        self._changing: Counter[str | None] = Counter()
        """The snapshots that waiting commands will make or drop."""
        self._owed = 0.0
        """Seconds that the sampler is behind."""
        self._gauges: dict[str, float] = {}
        self._idle_at = math.inf
        self._gauge_at = self._alive_at = 0.0

    def run(self) -> NoReturn:
        while True:
            has_work = self._waiting or self._sampler.busy
            for call in self._link.take(0 if has_work else min(self._idle_at, self._gauge_at) - time.monotonic()):
                self._admit(call)
            self._work()
            self._keep_house()

    def _admit(self, call: Call) -> None:
        """A sample goes ahead of the waiting commands, unless one concerns its snapshot. Its result is the same."""
        if isinstance(call.command, commands.Sample) and call.command.job.snapshot not in self._changing:
            self._executor.execute(call)
            return
        if isinstance(call.command, CHANGES_SNAPSHOT):
            self._changing[call.command.snapshot] += 1
        self._waiting.append(call)

    def _work(self) -> None:
        started = time.monotonic()
        if not self._sampler.busy:
            self._owed = 0.0
            self._take_turn()
        elif self._remote:
            self._take_turn()
            self._executor.step_sampler()
        elif self._waiting and self._owed <= 0:
            self._take_turn()
            self._owed += time.monotonic() - started
        else:
            self._executor.step_sampler()
            self._owed -= time.monotonic() - started
            if not self._waiting:  # Time that no command wanted is not saved up.
                self._owed = max(self._owed, 0.0)

    def _take_turn(self) -> None:
        """Execute the first command and those up to the next pass, so that a step or a burst is not held back."""
        while self._waiting:
            call = self._waiting.popleft()
            self._executor.execute(call)
            if isinstance(call.command, CHANGES_SNAPSHOT):
                self._changing -= Counter([call.command.snapshot])
            if isinstance(call.command, USES_TRAINER):
                self._idle_at = time.monotonic() + IDLE_SECONDS
            if self._waiting and isinstance(self._waiting[0].command, commands.Run):
                return
            self._pulse()

    def _keep_house(self) -> None:
        now = time.monotonic()
        if now >= self._idle_at and not self._waiting:
            self._idle_at = math.inf
            self._trainer.idle()
        if now >= self._gauge_at:
            self._gauges = self._trainer.gauges() | self._sampler.gauges()
            self._gauge_at, self._alive_at = now + ALIVE_SECONDS, now
            self._pulse()

    def _pulse(self) -> None:
        """Send the last gauges, for the backend may be in the middle of a call."""
        if (now := time.monotonic()) >= self._alive_at:
            self._alive_at = now + ALIVE_SECONDS
            self._link.send(Alive(self._gauges))
