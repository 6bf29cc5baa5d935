"""The engine as a whole: its parts put together, its start and stop, and its housekeeping."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import get_args

from tinsmith.engine import requests
from tinsmith.engine.catalog.checkpoints import Checkpoints, Source
from tinsmith.engine.catalog.runs import Runs
from tinsmith.engine.catalog.uploads import Upload, Uploads
from tinsmith.engine.futures import Futures
from tinsmith.engine.outcomes import Outcome
from tinsmith.engine.sampling.limits import SequenceLimits
from tinsmith.engine.sampling.samplers import Sampler, Samplers
from tinsmith.engine.sampling.service import SampleRequest, Sampling
from tinsmith.engine.sampling.snapshots import Snapshots
from tinsmith.engine.sampling.stability import StabilityRecords
from tinsmith.engine.sessions import Sessions
from tinsmith.engine.settings import EngineSettings
from tinsmith.engine.supervisor.worker import Worker
from tinsmith.engine.tasks import Tasks
from tinsmith.engine.training.driver import Shared
from tinsmith.engine.training.passes import Passes
from tinsmith.engine.training.recovery import ReplayBudget
from tinsmith.engine.training.request_log import ORIGIN, Origin
from tinsmith.engine.training.service import Training
from tinsmith.protocol import sampling, training
from tinsmith.protocol.commands import Capabilities
from tinsmith.store.blobs import Blobs
from tinsmith.store.codec import Codec
from tinsmith.store.database import Database
from tinsmith.store.errors import StoreError
from tinsmith.store.folder import StateFolder
from tinsmith.store.journal import Journal
from tinsmith.weights.architecture import read_architecture
from tinsmith.weights.base_model import fetch_model
from tinsmith.weights.parameters import ModelSpec

log = logging.getLogger(__name__)
TICK_SECONDS = 0.5
STORE_SECONDS = 5.0
DRAIN_SECONDS = 20
LINGER_SECONDS = 30
"""How long the outcomes of an ended session can still be fetched."""
SAMPLE_WINDOW = 1024
CODEC = Codec(
    [
        *get_args(requests.Request),
        *get_args(Outcome),
        *(
            requests.Rejected,
            Origin,
            Sampler,
            SampleRequest,
            Source,
            Upload,
            ModelSpec,
            training.Adam,
            training.Examples,
        ),
        *(sampling.SampleJob, sampling.PromptScoring, sampling.SampleResult),
        *(sampling.Completion, sampling.PromptScores, sampling.TokenScores),
    ]
)


class Engine:
    """Making one blocks, and takes the state folder's lock. All else is used from one event loop."""

    def __init__(self, settings: EngineSettings) -> None:
        self.base_model = settings.worker.base_model
        with contextlib.ExitStack() as opened:
            self._state = state = StateFolder(settings.state_dir, self.base_model)
            opened.callback(state.close)
            self.secret = state.secret
            self.folder = fetch_model(self.base_model, weights=False)
            self.architecture = read_architecture(self.folder)
            blobs = Blobs(state.root, settings.checkpoints_base)
            db = Database(state.root, settings.database_url)
            opened.callback(db.close)
            self._journal = Journal(state.journal, CODEC)
            opened.callback(self._journal.close)
            self._assemble(settings, db, blobs)
            self._opened = opened.pop_all()

    def _assemble(self, settings: EngineSettings, db: Database, blobs: Blobs) -> None:
        state, journal, arch = self._state, self._journal, self.architecture
        self._tasks = tasks = Tasks()
        self._worker = worker = Worker(settings.worker, state, settings.worker_timeout)
        self.sessions = sessions = Sessions(db, self.base_model, state.journal_id, settings.session_timeout)
        self.futures = futures = Futures(sessions, journal)
        self.runs = Runs(db)
        self.checkpoints = checkpoints = Checkpoints(db, blobs, state, self.base_model, arch)
        self.uploads = Uploads(settings.worker, arch, state, journal, checkpoints)
        self._records = records = StabilityRecords(sessions, journal)
        snapshots = Snapshots(worker, state, checkpoints, tasks, settings.snapshot_budget_gb * 1e9)
        self.samplers = samplers = Samplers(sessions, snapshots, checkpoints, records, journal)
        seats = settings.worker.config.sample_max_num_sequences
        windows = SequenceLimits(2 * seats if seats else SAMPLE_WINDOW)
        self.sampling = Sampling(arch, sessions, samplers, snapshots, records, futures, journal, worker, windows, tasks)
        budget = ReplayBudget(settings.replay_seconds)
        self._shared = Shared(state, worker, Passes(worker), checkpoints, snapshots, samplers, self.runs, budget, tasks)
        self.training = Training(settings, sessions, futures, records, journal, self._shared)
        sessions.list_samplers = samplers.of_session
        sessions.on_end = self._free

    async def start(self) -> None:
        """Recover, and launch the worker. Requests are accepted from here on, and wait for the worker."""
        self._tasks.spawn(self._worker.supervise())
        await self.sessions.recover(await self._journal.roots(ORIGIN))
        for part in (self.futures, self._records, self.samplers, self.training, self.sampling, self.uploads):
            await part.recover()
        self._tasks.spawn(_repeat(TICK_SECONDS, self._sweep_memory))
        self._tasks.spawn(_repeat(TICK_SECONDS, self._sweep_sessions))
        self._tasks.spawn(_repeat(STORE_SECONDS, self._sweep_store))

    async def wait_until_ready(self) -> Capabilities:
        """Raises `UserError` if the first worker cannot start."""
        return await self._worker.wait_until_started()

    @property
    def ready(self) -> bool:
        return self._worker.ready and not self.sessions.draining

    async def _sweep_memory(self, seconds: float) -> None:
        for part in (self._worker, self.futures, self.training):
            part.sweep(seconds)
        self._journal.flush()

    async def _sweep_sessions(self, seconds: float) -> None:
        await self.sessions.sweep(seconds)
        for session in [session for session in self.sessions.live.values() if session.status != "active"]:
            if self._free(session.id) and session.silence > LINGER_SECONDS:
                self.futures.release(session.id)
                await self._journal.write({}, forget=session.id)
                await self.sessions.release(session.id)

    def _free(self, session_id: str) -> bool:
        """Free what an ended session holds. Returns whether all of it has gone."""
        freed = self.training.release(session_id)
        self.sampling.release(session_id)
        self.samplers.release(session_id)
        return freed

    async def _sweep_store(self, _: float) -> None:
        self.uploads.sweep()
        try:
            await self.checkpoints.sweep()
        finally:  # Neither may keep the other from running: on a full disk, the sweep is what frees space.
            await self.runs.flush()

    def stats(self) -> dict[str, float]:
        """Counters, whose names end in `_total`, then queue depths and the worker's gauges."""
        request_logs = [driver.request_log for driver in self.training.models.values()]
        snapshots = self._shared.snapshots
        return {
            "passes_total": self._shared.passes.count,
            "training_tokens_total": self._shared.passes.tokens,
            "sampled_tokens_total": self.sampling.sampled_tokens,
            "worker_restarts_total": self._worker.restarts,
            "recovery_snapshots_total": self._shared.budget.checkpoints,
            "journal_seconds_total": self._journal.seconds,
            "sessions": sum(session.status == "active" for session in self.sessions.live.values()),
            "models": len(request_logs),
            "queued_training_requests": sum(len(request_log.unfinished) for request_log in request_logs),
            "queued_training_bytes": sum(request_log.queued_bytes for request_log in request_logs),
            "queued_sample_requests": self.sampling.queued.total(),
            "resident_snapshots": sum(map(snapshots.is_resident, snapshots.all.values())),
            "snapshot_disk_bytes": sum(snapshot.size for snapshot in snapshots.all.values()),
            "stability_record_bytes": self._records.bytes,
            **self._worker.gauges,
        }

    async def drain(self) -> None:
        """Refuse new work, and give what was acknowledged some time. The rest stays in the journal."""
        self.sessions.draining = True
        for _ in range(int(DRAIN_SECONDS / 0.05)):
            if not self._worker.ready or not (self.training.busy or self.sampling.queued):
                break
            await asyncio.sleep(0.05)
        self.futures.close()

    async def close(self) -> None:
        self.futures.close()
        for driver in self.training.models.values():
            driver.stop()
        self.training.models.clear()
        await self._tasks.close()
        with contextlib.suppress(StoreError):
            await self.runs.flush()
        with contextlib.suppress(StoreError):
            await self._journal.write({})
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
