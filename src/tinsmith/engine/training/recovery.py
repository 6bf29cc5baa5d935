"""Recovery checkpoints: when one is worth its cost, and writing it so that the journal before it can go."""

import asyncio
import logging
import time
from functools import partial
from pathlib import Path

from tinsmith.engine.errors import WorkerError
from tinsmith.engine.supervisor.isolation import CrashRecord
from tinsmith.engine.supervisor.server_deaths import SUSPECT_DEATHS, ServerDeaths
from tinsmith.engine.supervisor.worker import Call
from tinsmith.engine.training.attempt import Attempt, ReplayCost
from tinsmith.engine.training.job import Job
from tinsmith.engine.training.saving import WITH_OPTIMIZER, DraftWriter
from tinsmith.engine.training.tenant import Tenant
from tinsmith.errors import UserError
from tinsmith.weights.parameters import Part

log = logging.getLogger(__name__)
REQUESTS = 1000
"""After this many that change it, a model writes a recovery checkpoint."""
SERVER_BYTES = 1 << 30
"""The requests that all models together keep in memory for a replay."""
LEAST_BYTES = 32 << 20
"""The smallest share of `SERVER_BYTES` that a model gets."""
WORTH = 10
"""A model computes for at least this many times as long as its last recovery checkpoint took."""


class ReplayBudget:
    """The time and the memory that replays may take, shared evenly among the models.

    It also lets only one recovery checkpoint be written at a time.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._writing: asyncio.Task[None] | None = None
        self.models = 1
        self.checkpoints = 0
        """How many recovery checkpoints have been started."""

    def share_among(self, models: int) -> None:
        self.models = max(1, models)

    @property
    def checkpoint_under_way(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def watch(self, snapshot: asyncio.Task[None]) -> None:
        """Take note of the task that writes a recovery checkpoint."""
        self._writing = snapshot
        self.checkpoints += 1

    def is_spent(self, debt: ReplayCost, snapshot_seconds: float, stretch: int = 1) -> bool:
        """Whether a model should write a recovery checkpoint, given its replay's cost and the time of its last one.

        `stretch` multiplies every limit.
        """
        if self.checkpoint_under_way:
            return False
        most_bytes = stretch * max(SERVER_BYTES / self.models, LEAST_BYTES)
        most_seconds = stretch * max(self._seconds / self.models, WORTH * snapshot_seconds)
        return debt.requests >= stretch * REQUESTS or debt.bytes > most_bytes or debt.seconds > most_seconds


class Compactor:
    """Shortens a model's log: it saves all of the model's state, and then drops the requests that led to it."""

    def __init__(self, drafts: DraftWriter, budget: ReplayBudget, deaths: ServerDeaths) -> None:
        self._drafts = drafts
        self._deaths = deaths
        self._budget = budget

    def is_due(self, attempt: Attempt) -> bool:
        """Each time that writing one has brought down the worker or the server, the next waits twice as long."""
        tenant = attempt.tenant
        if tenant.log.broken or not attempt.replay_cost.requests:
            return False
        server_setbacks = max(0, self._deaths.count(_name_of(tenant)) - SUSPECT_DEATHS)
        stretch = 2 ** (tenant.checkpoint_setbacks + server_setbacks)
        return self._budget.is_spent(attempt.replay_cost, tenant.checkpoint_seconds, stretch)

    async def compact(self, attempt: Attempt) -> None:
        """Start a recovery checkpoint of all requests so far. It is finished in the background."""
        tenant = attempt.tenant
        await self._drafts.wait_until_ready(attempt)
        if tenant.checkpoint_crashes.is_poison:
            log.warning("The recovery checkpoint of %s crashed the worker, and is put off.", tenant.id)
            tenant.checkpoint_crashes = CrashRecord()
            tenant.checkpoint_setbacks += 1
            return
        if attempt.next_seq <= tenant.log.trimmed:  # The journal may already start at a later request.
            return
        ended = asyncio.Event()
        if any(job.recovered for job in tenant.log.jobs):  # It may be what the last server died of.
            await self._deaths.watch_until(_name_of(tenant), ended, attempt.tasks)
        covered = [job for job in tenant.log.jobs if job.seq < attempt.next_seq]
        if self._budget.checkpoint_under_way or not covered:
            ended.set()
            return
        parts = WITH_OPTIMIZER
        if attempt.has_gradients:
            parts = (*parts, "gradients")
        attempt.replay_cost = ReplayCost()
        trim = partial(self._trim, tenant, covered, parts)
        writing = self._drafts.write(attempt, None, parts, tenant.checkpoint_crashes, trim)
        writing.add_done_callback(lambda _: ended.set())
        self._budget.watch(writing)

    async def _trim(self, tenant: Tenant, covered: list[Job], parts: tuple[Part, ...], call: Call, draft: Path) -> None:
        try:
            await call.value()
            tenant.checkpoint_crashes = CrashRecord()
            tenant.checkpoint_setbacks = 0
            tenant.checkpoint_seconds = time.perf_counter() - call.sent
            await tenant.log.trim(covered, draft, parts)
        except (UserError, WorkerError) as error:
            log.warning("The recovery checkpoint of %s failed, so its journal keeps growing. %s", tenant.id, error)


def _name_of(tenant: Tenant) -> str:
    """What the server's deaths during a model's recovery checkpoints are counted under."""
    return f"{tenant.id}:recovery"
