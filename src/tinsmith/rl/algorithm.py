"""What `run.py` needs of an algorithm: a `Job` before any model has loaded, and an `Algorithm` from then on."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import tinker

from tinsmith.rl.checkpoints import State
from tinsmith.rl.config.shared import RunConfig
from tinsmith.rl.servers import Connection

Metrics = dict[str, float]
Outcome = tuple[Metrics, list[dict[str, Any]]]
"""The metrics of a step or a validation, and some of its replies for people to read."""


@dataclass(frozen=True)
class Plan:
    """What a job has found out from its config and its data."""

    summary: str
    """Printed at the start."""
    metrics: Metrics
    """Logged with step 0."""
    identity: dict[str, Any]
    """The job's own settings that must not change when the run is resumed."""
    steps_per_epoch: float


class Algorithm(Protocol):
    """Takes steps on a server. A step depends only on its number and on what `save` keeps, so that a run can resume."""

    @property
    def config(self) -> RunConfig: ...

    @property
    def models(self) -> dict[str, tinker.TrainingClient]:
        """Those that a checkpoint saves, each under the name of its config section. The run's result is "actor"."""

    def step(self, step: int) -> Outcome:
        """Take one step, counted from 1, and wait until the server has finished it."""

    def validate(self) -> Outcome:
        """Try the latest weights on the validation data. Without any, the outcome is empty."""

    def save(self, state: State) -> State:
        """`state`, with what the next step needs beside the weights and optimisers."""


class Job(Protocol):
    """A run whose config and data have been checked. It is built from its config, `Revisions` and the console."""

    plan: Plan

    def open_other_servers(self, stack: ExitStack) -> None:
        """Start or reach those beside the run's own, which starts after them and may take the remaining memory."""

    def start(self, server: Connection, state: State, steps: int) -> Algorithm:
        """Open the models, new or as `state` names them, for a run that ends after step `steps`."""


@contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    """Add the seconds that the block takes to the metric `time/<phase>`."""
    started = time.monotonic()
    yield
    metrics[f"time/{phase}"] = metrics.get(f"time/{phase}", 0.0) + time.monotonic() - started
