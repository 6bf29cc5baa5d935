"""When a recovery snapshot is worth its cost."""

import asyncio
from dataclasses import dataclass

REQUESTS = 1000
SERVER_BYTES = 1 << 30
LEAST_BYTES = 32 << 20
WORTH = 10
"""A model computes for at least this many times as long as its last snapshot took."""


@dataclass
class ReplayCost:
    """What a model has been through since its last recovery snapshot."""

    seconds: float = 0.0
    bytes: int = 0
    requests: int = 0


class ReplayBudget:
    """The models share the time and the memory that their replays may take, and take snapshots one at a time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._snapshot: asyncio.Task[None] | None = None
        self.models = 1
        self.checkpoints = 0

    @property
    def checkpoint_under_way(self) -> bool:
        return self._snapshot is not None and not self._snapshot.done()

    def watch(self, snapshot: asyncio.Task[None]) -> None:
        self._snapshot = snapshot
        self.checkpoints += 1

    def is_spent(self, debt: ReplayCost, snapshot_seconds: float) -> bool:
        return not self.checkpoint_under_way and (
            debt.requests >= REQUESTS
            or debt.bytes > max(SERVER_BYTES / self.models, LEAST_BYTES)
            or debt.seconds > max(self._seconds / self.models, WORTH * snapshot_seconds)
        )
