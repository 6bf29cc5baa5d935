"""Sampling replies, and laying out what is known of their tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import tinker

from tinsmith.rl.prompts import Prompt


@dataclass(frozen=True)
class Rollouts:
    """A batch of sampled replies. Each list has an entry for every reply, and those to one prompt stand together."""

    prompts: list[Prompt]
    replies: list[list[int]]
    logprobs: list[list[float]]
    finished: list[bool]
    """Whether a reply ended by itself, and not at the token limit."""

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(reply) for reply in self.replies])

    @cached_property
    def mask(self) -> np.ndarray:
        """[replies, tokens], true where a reply has a token."""
        return np.arange(self.lengths.max()) < self.lengths[:, None]

    def tokens(self, index: int) -> list[int]:
        """A reply with its prompt before it."""
        return self.prompts[index].tokens + self.replies[index]

    def matrix(self, rows: Iterable[Any]) -> np.ndarray:
        """[replies, tokens] from rows that each end with a number for every token of their reply."""
        matrix = np.zeros(self.mask.shape)
        matrix[self.mask] = np.concatenate([row[-length:] for row, length in zip(rows, self.lengths, strict=True)])
        return matrix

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
        """The replies' logprobs under other weights, or at temperature 1."""
        futures = [
            sampler.compute_logprobs(tinker.ModelInput.from_ints(self.tokens(index)), len(reply))
            for index, reply in enumerate(self.replies)
        ]
        rows = [future.result()[-length:] for future, length in zip(futures, self.lengths, strict=True)]
        return cast(list[list[float]], rows)  # Only a prompt's tokens lack a logprob.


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
    )
