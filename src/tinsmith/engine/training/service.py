"""Admitting training requests, and the life of models from creation to unloading."""

import asyncio
import uuid
from collections.abc import Callable, Mapping
from functools import partial

from tinsmith.engine import requests
from tinsmith.engine.catalog.checkpoints import Checkpoints, check_save
from tinsmith.engine.catalog.runs import Activity, Runs
from tinsmith.engine.errors import BusyError
from tinsmith.engine.futures import Futures
from tinsmith.engine.outcomes import Failure, Unloaded
from tinsmith.engine.requests import Rejected, Request
from tinsmith.engine.sampling.samplers import Sampler
from tinsmith.engine.sampling.stability import StabilityRecords
from tinsmith.engine.sessions import LiveSession, Sessions, model_id_of, session_of
from tinsmith.engine.settings import EngineSettings
from tinsmith.engine.supervisor.worker import Worker
from tinsmith.engine.tasks import Tasks
from tinsmith.engine.training.dispatcher import OnUnload
from tinsmith.engine.training.driver import Driver
from tinsmith.engine.training.job import Job, RequestState
from tinsmith.engine.training.memory import AdapterMemory
from tinsmith.engine.training.publishing import Publisher
from tinsmith.engine.training.recorder import Recorder, recover_recorders
from tinsmith.engine.training.recovery import ReplayBudget
from tinsmith.engine.training.request_log import ORIGIN, REQUEST, Origin, RequestLog
from tinsmith.engine.training.tenant import Tenant
from tinsmith.errors import NotFoundError, UserError
from tinsmith.losses import LOSSES
from tinsmith.protocol.commands import Delete
from tinsmith.protocol.sampling import SampleJob, SampleResult
from tinsmith.store.errors import StoreError
from tinsmith.store.folder import StateFolder
from tinsmith.store.journal import Damaged, Journal
from tinsmith.store.records import Run
from tinsmith.weights.parameters import ModelSpec

MODEL_REQUESTS = 4096
"""How many requests of one model may wait, and how far ahead of the next expected number one may be."""
MODEL_BYTES = 2 << 30
SERVER_BYTES = 8 << 30


class Training:
    """The way in for training requests. It creates and frees models, and checks and journals what is asked of them.

    A request is acknowledged once it is in the journal. From its model's log, the `Driver` sees that it runs.
    """

    def __init__(
        self,
        settings: EngineSettings,
        sessions: Sessions,
        futures: Futures,
        records: StabilityRecords,
        journal: Journal,
        *,
        state: StateFolder,
        worker: Worker,
        checkpoints: Checkpoints,
        runs: Runs,
        publisher: Publisher,
        budget: ReplayBudget,
        tasks: Tasks,
        new_driver: Callable[[Tenant, OnUnload], Driver],
        memory: AdapterMemory,
    ) -> None:
        self._settings = settings
        self._memory = memory
        self._sessions = sessions
        self._futures = futures
        self._records = records
        self._journal = journal
        self._state = state
        self._worker = worker
        self._checkpoints = checkpoints
        self._runs = runs
        self._publisher = publisher
        self._budget = budget
        self._tasks = tasks
        self._new_driver = new_driver
        self._creating: dict[str, asyncio.Task[None]] = {}
        self._new_specs: dict[str, ModelSpec] = {}
        """Of the models that are being created."""
        self._closing: set[str] = set()
        self._unreadable: dict[str, str] = {}
        """The models whose logs cannot be read, with the cause."""
        self._unloads: dict[str, str] = {}
        """By model, the request that has unloaded it."""
        self._passes_fit = True
        """Whether the journal took the last pass. If not, the next one waits for it, as each undoing is a replay."""
        self.models: dict[str, Driver] = {}

    async def recover(self) -> None:
        """Take up the models that the journal holds, and remove the folders of all others."""
        origins = await self._journal.read(self._sessions.live, ORIGIN)
        recovered = []
        recorders = await recover_recorders(self._runs, self._journal, self._sessions.live, origins)
        for model_id, origin in origins.items():
            recorder = recorders[model_id]
            try:
                log = await self._read_log(model_id, origin)
            except StoreError as error:
                await self._give_up(model_id, recorder.activity, f"The model could not be recovered. {error}")
                continue
            for job in log.unfinished:
                self._publisher.promise(job)
            recovered.append((log, recorder))
        # No model runs before all have promised their snapshots, or it could have one of those dropped as unused.
        for log, recorder in recovered:
            self._start_driver(log, recorder)
        if not self._unreadable:  # Any folder could be such a model's.
            self._state.discard_all_but(self._state.models, {log.folder.name for log in self.logs})
        for request_id, outcome in self._futures.outcomes().items():
            if isinstance(outcome, Unloaded):
                self._unloads[outcome.model_id] = request_id

    async def _read_log(self, model_id: str, origin: Origin | Damaged) -> RequestLog:
        if isinstance(origin, Damaged):
            raise StoreError(origin.message)
        return await self._new_log(model_id, origin).recover()

    async def _give_up(self, model_id: str, activity: Activity, cause: str) -> None:
        """Fail all that is asked of a model, and leave its entries and its files as they are."""
        self._unreadable[model_id] = cause
        activity.corrupted = True
        activity.failure = cause
        self._runs.mark_changed(activity)
        for request_id in await self._journal.sizes([model_id], REQUEST):
            self._futures.open(request_id)
            self._futures.resolve(request_id, Failure(cause, by_user=False))

    def __contains__(self, model_id: str) -> bool:
        """Also while the model is being created, and if it could not be recovered."""
        return model_id in self.models or model_id in self._creating or model_id in self._unreadable

    @property
    def logs(self) -> list[RequestLog]:
        return [driver.log for driver in self.models.values()]

    @property
    def busy(self) -> bool:
        return any(log.runnable for log in self.logs)

    def _new_log(self, model_id: str, origin: Origin) -> RequestLog:
        return RequestLog(model_id, origin, self._state, self._journal, self._futures, self._tasks)

    def _start_driver(self, log: RequestLog, recorder: Recorder) -> None:
        owner = self._sessions.live[session_of(log.id)].owner
        tenant = Tenant(log, owner, recorder, self._runs)
        self.models[log.id] = self._new_driver(tenant, partial(self._close, log.id))
        self._budget.share_among(len(self.models))

    async def create(
        self, owner: str, session_id: str, number: int, spec: ModelSpec, user_metadata: Mapping[str, str] | None = None
    ) -> str:
        """Start a model from fresh weights. Returns the id of the request that creates it."""
        return await self._create_once(owner, session_id, number, spec, requests.Begin(), user_metadata)

    async def resume(
        self,
        owner: str,
        session_id: str,
        number: int,
        path: str,
        optimizer: bool,
        user_metadata: Mapping[str, str] | None = None,
        head: str | None = None,
    ) -> str:
        """As `create`, from a checkpoint."""
        self._sessions.admit(owner, session_id)
        spec = (await self._checkpoints.loadable(owner, path, optimizer)).spec
        if head not in (None, spec.head):
            raise UserError(f"{path} has a {spec.head} head, and cannot start a model with a {head} head.")
        return await self._create_once(owner, session_id, number, spec, requests.Load(path, optimizer), user_metadata)

    async def _create_once(
        self,
        owner: str,
        session_id: str,
        number: int,
        spec: ModelSpec,
        first: Request,
        metadata: Mapping[str, str] | None,
    ) -> str:
        session = self._sessions.admit(owner, session_id)
        model_id = model_id_of(session.id, number)
        self._require_readable(model_id)
        request_id = f"{model_id}:0"
        is_repeat = model_id in self.models or model_id in self._creating or request_id in self._futures
        if not is_repeat:
            self._require_supported(spec)
            self._memory.require_room(spec, [*self._new_specs.values(), *(log.origin.spec for log in self.logs)])
            run = Run(
                id=model_id,
                owner=owner,
                session_id=session.id,
                base_model=self._settings.served_name,
                base_identity=self._settings.worker.base_identity,
                spec=spec,
                user_metadata=metadata,
            )
            self._new_specs[model_id] = spec
            self._creating[model_id] = self._tasks.spawn(self._create(session, run, first))
        if model_id in self._creating:
            await asyncio.shield(self._creating[model_id])
        return request_id

    def _require_supported(self, spec: ModelSpec) -> None:
        backend = self._settings.worker.backend
        max_rank = self._settings.worker.config.max_lora_rank
        if spec.rank > max_rank:
            raise UserError(f"The rank {spec.rank} is above this server's max_lora_rank of {max_rank}.")
        capabilities = self._worker.capabilities
        if capabilities is None:  # The first worker is still starting, and will refuse what it cannot do.
            return
        if not spec.is_lora and not capabilities.full_fine_tuning:
            raise UserError(f"The {backend} backend, as set up here, cannot train all weights; give a rank.")
        if spec.head == "value" and not capabilities.value_heads:
            raise UserError(f"The {backend} backend, as set up here, cannot train a value head.")

    async def _create(self, session: LiveSession, run: Run, first: Request) -> None:
        try:
            await self._sessions.attach(session, self._state.journal_id)
            activity = await self._runs.create(run)
            log = self._new_log(run.id, Origin(run.spec, uuid.uuid4().hex))
            job = log.job(0, first)
            await self._journal.write({(log.id, ORIGIN): log.origin, (job.id, REQUEST): first})
            log.add(job)
            self._start_driver(log, Recorder(activity, self._runs, self._journal))
        finally:
            del self._creating[run.id]
            del self._new_specs[run.id]

    def _require_readable(self, model_id: str) -> None:
        if model_id in self._unreadable:
            raise StoreError(self._unreadable[model_id])

    def _tenant(self, owner: str, model_id: str) -> Tenant:
        self._sessions.touch_active(owner, model_id)
        self._require_readable(model_id)
        if model_id not in self.models:
            elsewhere = self._sessions.missing_work(model_id)
            raise NotFoundError(f"The model {model_id} does not exist, or has been unloaded.{elsewhere}")
        return self.models[model_id].tenant

    def spec(self, owner: str, model_id: str) -> ModelSpec:
        return self._tenant(owner, model_id).log.origin.spec

    async def submit(self, owner: str, model_id: str, seq_id: int | None, request: Request | Rejected) -> str:
        """Returns the request's id once it is in the journal, whether or not those before it have arrived."""
        tenant = self._tenant(owner, model_id)
        log = tenant.log
        seq = log.free_seq if seq_id is None else seq_id
        if seq < 1:
            raise UserError("seq_id counts from 1.")
        if not log.knows(seq):
            self._require_room(log, seq)
            log.arriving[seq] = self._tasks.spawn(self._admit(tenant, seq, request))
            tenant.record_request()
        if seq in log.arriving:
            await asyncio.shield(log.arriving[seq])
        return f"{model_id}:{seq}"

    def _require_room(self, log: RequestLog, seq: int) -> None:
        self._sessions.refuse_while_draining()
        if seq > log.next_seq + MODEL_REQUESTS:
            raise UserError(f"seq_id {seq} is more than {MODEL_REQUESTS} ahead of the next one, {log.next_seq}.")
        if not self._is_full(log):
            return
        if seq == log.next_seq and not log.runnable:  # The number that all else waits for is always let in.
            return
        if self.busy:  # Room will come, and the SDK holds back a batch's first chunk until the others are in.
            log.restart_gap_timer()
        raise BusyError("Too much training work is waiting; send this request again when some has ended.")

    def _is_full(self, log: RequestLog) -> bool:
        if len(log.unfinished) >= MODEL_REQUESTS or log.queued_bytes >= MODEL_BYTES:
            return True
        return log.queued_bytes > 0 and sum(other.queued_bytes for other in self.logs) >= SERVER_BYTES

    async def _admit(self, tenant: Tenant, seq: int, request: Request | Rejected) -> None:
        """Put a request in the log. One that is invalid, or that the journal cannot take, uses up its number."""
        log = tenant.log
        job = log.job(seq, request)
        writing = None
        try:
            checked = await self._check(tenant.owner, log.origin.spec, request)
            if isinstance(checked, requests.MakeSampler):
                await self._publisher.admit(log, job, checked)
            elif isinstance(checked, requests.Forward) and self._passes_fit:
                writing = self._journal.write({(job.id, REQUEST): checked})
            else:
                await self._journal.write({(job.id, REQUEST): checked})
                self._passes_fit |= isinstance(checked, requests.Forward)
        except Exception as error:
            job.size = 0
            log.add(job)
            await _refuse(tenant, job, error)
        else:
            job.request = checked
            job.size = requests.size_of(checked)
            self._publisher.promise(job)
            log.add(job)
            if writing:
                await self._await_writing(tenant, job, writing)
        finally:
            del log.arriving[seq]

    async def _await_writing(self, tenant: Tenant, job: Job, writing: asyncio.Future[None]) -> None:
        """A pass may start meanwhile, since its datums take long to write. If that fails, a rebuild undoes the pass."""
        job.written = asyncio.Event()
        try:
            await writing
        except Exception as error:
            self._passes_fit = False
            if job.state is RequestState.RUNNING and tenant.id in self.models:
                self.models[tenant.id].rebuild()
            await _refuse(tenant, job, error)
        else:
            job.written.set()

    async def _check(self, owner: str, spec: ModelSpec, request: Request | Rejected) -> Request:
        """The request in the form that is journalled and run. Raises `UserError` if this model cannot take it."""
        match request:
            case Rejected(message):
                raise UserError(message)
            case requests.Forward(examples):
                loss = LOSSES[examples.loss]
                if loss.head != spec.head:
                    raise UserError(
                        f"The loss {examples.loss} needs a {loss.head} head, and this model has a {spec.head} one."
                    )
                if loss.needs_sampler_top_k:
                    return await self._records.widen(owner, request)
                return requests.Forward(examples, request.backward, request.layout)
            case requests.SaveCheckpoint():
                check_save(request)
            case requests.MakeSampler() if spec.head != "logits":
                raise UserError("A value model cannot be sampled.")
        return request

    def watch_sample(self, sampler: Sampler, job: SampleJob, task: asyncio.Task[SampleResult]) -> None:
        """Count a sample toward the figures of a model, if the model's own session draws it from its weights."""
        model_id = sampler.model_id
        if sampler.path:
            model_id = sampler.path.removeprefix("tinker://").partition("/")[0]
        if model_id not in self.models or session_of(model_id) != session_of(sampler.id):
            return
        only_scores = job.scoring is not None and job.max_tokens <= 1  # The SDK's `compute_logprobs` asks so.
        self.models[model_id].tenant.recorder.watch_sample(task, has_replies=not only_scores)

    async def unload(self, owner: str, model_id: str) -> str:
        """It has no number to know a repeat by, so a second one gets the future of the first."""
        self._sessions.touch_active(owner, model_id)
        if model_id in self._unloads and self._unloads[model_id] in self._futures:
            return self._unloads[model_id]
        for job in self._tenant(owner, model_id).log.unfinished:
            if isinstance(job.request, requests.Unload):
                return job.id
        return await self.submit(owner, model_id, None, requests.Unload())

    def _close(self, model_id: str, unload: Job | None = None) -> None:
        """Free a model, because of its `Unload` request or else because its session has ended."""
        driver = self.models.pop(model_id)
        driver.stop()
        driver.tenant.recorder.close()
        self._worker.call(Delete(model_id))
        self._budget.share_among(len(self.models))
        self._closing.add(model_id)
        if unload:
            self._unloads[model_id] = unload.id
        self._tasks.spawn(self._erase(driver.log, unload))

    async def _erase(self, log: RequestLog, unload: Job | None) -> None:
        await asyncio.gather(*log.arriving.values(), return_exceptions=True)
        if unload:
            unload.move_to(RequestState.COMMITTING)
            await log.conclude(unload, Unloaded(log.id))
        for job in list(log.unfinished):
            log.fail(job, Failure("The model was unloaded, or its session ended, before this ran.", by_user=True))
        await log.erase()
        self._closing.remove(log.id)

    def release(self, session_id: str) -> bool:
        """Free an ended session's models, each once its checkpoints are saved. Returns whether none is left."""
        for log in self.logs:
            if session_of(log.id) != session_id or log.arriving:
                continue
            if not any(job.is_pending_save for job in log.unfinished):
                self._close(log.id)
        for by_model in (self._unreadable, self._unloads):
            for model_id in [name for name in by_model if session_of(name) == session_id]:
                del by_model[model_id]
        held = (*self.models, *self._creating, *self._closing)
        return all(session_of(model_id) != session_id for model_id in held)

    def rebuild_all(self) -> None:
        """The worker has died, and every model with it."""
        for driver in self.models.values():
            driver.rebuild()

    def sweep(self, seconds: float) -> None:
        if self._sessions.draining:  # A missing number could not come in.
            return
        for log in self.logs:
            log.sweep(seconds, self._settings.gap_timeout)
            log.forget_done()

    def stop(self) -> None:
        """Stop all drivers. The models stay in the journal for the next start."""
        for driver in self.models.values():
            driver.stop()
        self.models.clear()


async def _refuse(tenant: Tenant, job: Job, error: Exception) -> None:
    """Fail a request that could not be admitted. An error that is not for the user is then raised again."""
    failure = Failure.of(error)
    tenant.record_failure(failure)
    tenant.log.fail(job, failure)
    await job.finished.wait()
    if not isinstance(error, UserError):
        raise error
