"""The messages by which rank 0 makes the other ranks call their trainer or sampler: one class for each method.

The fields are the arguments of that method in `Trainer` or `Sampler`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tinsmith.protocol.sampling import SampleJob
from tinsmith.protocol.training import Adam, Segment
from tinsmith.weights.parameters import ModelSpec, Part


@dataclass(frozen=True)
class Stream:
    """Stands for tensors that follow the call as messages of their own, up to a `None`."""


@dataclass(frozen=True)
class OwnWeights:
    """Stands for `trainer.weights(model_id)`, which each rank reads from its own trainer, so that no tensor is sent.

    All ranks have to read them together. It can therefore be given to `Sampler.publish`, but not iterated over.
    """

    model_id: str

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, Any]:
        raise TypeError("With several ranks, a trainer's weights can only be given to the sampler's publish.")


@dataclass(frozen=True)
class TrainerCreate:
    model_id: str
    spec: ModelSpec


@dataclass(frozen=True)
class TrainerDelete:
    model_id: str


@dataclass(frozen=True)
class TrainerWrite:
    model_id: str
    part: Part
    tensors: Stream


@dataclass(frozen=True)
class TrainerRead:
    model_id: str
    part: Part


@dataclass(frozen=True)
class TrainerRun:
    segments: Sequence[Segment]
    backward: bool


@dataclass(frozen=True)
class TrainerStep:
    model_id: str
    adam: Adam
    number: int


@dataclass(frozen=True)
class TrainerIdle:
    pass


@dataclass(frozen=True)
class TrainerGauges:
    pass


@dataclass(frozen=True)
class SamplerPublish:
    snapshot: str
    spec: ModelSpec
    tensors: Stream | OwnWeights


@dataclass(frozen=True)
class SamplerDrop:
    snapshot: str


@dataclass(frozen=True)
class SamplerSubmit:
    job_id: int
    job: SampleJob


@dataclass(frozen=True)
class SamplerCancel:
    job_id: int


@dataclass(frozen=True)
class SamplerStep:
    pass


@dataclass(frozen=True)
class SamplerSleep:
    pass


@dataclass(frozen=True)
class SamplerGauges:
    pass


TrainerCall = (
    TrainerCreate | TrainerDelete | TrainerWrite | TrainerRead | TrainerRun | TrainerStep | TrainerIdle | TrainerGauges
)
SamplerCall = SamplerPublish | SamplerDrop | SamplerSubmit | SamplerCancel | SamplerStep | SamplerSleep | SamplerGauges
BackendCall = TrainerCall | SamplerCall


@dataclass(frozen=True)
class Invocation:
    """One call as it is sent, with what a rank needs to notice that it is out of step."""

    call: BackendCall
    refusals: int
    """How many calls rank 0 has refused so far. A rank that counts otherwise no longer holds the same models."""
