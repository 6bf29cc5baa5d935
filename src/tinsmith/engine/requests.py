"""What can be asked of a model in training."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tinsmith.protocol.training import Adam, Examples
from tinsmith.store.records import Kind

Layout = Mapping[str, Any]
"""What the caller needs to shape its reply. It comes back with the result."""


@dataclass(frozen=True)
class Span:
    """The targets of a datum from `position` on are a sampled sequence's tokens from `offset` on."""

    datum: int
    position: int
    length: int
    sequence_id: str
    offset: int


@dataclass(frozen=True)
class Forward:
    """Score datums and, with `backward`, add their loss's gradient to the model's."""

    examples: Examples
    backward: bool
    layout: Layout = field(default_factory=dict)
    spans: tuple[Span, ...] = ()


@dataclass(frozen=True)
class Optimize:
    """Take one optimiser step with the gradients so far."""

    adam: Adam


@dataclass(frozen=True)
class SaveCheckpoint:
    """Store the model under a name."""

    kind: Kind
    name: str
    ttl_seconds: int | None = None
    overwrite: bool = False
    user_metadata: dict[str, str] | None = None
    recipients: tuple[str, ...] = ()
    """The age keys to encrypt external weights to."""


@dataclass(frozen=True)
class MakeSampler:
    """Publish the present weights as a snapshot, behind a new unnamed sampler."""

    number: int
    """The sampler's number within the session."""
    inflight: bool = False


@dataclass(frozen=True)
class Begin:
    """Start from fresh weights."""


@dataclass(frozen=True)
class Load:
    """Replace the weights, and with `optimizer` Adam's state, by those of a checkpoint."""

    path: str
    optimizer: bool


@dataclass(frozen=True)
class Unload:
    """Free the model."""


@dataclass(frozen=True)
class Rejected:
    """An invalid request, which uses up its number and fails."""

    message: str


Request = Forward | Optimize | SaveCheckpoint | MakeSampler | Begin | Load | Unload


def changes_model(request: Request | Rejected | None) -> bool:
    """Whether a recovery must repeat the request."""
    if isinstance(request, Forward):
        return request.backward
    return isinstance(request, Optimize | Begin | Load)


def size_of(request: Request | Rejected | None) -> int:
    """The bytes of its arrays."""
    if not isinstance(request, Forward):
        return 0
    examples = request.examples
    files = [image.content for image in examples.images]
    return sum(array.nbytes for array in (examples.tokens, examples.targets, *examples.inputs.values(), *files))
