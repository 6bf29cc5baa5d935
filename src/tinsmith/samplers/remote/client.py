"""What a remote sampler needs from one kind of inference server. Each kind's `dialect` module provides it."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from tinsmith.protocol.sampling import Completion, PromptScores, PromptScoring, SampleJob


class UnavailableError(Exception):
    """The server is gone, or no longer holds what it was given. Worth another try."""


class HungError(UnavailableError):
    """The server takes connections but does not answer. One that the worker started is then restarted."""


@dataclass(frozen=True)
class ServerInfo:
    """What a server says of itself."""

    max_tokens: int
    """The longest prompt plus reply."""
    extended: bool
    """The server runs Tinsmith's extension."""
    adapters: set[str]
    """The names of the adapters that it has loaded."""


@dataclass(frozen=True)
class ReplyChunk:
    """The next tokens of one sample. After the last comes a chunk with only `cached_tokens`."""

    index: int = 0
    completion: Completion | None = None
    cached_tokens: int | None = None


@dataclass(frozen=True)
class Advice:
    """What the user should change when a server turns out to be set up wrongly, in that server's own flags."""

    cannot_load_adapters: str
    """Completes "It needs ..., and to see FOLDER"."""
    reports_logits: str
    ignores_output_adapter: str
    cuts_replies_short: str


class JobLimits(Protocol):
    """Which jobs one server can run with the meaning that Tinsmith gives their options."""

    def require(self, job: SampleJob, full_weights: bool) -> None:
        """Raise a `UserError` that names the first option of the job that the server would get wrong."""


class InferenceClient(Protocol):
    """Talks to one server. Only this knows its routes and fields.

    A call raises `UnavailableError` if another try may succeed, and `UserError` if the server refuses it. `model` is
    always the name of a loaded adapter.
    """

    name: str
    """The kind of server, for messages."""
    advice: Advice

    async def close(self) -> None: ...

    async def models(self) -> ServerInfo:
        """Also the health check: raises `HungError` if no answer comes."""

    async def prepare(self, info: ServerInfo) -> int | None:
        """Undo an earlier client's changes to the weights. Returns the highest LoRA rank that it takes, if known."""

    def limits(self, info: ServerInfo, tempered: bool, uncut: bool) -> JobLimits:
        """`tempered`: its logprobs were found to come after temperature. `uncut`: before top-k and top-p."""

    async def load_adapter(self, name: str, folder: Path) -> None:
        """Load an adapter in PEFT's format."""

    async def unload_adapter(self, name: str) -> None: ...

    async def load_weights(self, folder: Path | None) -> None:
        """Replace all the weights, and empty the prefix cache. `None` brings back the base model."""

    def generate(self, model: str, job: SampleJob, interval: int) -> AsyncGenerator[ReplyChunk, None]:
        """Chunks of about `interval` tokens, with no stop reason. Closing the generator ends the request.

        Stop strings are left to the caller.
        """

    async def score(self, model: str, prompt: np.ndarray, wanted: PromptScoring) -> PromptScores:
        """All but the alternatives, for a prompt of at least two tokens."""
