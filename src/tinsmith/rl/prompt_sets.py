"""The training and validation prompts of an RL run, from its data files."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tinsmith.rl.config.reinforcement import Config
from tinsmith.rl.problems import Problem, read_problems
from tinsmith.rl.prompts import Chat, Prompt, encode_prompts


@dataclass(frozen=True)
class PromptSets:
    """The prompts that fit, and what was found out while reading them."""

    train: Sequence[Prompt]
    """It may be too large to go through: take its length, and single prompts."""
    validation: list[Prompt]
    longest: Prompt
    summary: str
    metrics: dict[str, float]
    identity: dict[str, str]


def read_prompt_sets(config: Config, chat: Chat, *, answers: bool, check: Callable[[Problem], object]) -> PromptSets:
    """With `answers`, a row must have one. `check` is given each problem, and may refuse it."""
    data = config.data
    train_problems = read_problems(data.train, data, answers=answers)
    validation_problems = read_problems(data.validation, data, answers=answers)
    for problem in [*train_problems, *validation_problems]:
        check(problem)
    train = encode_prompts(train_problems, chat, data)
    validation = encode_prompts(validation_problems, chat, data)
    longest = max([*train, *validation], key=lambda prompt: len(prompt.tokens))
    overlong = len(train_problems) + len(validation_problems) - len(train) - len(validation)
    validation = validation[: config.validation.max_prompts]
    digest = hashlib.sha256()
    for prompt in train:
        digest.update(repr(prompt.tokens).encode())
    return PromptSets(
        train,
        validation,
        longest,
        summary=f"{len(train)} training and {len(validation)} validation prompts; "
        f"{overlong} left out for having over {data.max_prompt_tokens} tokens.",
        metrics={"data/train_prompts": len(train), "data/overlong_prompts": overlong},
        identity={"set of training prompts": f"{len(train)} with the digest {digest.hexdigest()[:12]}"},
    )
