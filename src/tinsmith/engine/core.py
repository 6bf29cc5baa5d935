"""The engine as a whole: its parts put together, its start and stop, and its housekeeping."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from tinsmith.engine.bases import Bases
from tinsmith.engine.catalog.base_model import pin_base_model
from tinsmith.engine.catalog.runs import Runs
from tinsmith.engine.journal_format import CODEC, KINDS
from tinsmith.engine.runtime import Runtime
from tinsmith.engine.sessions import Sessions
from tinsmith.engine.settings import EngineSettings
from tinsmith.engine.supervisor.device_plan import share_devices
from tinsmith.engine.supervisor.fit import require_fit
from tinsmith.engine.supervisor.server_deaths import Suspects
from tinsmith.engine.tasks import Tasks
from tinsmith.engine.training.request_log import ORIGIN
from tinsmith.errors import UserError
from tinsmith.protocol.commands import Capabilities
from tinsmith.protocol.settings import served_description
from tinsmith.store.blobs import Blobs
from tinsmith.store.database import Database
from tinsmith.store.errors import StoreError
from tinsmith.store.folder import StateFolder
from tinsmith.store.inspection import check_default_database
from tinsmith.store.journal import Journal
from tinsmith.store.opening import inspect_journal, making_room, open_journal
from tinsmith.weights.architecture import Architecture, read_architecture

log = logging.getLogger(__name__)
TICK_SECONDS = 0.5
STORE_SECONDS = 5.0
DRAIN_SECONDS = 20
DRAIN_POLL_SECONDS = 0.05
LINGER_SECONDS = 30
"""How long the outcomes of an ended session can still be fetched."""
WORST_OF = ("worker_silent_seconds", "kv_cache_used_fraction")
"""The figures that are not added up over the base models. The server's is the highest."""


class Engine:
    """All of the server's state: sessions, the catalog, and in `bases` the `Runtime` of each base model.

    Making one blocks, and takes the state folder's lock. All else is used from one event loop.
    """

    def __init__(self, settings: EngineSettings) -> None:
        each_base = settings.for_each_base()
        with contextlib.ExitStack() as opened:
            state = StateFolder(settings.state_dir, settings.worker.base_model, prepare=False)
            opened.callback(state.close)
            states = [state.of_base_model(base.filed_under) for base in each_base]
            # Whatever a newer Tinsmith has written is refused before anything is migrated or cleaned up.
            damages = [inspect_journal(base_state, CODEC, KINDS) for base_state in states]
            if not settings.database_url:
                check_default_database(state.root)
            with making_room(state):
                db = Database(state.root, settings.database_url, state.reserve)
                opened.callback(db.close)
                for base_state in states:
                    base_state.prepare()
                blobs = Blobs(state.root, settings.checkpoints_base)
                journals = []
                for base_state, damage in zip(states, damages, strict=True):
                    journal = open_journal(base_state, db, CODEC, damage)
                    opened.callback(journal.close)
                    journals.append(journal)
            self._assemble(each_base, states, journals, db, blobs)
            self._opened = opened.pop_all()

    def _assemble(
        self,
        each_base: list[EngineSettings],
        states: list[StateFolder],
        journals: list[Journal],
        db: Database,
        blobs: Blobs,
    ) -> None:
        """The lists have one item for each base model."""
        self._reserve = states[0].reserve
        self.secret = states[0].secret
        self._housekeeping = Tasks()
        self.runs = Runs(db)
        self.sessions = Sessions(
            db,
            states[0].base_model,
            states[0].journal_id,
            each_base[0].session_timeout,
            list_samplers=self._list_samplers,
            on_end=self._release,
            further_journals={state.journal_id: state.base_model for state in states[1:]},
        )
        pins = [
            pin_base_model(
                base, db, state.journal_id, journal.holds_blocking(ORIGIN), partial(require_fit, base.worker)
            )
            for base, state, journal in zip(each_base, states, journals, strict=True)
        ]
        archs = [served_description(folder, base.worker) for (folder, _), base in zip(pins, each_base, strict=True)]
        shares = share_devices(each_base, archs)
        suspects = Suspects()
        runtimes = []
        for index, base in enumerate(each_base):
            folder, identity = pins[index]
            worker = replace(base.worker, base_identity=identity, device_shares=shares[index])
            runtime = Runtime(
                replace(base, worker=worker),
                folder=folder,
                arch=archs[index],
                state=states[index],
                journal=journals[index],
                db=db,
                blobs=blobs,
                sessions=self.sessions,
                runs=self.runs,
                suspects=suspects,
            )
            runtimes.append(runtime)
        self.bases = Bases(runtimes, self.sessions)
        self._expose(self.bases.first)

    def _expose(self, first: Runtime) -> None:
        """Short ways to the first base model's parts, for programs with only one. Routes go through `bases`."""
        self.runtime = first
        self.base_model = first.name
        self.folder = first.folder
        self.arch = first.arch
        self.futures = first.futures
        self.training = first.training
        self.sampling = first.sampling
        self.samplers = first.samplers
        self.uploads = first.uploads
        self.checkpoints = first.checkpoints
        """It finds, lists, changes and downloads those of every base model."""

    def _list_samplers(self, session_id: str) -> list[str]:
        return [name for runtime in self.bases for name in runtime.samplers.of_session(session_id)]

    def _release(self, session_id: str) -> bool:
        freed = [runtime.release(session_id) for runtime in self.bases]
        return all(freed)

    async def start(self) -> None:
        """Recover, and launch the workers. Requests are accepted from here on, and wait for their worker."""
        with_models: set[str] = set()
        for runtime in self.bases:
            runtime.start_worker()
            with_models |= await runtime.sessions_with_models()
        await self.sessions.recover(with_models)
        for runtime in self.bases:
            await runtime.recover()
        self._housekeeping.spawn(_repeat(TICK_SECONDS, self._sweep_memory))
        self._housekeeping.spawn(_repeat(TICK_SECONDS, self._sweep_sessions))
        self._housekeeping.spawn(_repeat(STORE_SECONDS, self._sweep_store))

    async def wait_until_ready(self) -> Capabilities:
        """Returns those of the first base model. Raises `UserError` as soon as any one's first worker cannot start."""
        started = await asyncio.gather(*map(self._wait_for_worker, self.bases))
        return started[0]

    async def _wait_for_worker(self, runtime: Runtime) -> Capabilities:
        try:
            return await runtime.worker.wait_until_started()
        except UserError as error:
            if self.bases.several:
                raise UserError(f"{runtime.name} cannot be served. {error}") from None
            raise

    @property
    def architecture(self) -> Architecture:
        """`arch` as one flat record, for users' scripts."""
        return read_architecture(self.folder)

    @property
    def ready(self) -> bool:
        return all(self.is_ready(runtime) for runtime in self.bases)

    def is_ready(self, runtime: Runtime) -> bool:
        return runtime.worker.ready and not self.sessions.draining

    @property
    def storage_problem(self) -> str | None:
        """Why new work cannot be stored just now. It names no path, since `healthz` tells anyone."""
        if self._reserve.disk_is_full:
            return "The disk of the state folder is full; delete checkpoints, or free space on it in another way."
        for runtime in self.bases:
            if runtime.journal.failure:
                return str(runtime.journal.failure)
        return None

    async def _sweep_memory(self, seconds: float) -> None:
        for runtime in self.bases:
            runtime.sweep(seconds)

    async def _sweep_sessions(self, seconds: float) -> None:
        await self.sessions.sweep(seconds)
        ended = [session for session in self.sessions.live.values() if session.status != "active"]
        for session in ended:
            if not session.freed:
                session.freed = self._release(session.id)
            if session.freed and session.silence > LINGER_SECONDS:
                for runtime in self.bases:
                    await runtime.forget(session.id)
                await self.sessions.release(session.id)

    async def _sweep_store(self, _: float) -> None:
        for runtime in self.bases:
            runtime.uploads.sweep()
        await asyncio.to_thread(self._reserve.refill)
        for runtime in self.bases:
            if runtime.journal.failure:  # There may be room again.
                with contextlib.suppress(StoreError):
                    await runtime.journal.write({})
        try:
            for runtime in self.bases:
                await runtime.checkpoints.sweep()
        finally:  # Neither may keep the other from running: on a full disk, the sweep is what frees space.
            await self.runs.flush()

    def stats(self) -> dict[str, float]:
        """The figures of all base models together, and the number of active sessions."""
        totals: dict[str, float] = {}
        for runtime in self.bases:
            for name, value in runtime.stats().items():
                combine = max if name in WORST_OF else sum
                totals[name] = combine([totals.get(name, 0), value])
        totals["sessions"] = sum(session.status == "active" for session in self.sessions.live.values())
        return totals

    async def drain(self) -> None:
        """Refuse new work, and give what was acknowledged some time. The rest stays in the journals."""
        self.sessions.draining = True
        for _ in range(int(DRAIN_SECONDS / DRAIN_POLL_SECONDS)):
            if not any(runtime.busy for runtime in self.bases):
                break
            await asyncio.sleep(DRAIN_POLL_SECONDS)
        for runtime in self.bases:
            runtime.futures.close()

    async def close(self) -> None:
        self._housekeeping.cancel()
        await asyncio.gather(*(runtime.close() for runtime in self.bases))
        await self._housekeeping.close()
        with contextlib.suppress(StoreError):
            await self.runs.flush()
        for runtime in self.bases:
            with contextlib.suppress(StoreError):
                await runtime.journal.write({})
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
