"""Admitting training requests, and the life of models from creation to unloading."""

import asyncio
import uuid
from collections.abc import Mapping
from functools import partial

from tinsmith.engine import requests
from tinsmith.engine.catalog.checkpoints import check_save
from tinsmith.engine.catalog.runs import Activity
from tinsmith.engine.errors import BusyError
from tinsmith.engine.futures import Futures
from tinsmith.engine.outcomes import Failure, Unloaded
from tinsmith.engine.requests import Rejected, Request
from tinsmith.engine.sampling.samplers import SAMPLER, Sampler, sampler_id
from tinsmith.engine.sampling.stability import StabilityRecords
from tinsmith.engine.sessions import Sessions, model_id_of, session_of
from tinsmith.engine.settings import EngineSettings
from tinsmith.engine.training.driver import Driver, Shared
from tinsmith.engine.training.request_log import ORIGIN, REQUEST, Job, Origin, RequestLog
from tinsmith.errors import NotFoundError, UserError
from tinsmith.losses import LOSSES
from tinsmith.protocol.commands import Delete
from tinsmith.store.folder import digest
from tinsmith.store.journal import Damaged, Journal
from tinsmith.store.records import Run, now
from tinsmith.weights.parameters import ModelSpec

MODEL_REQUESTS = 4096
"""How many requests of one model may wait, and how far ahead of the next expected number one may be."""
MODEL_BYTES = 2 << 30
SERVER_BYTES = 8 << 30


class Training:
    def __init__(
        self,
        settings: EngineSettings,
        sessions: Sessions,
        futures: Futures,
        records: StabilityRecords,
        journal: Journal,
        shared: Shared,
    ) -> None:
        self._settings = settings
        self._sessions = sessions
        self._futures = futures
        self._records = records
        self._journal = journal
        self._shared = shared
        self._creating: dict[str, asyncio.Task[None]] = {}
        self._closing: set[str] = set()
        self.models: dict[str, Driver] = {}
        shared.worker.on_loss.append(self._restart_all)

    def _restart_all(self) -> None:
        for driver in self.models.values():
            driver.restart()

    async def recover(self) -> None:
        origins = await self._journal.read(self._sessions.live, ORIGIN)
        for model_id, origin in origins.items():
            if isinstance(origin, Damaged):
                continue
            request_log = await self._new_log(model_id, origin).recover()
            for job in request_log.unfinished:
                self._promise_sampler(job)
            self._add(request_log, await self._shared.runs.activity(model_id))
        state = self._shared.state
        state.discard_all_but(state.models, {driver.request_log.folder.name for driver in self.models.values()})

    def _new_log(self, model_id: str, origin: Origin) -> RequestLog:
        return RequestLog(model_id, origin, self._shared.state, self._journal, self._futures, self._shared.tasks)

    def _add(self, request_log: RequestLog, activity: Activity) -> None:
        owner = self._sessions.live[session_of(request_log.id)].owner
        self.models[request_log.id] = Driver(
            request_log, owner, activity, self._shared, partial(self._close, request_log.id)
        )
        self._shared.budget.models = len(self.models)

    async def create(
        self, owner: str, session_id: str, number: int, spec: ModelSpec, user_metadata: Mapping[str, str] | None = None
    ) -> str:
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
        self._sessions.admit(owner, session_id)
        spec = (await self._shared.checkpoints.loadable(owner, path, optimizer)).spec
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
        session_id = self._sessions.admit(owner, session_id).id
        model_id = model_id_of(session_id, number)
        if model_id not in self.models and model_id not in self._creating and f"{model_id}:0" not in self._futures:
            self._require_supported(spec)
            base_model = self._settings.worker.base_model
            run = Run(
                id=model_id,
                owner=owner,
                session_id=session_id,
                base_model=base_model,
                spec=spec,
                user_metadata=metadata,
            )
            self._creating[model_id] = self._shared.tasks.spawn(self._create(run, first))
        if model_id in self._creating:
            await asyncio.shield(self._creating[model_id])
        return f"{model_id}:0"

    def _require_supported(self, spec: ModelSpec) -> None:
        worker, can = self._settings.worker, self._shared.worker.capabilities
        if spec.rank > (most := worker.config.max_lora_rank):
            raise UserError(f"The rank {spec.rank} is above this server's max_lora_rank of {most}.")
        if can and not spec.is_lora and not can.full_fine_tuning:
            raise UserError(f"The {worker.backend} backend, as set up here, cannot train all weights; give a rank.")
        if can and spec.head == "value" and not can.value_heads:
            raise UserError(f"The {worker.backend} backend, as set up here, cannot train a value head.")

    async def _create(self, run: Run, first: Request) -> None:
        try:
            activity = await self._shared.runs.create(run)
            request_log = self._new_log(run.id, Origin(run.spec, uuid.uuid4().hex))
            job = request_log.job(0, first)
            await self._journal.write({(request_log.id, ORIGIN): request_log.origin, (job.id, REQUEST): first})
            request_log.add(job)
            self._add(request_log, activity)
        finally:
            del self._creating[run.id]

    def _driver(self, owner: str, model_id: str) -> Driver:
        session = self._sessions.touch(owner, model_id)
        if session.status != "active":
            raise NotFoundError(self._sessions.why_ended(session.id, session.status))
        if model_id not in self.models:
            raise NotFoundError(f"The model {model_id} does not exist, or has been unloaded.")
        return self.models[model_id]

    def spec(self, owner: str, model_id: str) -> ModelSpec:
        return self._driver(owner, model_id).request_log.origin.spec

    async def submit(self, owner: str, model_id: str, seq_id: int | None, request: Request | Rejected) -> str:
        """Returns once the request is in the journal, whether or not those before it have arrived."""
        driver = self._driver(owner, model_id)
        request_log = driver.request_log
        seq = request_log.free_seq if seq_id is None else seq_id
        if seq < 1:
            raise UserError("seq_id counts from 1.")
        if not request_log.knows(seq):
            self._require_room(request_log, seq)
            request_log.arriving[seq] = self._shared.tasks.spawn(
                self._admit(owner, request_log, request_log.job(seq, None), request)
            )
            driver.activity.last_request = now()
            self._shared.runs.changed.add(driver.activity)
        if seq in request_log.arriving:
            await asyncio.shield(request_log.arriving[seq])
        return f"{model_id}:{seq}"

    def _require_room(self, request_log: RequestLog, seq: int) -> None:
        """The number that all else waits for is always let in."""
        self._sessions.refuse_while_draining()
        if seq > request_log.next_seq + MODEL_REQUESTS:
            raise UserError(
                f"seq_id {seq} is more than {MODEL_REQUESTS} ahead of the next one, {request_log.next_seq}."
            )
        full = (
            len(request_log.unfinished) >= MODEL_REQUESTS
            or request_log.queued_bytes >= MODEL_BYTES
            or (
                request_log.queued_bytes > 0
                and sum(other.request_log.queued_bytes for other in self.models.values()) >= SERVER_BYTES
            )
        )
        if full and (seq != request_log.next_seq or request_log.runnable):
            if self.busy:  # Room will come, and the SDK holds back a batch's first chunk until the others are in.
                request_log.restart_gap_timer()
            raise BusyError("Too much training work is waiting; send this request again when some has ended.")

    async def _admit(self, owner: str, request_log: RequestLog, job: Job, request: Request | Rejected) -> None:
        try:
            request = await self._checked(owner, request_log.origin.spec, request)
            await self._journal_request(request_log, job, request)
        except Exception as error:
            request_log.add(job)
            await request_log.conclude(job, Failure.of(error))
            if not isinstance(error, UserError):
                raise
        else:
            job.request, job.size = request, requests.size_of(request)
            self._promise_sampler(job)
            request_log.add(job)
        finally:
            del request_log.arriving[job.seq]

    async def _checked(self, owner: str, spec: ModelSpec, request: Request | Rejected) -> Request:
        match request:
            case Rejected(message):
                raise UserError(message)
            case requests.Forward(examples):
                if (head := LOSSES[examples.loss].head) != spec.head:
                    raise UserError(
                        f"The loss {examples.loss} needs a {head} head, and this model has a {spec.head} one."
                    )
                if examples.loss == "stable_reinforce":
                    return await self._records.widen(owner, request)
                return requests.Forward(examples, request.backward, request.layout)
            case requests.SaveCheckpoint():
                check_save(request)
            case requests.MakeSampler() if spec.head != "logits":
                raise UserError("A value model cannot be sampled.")
        return request

    async def _journal_request(self, request_log: RequestLog, job: Job, request: Request) -> None:
        if not isinstance(request, requests.MakeSampler):
            await self._journal.write({(job.id, REQUEST): request})
            return
        name, full = sampler_id(session_of(request_log.id), request.number), not request_log.origin.spec.is_lora
        if name in self._shared.samplers:
            raise UserError(f"The sampler {name} already exists.")
        snapshot = digest(f"{request_log.origin.key}:{job.seq}")
        sampler = Sampler(name, snapshot, full, model_id=request_log.id, seq=job.seq, inflight=request.inflight)
        await self._journal.write({(job.id, REQUEST): request, (name, SAMPLER): sampler})
        self._shared.samplers.add(sampler)

    def _promise_sampler(self, job: Job) -> None:
        """Have samples wait for the weights that a job is going to publish."""
        if not isinstance(job.request, requests.MakeSampler):
            return
        samplers, name = self._shared.samplers, sampler_id(session_of(job.id), job.request.number)
        if name in samplers:
            self._shared.snapshots.promise(samplers.own_snapshot(samplers[name]), job.finished)

    async def unload(self, owner: str, model_id: str) -> str:
        return await self.submit(owner, model_id, None, requests.Unload())

    def _close(self, model_id: str, unload: Job | None = None) -> None:
        driver = self.models.pop(model_id)
        driver.stop()
        self._shared.worker.call(Delete(model_id))
        self._shared.budget.models = max(1, len(self.models))
        self._closing.add(model_id)
        self._shared.tasks.spawn(self._erase(driver.request_log, unload))

    async def _erase(self, request_log: RequestLog, unload: Job | None) -> None:
        await asyncio.gather(*request_log.arriving.values(), return_exceptions=True)
        if unload:
            await request_log.conclude(unload, Unloaded(request_log.id))
        for job in list(request_log.unfinished):
            request_log.fail(
                job, Failure("The model was unloaded, or its session ended, before this ran.", by_user=True)
            )
        await request_log.erase()
        self._closing.remove(request_log.id)

    def release(self, session_id: str) -> bool:
        """Free an ended session's models, each once its checkpoints are saved. Returns whether none is left."""
        for request_log in [
            driver.request_log for name, driver in self.models.items() if session_of(name) == session_id
        ]:
            saving = any(isinstance(job.request, requests.SaveCheckpoint) for job in request_log.unfinished)
            if not saving and not request_log.arriving:
                self._close(request_log.id)
        return all(session_of(name) != session_id for name in (*self.models, *self._creating, *self._closing))

    def sweep(self, seconds: float) -> None:
        if self._sessions.draining:  # A missing number could not come in.
            return
        for driver in self.models.values():
            driver.request_log.sweep(seconds, self._settings.gap_timeout)

    @property
    def busy(self) -> bool:
        return any(driver.request_log.runnable for driver in self.models.values())
