"""How the engine is set up."""

import itertools
import os
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from tinsmith.errors import UserError
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.store.folder import model_identity


@dataclass(frozen=True)
class BaseSettings:
    """What differs from one base model of a server to the next. `EngineSettings` explains the fields."""

    worker: WorkerSettings
    name: str | None = None
    revision: str | None = None
    memory_share: float = 1


@dataclass(frozen=True)
class EngineSettings:
    """The engine's share of the flags of `tinsmith serve`. Times are in seconds.

    The fields that `BaseSettings` has too are those of the first base model.
    """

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
    name: str | None = None
    """What clients call the base model, if not by its source."""
    memory_share: float = 1
    """Base models on one device divide the memory that their weights leave in proportion to this."""
    further_bases: tuple[BaseSettings, ...] = ()

    @property
    def served_name(self) -> str:
        return self.name or self.worker.base_model

    @property
    def filed_under(self) -> str:
        """What the state folder knows the base model's work by. A given name stays the same if its source moves."""
        return self.name or model_identity(self.worker.base_model)

    def for_each_base(self) -> list["EngineSettings"]:
        """Settings with one base model each. They divide the budgets for disk space and host memory evenly."""
        if not self.further_bases:
            return [self]
        count = 1 + len(self.further_bases)
        first = replace(
            self,
            further_bases=(),
            snapshot_budget_gb=self.snapshot_budget_gb / count,
            adapter_memory_gb=self.adapter_memory_bytes / 1e9 / count,
        )
        each = [first, *(replace(first, **vars(base)) for base in self.further_bases)]
        _require_distinct(each)
        return each

    @property
    def adapter_memory_bytes(self) -> float:
        if self.adapter_memory_gb is None:
            return psutil.virtual_memory().total / 2
        return self.adapter_memory_gb * 1e9


def _require_distinct(bases: list[EngineSettings]) -> None:
    for earlier, later in itertools.combinations(bases, 2):
        same_name = os.path.normpath(earlier.served_name) == os.path.normpath(later.served_name)
        if same_name or earlier.filed_under == later.filed_under:
            raise UserError(
                f"The base model {later.served_name} is given twice; leave one out, or rename it with NAME=SOURCE."
            )
