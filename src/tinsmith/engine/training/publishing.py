"""The request that turns a model's present weights into an unnamed sampler."""

import asyncio
import logging
from functools import partial
from pathlib import Path

from tinsmith.engine.errors import WorkerError
from tinsmith.engine.futures import OUTCOME
from tinsmith.engine.outcomes import SamplerMade
from tinsmith.engine.requests import MakeSampler
from tinsmith.engine.sampling.samplers import SAMPLER, Sampler, Samplers, sampler_id
from tinsmith.engine.sampling.snapshots import Snapshot, Snapshots
from tinsmith.engine.sessions import session_of
from tinsmith.engine.supervisor.worker import Call
from tinsmith.engine.training.attempt import Attempt
from tinsmith.engine.training.job import Job
from tinsmith.engine.training.request_log import REQUEST, RequestLog
from tinsmith.engine.training.saving import WEIGHTS, DraftWriter
from tinsmith.errors import UserError
from tinsmith.store.folder import digest
from tinsmith.store.journal import Journal

log = logging.getLogger(__name__)


class Publisher:
    """Carries out `MakeSampler` requests, and is all that training knows of sampling.

    The sampler exists from the request's admission. Its samples wait until its snapshot has been published.
    """

    def __init__(self, drafts: DraftWriter, samplers: Samplers, snapshots: Snapshots, journal: Journal) -> None:
        self._drafts = drafts
        self._samplers = samplers
        self._snapshots = snapshots
        self._journal = journal

    async def admit(self, request_log: RequestLog, job: Job, request: MakeSampler) -> None:
        """Write the request and its sampler to the journal, both or neither."""
        name = _sampler_name(job, request)
        if name in self._samplers:
            raise UserError(f"The sampler {name} already exists.")
        sampler = Sampler(
            id=name,
            snapshot=digest(f"{request_log.origin.key}:{job.seq}"),
            full=not request_log.origin.spec.is_lora,
            model_id=request_log.id,
            seq=job.seq,
            inflight=request.inflight,
            unpublished=request.inflight,
        )
        await self._journal.write({(job.id, REQUEST): request, (name, SAMPLER): sampler})
        self._samplers.add(sampler)

    def promise(self, job: Job) -> None:
        """If a job is going to publish weights, have samples wait for them."""
        if not isinstance(job.request, MakeSampler):
            return
        name = _sampler_name(job, job.request)
        if name in self._samplers:
            self._snapshots.promise(self._samplers.own_snapshot(self._samplers[name]), job.finished)

    async def publish(self, attempt: Attempt, job: Job, request: MakeSampler) -> None:
        """The client is told once the weights are in the sampler's memory. The job lasts until they are on disk."""
        name = _sampler_name(job, request)
        await self._drafts.wait_until_ready(attempt)
        if name not in self._samplers:
            raise UserError(f"The sampler {name} no longer exists.")
        sampler = self._samplers[name]
        snapshot = self._samplers.own_snapshot(sampler)
        try:
            await self._snapshots.publish(snapshot, job.crash_record)
        except (UserError, WorkerError) as error:
            # In a replay the client may have the sampler already, and in-flight ones may be following it.
            if attempt.log.was_answered(job) or (sampler.inflight and not sampler.unpublished):
                snapshot.loss = f"could not be published again after a restart ({str(error).rstrip('.')})"
                log.warning("A sampler's weights from %s %s.", attempt.log.id, snapshot.loss)
                raise
            self._samplers.remove(name)
            raise
        if sampler.unpublished:
            await self._announce_durably(attempt.log, job, sampler)
        else:
            self._announce(attempt.log, job, sampler)
        self._drafts.write(attempt, job, WEIGHTS, job.crash_record, partial(self._keep, attempt.log, job, snapshot))

    def _announce(self, request_log: RequestLog, job: Job, sampler: Sampler) -> None:
        if sampler.id in self._samplers:
            self._samplers.published(sampler)
        request_log.resolve(job, SamplerMade(sampler.id))

    async def _announce_durably(self, request_log: RequestLog, job: Job, sampler: Sampler) -> None:
        """Other samplers move to an in-flight one's weights, so a restart must know whether they have."""
        sampler.unpublished = False
        entries = {(sampler.id, SAMPLER): sampler, (job.id, OUTCOME): SamplerMade(sampler.id)}
        stored = asyncio.gather(self._journal.write(entries, insist=True), return_exceptions=True)
        stored.add_done_callback(lambda _: self._announce(request_log, job, sampler))
        await asyncio.shield(stored)

    async def _keep(self, request_log: RequestLog, job: Job, snapshot: Snapshot, call: Call, draft: Path) -> None:
        try:
            await call.value()
            await self._snapshots.keep(snapshot, draft)
        except (UserError, WorkerError) as error:
            log.warning("A sampler's weights from %s are in memory only. %s", request_log.id, error)
        request_log.finish(job)


def _sampler_name(job: Job, request: MakeSampler) -> str:
    return sampler_id(session_of(job.id), request.number)
