"""Sample requests, from their admission to their outcome, across restarts of the worker and of the server."""

import asyncio
import contextlib
import math
import sys
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass, replace
from functools import partial

from tinsmith.engine.errors import BusyError
from tinsmith.engine.futures import Futures
from tinsmith.engine.outcomes import Failure, Outcome, Sampled
from tinsmith.engine.requests import Layout, Rejected
from tinsmith.engine.sampling.feeds import Client, Feeds
from tinsmith.engine.sampling.limits import SequenceLimits, WeightLimits
from tinsmith.engine.sampling.samplers import Sampler, Samplers
from tinsmith.engine.sampling.snapshots import KEEP_THEM, Snapshot, Snapshots
from tinsmith.engine.sampling.stability import TOP_K, StabilityRecords
from tinsmith.engine.sessions import Sessions, session_of
from tinsmith.engine.supervisor.isolation import CrashRecord
from tinsmith.engine.supervisor.server_deaths import ServerDeaths
from tinsmith.engine.supervisor.worker import Worker, WorkerLostError
from tinsmith.engine.tasks import Tasks
from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.commands import Sample
from tinsmith.protocol.sampling import SampleJob, SampleProgress, SampleResult, TokenScores
from tinsmith.store.errors import StoreError
from tinsmith.store.journal import Damaged, Journal

SAMPLE = "sample"
"""The kind of their journal entries, which stay until the outcome has been delivered."""
TENANT_REQUESTS = 20_000
SERVER_REQUESTS = 100_000
SERVER_BYTES = 2 << 30
CLONE_NUMBERS = 10**9
"""Each unpickled or joined copy of a sampler numbers its requests from its own multiple of this."""


@dataclass(frozen=True)
class SampleRequest:
    """A sample request as it is journalled. With `record`, the sampler's top k is kept for training."""

    job: SampleJob | Rejected
    record: bool
    layout: Layout


@dataclass(frozen=True)
class SampleIds:
    """What a client is told when its sample request is acknowledged."""

    request_id: str
    sequence_ids: list[str]


class Sampling:
    """The way in for sample requests. Each runs as a task, which waits for its weights and then for the worker.

    A request stays in the journal until its outcome is delivered. If the worker dies, the task sends it again.
    """

    def __init__(
        self,
        arch: ModelDescription,
        sessions: Sessions,
        samplers: Samplers,
        snapshots: Snapshots,
        records: StabilityRecords,
        futures: Futures,
        journal: Journal,
        worker: Worker,
        windows: SequenceLimits,
        tasks: Tasks,
        deaths: ServerDeaths | None = None,
        on_sample: Callable[[Sampler, SampleJob, asyncio.Task[SampleResult]], None] = lambda *_: None,
        weight_budget: float = math.inf,
    ) -> None:
        self._arch = arch
        self._sessions = sessions
        self._samplers = samplers
        self._snapshots = snapshots
        self._records = records
        self._futures = futures
        self._journal = journal
        self._worker = worker
        self._limits = windows
        self._weight_limits = WeightLimits(snapshots, weight_budget)
        self._tasks = tasks
        self._on_sample = on_sample
        self._deaths = deaths or ServerDeaths(journal)
        self._running: dict[str, asyncio.Task[SampleResult]] = {}
        self._feeds = Feeds(futures)
        self._queued_bytes = 0
        self.queued: Counter[str] = Counter()
        """Requests by tenant: a session, or the owner of those without one."""
        self.sampled_tokens = 0

    @property
    def max_tokens(self) -> int:
        """The longest prompt plus reply."""
        capabilities = self._worker.capabilities
        sampler_limit = capabilities.max_sample_tokens if capabilities else sys.maxsize
        return min(self._arch.context_length, sampler_limit)

    async def recover(self) -> None:
        stored = await self._journal.read(self._sessions.live, SAMPLE)
        for request_id, request in stored.items():
            sampler_id = _client_of(request_id).sampler_id
            damage = self._samplers.damage_to(sampler_id)
            if isinstance(request, Damaged):
                request = _rejected(request.message)
            elif damage:
                request = _rejected(damage)
            elif isinstance(request.job, SampleJob) and sampler_id in self._samplers:
                weights = self._samplers.weights(self._samplers[sampler_id])  # In-flight ones may have moved on.
                request = replace(request, job=replace(request.job, snapshot=weights))
            self._begin(request_id, request, recovered_as=request_id)

    async def submit(
        self,
        owner: str,
        sampler_id: str,
        seq_id: int,
        job: SampleJob | Rejected,
        *,
        record: bool = False,
        layout: Layout | None = None,
    ) -> SampleIds:
        """Returns once the request is in the journal. One that is sent twice runs once."""
        session = self._sessions.admit(owner, sampler_id)
        request_id = f"{sampler_id}:{seq_id}"
        changes = {}
        if request_id not in self._futures:
            sampler = self._samplers.get(owner, sampler_id)
            self._require_room(session.id)
            if isinstance(job, SampleJob):
                job = replace(job, snapshot=self._samplers.weights(sampler))
            request = SampleRequest(job, record, layout or {})
            changes[request_id, SAMPLE] = request
            self._begin(request_id, request)
            if isinstance(job, SampleJob):
                self._on_sample(sampler, job, self._running[request_id])
        with contextlib.suppress(StoreError):  # Sampling goes on without a disk: the SDK resubmits what a restart lost.
            await self._journal.write(changes)
        count = job.num_samples if isinstance(job, SampleJob) else 1
        return SampleIds(request_id, [f"{request_id}:{index}" for index in range(count)])

    def _require_room(self, tenant: str) -> None:
        server_is_full = self.queued.total() >= SERVER_REQUESTS or self._queued_bytes >= SERVER_BYTES
        most = 1 if server_is_full else TENANT_REQUESTS
        if self.queued[tenant] >= most:
            raise BusyError("Too many sample requests are waiting; send this one again when some have ended.")

    def _begin(self, request_id: str, request: SampleRequest, recovered_as: str | None = None) -> None:
        self._futures.open(request_id, lambda: self._claimed(request_id))
        job = request.job
        if isinstance(job, Rejected):
            self._end(request_id, Failure(job.message, by_user=True))
            return
        record_as = request_id if request.record else None
        task = self._launch(session_of(request_id), job, record_as, recovered_as=recovered_as)
        task.add_done_callback(partial(self._answered, request_id, len(job.prompt), request.layout))
        self._running[request_id] = task

    def _launch(
        self,
        tenant: str,
        job: SampleJob,
        record_as: str | None = None,
        on_progress: Callable[[SampleProgress], None] | None = None,
        recovered_as: str | None = None,
    ) -> asyncio.Task[SampleResult]:
        """Start a job, which counts as queued and keeps its snapshot from now until it ends."""
        snapshot = self._snapshots.all.get(job.snapshot or "")
        size = job.prompt.nbytes + sum(map(len, job.stop_strings))
        size += sum(image.content.nbytes for image in job.images)
        if job.scoring and job.scoring.targets is not None:
            size += job.scoring.targets.nbytes
        if job.steering and job.steering.grammar:
            size += len(job.steering.grammar.lark)
        self.queued[tenant] += 1
        self._queued_bytes += size
        if snapshot:
            self._snapshots.acquire(snapshot)

        def leave_queue(_: object) -> None:
            self.queued[tenant] -= 1
            if not self.queued[tenant]:
                del self.queued[tenant]
            self._queued_bytes -= size
            if snapshot:
                self._snapshots.release(snapshot)

        if record_as:
            task = self._tasks.spawn(self._sample_and_record(tenant, job, snapshot, record_as, recovered_as))
        else:
            task = self._tasks.spawn(self._sample(tenant, job, snapshot, on_progress, recovered_as))
        task.add_done_callback(leave_queue)
        return task

    async def _sample_and_record(
        self, tenant: str, job: SampleJob, snapshot: Snapshot | None, request_id: str, recovered_as: str | None
    ) -> SampleResult:
        # After a restart the record is the result, for a rerun might not round exactly as the first run did.
        result = (await self._records.find({request_id})).get(request_id)
        if result is None:
            wide = replace(job, top_k_logprobs=max(job.top_k_logprobs, min(TOP_K, self._arch.vocab_size)))
            result = await self._sample(tenant, wide, snapshot, None, recovered_as)
            await self._records.keep(request_id, result)
        k = job.top_k_logprobs
        completions = [replace(one, top_k=_narrowed(one.top_k, k)) for one in result.completions]
        return replace(result, completions=completions)

    async def _sample(
        self,
        tenant: str,
        job: SampleJob,
        snapshot: Snapshot | None,
        on_progress: Callable[[SampleProgress], None] | None,
        recovered_as: str | None,
    ) -> SampleResult:
        if job.snapshot and not snapshot:
            raise UserError(f"This sampler's weights were evicted; {KEEP_THEM}.")
        crash_record = CrashRecord()
        job = replace(job, session=tenant)
        async with (
            self._weight_limits.enter(tenant, snapshot),
            self._limits.enter((tenant, job.snapshot), job.num_samples),
            self._watch(recovered_as, snapshot),
        ):
            while True:
                if snapshot:
                    await self._snapshots.make_resident(snapshot)
                call = self._worker.call(Sample(job), crash_record, on_progress=on_progress)
                try:
                    result: SampleResult = await call.value()
                except WorkerLostError:
                    if call.progressed:  # A stream cannot be taken back.
                        raise
                except asyncio.CancelledError:
                    self._worker.cancel(call)
                    raise
                else:
                    self.sampled_tokens += sum(len(completion.tokens) for completion in result.completions)
                    return result

    @contextlib.asynccontextmanager
    async def _watch(self, request_id: str | None, snapshot: Snapshot | None) -> AsyncIterator[None]:
        """A request that the server's start found in the journal may be what the last server died of."""
        if request_id is None:
            yield
            return
        self._deaths.raise_if_fatal(request_id)
        await self._worker.wait_until_started()
        if snapshot and self._deaths.is_suspect(request_id):  # The request that makes it may need a turn first.
            await self._snapshots.wait_until_settled(snapshot)
        async with self._deaths.watch(request_id):
            yield

    def _answered(self, request_id: str, prompt_length: int, layout: Layout, task: asyncio.Task[SampleResult]) -> None:
        if task.cancelled():
            return
        error = task.exception()
        if error:
            self._end(request_id, Failure.of(error))
        else:
            self._end(request_id, Sampled(task.result(), prompt_length, layout))

    def _end(self, request_id: str, outcome: Outcome) -> None:
        self._running.pop(request_id, None)
        if self._futures.is_pending(request_id):
            self._futures.resolve(request_id, outcome)
            self._feeds.add(_client_of(request_id), request_id, succeeded=isinstance(outcome, Sampled))

    def _claimed(self, request_id: str) -> None:
        self._journal.write_later({(request_id, SAMPLE): None})
        self._feeds.remove(_client_of(request_id), request_id)

    async def completions(
        self,
        owner: str,
        sampler_id: str,
        clone: int,
        cursor: int,
        timeout: float,  # noqa: ASYNC109
    ) -> tuple[list[tuple[str, bool]], int]:
        """The requests that ended after the cursor, with their success, and the next cursor."""
        self._sessions.touch(owner, sampler_id)
        return await self._feeds.poll(Client(sampler_id, clone), cursor, timeout)

    def cancel(self, owner: str, request_id: str) -> None:
        self._sessions.touch(owner, request_id)
        self._stop(request_id, "The sample was cancelled.")

    def _stop(self, request_id: str, reason: str) -> None:
        task = self._running.get(request_id)
        if task:
            self._end(request_id, Failure(reason, by_user=True))
            self._journal.write_later({(request_id, SAMPLE): _rejected(reason)})
            task.cancel()

    def release(self, session_id: str) -> None:
        for request_id in [name for name in self._running if session_of(name) == session_id]:
            self._stop(request_id, "The sample's session has ended.")

    async def generate(
        self, owner: str, path: str | None, job: SampleJob
    ) -> AsyncGenerator[SampleProgress | SampleResult, None]:
        """Sample without a session, and without the journal. The result comes last; closing early cancels the job."""
        self._sessions.refuse_while_draining()
        named = await self._samplers.named_snapshot(owner, path) if path else None
        self._require_room(owner)
        news: asyncio.Queue[SampleProgress | None] = asyncio.Queue()
        snapshot_id = self._snapshots.add(named).id if named else None
        job = replace(job, snapshot=snapshot_id)
        task = self._launch(owner, job, on_progress=news.put_nowait)
        task.add_done_callback(lambda _: news.put_nowait(None))
        try:
            while progress := await news.get():
                yield progress
            yield task.result()
        finally:
            task.cancel()


def _client_of(request_id: str) -> Client:
    sampler_id, _, number = request_id.rpartition(":")
    return Client(sampler_id, int(number) // CLONE_NUMBERS)


def _rejected(message: str) -> SampleRequest:
    return SampleRequest(Rejected(message), record=False, layout={})


def _narrowed(top_k: TokenScores | None, k: int) -> TokenScores | None:
    if top_k is None or k == 0:
        return None
    return TokenScores(top_k.ids[:, :k].copy(), top_k.logprobs[:, :k].copy())
