"""The outcomes of requests, held for those who poll, and for a while after, since replies get lost."""

import asyncio
import contextlib
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from tinsmith.engine.errors import BusyError, GoneError
from tinsmith.engine.outcomes import Failure, Outcome, Sampled, Scored
from tinsmith.engine.sessions import Sessions, session_of
from tinsmith.protocol.sampling import SampleResult
from tinsmith.store.journal import Damaged, Journal

UNCLAIMED_SECONDS = 3600
UNCLAIMED_BYTES = 2 << 30
DELIVERED_SECONDS = 300
DELIVERED_TRAINING = 4096
DELIVERED_SAMPLES = 2048
DELIVERED_BYTES = 256 << 20
OUTCOME = "outcome"
"""The kind of their journal entries."""


@dataclass(eq=False)
class _Future:
    on_claim: Callable[[], None] | None
    """Only samples have it. It is called once, when the outcome is first delivered or else when it is forgotten."""
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    outcome: Outcome | None = None
    since: float = 0.0
    """When it was resolved or, later, first delivered."""
    size: int = 0

    @property
    def is_sample(self) -> bool:
        return self.on_claim is not None


@dataclass
class _Queue:
    """Resolved futures, the oldest first."""

    futures: OrderedDict[str, _Future] = field(default_factory=OrderedDict)
    bytes: int = 0

    @property
    def oldest(self) -> str:
        return next(iter(self.futures))

    def put(self, request_id: str, future: _Future, clock: float) -> None:
        future.since = clock
        self.futures[request_id] = future
        self.bytes += future.size

    def remove(self, request_id: str) -> bool:
        """Returns whether it was here."""
        future = self.futures.pop(request_id, None)
        if future is None:
            return False
        self.bytes -= future.size
        return True


@dataclass
class _Pool:
    """Where outcomes lie before their first delivery, and after it."""

    unclaimed: _Queue = field(default_factory=_Queue)
    delivered: _Queue = field(default_factory=_Queue)


class Futures:
    """The future of every request to one base model, from its admission until its outcome is forgotten.

    Samples and training are bounded separately, since the SDK can repeat only a sample whose outcome has gone.
    """

    def __init__(self, sessions: Sessions, journal: Journal) -> None:
        self._sessions = sessions
        self._journal = journal
        self._futures: dict[str, _Future] = {}
        self._training = _Pool()
        self._samples = _Pool()
        self._clock = 0.0
        self._polls: Counter[asyncio.Event] = Counter()
        self._closed = False

    async def recover(self) -> None:
        stored = await self._journal.read(self._sessions.live, OUTCOME)
        for request_id, outcome in stored.items():
            if isinstance(outcome, Damaged):
                outcome = Failure(f"The request has ended, but its result is lost. {outcome.message}", by_user=False)
            self.open(request_id)
            self.resolve(request_id, outcome)

    def outcomes(self) -> dict[str, Outcome]:
        return {request_id: future.outcome for request_id, future in self._futures.items() if future.outcome}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._futures

    def has_any_of(self, name: str) -> bool:
        """Whether a model or a sampler has a future here."""
        prefix = f"{name}:"
        return any(request_id.startswith(prefix) for request_id in self._futures)

    def is_pending(self, request_id: str) -> bool:
        return request_id in self._futures and self._futures[request_id].outcome is None

    def open(self, request_id: str, on_claim: Callable[[], None] | None = None) -> None:
        """Only samples have `on_claim`. Forgetting any other future deletes its outcome from the journal."""
        if request_id not in self._futures:
            self._futures[request_id] = _Future(on_claim)

    def resolve(self, request_id: str, outcome: Outcome) -> None:
        """Only the first outcome counts, so that a replay changes nothing that a client may have seen."""
        if not self.is_pending(request_id):
            return
        future = self._futures[request_id]
        future.outcome = outcome
        future.size = _size_of(outcome)
        unclaimed = self._pool_of(future).unclaimed
        while unclaimed.bytes > UNCLAIMED_BYTES:
            self._forget(unclaimed.oldest)
        unclaimed.put(request_id, future, self._clock)
        future.changed.set()

    def _pool_of(self, future: _Future) -> _Pool:
        return self._samples if future.is_sample else self._training

    async def wait(self, owner: str, request_id: str, timeout: float) -> Outcome | None:  # noqa: ASYNC109
        """`None` if the request is still pending after the timeout."""
        self._sessions.touch(owner, request_id)
        future = self._futures.get(request_id)
        if future is None:
            raise GoneError(f"The server holds no result of {request_id}.{self._sessions.missing_work(request_id)}")
        if future.outcome is None:
            await self.long_poll(future.changed, timeout)
        if future.outcome:
            self.claim(request_id)
        return future.outcome

    async def long_poll(self, event: asyncio.Event, seconds: float) -> None:
        """Wait for an event, but no longer than the seconds, or than until `close`."""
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
        """Take note that an outcome has been delivered."""
        future = self._futures.get(request_id)
        if future is None:
            return
        pool = self._pool_of(future)
        if not pool.unclaimed.remove(request_id):
            return
        most = DELIVERED_SAMPLES if future.is_sample else DELIVERED_TRAINING
        while len(pool.delivered.futures) >= most or pool.delivered.bytes > DELIVERED_BYTES:
            self._forget(pool.delivered.oldest)
        pool.delivered.put(request_id, future, self._clock)
        if future.on_claim:
            future.on_claim()

    def _forget(self, request_id: str) -> None:
        future = self._futures.pop(request_id)
        pool = self._pool_of(future)
        pool.delivered.remove(request_id)
        was_unclaimed = pool.unclaimed.remove(request_id)
        if future.on_claim is None:
            self._journal.write_later({(request_id, OUTCOME): None})
        elif was_unclaimed:
            future.on_claim()

    def sweep(self, seconds: float) -> None:
        self._clock += seconds
        for pool in (self._training, self._samples):
            self._expire(pool.unclaimed, UNCLAIMED_SECONDS)
            self._expire(pool.delivered, DELIVERED_SECONDS)

    def _expire(self, queue: _Queue, lifetime: float) -> None:
        while queue.futures and self._clock - queue.futures[queue.oldest].since > lifetime:
            self._forget(queue.oldest)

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
        arrays = (outcome.scores, outcome.token_losses, outcome.entropies)
        return sum(array.nbytes for array in arrays if array is not None)
    if isinstance(outcome, Sampled):
        return _size_of_samples(outcome.result)
    return 0


def _size_of_samples(result: SampleResult) -> int:
    """Beside each logprob lies a token id of the same size, and each small pair of arrays costs some overhead."""
    size = 0
    for completion in result.completions:
        size += 2 * completion.logprobs.nbytes + 256
        if completion.top_k:
            size += 2 * completion.top_k.logprobs.nbytes + 256
    prompt = result.prompt
    if prompt:
        size += sum(2 * scored.logprobs.nbytes for scored in (prompt, prompt.top_k, prompt.alternatives) if scored)
        if prompt.targets is not None:
            size += prompt.targets.nbytes
    return size
