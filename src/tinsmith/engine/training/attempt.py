"""One life of a model in the worker."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tinsmith.engine.tasks import Tasks
from tinsmith.engine.training.job import Job
from tinsmith.engine.training.passes import Passes
from tinsmith.engine.training.tenant import Tenant

Action = Callable[[], Awaitable[None]]


@dataclass
class ReplayCost:
    """What a replay would have to repeat: all that a model has been through since its last recovery checkpoint."""

    seconds: float = 0.0
    bytes: int = 0
    requests: int = 0


class Attempt:
    """The tasks and the progress of one attempt to take a model from its origin through its log.

    Passes and steps are sent without waiting for answers, and their outcomes are given out in order. So when a pass
    fails or the worker dies, no client has seen anything that came after it. The attempt is then aborted and thrown
    away whole, and the next one starts from the origin.
    """

    def __init__(self, tenant: Tenant, passes: Passes, on_error: Callable[[Job | None, Exception], None]) -> None:
        self.tenant = tenant
        self.log = tenant.log
        self._passes = passes
        self._on_error = on_error
        self.tasks = Tasks()
        self.aborted = asyncio.Event()
        self.next_seq = self.log.origin.seq + 1
        """The first request that has not been started."""
        self.has_gradients = "gradients" in self.log.origin.parts
        self.replay_cost = ReplayCost()
        self.saves: set[asyncio.Task[None]] = set()
        """The tasks that deal with the worker's saves of this model."""
        self._last_in_order: asyncio.Task[None] | None = None

    def abort(self) -> None:
        """Stop at once, so that no further command is sent and no further outcome given out.

        One of the attempt's own tasks may call this, and must then return without waiting for anything.
        """
        self.aborted.set()
        self.tasks.cancel_others()
        self._passes.withdraw(self.tenant.id)

    async def guard(self, job: Job | None, action: Action) -> None:
        """Run an action, and report its error. `job` is `None` for loading or writing a recovery checkpoint."""
        try:
            await action()
        except Exception as error:
            self._on_error(job, error)

    def spawn(self, job: Job | None, action: Action) -> asyncio.Task[None]:
        """As `guard`, in the background."""
        return self.tasks.spawn(self.guard(job, action))

    def spawn_in_order(self, job: Job, action: Action) -> None:
        """As `spawn`, but the action begins only when the one that was given here before it has ended."""
        previous = self._last_in_order

        async def after_previous() -> None:
            if previous:
                await asyncio.wait([previous])  # A plain `await` would have a cancel recurse down the whole chain.
            await action()

        self._last_in_order = self.spawn(job, after_previous)

    async def wait_until_computed(self) -> None:
        """Wait until every pass and step that has been sent is known to have worked."""
        if self._last_in_order:
            await self._last_in_order
