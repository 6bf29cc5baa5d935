"""What the sampler knows of a job while it runs, and how the result is put together."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
from llguidance import LLMatcher

from tinsmith.protocol.randomness import mix
from tinsmith.protocol.sampling import Completion, PromptScores, SampleJob, SampleResult, TokenScores
from tinsmith.samplers.builtin.runner import Scoring
from tinsmith.samplers.builtin.steering import SteeringState
from tinsmith.samplers.builtin.stops import StopStrings, Vocabulary

StopReason = Literal["stop", "length"]


@dataclass(eq=False)
class Snapshot:
    """The scheduler's record of published weights. They are freed once they are dropped and no job uses them."""

    handle: int
    base: int
    """The handle of the weights that it runs on."""
    jobs: int = 0
    dropped: bool = False


class Job:
    """A `SampleJob` in progress. It collects the prompt's scores and the finished sequences, and makes the result."""

    def __init__(self, job_id: int, request: SampleJob, snapshot: Snapshot, vocabulary: Vocabulary) -> None:
        self.id = job_id
        self.request = request
        self.session = request.session
        self.snapshot = snapshot
        self.stop_tokens = frozenset(request.stop_tokens)
        self.cached_tokens: int | None = None
        """How much of the prompt the prefix cache held when the job first started."""
        self.next_scored = request.scoring.first if request.scoring else len(request.prompt)
        """The first position of the prompt that still needs a score."""
        self.matcher: LLMatcher | None = None
        """Its grammar, once that is compiled."""
        self._vocabulary = vocabulary
        self._scores: list[PromptScores] = []
        self._completions: dict[int, Completion] = {}
        # The replies and the prompt's alternatives each get their own randomness from the seed.
        keys = mix(np.array([request.seed], np.uint64), np.arange(2))
        self._reply_key = keys[:1]
        self._alternative_key = keys[1:]

    def make_sequences(self) -> list["Sequence"]:
        """One for each sample that the job asks for."""
        stops = self.request.stop_strings
        keys = mix(self._reply_key, np.arange(self.request.num_samples))
        sequences = []
        for index, key in enumerate(keys):
            stop_strings = StopStrings(self._vocabulary, stops) if stops else None
            sequences.append(Sequence(self, index, key, stop_strings))
        return sequences

    def scoring_through(self, last: int) -> Scoring | None:
        """What the runner must score for the prompt to be scored up to and including a position, if anything."""
        wanted = self.request.scoring
        first = self.next_scored
        if wanted is None or first > min(last, len(self.request.prompt) - 1):
            return None
        if wanted.targets is not None:
            rows = slice(first - wanted.first, last + 1 - wanted.first)
            wanted = replace(wanted, targets=wanted.targets[rows])
        streams = mix(self._alternative_key, np.arange(wanted.alternatives))
        keys = mix(streams, np.arange(first, last + 1)[:, None])
        return Scoring(self.request.prompt[first : last + 1], wanted, self.request.temperature, keys)

    def add_scores(self, scores: PromptScores) -> None:
        self._scores.append(scores)
        self.next_scored += len(scores.logprobs)

    def complete(self, sample: "Sequence", reason: StopReason, routes: np.ndarray | None = None) -> SampleResult | None:
        """Take a finished sequence. The job's last one brings the result."""
        top_k = join_token_scores(sample.top_k)
        self._completions[sample.index] = Completion(sample.tokens, sample.logprobs, reason, top_k, routes)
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

        # No position was to be scored, so each array that was asked for is empty.
        def no_rows(width: int) -> TokenScores | None:
            if width == 0:
                return None
            return TokenScores(np.zeros((0, width), np.int32), np.zeros((0, width), np.float32))

        targets = None if wanted.targets is None else np.zeros(wanted.targets.shape, np.float32)
        return PromptScores(np.zeros(0, np.float32), no_rows(wanted.top_k), targets, no_rows(wanted.alternatives))


@dataclass(eq=False)
class Sequence:
    """One of a job's samples: the prompt, and the reply that is drawn for it.

    While it is in the running batch, that holds its reply, and `tokens` and `logprobs` are out of date.
    """

    job: Job
    index: int
    key: np.uint64
    """With a position, it gives the randomness of the draw there."""
    stop_strings: StopStrings | None
    tokens: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    logprobs: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    top_k: list[TokenScores] = field(default_factory=list)

    @property
    def context(self) -> np.ndarray:
        return np.concatenate([self.job.request.prompt, self.tokens])

    @cached_property
    def steering(self) -> SteeringState:
        """For a job with steering. It is made at the first draw, so that sequences take no memory while they wait."""
        return SteeringState(self.job.request, self.job.matcher)

    def stops_at(self, token: int) -> bool:
        """Whether the reply's next token ends it. With stop strings, this must be asked of each token in turn."""
        if token in self.job.stop_tokens:
            return True
        return self.stop_strings is not None and self.stop_strings.ends_with(token)


def join_token_scores(parts: Collection[TokenScores | None]) -> TokenScores | None:
    present = [part for part in parts if part is not None]
    if not present:
        return None
    ids = np.concatenate([part.ids for part in present])
    logprobs = np.concatenate([part.logprobs for part in present])
    return TokenScores(ids, logprobs)


def join_prompt_scores(parts: Collection[PromptScores]) -> PromptScores:
    targets = [part.targets for part in parts if part.targets is not None]
    return PromptScores(
        np.concatenate([part.logprobs for part in parts]),
        join_token_scores([part.top_k for part in parts]),
        np.concatenate(targets) if targets else None,
        join_token_scores([part.alternatives for part in parts]),
    )
