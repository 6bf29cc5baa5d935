"""What a reward is given and what it gives back, whatever computes it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinsmith.rl.problems import Messages, Problem

Scorer = Callable[[Sequence[Problem], Sequence[str]], np.ndarray]
"""Takes a problem for each reply, and gives a reward for each."""


@dataclass(frozen=True)
class Reply:
    """All that followed a prompt: one turn of the model, or an episode of several."""

    problem: Problem
    text: str
    """Without special tokens. In an episode it includes what came back between the model's turns."""
    tokens: Sequence[int] = ()
    own_tokens: int = 0
    """How many of the tokens the model sampled."""
    cut_off: bool = False
    episode: Messages | None = None
    """The messages, if the run has tools or an environment."""

    @property
    def messages(self) -> Messages:
        return self.episode or [{"role": "assistant", "content": self.text}]

    @property
    def last_turn(self) -> str:
        """The model's last words."""
        return str(self.messages[-1]["content"])

    @property
    def num_turns(self) -> int:
        """As verl counts: the prompt, the model's turns, and each answer between them."""
        return 2 * sum(message["role"] == "assistant" for message in self.messages)


@dataclass(frozen=True)
class Verdict:
    """A reply's reward, and what else the reward function says of it."""

    score: float
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Judge:
    """Gives each reply a verdict. Called as a `Scorer`, it judges bare texts."""

    judge: Callable[[Sequence[Reply]], list[Verdict]]

    def __call__(self, problems: Sequence[Problem], replies: Sequence[str]) -> np.ndarray:
        return scores(self.judge([Reply(problem, text) for problem, text in zip(problems, replies, strict=True)]))


def judge_replies(scorer: Scorer, replies: Sequence[Reply]) -> list[Verdict]:
    """A `Judge` sees the whole replies, and any other scorer their texts."""
    if not replies:
        return []
    if isinstance(scorer, Judge):
        return scorer.judge(replies)
    rewards = scorer([reply.problem for reply in replies], [reply.text for reply in replies])
    return [Verdict(float(reward)) for reward in rewards]


def scores(verdicts: Sequence[Verdict]) -> np.ndarray:
    return np.array([verdict.score for verdict in verdicts], float)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating | np.bool_) and bool(np.isfinite(float(value)))


def extra_means(verdicts: Sequence[Verdict]) -> dict[str, float]:
    """The mean of each extra key, over the replies for which it is a finite number."""
    collected = defaultdict(list)
    for verdict in verdicts:
        for key, value in verdict.extra.items():
            if is_number(value):
                collected[key].append(float(value))
    return {key: float(np.mean(values)) for key, values in collected.items()}
