"""The engine's side of the worker: calls and their answers, restarts, and finding the request that crashes it."""

import asyncio
import itertools
import logging
import math
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tinsmith.engine.errors import WorkerError
from tinsmith.engine.supervisor.process import WorkerProcess
from tinsmith.errors import UserError
from tinsmith.protocol import commands
from tinsmith.protocol.commands import Alive, Cancel, Capabilities, Command, Done, Failed, Progress, Ready, Reply
from tinsmith.protocol.sampling import SampleProgress
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.store.folder import StateFolder

log = logging.getLogger(__name__)
FROZEN_SECONDS = 10
KILLED_STARTS = 5
"""How often the first worker may be killed while it starts. Later ones are started again for ever."""
NARROWING = 16
KILL_EVIDENCE = 0.25
"""A SIGKILL from outside may be the kernel's answer to a request that takes too much memory, but need not be."""
MOST_SHRINKING = 32
"""For lack of memory, passes shrink to no less than what the worker asked for, divided by this."""
POISON_MESSAGE = (
    "This request crashed or hung the worker, also when run by itself, and was dropped; see the server's log."
)


class WorkerLostError(WorkerError):
    """The worker died before it answered. Whatever it held in memory is gone."""


@dataclass(eq=False)
class CrashRecord:
    """What is held against a request that was under way when the worker died.

    Once is chance. After that it is rerun in ever smaller company, and is guilty if the worker dies with it alone.
    """

    crashes: int = 0
    max_concurrency: float = math.inf
    """The most calls that may be under way together with it, itself included."""
    strikes: float = 0.0
    message: str = POISON_MESSAGE

    @property
    def is_poison(self) -> bool:
        return self.strikes >= 1

    def raise_if_poison(self) -> None:
        if self.is_poison:
            raise WorkerError(self.message)

    def note_crash(self, company: int, evidence: float) -> None:
        if self.max_concurrency == 1:
            self.strikes += evidence
        if self.crashes:
            self.max_concurrency = max(1, company // NARROWING)
        self.crashes += 1


@dataclass(eq=False)
class Call:
    id: int
    command: Command
    suspects: Sequence[CrashRecord]
    on_progress: Callable[[SampleProgress], None] | None
    answer: asyncio.Future[Done | Failed | None] = field(default_factory=asyncio.Future)
    """`None` if the worker was lost."""
    progressed: bool = False
    sent: float = 0.0
    seconds: float = 0.0
    """How long the worker was on it, for the commands that are answered in order."""

    @property
    def max_concurrency(self) -> float:
        return min((suspect.max_concurrency for suspect in self.suspects), default=math.inf)

    async def value(self) -> Any:
        answer = self.answer.result() if self.answer.done() else await asyncio.shield(self.answer)
        if answer is None:
            raise WorkerLostError("The worker stopped while it was on this request; send it again.")
        if isinstance(answer, Failed):
            raise (UserError if answer.by_user else WorkerError)(answer.message)
        return answer.value


class Worker:
    """Calls take effect in the order made. While no worker is up, they wait for the next one."""

    def __init__(self, settings: WorkerSettings, state: StateFolder, timeout: float) -> None:
        self._settings = settings
        self._state = state
        self._timeout = timeout
        self._ids = itertools.count(1)
        self._outbox: deque[Call] = deque()
        self._under_way: dict[int, Call] = {}
        self._company: dict[int, float] = {}
        self._process: WorkerProcess | None = None
        self._started = asyncio.Event()
        self._start_error = ""
        self._silence = 0.0
        self._last_answer = 0.0
        self._most_tokens = sys.maxsize
        self.ready = False
        self.capabilities: Capabilities | None = None
        self.gauges: dict[str, float] = {}
        self.restarts = 0
        self.on_loss: list[Callable[[], None]] = []
        """Called before any task learns that its call was lost."""

    async def wait_until_started(self) -> Capabilities:
        await self._started.wait()
        if self.capabilities is None:
            raise UserError(self._start_error)
        return self.capabilities

    @property
    def tokens_per_pass(self) -> int:
        assert self.capabilities
        return min(self.capabilities.tokens_per_pass, self._most_tokens)

    def call(
        self, command: Command, *suspects: CrashRecord, on_progress: Callable[[SampleProgress], None] | None = None
    ) -> Call:
        for suspect in suspects:
            suspect.raise_if_poison()
        self._outbox.append(call := Call(next(self._ids), command, suspects, on_progress))
        self._send_waiting()
        return call

    def cancel(self, call: Call) -> None:
        if call in self._outbox:
            self._outbox.remove(call)
            self._send_waiting()
        elif self.ready and call.id in self._under_way:
            self._send(Call(next(self._ids), Cancel(call.id), (), None))

    def _send_waiting(self) -> None:
        while self.ready and self._outbox:
            if len(self._under_way) >= min([self._outbox[0].max_concurrency, *self._company.values()]):
                return
            self._send(self._outbox.popleft())

    def _send(self, call: Call) -> None:
        assert self._process
        self._under_way[call.id] = call
        if call.max_concurrency < math.inf:
            self._company[call.id] = call.max_concurrency
        call.sent = time.perf_counter()
        self._process.send(commands.Call(call.id, call.command))

    def _take(self, reply: Reply) -> None:
        self._silence = 0.0
        if isinstance(reply, Alive):
            self.gauges = reply.gauges
        elif isinstance(reply, Progress):
            if (call := self._under_way.get(reply.call_id)) and call.on_progress:
                call.progressed = True
                call.on_progress(reply.progress)
        elif isinstance(reply, Done | Failed) and (call := self._under_way.pop(reply.call_id, None)):
            self._company.pop(call.id, None)
            if not isinstance(call.command, commands.Save | commands.Sample):
                previous, self._last_answer = self._last_answer, time.perf_counter()
                call.seconds = self._last_answer - max(previous, call.sent)
            call.answer.set_result(reply)
            self._send_waiting()

    async def supervise(self) -> None:
        """Keep a worker running until cancelled, or until the first one fails to start."""
        failures = 0
        while True:
            restarts = self.restarts
            problem, status = await self._live()
            ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            failures = 0 if self.restarts > restarts else failures + 1
            if self.capabilities is None and (problem or status >= 0 or failures == KILLED_STARTS):
                self._start_error = problem or f"The worker {ending} while it started; is there enough memory?"
                self._started.set()
                return
            log.warning("The worker %s; starting another. %s", ending, problem)
            await asyncio.sleep(min(30, 0.1 * 2 ** min(failures, 9)))

    async def _live(self) -> tuple[str, int]:
        """Run one worker to its end. Returns why it could not start, if it said so, and its exit status."""
        problem, shortage = "", None
        with self._state.drafting() as scratch:
            try:
                scratch.mkdir()
                self._process = process = WorkerProcess()
            except OSError as error:
                return f"The worker could not be launched: {error}.", 1
            await process.connect()
            try:
                process.send(replace(self._settings, scratch_dir=scratch))
                while reply := await process.receive():
                    if isinstance(reply, Ready):
                        self._become_ready(reply.capabilities)
                    elif isinstance(reply, Failed) and not self.ready:
                        problem = reply.message
                    elif isinstance(reply, commands.OutOfMemory):
                        shortage = reply
                    else:
                        self._take(reply)
            finally:
                was_ready, self.ready, self._process = self.ready, False, None
                status = await process.end()
        if was_ready:
            if not (shortage and self._answer_shortage(shortage)):
                self._blame_all(KILL_EVIDENCE if status == -signal.SIGKILL and not process.killed else 1.0)
            self._lose_calls()
        return problem, status

    def _answer_shortage(self, shortage: commands.OutOfMemory) -> bool:
        """Halve the passes, from which backends cut their micro-batches. Returns whether this death is dealt with."""
        assert self.capabilities
        if shortage.datums > 1:
            if shortage.tokens <= (floor := self.capabilities.tokens_per_pass // MOST_SHRINKING):
                return False
            self._most_tokens = max(shortage.tokens // 2, floor)
            log.warning(
                "A pass of %d tokens ran out of memory, so passes now hold at most %d tokens. "
                "A lower max_tokens_per_micro_batch spares the next start this.",
                shortage.tokens,
                self._most_tokens,
            )
            return True
        for call in self._under_way.values():
            if isinstance(call.command, commands.Run) and commands.OutOfMemory.of(call.command.segments) == shortage:
                call.suspects[0].strikes += 0.5  # A fresh worker may have the room.
                call.suspects[0].message = (
                    f"A datum of {shortage.tokens} tokens does not fit into the device's memory, even by itself; "
                    "shorten it, or spread the model over more devices."
                )
                return True
        return False

    def _become_ready(self, capabilities: Capabilities) -> None:
        self.capabilities, self.ready, self._silence = capabilities, True, 0.0
        self._started.set()
        self._send_waiting()

    def _blame_all(self, evidence: float) -> None:
        for suspect in {suspect for call in self._under_way.values() for suspect in call.suspects}:
            suspect.note_crash(len(self._under_way), evidence)

    def _lose_calls(self) -> None:
        lost = [*self._under_way.values(), *self._outbox]
        self.gauges = {}
        self.restarts += 1
        for waiting in (self._under_way, self._company, self._outbox):
            waiting.clear()
        for call in lost:
            call.answer.set_result(None)
        for listener in self.on_loss:
            listener()

    def sweep(self, seconds: float) -> None:
        """Kill a worker that hangs. One that is starting may be downloading, and has no limit."""
        self._silence += seconds
        if process := self._process:
            hung = self.ready and self._silence > self._timeout
            if hung or (self._silence > FROZEN_SECONDS and process.frozen):
                log.error("The worker has been silent for %.0f seconds; killing it.", self._silence)
                process.kill()
