"""A bound on the sequences that one tenant has in the worker for one set of weights.

The sampler takes turns between sets of weights. This keeps a backlog from those who sample the same ones.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Hashable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary


@dataclass
class _Window:
    used: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    freed: asyncio.Event = field(default_factory=asyncio.Event)


class SequenceLimits:
    def __init__(self, width: int) -> None:
        self._width = width
        self._windows: WeakValueDictionary[Hashable, _Window] = WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def enter(self, key: Hashable, sequences: int) -> AsyncIterator[None]:
        """First come, first served. A request wider than the window goes by itself."""
        window = self._windows.setdefault(key, _Window())
        async with window.turn:
            while window.used and window.used + sequences > self._width:
                window.freed.clear()
                await window.freed.wait()
            window.used += sequences
        try:
            yield
        finally:
            window.used -= sequences
            window.freed.set()
