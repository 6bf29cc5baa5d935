"""The messages between the engine and its worker.

The engine starts `python -m tinsmith.worker FD` with one end of a socket pair and sends `WorkerSettings`.
The worker answers `Ready`, or `Failed` and exits. Then each `Call` gets exactly one `Done` or `Failed`. Commands take
effect in the order sent; only `Save` and `Sample` answer out of that order. The worker exits when the socket closes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from tinsmith.protocol.sampling import SampleJob, SampleProgress
from tinsmith.protocol.training import Adam, Segment
from tinsmith.weights.parameters import ModelSpec, Part


@dataclass(frozen=True)
class Create:
    """Make a model, or replace the one with this id. A failure leaves the old one as it was."""

    model_id: str
    spec: ModelSpec
    checkpoint: Path | None = None
    parts: tuple[Part, ...] = ()
    """What to take from the checkpoint. Other parts start at zero; the step count comes with the moments."""


@dataclass(frozen=True)
class Delete:
    """Free a model. An unknown id is no error."""

    model_id: str


@dataclass(frozen=True)
class Run:
    """One pass. The answer is each segment's scores, as float32 in the `score_shape` of its examples."""

    segments: list[Segment]
    backward: bool


@dataclass(frozen=True)
class Step:
    """Update and clear the gradients. The answer is their norm; if that is not finite, nothing was updated."""

    model_id: str
    adam: Adam


@dataclass(frozen=True)
class Save:
    """Write the model as it is now into a new local folder, in the background. Answered once that is on disk."""

    model_id: str
    folder: Path
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class Publish:
    """Give the sampler the model's weights as they are now, in memory."""

    snapshot: str
    model_id: str


@dataclass(frozen=True)
class LoadSnapshot:
    """Give the sampler a checkpoint's weights."""

    snapshot: str
    checkpoint: Path


@dataclass(frozen=True)
class DropSnapshot:
    """Forget a snapshot. Jobs already sent still finish on it."""

    snapshot: str


@dataclass(frozen=True)
class Sample:
    """Generate replies to a prompt. The answer is a `SampleResult`; a streamed job gets `Progress` before it."""

    job: SampleJob


@dataclass(frozen=True)
class Cancel:
    """End a `Sample` call, which then fails, unless it has been answered."""

    call_id: int


Command = Create | Delete | Run | Step | Save | Publish | LoadSnapshot | DropSnapshot | Sample | Cancel


@dataclass(frozen=True)
class Call:
    """A command as it is sent, under the id that its replies will carry."""

    call_id: int
    command: Command


@dataclass(frozen=True)
class Done:
    """The answer to a call that succeeded."""

    call_id: int
    value: Any = None


@dataclass(frozen=True)
class Failed:
    """The answer to a call that failed and changed nothing.

    After an error that may have changed something, the worker exits instead.
    """

    call_id: int
    """0 for a failure to start."""
    message: str
    by_user: bool
    """Whether the request or the settings were at fault, and not the server."""


@dataclass(frozen=True)
class Progress:
    """The new tokens of a streamed `Sample` call, which is not answered yet."""

    call_id: int
    progress: SampleProgress


@dataclass(frozen=True)
class GraphLimits:
    """The largest pass of adapters, without images, that replays a CUDA graph. By default none does."""

    tokens: int = 0
    datums: int = 0
    models: int = 0


@dataclass(frozen=True)
class Capabilities:
    """What a worker can do, as its backend found at start."""

    device: str
    """In words, such as "1 x NVIDIA H100, bfloat16"."""
    tokens_per_pass: int
    """What the engine should pack into one `Run`. A longer datum goes by itself."""
    max_sample_tokens: int
    """The longest prompt plus reply that the sampler can hold."""
    full_fine_tuning: bool
    value_heads: bool
    shares_prefixes: bool = False
    """Whether a prefix that a model's datums have in common counts only once against `tokens_per_pass`."""
    graph_limits: GraphLimits = GraphLimits()
    tokens_per_group: int = 0
    """Datums that share a prefix may have a pass of up to this size, even if that is above `tokens_per_pass`."""


@dataclass(frozen=True)
class Ready:
    """The worker's first message, once every rank has built its backend."""

    capabilities: Capabilities


@dataclass(frozen=True)
class Alive:
    """The worker's heartbeat.

    The loop that computes sends it about once a second, so silence means a hang or one long command.
    """

    gauges: dict[str, float] = field(default_factory=dict)
    """Such as `device_memory_bytes` and `kv_cache_used_fraction`."""


@dataclass(frozen=True)
class OutOfMemory:
    """The worker's last message, if a rank ran out of memory in a `Run` of this size."""

    tokens: int
    datums: int

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> Self:
        tokens = sum(int(segment.examples.lengths.sum()) for segment in segments)
        datums = sum(len(segment.examples.lengths) for segment in segments)
        return cls(tokens, datums)


@dataclass(frozen=True)
class RankLost:
    """The worker's last message, if a rank that joined over the network has gone. Its machine may be at fault."""


Reply = Ready | Done | Failed | Progress | Alive | OutOfMemory | RankLost
