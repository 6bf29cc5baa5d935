"""Everything that serves one base model."""

from functools import partial
from pathlib import Path

from tinsmith.engine.catalog.checkpoints import Checkpoints
from tinsmith.engine.catalog.runs import Runs
from tinsmith.engine.catalog.uploads import Uploads
from tinsmith.engine.futures import Futures
from tinsmith.engine.sampling.limits import SequenceLimits
from tinsmith.engine.sampling.samplers import SAMPLER, Samplers
from tinsmith.engine.sampling.service import Sampling
from tinsmith.engine.sampling.snapshots import Snapshots
from tinsmith.engine.sampling.stability import StabilityRecords
from tinsmith.engine.sessions import Sessions
from tinsmith.engine.settings import EngineSettings
from tinsmith.engine.supervisor.server_deaths import ServerDeaths, Suspects
from tinsmith.engine.supervisor.worker import Worker
from tinsmith.engine.tasks import Tasks
from tinsmith.engine.training.dispatcher import Dispatcher
from tinsmith.engine.training.driver import Driver
from tinsmith.engine.training.memory import AdapterMemory
from tinsmith.engine.training.passes import Passes
from tinsmith.engine.training.publishing import Publisher
from tinsmith.engine.training.recovery import Compactor, ReplayBudget
from tinsmith.engine.training.request_log import ORIGIN
from tinsmith.engine.training.saving import Checkpointer, DraftWriter
from tinsmith.engine.training.service import Training
from tinsmith.families.description import ModelDescription
from tinsmith.store.blobs import Blobs
from tinsmith.store.database import Database
from tinsmith.store.folder import StateFolder
from tinsmith.store.journal import Journal

SEQUENCES_PER_SESSION = 1024
"""How many one session may have in the worker for one set of weights, unless `sample_max_num_sequences` is given."""


class Runtime:
    """One base model's worker and journal, with the futures, training, sampling and uploads that depend on them.

    This is the one place where those parts are put together. Each is given what it uses when it is made.
    """

    def __init__(
        self,
        settings: EngineSettings,
        *,
        folder: Path,
        arch: ModelDescription,
        state: StateFolder,
        journal: Journal,
        db: Database,
        blobs: Blobs,
        sessions: Sessions,
        runs: Runs,
        suspects: Suspects,
    ) -> None:
        self.name = settings.served_name
        self.source = settings.worker.base_model
        """A hub name or a folder, as the user gave it."""
        self.folder = folder
        self.arch = arch
        self.journal = journal
        self._sessions = sessions
        self._tasks = Tasks()
        self._deaths = ServerDeaths(journal, suspects)
        futures = Futures(sessions, journal)
        self.futures = futures
        checkpoints = Checkpoints(
            db, blobs, state, self.source, arch, settings.worker.base_identity, settings.allow_other_base, settings.name
        )
        self.checkpoints = checkpoints
        """The catalog of all base models' checkpoints, which saves and loads for this one."""
        self.worker = Worker(settings.worker, state, settings.worker_timeout, on_loss=self._worker_lost)
        self.uploads = Uploads(settings.worker, arch, state, journal, checkpoints)

        self._records = StabilityRecords(sessions, journal)
        self._snapshots = Snapshots(self.worker, state, checkpoints, self._tasks, settings.snapshot_budget_gb * 1e9)
        self.samplers = Samplers(sessions, self._snapshots, checkpoints, self._records, journal, state.journal_id)
        self.sampling = Sampling(
            arch,
            sessions,
            self.samplers,
            self._snapshots,
            self._records,
            futures,
            journal,
            self.worker,
            SequenceLimits(_sequences_per_session(settings), shared=settings.worker.remote_sampler is not None),
            self._tasks,
            self._deaths,
            on_sample=lambda *sample: self.training.watch_sample(*sample),
            weight_budget=min(settings.adapter_memory_bytes / 4, settings.snapshot_budget_gb * 1e9),
        )

        self._passes = Passes(self.worker)
        self._budget = ReplayBudget(settings.replay_seconds)
        drafts = DraftWriter(self.worker, state)
        publisher = Publisher(drafts, self.samplers, self._snapshots, journal)
        new_dispatcher = partial(
            Dispatcher,
            worker=self.worker,
            passes=self._passes,
            checkpointer=Checkpointer(self.worker, drafts, checkpoints, self._tasks),
            publisher=publisher,
            compactor=Compactor(drafts, self._budget, self._deaths),
            deaths=self._deaths,
        )
        new_driver = partial(
            Driver, worker=self.worker, passes=self._passes, tasks=self._tasks, new_dispatcher=new_dispatcher
        )
        self.training = Training(
            settings,
            sessions,
            futures,
            self._records,
            journal,
            state=state,
            worker=self.worker,
            checkpoints=checkpoints,
            runs=runs,
            publisher=publisher,
            budget=self._budget,
            tasks=self._tasks,
            new_driver=new_driver,
            memory=AdapterMemory(arch, settings.adapter_memory_bytes),
        )

    def _worker_lost(self) -> None:
        self.training.rebuild_all()

    def start_worker(self) -> None:
        self._tasks.spawn(self.worker.supervise())

    async def sessions_with_models(self) -> set[str]:
        """According to the journal. A sampler counts as a model."""
        return await self.journal.roots(ORIGIN) | await self.journal.roots(SAMPLER)

    async def recover(self) -> None:
        """Take up the journal's work, once the sessions are back. Each part builds on those before it."""
        await self.futures.recover()
        await self._deaths.recover(self._sessions.live)
        await self._records.recover()
        await self.samplers.recover()
        await self.training.recover()
        await self.sampling.recover()
        await self.uploads.recover()

    @property
    def busy(self) -> bool:
        """Whether the worker is up, and has acknowledged work left to do."""
        return self.worker.ready and (self.training.busy or bool(self.sampling.queued))

    def sweep(self, seconds: float) -> None:
        self.futures.sweep(seconds)
        self.worker.sweep(seconds)
        self.training.sweep(seconds)
        self.journal.flush()

    def release(self, session_id: str) -> bool:
        """Free what an ended session holds. Returns whether all of it has gone."""
        freed = self.training.release(session_id)
        self.sampling.release(session_id)
        self.samplers.release(session_id)
        self._records.release_session(session_id)
        self._deaths.release(session_id)
        return freed

    async def forget(self, session_id: str) -> None:
        """Remove all that is left of a session that has been released: its outcomes, and its part of the journal."""
        self.release(session_id)  # What ended after the first time may have left something.
        self.futures.release(session_id)
        await self.journal.write({}, forget=session_id)

    def stats(self) -> dict[str, float]:
        """Counters, whose names end in `_total`, then queue depths and the worker's gauges."""
        return self._counters() | self._gauges()

    def _counters(self) -> dict[str, float]:
        return {
            "passes_total": self._passes.count,
            "training_tokens_total": self._passes.tokens,
            "sampled_tokens_total": self.sampling.sampled_tokens,
            "worker_restarts_total": self.worker.restarts,
            "recovery_snapshots_total": self._budget.checkpoints,
            "journal_seconds_total": self.journal.seconds,
        }

    def _gauges(self) -> dict[str, float]:
        logs = self.training.logs
        snapshots = self._snapshots.all.values()
        return {
            "worker_silent_seconds": self.worker.silence,
            "models": len(logs),
            "queued_training_requests": sum(len(log.unfinished) for log in logs),
            "queued_training_bytes": sum(log.queued_bytes for log in logs),
            "queued_sample_requests": self.sampling.queued.total(),
            "resident_snapshots": sum(self._snapshots.is_resident(snapshot) for snapshot in snapshots),
            "snapshot_disk_bytes": sum(snapshot.size for snapshot in snapshots),
            "stability_record_bytes": self._records.bytes,
            **self.worker.gauges,
        }

    async def close(self) -> None:
        """Stop all work and the worker. What is unfinished stays in the journal."""
        self.futures.close()
        self.training.stop()
        await self._tasks.close()


def _sequences_per_session(settings: EngineSettings) -> int:
    running_batch = settings.worker.config.sample_max_num_sequences
    if running_batch:
        return 2 * running_batch
    return SEQUENCES_PER_SESSION
