"""A bound on the sequences that one session has in the worker for one set of weights."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Hashable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary


@dataclass
class _Usage:
    sequences: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held by the request at the head of the queue."""
    freed: asyncio.Event = field(default_factory=asyncio.Event)


class SequenceLimits:
    """A counting semaphore for each key, which lets at most `width` sequences in at a time.

    The sampler takes turns between sets of weights, but not between those who sample the same ones. This keeps one
    session's backlog outside the worker, so that the others do not wait behind it.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self._usage: WeakValueDictionary[Hashable, _Usage] = WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def enter(self, key: Hashable, sequences: int) -> AsyncIterator[None]:
        """First come, first served. A request with more sequences than the limit goes by itself."""
        usage = self._usage.setdefault(key, _Usage())
        async with usage.turn:
            while usage.sequences and usage.sequences + sequences > self._width:
                usage.freed.clear()
                await usage.freed.wait()
            usage.sequences += sequences
        try:
            yield
        finally:
            usage.sequences -= sequences
            usage.freed.set()
