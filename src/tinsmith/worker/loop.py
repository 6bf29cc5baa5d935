"""The one thread that computes, and how it shares its time between commands and the sampler."""

import math
import time
from collections import Counter, deque
from typing import NoReturn

from tinsmith.backends.base import Backend
from tinsmith.families.description import ModelDescription
from tinsmith.protocol import commands
from tinsmith.protocol.commands import Alive, Call
from tinsmith.weights.identity import BaseIdentity
from tinsmith.worker.executor import Executor
from tinsmith.worker.link import EngineLink

ALIVE_SECONDS = 1.0
"""The time between heartbeats, and between readings of the gauges."""
IDLE_SECONDS = 0.25
"""How long after its last work the trainer is told that it is idle: more than a client's round trip."""
USES_TRAINER = (commands.Create, commands.Run, commands.Step, commands.Save, commands.Publish)
CHANGES_SNAPSHOT = (commands.Publish, commands.LoadSnapshot, commands.DropSnapshot)


class Loop:
    """Rank 0's main loop: it queues the engine's calls, and decides whether a command or the sampler runs next.

    While both have work, they get equal time, however long a piece of either takes. A `remote` sampler computes
    elsewhere, so it is only polled between commands.
    """

    def __init__(
        self,
        link: EngineLink,
        backend: Backend,
        base_model: str,
        arch: ModelDescription,
        remote: bool,
        base_identity: BaseIdentity | None = None,
    ) -> None:
        self._link = link
        self._trainer = backend.trainer
        self._sampler = backend.sampler
        self._sampler_is_remote = remote
        self._executor = Executor(backend, base_model, arch, link.send, self._send_heartbeat, base_identity)
        self._waiting: deque[Call] = deque()
        self._snapshot_changes: Counter[str | None] = Counter()
        """For each snapshot, how many waiting commands will make or drop it."""
        self._sampler_credit = 0.0
        """How many seconds longer the commands have run than the sampler, while both had work."""
        self._gauges: dict[str, float] = {}
        self._idle_due = math.inf
        self._gauges_due = 0.0
        self._heartbeat_due = 0.0

    def run(self) -> NoReturn:
        while True:
            for call in self._link.take(self._seconds_to_wait()):
                self._admit(call)
            self._work()
            self._run_timers()

    def _seconds_to_wait(self) -> float:
        if self._waiting or self._sampler.busy:
            return 0
        return min(self._idle_due, self._gauges_due) - time.monotonic()

    def _admit(self, call: Call) -> None:
        """A sample goes ahead of the waiting commands, unless one concerns its snapshot. Its result is the same."""
        command = call.command
        if isinstance(command, commands.Sample) and command.job.snapshot not in self._snapshot_changes:
            self._executor.execute(call)
            return
        if isinstance(command, CHANGES_SNAPSHOT):
            self._snapshot_changes[command.snapshot] += 1
        self._waiting.append(call)

    def _work(self) -> None:
        started = time.monotonic()
        if not self._sampler.busy:
            self._sampler_credit = 0.0
            self._run_commands()
        elif self._sampler_is_remote:
            self._run_commands()
            self._executor.step_sampler()
        elif self._waiting and self._sampler_credit <= 0:
            self._run_commands()
            self._sampler_credit += time.monotonic() - started
        else:
            self._executor.step_sampler()
            self._sampler_credit -= time.monotonic() - started
            if not self._waiting:
                # Time that no command wanted is not saved up for later commands.
                self._sampler_credit = max(self._sampler_credit, 0.0)

    def _run_commands(self) -> None:
        """Execute the first command and those up to the next pass, so that a step or a burst is not held back."""
        while self._waiting:
            call = self._waiting.popleft()
            self._executor.execute(call)
            if isinstance(call.command, CHANGES_SNAPSHOT):
                # Subtracting a Counter also removes a key whose count reaches zero.
                self._snapshot_changes -= Counter([call.command.snapshot])
            if isinstance(call.command, USES_TRAINER):
                self._idle_due = time.monotonic() + IDLE_SECONDS
            if self._waiting and isinstance(self._waiting[0].command, commands.Run):
                return
            self._send_heartbeat()

    def _run_timers(self) -> None:
        now = time.monotonic()
        if now >= self._idle_due and not self._waiting:
            self._idle_due = math.inf
            self._trainer.idle()
        if now >= self._gauges_due:
            self._gauges = self._trainer.gauges() | self._sampler.gauges()
            self._gauges_due = now + ALIVE_SECONDS
            self._heartbeat_due = now
            self._send_heartbeat()

    def _send_heartbeat(self) -> None:
        """Send one if it is due. It has the last gauges, for the backend may be in the middle of a call."""
        now = time.monotonic()
        if now >= self._heartbeat_due:
            self._heartbeat_due = now + ALIVE_SECONDS
            self._link.send(Alive(self._gauges))
