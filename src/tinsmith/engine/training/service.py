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
from tinsmith.engine.training.request_log import ORIGIN, REQUEST, Job, Lane, Origin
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
            lane = await self._new_lane(model_id, origin).recover()
            for job in lane.unfinished:
                self._promise_sampler(job)
            self._add(lane, await self._shared.runs.activity(model_id))
        state = self._shared.state
        state.discard_all_but(state.models, {driver.lane.folder.name for driver in self.models.values()})

    def _new_lane(self, model_id: str, origin: Origin) -> Lane:
        return Lane(model_id, origin, self._shared.state, self._journal, self._futures, self._shared.tasks)

    def _add(self, lane: Lane, activity: Activity) -> None:
        owner = self._sessions.live[session_of(lane.id)].owner
        self.models[lane.id] = Driver(lane, owner, activity, self._shared, partial(self._close, lane.id))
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
            lane = self._new_lane(run.id, Origin(run.spec, uuid.uuid4().hex))
            job = lane.job(0, first)
            await self._journal.write({(lane.id, ORIGIN): lane.origin, (job.id, REQUEST): first})
            lane.add(job)
            self._add(lane, activity)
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
        return self._driver(owner, model_id).lane.origin.spec

    async def submit(self, owner: str, model_id: str, seq_id: int | None, request: Request | Rejected) -> str:
        """Returns once the request is in the journal, whether or not those before it have arrived."""
        driver = self._driver(owner, model_id)
        lane = driver.lane
        seq = lane.free_seq if seq_id is None else seq_id
        if seq < 1:
            raise UserError("seq_id counts from 1.")
        if not lane.knows(seq):
            self._require_room(lane, seq)
            lane.arriving[seq] = self._shared.tasks.spawn(self._admit(owner, lane, lane.job(seq, None), request))
            driver.activity.last_request = now()
            self._shared.runs.changed.add(driver.activity)
        if seq in lane.arriving:
            await asyncio.shield(lane.arriving[seq])
        return f"{model_id}:{seq}"

    def _require_room(self, lane: Lane, seq: int) -> None:
        """The number that all else waits for is always let in."""
        self._sessions.refuse_while_draining()
        if seq > lane.next_seq + MODEL_REQUESTS:
            raise UserError(f"seq_id {seq} is more than {MODEL_REQUESTS} ahead of the next one, {lane.next_seq}.")
        full = (
            len(lane.unfinished) >= MODEL_REQUESTS
            or lane.queued_bytes >= MODEL_BYTES
            or (
                lane.queued_bytes > 0 and sum(other.lane.queued_bytes for other in self.models.values()) >= SERVER_BYTES
            )
        )
        if full and (seq != lane.next_seq or lane.runnable):
            if self.busy:  # Room will come, and the SDK holds back a batch's first chunk until the others are in.
                lane.restart_gap_timer()
            raise BusyError("Too much training work is waiting; send this request again when some has ended.")

    async def _admit(self, owner: str, lane: Lane, job: Job, request: Request | Rejected) -> None:
        try:
            request = await self._checked(owner, lane.origin.spec, request)
            await self._journal_request(lane, job, request)
        except Exception as error:
            lane.add(job)
            await lane.conclude(job, Failure.of(error))
            if not isinstance(error, UserError):
                raise
        else:
            job.request, job.size = request, requests.size_of(request)
            self._promise_sampler(job)
            lane.add(job)
        finally:
            del lane.arriving[job.seq]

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

    async def _journal_request(self, lane: Lane, job: Job, request: Request) -> None:
        if not isinstance(request, requests.MakeSampler):
            await self._journal.write({(job.id, REQUEST): request})
            return
        name, full = sampler_id(session_of(lane.id), request.number), not lane.origin.spec.is_lora
        if name in self._shared.samplers:
            raise UserError(f"The sampler {name} already exists.")
        snapshot = digest(f"{lane.origin.key}:{job.seq}")
        sampler = Sampler(name, snapshot, full, model_id=lane.id, seq=job.seq, inflight=request.inflight)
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
        self._shared.tasks.spawn(self._erase(driver.lane, unload))

    async def _erase(self, lane: Lane, unload: Job | None) -> None:
        await asyncio.gather(*lane.arriving.values(), return_exceptions=True)
        if unload:
            await lane.conclude(unload, Unloaded(lane.id))
        for job in list(lane.unfinished):
            lane.fail(job, Failure("The model was unloaded, or its session ended, before this ran.", by_user=True))
        await lane.erase()
        self._closing.remove(lane.id)

    def release(self, session_id: str) -> bool:
        """Free an ended session's models, each once its checkpoints are saved. Returns whether none is left."""
        for lane in [driver.lane for name, driver in self.models.items() if session_of(name) == session_id]:
            saving = any(isinstance(job.request, requests.SaveCheckpoint) for job in lane.unfinished)
            if not saving and not lane.arriving:
                self._close(lane.id)
        return all(session_of(name) != session_id for name in (*self.models, *self._creating, *self._closing))

    def sweep(self, seconds: float) -> None:
        if self._sessions.draining:  # A missing number could not come in.
            return
        for driver in self.models.values():
            driver.lane.sweep(seconds, self._settings.gap_timeout)

    @property
    def busy(self) -> bool:
        return any(driver.lane.runnable for driver in self.models.values())
