"""Problems as tokens, and the order in which training meets them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.rl.config.reinforcement import Data
from tinsmith.rl.problems import Messages, Problem
from tinsmith.weights.base_model import fetch_model
from tinsmith.weights.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    """A problem, and the tokens of its messages in the model's chat template."""

    problem: Problem
    tokens: list[int]


class Chat:
    """Turns chat messages into a model's tokens, and its replies into text.

    A `template` replaces the model's own. `setting` is the config key that gives one, for messages. The template is
    also given the `variables`, such as `enable_thinking` or `tools`.
    """

    def __init__(
        self,
        model: str,
        template: str | None = None,
        setting: str = "data.chat_template",
        revision: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self.folder = fetch_model(model, weights=False, revision=revision)
        self.tokenizer = Tokenizer(self.folder, template)
        if not self.tokenizer.has_template:
            raise UserError(f"{model} has no chat template; give one as {setting}.")
        self.variables = dict(variables or {})
        for name in self.variables:
            if not re.search(rf"\b{re.escape(name)}\b", self.tokenizer.template_source):
                raise UserError(f"data.chat_template_kwargs.{name} has no effect, as the chat template never reads it.")

    @cached_property
    def stop_tokens(self) -> list[int]:
        """All the tokens that end a reply.

        By itself a server may stop only at those of the model's config, which may lack the one that ends a turn.
        """
        arch = read_description(self.folder)
        named = {*arch.end_tokens, self.tokenizer.end_of_turn}
        return sorted(token for token in named if token is not None and 0 <= token < arch.vocab_size)

    def stops(self, strings: Sequence[str]) -> list[int] | list[str]:
        """What to sample with. The SDK takes tokens or strings, so beside strings the end tokens are spelt out."""
        if not strings:
            return self.stop_tokens
        end_texts = [self.tokenizer.decode([token]) for token in self.stop_tokens]
        return [*strings, *filter(None, end_texts)]

    def render(self, messages: Messages, *, reply_follows: bool = True) -> str:
        return self.tokenizer.render(messages, self.variables | {"add_generation_prompt": reply_follows})

    def encode(self, messages: Messages, *, reply_follows: bool = True) -> list[int]:
        return self.tokenizer.encode(self.render(messages, reply_follows=reply_follows), special=False)

    def decode(self, tokens: list[int]) -> str:
        """A reply's text, without special tokens. The end of the turn is one, whatever tokenizer.json says."""
        if tokens and tokens[-1] == self.tokenizer.end_of_turn:
            tokens = tokens[:-1]
        return self.tokenizer.decode(tokens, special=False)


def encode_prompts(problems: Sequence[Problem], chat: Chat, data: Data) -> list[Prompt]:
    """The problems that fit into `max_prompt_tokens`."""
    prompts = []
    for problem in problems:
        try:
            tokens = chat.encode(problem.messages)
        except UserError as error:
            raise UserError(f"{problem.where}: {error}") from None
        if len(tokens) <= data.max_prompt_tokens:
            prompts.append(Prompt(problem, tokens))
        elif data.overlong == "refuse":
            raise UserError(
                f"{problem.where} has a prompt of {len(tokens)} tokens; "
                f'raise data.max_prompt_tokens from {data.max_prompt_tokens}, or set data.overlong to "filter".'
            )
    if problems and not prompts:
        raise UserError(f"Every prompt from {problems[0].where} on is longer than data.max_prompt_tokens; raise it.")
    return prompts


def generator(seed: int, purpose: str, number: int) -> np.random.Generator:
    """All randomness is a function of the seed and a step or epoch, so a resumed run has no state to restore."""
    return np.random.default_rng([seed, number, *purpose.encode()])


def prompts_of_step(step: int, per_step: int, count: int, seed: int | None) -> list[int]:
    """Indices for a step, counted from 1. Epochs follow each other without a gap; no seed means file order."""
    indices = []
    for place in range((step - 1) * per_step, step * per_step):
        epoch, index = divmod(place, count)
        if seed is not None:
            index = int(_shuffled(seed, epoch, count)[index])
        indices.append(index)
    return indices


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return generator(seed, "order", epoch).permutation(count)
