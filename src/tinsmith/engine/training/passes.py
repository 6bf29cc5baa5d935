"""Packing the datums of all models into passes, with each model taking its turn."""

import asyncio
import math
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from tinsmith.engine.supervisor.isolation import CrashRecord
from tinsmith.engine.supervisor.worker import Call, Worker
from tinsmith.protocol.commands import Done, Failed, Run
from tinsmith.protocol.training import Examples, Segment

MOST_SHARED_TARGETS = 64
"""The output layer pads all of a pass's targets to the widest, so a request with more for each token does not share."""


@dataclass(eq=False)
class Work:
    """One request's datums on their way through the worker."""

    model_id: str
    examples: Examples
    backward: bool
    crash_record: CrashRecord
    shareable: bool
    """Whether other requests may be in its passes."""
    sent: int = 0
    """In datums."""
    passes: int = 0
    seconds: float = 0.0
    """Its share of the worker's time."""
    scores: list[np.ndarray] = field(default_factory=list)
    failure: Failed | None = None
    failed_in_shared_pass: bool = False
    dispatched: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once its last datum has been sent, or it has failed."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once it has all its scores, or has failed."""

    @property
    def tokens_left(self) -> int:
        return len(self.examples.tokens) - int(self.examples.offsets[self.sent])

    @property
    def may_share(self) -> bool:
        """A request that is suspected of a failure or a crash has passes of its own, and so has a wide one."""
        if self.examples.targets.shape[1] > MOST_SHARED_TARGETS:
            return False
        return self.shareable and self.crash_record.max_concurrency == math.inf

    def take(self, room: int, at_least: int) -> Segment | None:
        """The next whole datums that fit into `room` tokens, but no fewer than `at_least`."""
        offsets = self.examples.offsets
        start = self.sent
        last_that_fits = int(offsets.searchsorted(offsets[start] + room, "right")) - 1
        stop = max(start + at_least, last_that_fits)
        if stop <= start:
            return None
        self.sent = stop
        self.passes += 1
        return Segment(self.model_id, self.examples.datums(start, stop))


class Passes:
    """The scheduler of training: it fills passes with the waiting datums of all models, round robin.

    One pass runs, and another waits behind it in the worker, unless holding it back may let it fill up.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._queues: dict[str, deque[Work]] = {}
        """In the order of their turns."""
        self._under_way = 0
        self.count = 0
        self.tokens = 0

    def add(self, work: Work) -> None:
        self._queues.setdefault(work.model_id, deque()).append(work)
        self._send_soon()

    def withdraw(self, model_id: str) -> None:
        self._queues.pop(model_id, None)

    def _send_soon(self) -> None:
        # Not at once: first the requests that are ready now join in, and a step gets ahead of the next pass.
        asyncio.get_running_loop().call_soon(self._send)

    def _send(self) -> None:
        if not self._queues or self._under_way >= 2:
            return
        budget = self._worker.tokens_per_pass
        if self._under_way and not self._worth_sending_early(budget):
            return
        works, segments = self._pack(budget)
        call = self._worker.call(Run(segments, works[0].backward), *(work.crash_record for work in works))
        call.answer.add_done_callback(lambda _: self._answered(call, works, segments))
        self._under_way += 1
        self._send_soon()

    def _worth_sending_early(self, budget: int) -> bool:
        for queue in self._queues.values():
            for work in queue:
                budget -= work.tokens_left
                if budget <= 0 or work.sent:
                    return True
        return False

    def _pack(self, room: int) -> tuple[list[Work], list[Segment]]:
        works: list[Work] = []
        segments: list[Segment] = []
        for model_id, queue in list(self._queues.items()):
            before = len(works)
            while queue and (not works or _can_share(works[0], queue[0])):
                work = queue[0]
                at_least = 0 if works else 1  # A datum longer than the budget goes by itself.
                segment = work.take(room, at_least)
                if segment is None:
                    break
                works.append(work)
                segments.append(segment)
                room -= len(segment.examples.tokens)
                if not work.tokens_left:
                    queue.popleft()
                    work.dispatched.set()
            if len(works) > before:  # It has had its turn, and goes to the back.
                del self._queues[model_id]
                if queue:
                    self._queues[model_id] = queue
        return works, segments

    def _answered(self, call: Call, works: list[Work], segments: list[Segment]) -> None:
        self._under_way -= 1
        answer = call.answer.result()
        if isinstance(answer, Done):
            tokens = sum(len(segment.examples.tokens) for segment in segments)
            self.count += 1
            self.tokens += tokens
            for work, scores in zip(works, answer.value, strict=True):
                work.scores.append(scores)
                work.seconds += call.seconds * len(scores) / tokens
                if len(work.scores) == work.passes and not work.tokens_left:
                    work.ended.set()
        elif answer:
            for work in works:
                self._fail(work, answer, shared=len(works) > 1)
        self._send_soon()

    def _fail(self, work: Work, failure: Failed, shared: bool) -> None:
        if not work.failure:
            work.failure = failure
            work.failed_in_shared_pass = shared
        queue = self._queues.get(work.model_id)
        if queue and work in queue:
            queue.remove(work)
            if not queue:
                self.withdraw(work.model_id)
        work.dispatched.set()
        work.ended.set()


def _can_share(first: Work, other: Work) -> bool:
    return first.backward == other.backward and first.may_share and other.may_share
