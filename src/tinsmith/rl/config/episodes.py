"""The settings of episodes with several turns. docs/tools.md explains each key."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from tinsmith.rl.config.shared import Located, Section

OneOrMore = BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given])
"""A list of one needs no brackets."""


class Episodes(Section):
    """What tools and environments have in common: the user's file, and the limits of an episode."""

    file: Located
    max_turns: PositiveInt = 8
    timeout: PositiveFloat = 60.0
    concurrency: PositiveInt = 256
    failure_reward: float = 0.0


class Tools(Episodes):
    """Functions that the model may call."""

    functions: Annotated[list[str], OneOrMore, Field(min_length=1)]
    call_pattern: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.call_pattern is None:
            return self
        try:
            pattern = re.compile(self.call_pattern)
        except re.error as error:
            raise ValueError(f"call_pattern is not a regular expression: {error}") from None
        if pattern.search(""):
            raise ValueError("call_pattern must not match empty text")
        if len(self.functions) > 1 and "tool" not in pattern.groupindex:
            raise ValueError("call_pattern needs a group (?P<tool>...) to choose among several functions")
        return self


class Environment(Episodes):
    """A class that answers and rewards each of the model's turns."""

    name: str = "Environment"
    kwargs: dict[str, Any] = Field(default_factory=dict)
