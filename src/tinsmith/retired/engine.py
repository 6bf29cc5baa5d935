"""The engine's former plumbing. Its parts are now given what they need, and no task cancels its own group."""

import asyncio
from dataclasses import dataclass

from tinsmith.engine.catalog.checkpoints import Checkpoints
from tinsmith.engine.catalog.runs import Runs
from tinsmith.engine.sampling.samplers import Samplers
from tinsmith.engine.sampling.snapshots import Snapshots
from tinsmith.engine.supervisor.worker import Worker
from tinsmith.engine.tasks import Tasks
from tinsmith.engine.training.passes import Passes
from tinsmith.engine.training.recovery import ReplayBudget
from tinsmith.store.folder import StateFolder


@dataclass(frozen=True)
class Shared:
    """What the drivers of all models work with."""

    state: StateFolder
    worker: Worker
    passes: Passes
    checkpoints: Checkpoints
    snapshots: Snapshots
    samplers: Samplers
    runs: Runs
    budget: ReplayBudget
    tasks: Tasks


def is_cancelled() -> bool:
    """A task that cancels its own group goes on until it next waits, unless it asks."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
