"""Sampling work after validation, and what comes of it."""

from dataclasses import dataclass, fields
from typing import Literal

import numpy as np

from tinsmith.protocol.images import Image


@dataclass(frozen=True)
class PromptScoring:
    """What to report about a prompt of P tokens. Position i is scored from the tokens before it."""

    first: int = 1
    """The first position to score, at least 1. Every result has a row for each of the P - first positions."""
    top_k: int = 0
    targets: np.ndarray | None = None
    """int32 [P - first, K]: further tokens to score. A cell of -1 yields 0."""
    alternatives: int = 0
    """Independent draws for each position, at the job's temperature."""


@dataclass(frozen=True)
class Grammar:
    """The replies that a job may give."""

    lark: str
    """In llguidance's dialect of Lark."""
    end_tokens: tuple[int, ...]
    """These are allowed exactly where a reply is complete. All are among the job's stop tokens."""
    vocab_size: int
    option: str
    """What in the request asked for it, to name in a refusal."""


@dataclass(frozen=True)
class Steering:
    """What changes a job's logits before each draw, in this order. Reported logprobs are not changed by it."""

    logit_bias: tuple[tuple[int, float], ...] = ()
    """Tokens, each at most once, and what is added to their logits."""
    repetition_penalty: float = 1.0
    """For tokens in the prompt or the reply: divides a positive logit, and multiplies a negative one."""
    frequency_penalty: float = 0.0
    """Subtracted for each time that a token stands in the reply."""
    presence_penalty: float = 0.0
    """Subtracted once if it stands there at all."""
    grammar: Grammar | None = None
    min_p: float = 0.0
    """Drops the tokens whose probability, after temperature, is under this share of the likeliest one's."""

    @property
    def options(self) -> list[str]:
        """What in the request asked for it, to name in a refusal."""
        asked = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return [self.grammar.option if name == "grammar" and self.grammar else name for name in asked]


@dataclass(frozen=True)
class SampleJob:
    """One checked sampling request, as a sampler gets it: `num_samples` replies to one prompt."""

    snapshot: str | None
    """The id of published weights, or `None` for the base model."""
    prompt: np.ndarray
    """int32 [P], at least one token."""
    max_tokens: int
    """At least 1, and within the context together with the prompt."""
    seed: int
    """From 0 to 2**63 - 1. Draws depend only on it, the sample's index and the position."""
    num_samples: int = 1
    temperature: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    stop_tokens: tuple[int, ...] = ()
    """Complete: the sampler adds no end tokens of its own. A stop stays in the output."""
    stop_strings: tuple[str, ...] = ()
    top_k_logprobs: int = 0
    """How many of the likeliest tokens to report at each position of a reply."""
    scoring: PromptScoring | None = None
    stream: bool = False
    """Report tokens as they come, besides the result."""
    session: str = ""
    """Who asks. Sessions get equal shares of the sampler. It is filled in on the way to the worker, and not stored."""
    steering: Steering | None = None
    images: tuple[Image, ...] = ()
    """Those in the prompt, in order. Its last token belongs to none."""


@dataclass(frozen=True)
class TokenScores:
    """Token ids (int32) and their logprobs (float32), both [positions, k]. A top-k has the likeliest first."""

    ids: np.ndarray
    logprobs: np.ndarray


@dataclass(frozen=True)
class Completion:
    """The tokens of one reply, or of a piece of a streamed one, with their logprobs.

    Logprobs are those after temperature and before steering, top-k and top-p. At temperature 0 they are the raw
    model's.
    """

    tokens: np.ndarray
    logprobs: np.ndarray
    stop_reason: Literal["stop", "length"] | None
    """`None` only in a piece of a stream that goes on."""
    top_k: TokenScores | None = None
    routes: np.ndarray | None = None
    """int16: for each token of the prompt and reply but the last, the experts of each mixture, side by side.

    Only a built-in torch sampler gives them, and they never leave the worker.
    """


@dataclass(frozen=True)
class PromptScores:
    """The answer to a `PromptScoring`. All are the raw model's logprobs, but for those of `alternatives`."""

    logprobs: np.ndarray
    top_k: TokenScores | None = None
    targets: np.ndarray | None = None
    alternatives: TokenScores | None = None


@dataclass(frozen=True)
class SampleResult:
    """The answer to a `SampleJob`: a completion for each sample, and the prompt's scores if they were asked for."""

    completions: list[Completion]
    prompt: PromptScores | None = None
    cached_tokens: int = 0
    """How many of the prompt's tokens came from the prefix cache."""


@dataclass(frozen=True)
class SampleProgress:
    """The tokens that one sample of a streamed job has gained since its last report."""

    index: int
    piece: Completion
