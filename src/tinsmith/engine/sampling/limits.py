"""Bounds on what sessions have in the worker at once: sequences, and the bytes of the weights that those run on."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Hashable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from tinsmith.engine.sampling.snapshots import Snapshot, Snapshots


@dataclass
class _Usage:
    sequences: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held by the request at the head of the queue."""
    freed: asyncio.Event = field(default_factory=asyncio.Event)


class SequenceLimits:
    """A counting semaphore for each key, which lets at most `width` sequences in at a time.

    This keeps the bulk of a session's backlog outside the worker. A remote sampler serves in the order of arrival, so
    there the width is `shared` equally among the keys, and a newcomer waits behind no more than that in all.
    """

    def __init__(self, width: int, shared: bool = False) -> None:
        self._width = width
        self._shared = shared
        self._usage: WeakValueDictionary[Hashable, _Usage] = WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def enter(self, key: Hashable, sequences: int) -> AsyncIterator[None]:
        """First come, first served. A request with more sequences than the limit goes by itself."""
        usage = self._usage.setdefault(key, _Usage())
        async with usage.turn:
            while usage.sequences and usage.sequences + sequences > self._width_of_each():
                usage.freed.clear()
                await usage.freed.wait()
            usage.sequences += sequences
        try:
            yield
        finally:
            usage.sequences -= sequences
            usage.freed.set()

    def _width_of_each(self) -> int:
        if self._shared:
            return self._width // len(self._usage)
        return self._width


@dataclass
class _Use:
    """One session's samples on one snapshot. They are let in together."""

    samples: int = 0
    admitted: bool = False
    admitting: asyncio.Lock = field(default_factory=asyncio.Lock)


class WeightLimits:
    """Holds samples back while the adapters that other samples are running on take `budget` bytes or more.

    Otherwise samples on a thousand checkpoints would have them all copied and loaded at once. A session with no adapter
    in use is always let in, so that it never waits for another's backlog.
    """

    def __init__(self, snapshots: Snapshots, budget: float) -> None:
        self._snapshots = snapshots
        self._budget = budget
        self._uses: dict[tuple[str, Snapshot], _Use] = {}
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def enter(self, session: str, snapshot: Snapshot | None) -> AsyncIterator[None]:
        """For a snapshot that has been acquired. Whole models are bounded by the device, and always pass."""
        if snapshot is None or snapshot.full:
            yield
            return
        use = self._uses.setdefault((session, snapshot), _Use())
        use.samples += 1
        try:
            if not use.admitted:
                await self._admit(session, snapshot, use)
            yield
        finally:
            use.samples -= 1
            if not use.samples:
                del self._uses[session, snapshot]
                self._freed.set()

    async def _admit(self, session: str, snapshot: Snapshot, use: _Use) -> None:
        snapshot.held_back += 1
        try:
            async with use.admitting:
                if use.admitted:
                    return
                async with self._turns.setdefault(session, asyncio.Lock()):
                    while not self._has_room(session, snapshot):
                        self._freed.clear()
                        await self._freed.wait()
                    use.admitted = True
                    if snapshot.source and not snapshot.size:  # The next in line must know its size.
                        await self._snapshots.make_resident(snapshot)
        finally:
            snapshot.held_back -= 1

    def _has_room(self, session: str, snapshot: Snapshot) -> bool:
        admitted = [key for key, use in self._uses.items() if use.admitted]
        in_use = {one for _, one in admitted}
        if snapshot in in_use or all(user != session for user, _ in admitted):
            return True
        return sum(one.size for one in in_use) < self._budget
