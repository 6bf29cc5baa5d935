"""Sampling replies, and laying out what is known of their tokens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np
import tinker

from tinsmith.rl.problems import Messages
from tinsmith.rl.prompts import Prompt


@dataclass
class Episode:
    """What a reply of several turns has beside its tokens."""

    own: list[bool] = field(default_factory=list)
    """For each token, whether the model sampled it."""
    messages: Messages = field(default_factory=list)
    """All that follow the prompt's. The last is the model's."""
    reward: float = 0.0
    """The sum of what the environment gave."""
    tool_calls: int = 0
    invalid_calls: int = 0
    """Those that were malformed, or fitted no tool."""
    failure: str | None = None
    """How the user's code raised, hung or crashed."""


@dataclass(frozen=True)
class Rollouts:
    """A batch of sampled replies. Each list has an entry for every reply, and those to one prompt stand together."""

    prompts: list[Prompt]
    replies: list[list[int]]
    logprobs: list[list[float]]
    finished: list[bool]
    """Whether a reply ended by itself, and not at a limit."""
    temperature: float = 1.0
    """That of the `logprobs`. All that is compared with them is scored at the same."""
    episodes: list[Episode] | None = None

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(reply) for reply in self.replies])

    @cached_property
    def present(self) -> np.ndarray:
        """[replies, tokens], true where a reply has a token."""
        return np.arange(self.lengths.max()) < self.lengths[:, None]

    @cached_property
    def mask(self) -> np.ndarray:
        """[replies, tokens], true where a reply has a token that the model sampled."""
        mask = self.present.copy()
        if self.episodes:
            mask[self.present] = np.concatenate([episode.own for episode in self.episodes])
        return mask

    def tokens(self, index: int) -> list[int]:
        """A reply with its prompt before it."""
        return self.prompts[index].tokens + self.replies[index]

    def matrix(self, rows: Iterable[Any]) -> np.ndarray:
        """[replies, tokens] from rows that each end with a number for every token of their reply. 0 outside `mask`."""
        matrix = np.zeros(self.mask.shape)
        matrix[self.present] = np.concatenate([row[-length:] for row, length in zip(rows, self.lengths, strict=True)])
        return np.where(self.mask, matrix, 0.0)

    def datum(self, index: int, *, targets: bool = True, **inputs: np.ndarray) -> tinker.Datum:
        """One reply for the server. Each input has a number for every token of the reply; the prompt gets zeros."""
        tokens = self.tokens(index)
        arrays: dict[str, Any] = {}
        if targets:
            arrays["target_tokens"] = np.array(tokens[1:], np.int64)
        # The prompt's last token predicts the reply's first.
        prompt_zeros = np.zeros(len(self.prompts[index].tokens) - 1)
        for name, row in inputs.items():
            arrays[name] = np.concatenate([prompt_zeros, row[: self.lengths[index]]], dtype=np.float32)
        return tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1]), arrays)

    def logprobs_under(self, sampler: tinker.SamplingClient) -> list[list[float]]:
        """The replies' logprobs under a sampler's weights, at temperature 1."""
        futures = [
            sampler.compute_logprobs(tinker.ModelInput.from_ints(self.tokens(index)), len(reply))
            for index, reply in enumerate(self.replies)
        ]
        rows = [future.result()[-length:] for future, length in zip(futures, self.lengths, strict=True)]
        return cast(list[list[float]], rows)  # Only a prompt's tokens lack a logprob.

    def select(self, indices: Sequence[int]) -> "Rollouts":
        return Rollouts(
            prompts=[self.prompts[index] for index in indices],
            replies=[self.replies[index] for index in indices],
            logprobs=[self.logprobs[index] for index in indices],
            finished=[self.finished[index] for index in indices],
            temperature=self.temperature,
            episodes=[self.episodes[index] for index in indices] if self.episodes else None,
        )

    def __add__(self, other: "Rollouts") -> "Rollouts":
        assert self.temperature == other.temperature
        return Rollouts(
            prompts=self.prompts + other.prompts,
            replies=self.replies + other.replies,
            logprobs=self.logprobs + other.logprobs,
            finished=self.finished + other.finished,
            temperature=self.temperature,
            episodes=self.episodes + other.episodes if self.episodes and other.episodes else None,
        )


def scoring_temperature(options: Mapping[str, Any]) -> float:
    """That of the logprobs which a sampler reports. Those of greedy replies are the raw model's."""
    return float(options.get("temperature") or 1.0)


def sample(
    sampler: tinker.SamplingClient, prompts: Sequence[Prompt], count: int, seeds: np.random.Generator, **options: Any
) -> Rollouts:
    """`count` replies to each prompt. The options are those of `tinker.SamplingParams`."""
    prompt_seeds = seeds.integers(2**31, size=len(prompts)).tolist()
    futures = [
        sampler.sample(tinker.ModelInput.from_ints(prompt.tokens), count, tinker.SamplingParams(seed=seed, **options))
        for prompt, seed in zip(prompts, prompt_seeds, strict=True)
    ]
    sequences = [sequence for future in futures for sequence in future.result().sequences]
    return Rollouts(
        prompts=[prompt for prompt in prompts for _ in range(count)],
        replies=[sequence.tokens for sequence in sequences],
        logprobs=[cast(list[float], sequence.logprobs) for sequence in sequences],
        finished=[sequence.stop_reason == "stop" for sequence in sequences],
        temperature=scoring_temperature(options),
    )
