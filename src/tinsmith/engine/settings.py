"""How the engine is set up."""

from dataclasses import dataclass
from pathlib import Path

import psutil

from tinsmith.protocol.settings import WorkerSettings


@dataclass(frozen=True)
class EngineSettings:
    """The engine's share of the flags of `tinsmith serve`. Times are in seconds."""

    worker: WorkerSettings
    state_dir: Path
    database_url: str | None = None
    checkpoints_base: str | None = None
    session_timeout: float = 600
    """The silence after which a session expires."""
    worker_timeout: float = 600
    """The silence after which a worker counts as hung."""
    gap_timeout: float = 60
    """How long requests wait for an earlier one that has not arrived."""
    replay_seconds: float = 60
    """How much training, over all models, a recovery should have to repeat."""
    snapshot_budget_gb: float = 20
    """The disk space for the weights of samplers."""
    revision: str | None = None
    """The branch, tag or commit of a base model on the hub."""
    allow_other_base: bool = False
    """Whether checkpoints and sessions may go on over other base weights than they were trained on."""
    adapter_memory_gb: float | None = None
    """The host memory for adapters in training. Those being sampled get a quarter as much. `None` is half of all."""

    @property
    def adapter_memory_bytes(self) -> float:
        if self.adapter_memory_gb is None:
            return psutil.virtual_memory().total / 2
        return self.adapter_memory_gb * 1e9
