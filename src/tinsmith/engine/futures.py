"""The outcomes of requests, held for those who poll, and for a while after, since replies get lost."""

import asyncio
import contextlib
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from tinsmith.engine.errors import BusyError, GoneError
from tinsmith.engine.outcomes import Outcome, Sampled, Scored
from tinsmith.engine.sessions import Sessions, session_of
from tinsmith.store.journal import Damaged, Journal

UNCLAIMED_SECONDS = 3600
UNCLAIMED_BYTES = 2 << 30
DELIVERED_SECONDS = 300
DELIVERED_TRAINING, DELIVERED_SAMPLES = 4096, 2048
DELIVERED_BYTES = 256 << 20
OUTCOME = "outcome"
"""The kind of their journal entries."""


@dataclass(eq=False)
class _Future:
    on_claim: Callable[[], None] | None
    """Called once, when the outcome is first delivered or else when it is forgotten."""
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    outcome: Outcome | None = None
    since: float = 0.0
    size: int = 0


@dataclass
class _Shelf:
    """Outcomes, the oldest first."""

    held: OrderedDict[str, _Future] = field(default_factory=OrderedDict)
    bytes: int = 0

    def put(self, request_id: str, future: _Future, clock: float) -> None:
        self.held[request_id], future.since = future, clock
        self.bytes += future.size

    def take(self, request_id: str) -> bool:
        if future := self.held.pop(request_id, None):
            self.bytes -= future.size
        return future is not None


class Futures:
    """Samples and training have shelves of their own, since the SDK can repeat only a sample whose outcome has gone."""

    def __init__(self, sessions: Sessions, journal: Journal) -> None:
        self._sessions = sessions
        self._journal = journal
        self._futures: dict[str, _Future] = {}
        self._training, self._samples = (_Shelf(), _Shelf()), (_Shelf(), _Shelf())
        self._clock = 0.0
        self._polls: Counter[asyncio.Event] = Counter()
        self._closed = False

    async def recover(self) -> None:
        for request_id, outcome in (await self._journal.read(self._sessions.live, OUTCOME)).items():
            if not isinstance(outcome, Damaged):
                self.open(request_id)
                self.resolve(request_id, outcome)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._futures

    def is_pending(self, request_id: str) -> bool:
        return request_id in self._futures and self._futures[request_id].outcome is None

    def open(self, request_id: str, on_claim: Callable[[], None] | None = None) -> None:
        """Only samples have `on_claim`. Forgetting any other future deletes its outcome from the journal."""
        if request_id not in self._futures:
            self._futures[request_id] = _Future(on_claim)

    def resolve(self, request_id: str, outcome: Outcome) -> None:
        """Only the first outcome counts, so that a replay changes nothing that a client may have seen."""
        if self.is_pending(request_id):
            future = self._futures[request_id]
            future.outcome, future.size = outcome, _size_of(outcome)
            unclaimed, _ = self._shelves(future)
            self._make_room(unclaimed, math.inf, UNCLAIMED_BYTES)
            unclaimed.put(request_id, future, self._clock)
            future.changed.set()

    def _shelves(self, future: _Future) -> tuple[_Shelf, _Shelf]:
        """Where its outcome lies before delivery, and after."""
        return self._samples if future.on_claim else self._training

    def _make_room(self, shelf: _Shelf, most: float, most_bytes: int) -> None:
        while len(shelf.held) >= most or shelf.bytes > most_bytes:
            self._forget(next(iter(shelf.held)))

    async def wait(self, owner: str, request_id: str, timeout: float) -> Outcome | None:  # noqa: ASYNC109
        """`None` if the request is still pending after the timeout."""
        self._sessions.touch(owner, request_id)
        if (future := self._futures.get(request_id)) is None:
            raise GoneError(f"The server holds no result of {request_id}.")
        if future.outcome is None:
            await self.long_poll(future.changed, timeout)
        if future.outcome:
            self.claim(request_id)
        return future.outcome

    async def long_poll(self, event: asyncio.Event, seconds: float) -> None:
        if self._closed:
            raise BusyError("The server is shutting down.")
        self._polls[event] += 1
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await event.wait()
        finally:
            self._polls[event] -= 1
            if not self._polls[event]:
                del self._polls[event]

    def claim(self, request_id: str) -> None:
        if (future := self._futures.get(request_id)) is None:
            return
        unclaimed, delivered = self._shelves(future)
        if unclaimed.take(request_id):
            self._make_room(delivered, DELIVERED_SAMPLES if future.on_claim else DELIVERED_TRAINING, DELIVERED_BYTES)
            delivered.put(request_id, future, self._clock)
            if future.on_claim:
                future.on_claim()

    def _forget(self, request_id: str) -> None:
        future = self._futures.pop(request_id)
        unclaimed, delivered = self._shelves(future)
        delivered.take(request_id)
        if unclaimed.take(request_id) and future.on_claim:
            future.on_claim()
        if not future.on_claim:
            self._journal.write_later({(request_id, OUTCOME): None})

    def sweep(self, seconds: float) -> None:
        self._clock += seconds
        for shelves in (self._training, self._samples):
            for shelf, limit in zip(shelves, (UNCLAIMED_SECONDS, DELIVERED_SECONDS), strict=True):
                while shelf.held and self._clock - next(iter(shelf.held.values())).since > limit:
                    self._forget(next(iter(shelf.held)))

    def release(self, session_id: str) -> None:
        for request_id in [name for name in self._futures if session_of(name) == session_id]:
            self._forget(request_id)

    def close(self) -> None:
        """End the long polls, and refuse further ones."""
        self._closed = True
        for event in self._polls:
            event.set()


def _size_of(outcome: Outcome) -> int:
    """Roughly, in bytes."""
    if isinstance(outcome, Scored):
        return outcome.scores.nbytes
    if not isinstance(outcome, Sampled):
        return 0
    completions, prompt = outcome.result.completions, outcome.result.prompt
    scores = [*completions, *(completion.top_k for completion in completions)]
    size = sum(2 * scored.logprobs.nbytes + 256 for scored in scores if scored)
    if prompt:
        size += sum(2 * scored.logprobs.nbytes for scored in (prompt, prompt.top_k, prompt.alternatives) if scored)
        size += 0 if prompt.targets is None else prompt.targets.nbytes
    return size
