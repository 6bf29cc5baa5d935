"""What every sampler provides. With several ranks, the rules of `tinsmith.backends.base` apply."""

from collections.abc import Iterable
from typing import Any, Protocol

from tinsmith.errors import UserError
from tinsmith.protocol.sampling import SampleJob, SampleProgress, SampleResult
from tinsmith.weights.parameters import ModelSpec

Event = tuple[int, SampleProgress | SampleResult | UserError]
"""A job's id, and news of it. A result or an error is the last."""
CLASSIFIER = "The base model is a classifier, which cannot be sampled from."


class Sampler(Protocol):
    """Draws replies from the base model and from published snapshots. The worker calls `step` while it is `busy`."""

    def publish(self, snapshot: str, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> None:
        """Copy whole float32 tensors (NumPy's or the backend's) into a snapshot that never changes."""

    def drop(self, snapshot: str) -> None:
        """Forget a snapshot, once the jobs that use it have ended."""

    def submit(self, job_id: int, job: SampleJob) -> None:
        """Queue a job, or raise `UserError`."""

    def cancel(self, job_id: int) -> None:
        """End a job without a further event. An unknown id is no error."""

    @property
    def busy(self) -> bool:
        """Whether a job has not ended yet."""

    def step(self) -> list[Event]:
        """Do a short piece of work, such as one token for every running sequence. Wakes a sleeping sampler."""

    def sleep(self) -> None:
        """Give up the KV cache's memory. Running jobs go on after the next `step`, with the same results."""

    def gauges(self) -> dict[str, float]:
        """Figures for the server's metrics, by name."""


class NoSampler:
    """A `Sampler` that refuses all work: for a classifier, or until a remote one takes its place."""

    busy = False

    def publish(self, snapshot: str, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> None:
        raise UserError(CLASSIFIER)

    def submit(self, job_id: int, job: SampleJob) -> None:
        raise UserError(CLASSIFIER)

    def drop(self, snapshot: str) -> None:
        pass

    def cancel(self, job_id: int) -> None:
        pass

    def step(self) -> list[Event]:
        return []

    def sleep(self) -> None:
        pass

    def gauges(self) -> dict[str, float]:
        return {}
