"""The training and validation prompts of an RL run, from its data files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tinsmith.errors import UserError
from tinsmith.rl.config.reinforcement import Config
from tinsmith.rl.data.examples import Encoding, Examples
from tinsmith.rl.data.rows import Rows
from tinsmith.rl.problems import Problem, read_problem
from tinsmith.rl.prompts import Chat, Prompt
from tinsmith.rl.tables import Row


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

    def encode(row: Row) -> Prompt:
        problem = read_problem(row, data, answers=answers)
        check(problem)
        try:
            return Prompt(problem, chat.encode(problem.messages))
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from None

    encoding = Encoding(encode, _sequences, data.max_prompt_tokens, "data.max_prompt_tokens", "prompt")
    train = Examples(Rows(data.train, [data.prompt_column]), encoding, data)
    all_validation = Examples(Rows(data.validation, [data.prompt_column]), encoding, data)
    validation = all_validation[: config.validation.max_prompts]
    overlong = train.overlong + all_validation.overlong
    counts = (
        f"{len(train)} training and {len(validation)} validation prompts; "
        f"{overlong} left out for having over {data.max_prompt_tokens} tokens."
    )
    return PromptSets(
        train,
        validation,
        longest=max((part.longest for part in (train, all_validation) if part.longest), key=encoding.length),
        summary="\n".join([counts, *train.notes, *all_validation.notes]),
        metrics={"data/train_prompts": len(train), "data/overlong_prompts": overlong},
        identity={"set of training prompts": train.fingerprint},
    )


def _sequences(prompt: Prompt) -> list[list[int]]:
    return [prompt.tokens]
