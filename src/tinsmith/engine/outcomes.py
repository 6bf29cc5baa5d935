"""What futures resolve to."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tinsmith.engine.requests import Layout
from tinsmith.errors import UserError
from tinsmith.protocol.sampling import SampleResult
from tinsmith.store.errors import StoreError
from tinsmith.store.records import Kind


@dataclass(frozen=True)
class Failure:
    """A request failed. `by_user` says that the request was at fault, and not the server."""

    message: str
    by_user: bool

    @classmethod
    def of(cls, error: BaseException) -> Self:
        by_user = isinstance(error, UserError) and not isinstance(error, StoreError)
        return cls(str(error) or repr(error), by_user)


@dataclass(frozen=True)
class Created:
    model_id: str


@dataclass(frozen=True)
class Loaded:
    model_id: str
    path: str


@dataclass(frozen=True)
class Unloaded:
    model_id: str


@dataclass(frozen=True)
class Scored:
    """The result of a `Forward`: the logprobs of its targets, or a value model's values."""

    scores: np.ndarray
    """float32 [T, K]."""
    lengths: np.ndarray
    loss: str
    metrics: dict[str, float]
    layout: Layout
    token_losses: np.ndarray | None = None
    """float32 [T, K]. The first release stored none."""
    entropies: np.ndarray | None = None
    """float32 [T], if they were asked for."""


@dataclass(frozen=True)
class Stepped:
    metrics: dict[str, float]


@dataclass(frozen=True)
class Saved:
    path: str
    kind: Kind
    size: int


@dataclass(frozen=True)
class SamplerMade:
    sampler_id: str


@dataclass(frozen=True)
class Sampled:
    result: SampleResult
    prompt_length: int
    layout: Layout


Outcome = Failure | Created | Loaded | Unloaded | Scored | Stepped | Saved | SamplerMade | Sampled
