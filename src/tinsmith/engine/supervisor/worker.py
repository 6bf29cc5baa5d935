"""The engine's side of the worker: calls and their answers, and starting the worker again when it dies."""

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
from tinsmith.engine.supervisor.isolation import CrashRecord
from tinsmith.engine.supervisor.process import WorkerProcess
from tinsmith.errors import UserError
from tinsmith.protocol import commands
from tinsmith.protocol.commands import (
    Alive,
    Cancel,
    Capabilities,
    Command,
    Done,
    Failed,
    GraphLimits,
    Progress,
    Ready,
    Reply,
)
from tinsmith.protocol.sampling import SampleProgress
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.store.folder import StateFolder

log = logging.getLogger(__name__)
FROZEN_SECONDS = 10
"""The silence after which a worker that a signal has stopped is killed."""
KILLED_STARTS = 5
"""How often the first worker may be killed or lose a host while it starts. Later ones are started again for ever."""
KILL_EVIDENCE = 0.25
"""A SIGKILL from outside may be the kernel's answer to a request that takes too much memory, but need not be.

The same goes for the loss of a rank that joined over the network.
"""
MOST_SHRINKING = 32
"""For lack of memory, passes shrink to no less than what the worker asked for, divided by this."""


class WorkerLostError(WorkerError):
    """The worker died before it answered. Whatever it held in memory is gone."""


def error_of(failure: Failed) -> Exception:
    if failure.by_user:
        return UserError(failure.message)
    return WorkerError(failure.message)


@dataclass(eq=False)
class Call:
    """One command to the worker, and the future of its answer."""

    id: int
    command: Command
    crash_records: Sequence[CrashRecord]
    """Of the requests that it works for."""
    on_progress: Callable[[SampleProgress], None] | None
    answer: asyncio.Future[Done | Failed | None] = field(default_factory=asyncio.Future)
    """`None` if the worker was lost."""
    progressed: bool = False
    sent: float = 0.0
    seconds: float = 0.0
    """How long the worker was on it, for the commands that are answered in order."""

    @property
    def max_concurrency(self) -> float:
        return min((record.max_concurrency for record in self.crash_records), default=math.inf)

    @property
    def is_sample(self) -> bool:
        return isinstance(self.command, commands.Sample)

    @property
    def is_suspect(self) -> bool:
        return self.max_concurrency < math.inf

    @property
    def runs_alone(self) -> bool:
        return any(record.runs_alone for record in self.crash_records)

    async def value(self) -> Any:
        """Wait for the answer. Cancelling the wait leaves the call under way."""
        if not self.answer.done():
            await asyncio.shield(self.answer)
        answer = self.answer.result()
        if answer is None:
            raise WorkerLostError("The worker stopped while it was on this request; send it again.")
        if isinstance(answer, Failed):
            raise error_of(answer)
        return answer.value


class Worker:
    """The client of the worker process, which also keeps that process running.

    Calls take effect in the order made, but for samples that are suspected of a crash. While no worker is up, calls
    wait for the next one. When one dies, all are lost, and `on_loss` is called before any task learns that of its call.
    """

    def __init__(
        self, settings: WorkerSettings, state: StateFolder, timeout: float, on_loss: Callable[[], None] = lambda: None
    ) -> None:
        self._on_loss = on_loss
        self._settings = settings
        self._state = state
        self._timeout = timeout
        self._ids = itertools.count(1)
        self._outbox: deque[Call] = deque()
        self._under_way: dict[int, Call] = {}
        self._suspects: dict[int, Call] = {}
        """Those of the calls under way that are suspected of a crash."""
        self._suspect_samples: deque[Call] = deque()
        """They wait here for each other, so that the outbox does not wait for them."""
        self._cleared_samples = 0
        """The suspect samples that the present worker has answered."""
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

    async def wait_until_started(self) -> Capabilities:
        await self._started.wait()
        if self.capabilities is None:
            raise UserError(self._start_error)
        return self.capabilities

    @property
    def silence(self) -> float:
        """Seconds since it was last heard from."""
        return self._silence

    @property
    def tokens_per_pass(self) -> int:
        assert self.capabilities
        return min(self.capabilities.tokens_per_pass, self._most_tokens)

    @property
    def tokens_per_group(self) -> int:
        assert self.capabilities
        return min(self.capabilities.tokens_per_group, self._most_tokens)

    @property
    def shares_prefixes(self) -> bool:
        """Whether a shared prefix counts once in a pass. After a lack of memory, every token counts."""
        assert self.capabilities
        return self.capabilities.shares_prefixes and self._most_tokens == sys.maxsize

    @property
    def graph_limits(self) -> GraphLimits:
        assert self.capabilities
        return self.capabilities.graph_limits

    def call(
        self, command: Command, *crash_records: CrashRecord, on_progress: Callable[[SampleProgress], None] | None = None
    ) -> Call:
        """`crash_records` are those of the requests that the command works for. A poison one is refused."""
        for record in crash_records:
            record.raise_if_poison()
        call = Call(next(self._ids), command, crash_records, on_progress)
        if not (call.is_sample and call.is_suspect):
            self._outbox.append(call)
        elif call.runs_alone:  # At once, or it would first wait for all the samples before it to end.
            self._outbox.appendleft(call)
        else:
            self._suspect_samples.append(call)
        self._send_waiting()
        return call

    def cancel(self, call: Call) -> None:
        for queue in (self._outbox, self._suspect_samples):
            if call in queue:
                queue.remove(call)
                self._send_waiting()
                return
        if self.ready and call.id in self._under_way:
            self._send(Call(next(self._ids), Cancel(call.id), (), None))

    def _send_waiting(self) -> None:
        for queue in (self._outbox, self._suspect_samples):
            while self.ready and queue and self._may_send(queue[0]):
                self._send(queue.popleft())
            if queue and queue[0].runs_alone:  # The worker must run empty for it.
                return

    def _may_send(self, call: Call) -> bool:
        if not self._suspects and not call.is_suspect:
            return True
        if any(one.runs_alone for one in (call, *self._suspects.values())):
            return not self._under_way
        if call.is_sample and not call.is_suspect:
            return True
        peers = self._peers(call)
        return len(peers) < min(self._max_peers(one) for one in (call, *peers))

    def _peers(self, call: Call) -> list[Call]:
        """The calls under way that count toward this one's `max_concurrency`."""
        if not call.is_sample:
            return [other for other in self._under_way.values() if not other.is_sample]
        samples = self._suspects if call.is_suspect else self._under_way
        return [other for other in samples.values() if other.is_sample]

    def _max_peers(self, call: Call) -> float:
        """Two deaths may still be chance, so each sample that is then cleared lets in two more."""
        if call.is_sample and all(record.crashes <= 2 for record in call.crash_records):
            return call.max_concurrency + self._cleared_samples
        return call.max_concurrency

    def _send(self, call: Call) -> None:
        assert self._process
        self._under_way[call.id] = call
        if call.is_suspect:
            self._suspects[call.id] = call
        call.sent = time.perf_counter()
        self._process.send(commands.Call(call.id, call.command))

    def _take(self, reply: Reply) -> None:
        self._silence = 0.0
        if isinstance(reply, Alive):
            self.gauges = reply.gauges
        elif isinstance(reply, Progress):
            call = self._under_way.get(reply.call_id)
            if call and call.on_progress:
                call.progressed = True
                call.on_progress(reply.progress)
        elif isinstance(reply, Done | Failed) and reply.call_id in self._under_way:
            self._answer(self._under_way.pop(reply.call_id), reply)

    def _answer(self, call: Call, reply: Done | Failed) -> None:
        if self._suspects.pop(call.id, None) and call.is_sample:
            self._cleared_samples += 1
        if not isinstance(call.command, commands.Save | commands.Sample):
            began = max(self._last_answer, call.sent)
            self._last_answer = time.perf_counter()
            call.seconds = self._last_answer - began
        call.answer.set_result(reply)
        self._send_waiting()

    async def supervise(self) -> None:
        """Keep a worker running until cancelled, or until the first one fails to start."""
        failed_starts = 0
        while True:
            restarts_before = self.restarts
            problem, status, lost_rank = await self._run_process()
            if self.restarts > restarts_before:  # It had become ready.
                failed_starts = 0
            else:
                failed_starts += 1
            was_killed = status < 0 and not problem
            worth_another_try = (was_killed or lost_rank) and failed_starts < KILLED_STARTS
            if self.capabilities is None and not worth_another_try:
                self._start_error = problem or f"The worker {_ending(status)} while it started; is there enough memory?"
                self._started.set()
                return
            log.warning(
                "The worker of %s %s; starting another. %s", self._settings.base_model, _ending(status), problem
            )
            await asyncio.sleep(min(30, 0.1 * 2 ** min(failed_starts, 9)))

    async def _run_process(self) -> tuple[str, int, bool]:
        """Run one worker to its end.

        Returns why it could not start, if it said so; its exit status; and whether it sent `RankLost`.
        """
        lost_rank = False
        problem = ""
        out_of_memory = None
        with self._state.drafting() as scratch:
            try:
                scratch.mkdir()
                process = WorkerProcess()
            except OSError as error:
                return f"The worker could not be launched: {error}.", 1, False
            self._process = process
            await process.connect()
            try:
                process.send(replace(self._settings, scratch_dir=scratch))
                while reply := await process.receive():
                    if isinstance(reply, Ready):
                        self._become_ready(reply.capabilities)
                    elif isinstance(reply, Failed) and not self.ready:
                        problem = reply.message
                    elif isinstance(reply, commands.OutOfMemory):
                        out_of_memory = reply
                    elif isinstance(reply, commands.RankLost):
                        lost_rank = True
                    else:
                        self._take(reply)
            finally:
                was_ready = self.ready
                self.ready = False
                self._process = None
                status = await process.end()
        if was_ready:
            explained = out_of_memory is not None and self._handle_out_of_memory(out_of_memory)
            if not explained:
                was_killed = status == -signal.SIGKILL and not process.killed
                self._note_crash(killed_from_outside=was_killed or lost_rank)
            self._lose_calls()
        return problem, status, lost_rank

    def _become_ready(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.ready = True
        self._silence = 0.0
        self._started.set()
        self._send_waiting()

    def _handle_out_of_memory(self, report: commands.OutOfMemory) -> bool:
        """Returns whether this death is dealt with. If not, it counts as a crash."""
        if report.datums > 1:
            return self._halve_passes(report.tokens)
        for call in self._under_way.values():
            if isinstance(call.command, commands.Run) and commands.OutOfMemory.of(call.command.segments) == report:
                record = call.crash_records[0]
                record.strikes += 0.5  # A fresh worker may have the room.
                record.message = (
                    f"A datum of {report.tokens} tokens does not fit into the device's memory, even by itself; "
                    "shorten it, or spread the model over more devices."
                )
                return True
        return False

    def _halve_passes(self, failed_tokens: int) -> bool:
        """Backends cut their micro-batches from passes, so those shrink too. Returns whether there was room to."""
        assert self.capabilities
        floor = self.capabilities.tokens_per_pass // MOST_SHRINKING
        if failed_tokens <= floor:
            return False
        self._most_tokens = max(failed_tokens // 2, floor)
        log.warning(
            "A pass of %d tokens ran out of memory, so passes now hold at most %d tokens. "
            "A lower max_tokens_per_micro_batch spares the next start this.",
            failed_tokens,
            self._most_tokens,
        )
        return True

    def _note_crash(self, killed_from_outside: bool) -> None:
        evidence = KILL_EVIDENCE if killed_from_outside else 1.0
        counts: dict[tuple[bool, bool], int] = {}
        peers_of: dict[CrashRecord, int] = {}
        for call in self._under_way.values():
            kind = (call.is_sample, call.is_suspect)
            if kind not in counts:
                counts[kind] = len(self._peers(call))
            peers_of |= dict.fromkeys(call.crash_records, counts[kind])
        for record, peers in peers_of.items():
            record.note_crash(len(self._under_way), evidence, peers)

    def _lose_calls(self) -> None:
        lost = [*self._under_way.values(), *self._outbox, *self._suspect_samples]
        self.gauges = {}
        self.restarts += 1
        self._under_way.clear()
        self._suspects.clear()
        self._suspect_samples.clear()
        self._cleared_samples = 0
        self._outbox.clear()
        for call in lost:
            call.answer.set_result(None)
        self._on_loss()

    def sweep(self, seconds: float) -> None:
        """Kill a worker that hangs. One that is starting may be downloading, and has no limit."""
        self._silence += seconds
        if self._process is None:
            return
        hung = self.ready and self._silence > self._timeout
        if hung or (self._silence > FROZEN_SECONDS and self._process.frozen):
            log.error(
                "The worker of %s has been silent for %.0f seconds; killing it.",
                self._settings.base_model,
                self._silence,
            )
            self._process.kill()


def _ending(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status}"
    return f"exited with status {status}"
