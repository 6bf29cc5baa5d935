"""What the sampler knows of a job while it runs, and how the result is put together."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from tinsmith.protocol.randomness import mix
from tinsmith.protocol.sampling import Completion, PromptScores, SampleJob, SampleResult, TokenScores
from tinsmith.samplers.builtin.runner import Scoring
from tinsmith.samplers.builtin.stops import StopStrings, Vocabulary

StopReason = Literal["stop", "length"]


@dataclass(eq=False)
class Snapshot:
    handle: int
    base: int
    """The handle of the weights that it runs on."""
    jobs: int = 0
    dropped: bool = False


class Job:
    def __init__(self, job_id: int, request: SampleJob, snapshot: Snapshot, vocabulary: Vocabulary) -> None:
        self.id, self.request, self.snapshot = job_id, request, snapshot
        self.stop_tokens = frozenset(request.stop_tokens)
        self.cached_tokens: int | None = None
        self.next_scored = request.scoring.first if request.scoring else len(request.prompt)
        """The first position of the prompt that still needs a score."""
        self._vocabulary = vocabulary
        self._scores: list[PromptScores] = []
        self._completions: dict[int, Completion] = {}
        self._sample_key, self._alternative_key = mix(np.array([request.seed], np.uint64), np.arange(2))[:, None]

    def make_samples(self) -> list["Sequence"]:
        stops = self.request.stop_strings
        return [
            Sequence(self, index, key, StopStrings(self._vocabulary, stops) if stops else None)
            for index, key in enumerate(mix(self._sample_key, np.arange(self.request.num_samples)))
        ]

    def scoring_through(self, last: int) -> Scoring | None:
        """The order to score the prompt up to and including a position, less what has been scored."""
        wanted, first = self.request.scoring, self.next_scored
        if wanted is None or first > min(last, len(self.request.prompt) - 1):
            return None
        if wanted.targets is not None:
            wanted = replace(wanted, targets=wanted.targets[first - wanted.first : last + 1 - wanted.first])
        streams = mix(self._alternative_key, np.arange(wanted.alternatives))
        keys = mix(streams, np.arange(first, last + 1)[:, None])
        return Scoring(self.request.prompt[first : last + 1], wanted, self.request.temperature, keys)

    def add_scores(self, scores: PromptScores) -> None:
        self._scores.append(scores)
        self.next_scored += len(scores.logprobs)

    def complete(self, sample: "Sequence", reason: StopReason) -> SampleResult | None:
        """Take a finished sample. The last one brings the result."""
        top_k = join_token_scores(sample.top_k)
        self._completions[sample.index] = Completion(sample.tokens, sample.logprobs, reason, top_k)
        if len(self._completions) < self.request.num_samples:
            return None
        completions = [self._completions[index] for index in range(self.request.num_samples)]
        return SampleResult(completions, self._prompt_scores(), self.cached_tokens or 0)

    def _prompt_scores(self) -> PromptScores | None:
        wanted = self.request.scoring
        if wanted is None:
            return None
        if self._scores:
            return join_prompt_scores(self._scores)

        def no_rows(width: int) -> TokenScores | None:
            return TokenScores(np.zeros((0, width), np.int32), np.zeros((0, width), np.float32)) if width else None

        targets = None if wanted.targets is None else np.zeros(wanted.targets.shape, np.float32)
        return PromptScores(np.zeros(0, np.float32), no_rows(wanted.top_k), targets, no_rows(wanted.alternatives))


@dataclass(eq=False)
class Sequence:
    """While it has a seat, its newest tokens and logprobs are kept there."""

    job: Job
    index: int
    key: np.uint64
    stop_strings: StopStrings | None
    tokens: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    logprobs: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    top_k: list[TokenScores] = field(default_factory=list)

    @property
    def context(self) -> np.ndarray:
        return np.concatenate([self.job.request.prompt, self.tokens])

    def stops_at(self, token: int) -> bool:
        return token in self.job.stop_tokens or (self.stop_strings is not None and self.stop_strings.ends_with(token))


def join_token_scores(parts: Collection[TokenScores | None]) -> TokenScores | None:
    present = [part for part in parts if part is not None]
    if not present:
        return None
    return TokenScores(np.concatenate([p.ids for p in present]), np.concatenate([p.logprobs for p in present]))


def join_prompt_scores(parts: Collection[PromptScores]) -> PromptScores:
    targets = [part.targets for part in parts if part.targets is not None]
    return PromptScores(
        np.concatenate([part.logprobs for part in parts]),
        join_token_scores([part.top_k for part in parts]),
        np.concatenate(targets) if targets else None,
        join_token_scores([part.alternatives for part in parts]),
    )
