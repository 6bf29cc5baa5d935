"""Finding the request that gets the whole server killed whenever it is replayed, as by taking all memory."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Iterable

from tinsmith.engine.errors import WorkerError
from tinsmith.engine.sessions import session_of
from tinsmith.engine.tasks import Tasks
from tinsmith.store.errors import StoreError
from tinsmith.store.journal import Journal

DEATHS = "deaths"
"""The kind of the journal entry that says how often the server has died while it ran a request again."""
SUSPECT_DEATHS = 2
"""After this many a request is a suspect, and runs beside few others. After more, it runs beside none."""
FEW = 16
FATAL_DEATHS = 6
"""After this many a request is never run again."""


class Suspects:
    """The suspects that are under way. All base models share this, since a death ends the work of them all."""

    def __init__(self) -> None:
        self._limits: dict[str, int] = {}
        """For each, the most suspects that may be under way together with it, itself included."""
        self._one_ended = asyncio.Event()

    async def enter(self, name: str, limit: int) -> None:
        while len(self._limits) >= min([limit, *self._limits.values()]):
            self._one_ended.clear()
            await self._one_ended.wait()
        self._limits[name] = limit

    def leave(self, name: str) -> None:
        if self._limits.pop(name, None):
            self._one_ended.set()


class ServerDeaths:
    """Counts the server's deaths against the requests that were under way, and keeps suspects apart.

    A dying server cannot write, so each death is counted in advance, and taken back when the request ends. That costs
    a write, so only work that a start has found in the journal is watched. New requests never wait for a suspect.
    """

    def __init__(self, journal: Journal, suspects: Suspects | None = None) -> None:
        self._journal = journal
        self._deaths: Counter[str] = Counter()
        self._suspects = suspects or Suspects()

    async def recover(self, session_ids: Iterable[str]) -> None:
        stored = await self._journal.read(session_ids, DEATHS)
        self._deaths = Counter({name: deaths for name, deaths in stored.items() if isinstance(deaths, int)})

    def count(self, name: str) -> int:
        return self._deaths[name]

    def is_suspect(self, name: str) -> bool:
        return self._deaths[name] >= SUSPECT_DEATHS

    def raise_if_fatal(self, name: str) -> None:
        if self._deaths[name] >= FATAL_DEATHS:
            raise WorkerError(
                f"The server was killed {self._deaths[name]} times while it ran {name} again, so that was dropped. "
                "It probably takes more memory than the server has; make it smaller."
            )

    @contextlib.asynccontextmanager
    async def watch(self, name: str) -> AsyncIterator[None]:
        """Run something that a death would count against. If that is cancelled, its earlier deaths still count."""
        if self.is_suspect(name):
            await self._suspects.enter(name, FEW if self._deaths[name] == SUSPECT_DEATHS else 1)
        try:
            with contextlib.suppress(StoreError):  # A full disk must not stop the replay.
                await self._journal.write({(name, DEATHS): self._deaths[name] + 1})
            yield
            del self._deaths[name]
        finally:
            self._journal.write_later({(name, DEATHS): self._deaths.get(name)})
            self._journal.flush()
            self._suspects.leave(name)

    async def watch_until(self, name: str, ended: asyncio.Event, tasks: Tasks) -> None:
        """As `watch`, for work that goes on in the background. Returns when it may start."""
        may_start = asyncio.Event()

        async def watch() -> None:
            async with self.watch(name):
                may_start.set()
                await ended.wait()

        tasks.spawn(watch())
        await may_start.wait()

    def release(self, session_id: str) -> None:
        for name in [name for name in self._deaths if session_of(name) == session_id]:
            del self._deaths[name]
