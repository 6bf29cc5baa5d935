"""The rows of each step of SFT and DPO, and scoring them on the server."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import tinker

from tinsmith.rl.config.supervised import SupervisedConfig
from tinsmith.rl.prompts import generator
from tinsmith.rl.supervised.masks import MaskedSequence

EncodedChat = list[MaskedSequence]
Example = tuple[EncodedChat, ...]
"""One row: a chat for SFT; the chosen and the rejected one for DPO."""


@dataclass(frozen=True)
class ExampleSets:
    """What a run learns from, and what it is tried on."""

    train: Sequence[Example]
    validation: list[Example]

    def steps_per_epoch(self, config: SupervisedConfig) -> int:
        return math.ceil(len(self.train) / config.update.batch_size)

    def batch(self, config: SupervisedConfig, step: int) -> list[Example]:
        """Those of a step, counted from 1. An epoch has each row once, so its last batch may be smaller."""
        epoch, number = divmod(step - 1, self.steps_per_epoch(config))
        order = _order(config.seed if config.data.shuffle else None, epoch, len(self.train))
        size = config.update.batch_size
        return [self.train[index] for index in order[number * size : (number + 1) * size].tolist()]


def trained_counts(chats: Sequence[EncodedChat]) -> np.ndarray:
    """How many tokens of each chat carry loss."""
    return np.array([sum(sequence.trained_count for sequence in chat) for chat in chats])


def datums(chats: Sequence[EncodedChat], weights: np.ndarray) -> list[tinker.Datum]:
    """Their `cross_entropy` is the sum of each chat's negative logprob times its weight."""
    return [sequence.datum(weight) for chat, weight in zip(chats, weights, strict=True) for sequence in chat]


def chat_logprobs(chats: Sequence[EncodedChat], result: tinker.ForwardBackwardOutput) -> np.ndarray:
    """Each chat's logprob, summed over its trained tokens."""
    outputs = iter(result.loss_fn_outputs)
    return np.array([sum(sequence.logprob(next(outputs)) for sequence in chat) for chat in chats])


def score(client: tinker.TrainingClient, chats: Sequence[EncodedChat]) -> Callable[[], np.ndarray]:
    """Send a forward pass. The result waits for each chat's logprob."""
    future = client.forward(datums(chats, np.ones(len(chats))), "cross_entropy")
    return lambda: chat_logprobs(chats, future.result())


@lru_cache(maxsize=1)
def _order(seed: int | None, epoch: int, count: int) -> np.ndarray:
    if seed is None:
        return np.arange(count)
    return generator(seed, "order", epoch).permutation(count)
