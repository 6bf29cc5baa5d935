"""The user's tools or environment class, as an episode's own process runs them. Only plain data goes back."""

import asyncio
import functools
import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from tinsmith.errors import UserError
from tinsmith.rl.user_code import check_arguments, load_module, wanted_arguments

ENVIRONMENT_ARGUMENTS = ("messages", "ground_truth", "data_source", "extra_info", "seed")


class Toolbox:
    """Functions that the model may call. Their signatures and docstrings describe them to it."""

    def __init__(self, file: Path, names: Sequence[str]) -> None:
        module = load_module(file, "tools")
        self._functions = {}
        self._checkers = {}
        self.description = []
        """The tools, as chat templates take them."""
        for name in names:
            function = getattr(module, name, None)
            if not callable(function):
                raise UserError(f"{file} has no function {name}; name yours in tools.functions.")
            try:
                checker = _argument_checker(function)
                parameters = _without_titles(checker.json_schema())
            except PydanticUserError as error:
                raise UserError(f"The arguments of {name} in {file} must be JSON values: {error.message}") from None
            self._functions[name] = function
            self._checkers[name] = checker
            described = {"name": name, "description": inspect.getdoc(function) or "", "parameters": parameters}
            self.description.append({"type": "function", "function": described})

    def call(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The text for the model, and whether the tool ran. A call that fits no tool is answered with the reason."""
        if name not in self._functions:
            return _text(f"Error: there is no tool {name}, only {', '.join(self._functions)}."), False
        try:
            checked = self._checkers[name].validate_python(arguments)
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
            return _text(f"Error: {'; '.join(faults)}."), False
        return _text(_finish(self._functions[name](**checked))), True


def _argument_checker(function: Callable[..., Any]) -> TypeAdapter[dict[str, Any]]:
    """Checks and converts arguments by the function's annotations, without calling it."""

    @functools.wraps(function)
    def collect(**arguments: Any) -> dict[str, Any]:
        return arguments

    return TypeAdapter(cast(Any, collect))


def _without_titles(schema: dict[str, Any]) -> dict[str, Any]:
    """pydantic repeats each argument's name as a title, which would lengthen every prompt."""
    for argument in schema.get("properties", {}).values():
        argument.pop("title", None)
    return schema


class Environment:
    """The user's class, and then one episode's instance of it."""

    def __init__(self, file: Path, name: str, kwargs: Mapping[str, Any]) -> None:
        self._class: Any = getattr(load_module(file, "environment"), name, None)
        if not inspect.isclass(self._class) or not hasattr(self._class, "step"):
            raise UserError(f"{file} has no class {name} with a method step; name yours in environment.name.")
        self._kwargs = dict(kwargs)
        self.description = wanted_arguments(self._class, ENVIRONMENT_ARGUMENTS)
        """The arguments that the class takes."""
        refusal = f"{name} in {file} can only be given {', '.join(ENVIRONMENT_ARGUMENTS)} and environment.kwargs"
        check_arguments(self._class, [*self.description, *kwargs], refusal)
        self._instance: Any = None

    def reset(self, offered: Mapping[str, Any]) -> str | list[dict[str, str]] | None:
        """Make the instance. Gives what it adds to the prompt."""
        self._instance = self._class(**({name: offered[name] for name in self.description} | self._kwargs))
        if not hasattr(self._instance, "reset"):
            return None
        opening = _finish(self._instance.reset())
        return None if opening is None else _observation(opening)

    def step(self, reply: str) -> tuple[str | list[dict[str, str]], float, bool]:
        result = _finish(self._instance.step(reply))
        if not isinstance(result, tuple) or len(result) != 3:
            raise TypeError(f"step must give (observation, reward, done), but gave {result!r}")
        observation, reward, done = result
        if not math.isfinite(reward):
            raise ValueError(f"step must give a finite reward, but gave {reward!r}")
        return "" if done else _observation(observation), float(reward), bool(done)

    def close(self) -> None:
        if hasattr(self._instance, "close"):
            _finish(self._instance.close())


def _observation(given: Any) -> str | list[dict[str, str]]:
    if isinstance(given, str):
        return _text(given)
    if isinstance(given, list) and given and all(isinstance(message, dict) for message in given):
        return [{key: _text(value) for key, value in message.items()} for message in given]
    raise TypeError(f"An observation must be text or a list of messages, and {given!r} is neither")


def _text(value: Any) -> str:
    """Anything else becomes JSON. A tokenizer refuses half a surrogate pair, so that is replaced."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()


def _finish(result: Any) -> Any:
    """The result of a call, which may have been to an `async` function."""
    return _event_loop().run(result) if inspect.iscoroutine(result) else result


@functools.cache
def _event_loop() -> asyncio.Runner:
    """One serves a whole episode, which may keep a connection open between its calls."""
    return asyncio.Runner()
