"""What every backend provides.

With several ranks, each makes the same calls with the same arguments in the same order, and runs each iterator to its
end. Only rank 0's results count. A call that raises `UserError` has changed nothing.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tinsmith.protocol.commands import Capabilities
from tinsmith.protocol.training import Adam, Segment
from tinsmith.samplers.base import Sampler
from tinsmith.weights.parameters import ModelSpec, Part


class Trainer(Protocol):
    """Tensors go in and out whole, one at a time, in float32, under the names of `trainable_shapes`."""

    def create(self, model_id: str, spec: ModelSpec) -> None:
        """Make a model under an unused id. What the base model has is copied from it, and all else is zero.

        On a classifier, only value models are asked for.
        """

    def delete(self, model_id: str) -> None: ...

    def write(self, model_id: str, part: Part, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        """Overwrite some or all tensors of one part."""

    def read(self, model_id: str, part: Part) -> Iterator[tuple[str, np.ndarray]]:
        """Copies, which later training leaves alone. Ranks other than 0 may yield nothing."""

    def weights(self, model_id: str) -> Iterator[tuple[str, Any]]:
        """The weights for a sampler, on every rank, as the backend's own arrays. Each is valid until the next."""

    def run(self, segments: Sequence[Segment], backward: bool) -> list[np.ndarray]:
        """Score each segment, and with `backward` add the gradient of its summed loss to its model.

        Scores are float32 in the `score_shape` of the examples, and at their temperature. The backend splits the pass
        as its layout and memory require. No model's numbers may reach another's, not even a NaN.
        """

    def step(self, model_id: str, adam: Adam, number: int) -> float:
        """Take Adam's step `number` (from 1), clear the gradients and return their norm before clipping.

        If the norm is not finite, weights and moments stay as they were. A zero second moment with `eps` 0 gives
        no update, where torch gives NaN.
        """

    def idle(self) -> None:
        """No training work is waiting: offload, if so configured."""

    def gauges(self) -> dict[str, float]: ...


@dataclass(frozen=True)
class Ranks:
    """This process's place among those of one worker."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    """Its index on its own machine, which picks the GPU."""
    rendezvous: str = ""
    """A free HOST:PORT on rank 0's machine, for `torch.distributed` or `jax.distributed`."""


@dataclass(frozen=True)
class Backend:
    """What `tinsmith.backends.<name>.build(settings, folder, ranks)` returns; `folder` holds the base model."""

    trainer: Trainer
    sampler: Sampler
    capabilities: Capabilities
