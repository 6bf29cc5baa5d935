"""What a reply is worth: by a rule, by the user's function, or by a reward model."""

import asyncio
import atexit
import copy
import importlib.machinery
import importlib.util
import inspect
import json
import math
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tinsmith.errors import UserError
from tinsmith.rl.problems import Problem

if TYPE_CHECKING:
    import tinker

    from tinsmith.rl.prompts import Chat

Scorer = Callable[[Sequence[Problem], Sequence[str]], np.ndarray]
"""Takes a problem for each reply, and gives a reward for each."""

# Such as 12, 1,200.5 or .5. NUMBER adds a dollar sign, and a minus sign where that is not a subtraction.
DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
NUMBER = rf"(?:(?<![\w)])[-\u2212])?\$?{DIGITS}"
RULES = {"gsm8k": re.compile(rf"####\s*({NUMBER})"), "last_number": re.compile(f"({NUMBER})")}
SLOW_REWARD_SECONDS = 60.0
CONCURRENT_REWARDS = 64
"""How many calls of an `async` reward function may run at once."""
_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
"""What verl gives a reward function."""


def find_number(rule: str, text: str) -> Decimal | None:
    """The last number that a rule finds, so that "$1,200.00" equals "1200"."""
    found = RULES[rule].findall(text)
    return _decimal(found[-1]) if found else None


def _decimal(number: str) -> Decimal:
    return Decimal(re.sub(r"[$,]", "", number).replace("\u2212", "-"))


def expected_number(problem: Problem) -> Decimal:
    """The answer is a number, or a worked solution that ends in `#### number`."""
    text = str(problem.ground_truth).rpartition("####")[2].strip()
    text = re.sub(r"(?<=\d)[\u00a0\u202f](?=\d{3})", "", text)  # How some spreadsheets separate thousands.
    if not re.fullmatch(rf"\+?{NUMBER}([eE][-+]?\d+)?\.?", text):
        raise UserError(
            f"{problem.where}: the answer {text[-60:]!r} is not a number such as 1234.5; "
            "correct it, or judge replies with your own reward.file."
        )
    return _decimal(text.removesuffix("."))


def rule_scorer(rule: str) -> Scorer:
    """Gives 1 if the number that the rule finds in a reply is the answer, and 0 if not."""

    def score(problems: Sequence[Problem], replies: Sequence[str]) -> np.ndarray:
        pairs = zip(problems, replies, strict=True)
        return np.array([find_number(rule, reply) == expected_number(problem) for problem, reply in pairs], float)

    return score


def function_scorer(file: Path, name: str) -> Scorer:
    """The function has verl's signature, and gives a number or a dict with a `score`."""
    function = _load_function(file, name)
    wanted = _wanted_arguments(function, file, name)

    def call(problem: Problem, reply: str) -> Any:
        offered = {
            "data_source": problem.data_source,
            "solution_str": reply,
            "ground_truth": problem.ground_truth,
            "extra_info": problem.extra_info,
        }
        # The same row serves every reply to its prompt, so the function must not be able to change it.
        return function(**{key: copy.deepcopy(offered[key]) for key in wanted})

    if inspect.iscoroutinefunction(function):
        return _concurrent_scorer(call, name)
    return _serial_scorer(call, name)


def _wanted_arguments(function: Callable[..., Any], file: Path, name: str) -> list[str]:
    """Those of verl's arguments that the function takes. One that needs any other is refused."""
    signature = inspect.signature(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    wanted = [key for key in _ARGUMENTS if takes_all or key in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(wanted))
    except TypeError as error:
        raise UserError(f"{name} in {file} can only be given {', '.join(_ARGUMENTS)}: {error}.") from None
    return wanted


def _serial_scorer(call: Callable[[Problem, str], Any], name: str) -> Scorer:
    def score(problems: Sequence[Problem], replies: Sequence[str]) -> np.ndarray:
        rewards = []
        for problem, reply in zip(problems, replies, strict=True):
            with _watched(name, problem):
                result = call(problem, reply)
            rewards.append(_reward(result, name, problem))
        return np.array(rewards)

    return score


def _concurrent_scorer(call: Callable[[Problem, str], Any], name: str) -> Scorer:
    # One event loop serves the whole run, since the function may keep connections open.
    runner = asyncio.Runner()
    atexit.register(runner.close)

    async def score_one(problem: Problem, reply: str, slots: asyncio.Semaphore) -> float:
        async with slots:
            with _watched(name, problem):
                result = await call(problem, reply)
        return _reward(result, name, problem)

    async def score_all(problems: Sequence[Problem], replies: Sequence[str]) -> np.ndarray:
        slots = asyncio.Semaphore(CONCURRENT_REWARDS)
        calls = [score_one(problem, reply, slots) for problem, reply in zip(problems, replies, strict=True)]
        return np.array(await asyncio.gather(*calls))

    return lambda problems, replies: runner.run(score_all(problems, replies))


@contextmanager
def _watched(name: str, problem: Problem) -> Iterator[None]:
    """Name the row on which the user's function fails or seems stuck."""
    slow = f"{name} has been judging a reply to {problem.where} for {SLOW_REWARD_SECONDS:g} s; still waiting."
    notice = threading.Timer(SLOW_REWARD_SECONDS, lambda: print(slow, file=sys.stderr))
    notice.daemon = True
    notice.start()
    try:
        yield
    except (Exception, SystemExit) as error:  # An exit(0) in code under test would end the run as if it were done.
        raise UserError(f"{name} failed on a reply to {problem.where}:\n{_trace(error)}") from None
    finally:
        notice.cancel()


def _reward(result: Any, name: str, problem: Problem) -> float:
    reward: Any = result.get("score") if isinstance(result, dict) else result
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(reward):
            return float(reward)
    raise UserError(f"{name} must give a finite number, but gave {result!r} for a reply to {problem.where}.")


def _load_function(file: Path, name: str) -> Callable[..., Any]:
    loader = importlib.machinery.SourceFileLoader("tinsmith_user_reward", str(file))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    if spec is None or not file.is_file():
        raise UserError(f"reward.file must name a Python file, and {file} is none.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(file.parent))  # As a script would, it may import the files beside it.
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"{file} failed to load:\n{_trace(error)}") from None
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{file} has no function {name}; name yours in reward.function.")
    return function


def _trace(error: BaseException) -> str:
    return "".join(traceback.format_exception(error, limit=-3)).rstrip()


def model_scorer(service: "tinker.ServiceClient", model: str, chat: "Chat") -> Scorer:
    """A sequence classifier reads each conversation as text, in its own template and tokens."""
    from tinsmith.rl.learners import read_values

    # An adapter that has never been trained changes nothing, and is the cheapest way to reach the model's own head.
    client = service.create_lora_training_client(model, rank=1, user_metadata={"head": "value"}).result()
    model_config = json.loads((chat.folder / "config.json").read_text(encoding="utf-8-sig"))
    padding = model_config.get("pad_token_id")

    def encode(problem: Problem, reply: str) -> list[int]:
        tokens = chat.encode([*problem.messages, {"role": "assistant", "content": reply}], reply_follows=False)
        while len(tokens) > 1 and tokens[-1] == padding:  # transformers scores the last token that is not padding.
            tokens.pop()
        return tokens

    def score(problems: Sequence[Problem], replies: Sequence[str]) -> np.ndarray:
        conversations = [encode(problem, reply) for problem, reply in zip(problems, replies, strict=True)]
        return np.array([values[-1] for values in read_values(client, conversations)], float)

    return score
