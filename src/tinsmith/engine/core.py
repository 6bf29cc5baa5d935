"""The engine as a whole: its parts put together, its start and stop, and its housekeeping."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace

from tinsmith.engine.catalog.base_model import pin_base_model
from tinsmith.engine.catalog.checkpoints import Checkpoints
from tinsmith.engine.catalog.runs import Runs
from tinsmith.engine.futures import Futures
from tinsmith.engine.journal_format import CODEC, KINDS
from tinsmith.engine.runtime import Runtime
from tinsmith.engine.sessions import Sessions
from tinsmith.engine.settings import EngineSettings
from tinsmith.engine.tasks import Tasks
from tinsmith.families import read_description
from tinsmith.protocol.commands import Capabilities
from tinsmith.store.blobs import Blobs
from tinsmith.store.database import Database
from tinsmith.store.errors import StoreError
from tinsmith.store.folder import StateFolder
from tinsmith.store.journal import Journal
from tinsmith.store.opening import inspect, making_room, open_journal
from tinsmith.weights.architecture import Architecture, read_architecture

log = logging.getLogger(__name__)
TICK_SECONDS = 0.5
STORE_SECONDS = 5.0
DRAIN_SECONDS = 20
DRAIN_POLL_SECONDS = 0.05
LINGER_SECONDS = 30
"""How long the outcomes of an ended session can still be fetched."""


class Engine:
    """All of the server's state: sessions, futures, the catalog, and the `Runtime` of the base model.

    Making one blocks, and takes the state folder's lock. All else is used from one event loop.
    """

    def __init__(self, settings: EngineSettings) -> None:
        self.base_model = settings.worker.base_model
        with contextlib.ExitStack() as opened:
            state = StateFolder(settings.state_dir, self.base_model, prepare=False)
            opened.callback(state.close)
            # Whatever a newer Tinsmith has written is refused before anything is migrated or cleaned up.
            journal_damage = inspect(state, settings.database_url, CODEC, KINDS)
            with making_room(state):
                db = Database(state.root, settings.database_url, state.reserve)
                opened.callback(db.close)
                state.prepare()
                blobs = Blobs(state.root, settings.checkpoints_base)
                journal = open_journal(state, db, CODEC, journal_damage)
                opened.callback(journal.close)
            self.folder, identity = pin_base_model(settings, db, state.journal_id)
            self.arch = read_description(self.folder)
            settings = replace(settings, worker=replace(settings.worker, base_identity=identity))
            self._assemble(settings, state, db, blobs, journal)
            self._opened = opened.pop_all()

    def _assemble(
        self, settings: EngineSettings, state: StateFolder, db: Database, blobs: Blobs, journal: Journal
    ) -> None:
        self._state = state
        self.secret = state.secret
        self._housekeeping = Tasks()
        self.sessions = Sessions(
            db,
            self.base_model,
            state.journal_id,
            settings.session_timeout,
            list_samplers=self._list_samplers,
            on_end=self._release,
        )
        self.futures = Futures(self.sessions, journal)
        self.runs = Runs(db)
        self.checkpoints = Checkpoints(
            db,
            blobs,
            state,
            self.base_model,
            self.arch,
            settings.worker.base_identity,
            settings.allow_other_base,
        )
        self.runtime = Runtime(
            settings,
            arch=self.arch,
            state=state,
            journal=journal,
            sessions=self.sessions,
            futures=self.futures,
            checkpoints=self.checkpoints,
            runs=self.runs,
        )
        self.training = self.runtime.training
        self.sampling = self.runtime.sampling
        self.samplers = self.runtime.samplers
        self.uploads = self.runtime.uploads

    def _list_samplers(self, session_id: str) -> list[str]:
        return self.runtime.samplers.of_session(session_id)

    def _release(self, session_id: str) -> bool:
        return self.runtime.release(session_id)

    async def start(self) -> None:
        """Recover, and launch the worker. Requests are accepted from here on, and wait for the worker."""
        self.runtime.start_worker()
        await self.sessions.recover(await self.runtime.sessions_with_models())
        await self.futures.recover()
        await self.runtime.recover()
        self._housekeeping.spawn(_repeat(TICK_SECONDS, self._sweep_memory))
        self._housekeeping.spawn(_repeat(TICK_SECONDS, self._sweep_sessions))
        self._housekeeping.spawn(_repeat(STORE_SECONDS, self._sweep_store))

    async def wait_until_ready(self) -> Capabilities:
        """Raises `UserError` if the first worker cannot start."""
        return await self.runtime.worker.wait_until_started()

    @property
    def architecture(self) -> Architecture:
        """`arch` as one flat record, for users' scripts."""
        return read_architecture(self.folder)

    @property
    def ready(self) -> bool:
        return self.runtime.worker.ready and not self.sessions.draining

    @property
    def storage_problem(self) -> str | None:
        """Why new work cannot be stored just now. It names no path, since `healthz` tells anyone."""
        if self._state.reserve.disk_is_full:
            return "The disk of the state folder is full; delete checkpoints, or free space on it in another way."
        failure = self.runtime.journal.failure
        return str(failure) if failure else None

    async def _sweep_memory(self, seconds: float) -> None:
        self.futures.sweep(seconds)
        self.runtime.sweep(seconds)

    async def _sweep_sessions(self, seconds: float) -> None:
        await self.sessions.sweep(seconds)
        ended = [session for session in self.sessions.live.values() if session.status != "active"]
        for session in ended:
            if not session.freed:
                session.freed = self._release(session.id)
            if session.freed and session.silence > LINGER_SECONDS:
                self._release(session.id)  # What ended after the first time may have left something.
                self.futures.release(session.id)
                await self.runtime.journal.write({}, forget=session.id)
                await self.sessions.release(session.id)

    async def _sweep_store(self, _: float) -> None:
        self.uploads.sweep()
        await asyncio.to_thread(self._state.reserve.refill)
        if self.runtime.journal.failure:  # There may be room again.
            with contextlib.suppress(StoreError):
                await self.runtime.journal.write({})
        try:
            await self.checkpoints.sweep()
        finally:  # Neither may keep the other from running: on a full disk, the sweep is what frees space.
            await self.runs.flush()

    def stats(self) -> dict[str, float]:
        """Counters, whose names end in `_total`, then queue depths and the worker's gauges."""
        active_sessions = sum(session.status == "active" for session in self.sessions.live.values())
        gauges = {"sessions": active_sessions, "worker_silent_seconds": self.runtime.worker.silence}
        return self.runtime.counters() | gauges | self.runtime.gauges()

    async def drain(self) -> None:
        """Refuse new work, and give what was acknowledged some time. The rest stays in the journal."""
        self.sessions.draining = True
        for _ in range(int(DRAIN_SECONDS / DRAIN_POLL_SECONDS)):
            if not self.runtime.busy:
                break
            await asyncio.sleep(DRAIN_POLL_SECONDS)
        self.futures.close()

    async def close(self) -> None:
        self.futures.close()
        self._housekeeping.cancel()
        await self.runtime.close()
        await self._housekeeping.close()
        with contextlib.suppress(StoreError):
            await self.runs.flush()
        with contextlib.suppress(StoreError):
            await self.runtime.journal.write({})
        self._opened.close()


async def _repeat(seconds: float, sweep: Callable[[float], Awaitable[None]]) -> None:
    """Time passes only in these steps, so none passes while the server is down or stalled."""
    while True:
        await asyncio.sleep(seconds)
        try:
            await sweep(seconds)
        except StoreError as error:
            log.warning("%s", error)
        except Exception:
            log.exception("Housekeeping failed.")
