"""The user's reward functions, with verl's signature or TRL's."""

import asyncio
import atexit
import copy
import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tinsmith.errors import UserError
from tinsmith.rl.judging import Judge, Reply, Verdict
from tinsmith.rl.user_code import check_arguments, load_module, short_trace, wanted_arguments

SLOW_REWARD_SECONDS = 60.0
CONCURRENT_REWARDS = 64
"""How many calls of an `async` reward function may run at once."""
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_FURTHER_ARGUMENTS = ("reply_tokens", "cut_off", "num_turns", "messages")
"""Given only to a function that names them, since one may pass its `**kwargs` on to another."""

_Judging = Callable[[Sequence[Reply]], Sequence[Verdict | None]]
"""One function's verdicts. TRL's functions give `None` for a reply that they do not apply to."""


def function_scorer(
    file: Path,
    name: str | Sequence[str],
    kwargs: Mapping[str, Any] | None = None,
    weights: Sequence[float] | None = None,
    answer_column: str = "answer",
) -> Judge:
    """The weighted sum of one or several functions of a file. Each is also given `kwargs`."""
    module = load_module(file, "reward")
    names = [name] if isinstance(name, str) else name
    functions = {}
    for each in names:
        function = getattr(module, each, None)
        if not callable(function):
            raise UserError(f"{file} has no function {each}; name yours in reward.function.")
        if "completions" in inspect.signature(function).parameters:
            functions[each] = _trl_function(function, each, kwargs or {}, answer_column)
        else:
            functions[each] = _verl_function(function, each, kwargs or {}, file)
    weight_of = dict(zip(names, weights or [1.0] * len(names), strict=True))

    def judge(replies: Sequence[Reply]) -> list[Verdict]:
        verdicts = {each: function(replies) for each, function in functions.items()}
        return [
            _weighted_sum({each: verdicts[each][index] for each in names}, weight_of, reply)
            for index, reply in enumerate(replies)
        ]

    return Judge(judge)


def _weighted_sum(verdicts: Mapping[str, Verdict | None], weights: Mapping[str, float], reply: Reply) -> Verdict:
    given = {name: verdict for name, verdict in verdicts.items() if verdict is not None}
    if not given:
        raise UserError(
            f"{', '.join(verdicts)} gave only None for a reply to {reply.problem.where}; it needs a number."
        )
    extra: dict[str, Any] = {}
    for name, verdict in given.items():
        extra |= verdict.extra
        if len(verdicts) > 1:
            extra[name] = verdict.score
    return Verdict(sum(weights[name] * verdict.score for name, verdict in given.items()), extra)


def _facts(reply: Reply) -> dict[str, Any]:
    """All that a function may ask for, by the name of its argument."""
    problem = reply.problem
    extra_info = problem.extra_info
    if reply.episode is not None and isinstance(extra_info, dict):
        extra_info = extra_info | {"num_turns": reply.num_turns}  # Where verl puts it.
    return {
        "data_source": problem.data_source,
        "solution_str": reply.text,
        "ground_truth": problem.ground_truth,
        "extra_info": extra_info,
        "reply_tokens": reply.own_tokens,
        "cut_off": reply.cut_off,
        "num_turns": reply.num_turns,
        "messages": [*problem.messages, *reply.messages],
    }


def _verl_function(function: Callable[..., Any], name: str, kwargs: Mapping[str, Any], file: Path) -> _Judging:
    """It is called for each reply."""
    wanted = wanted_arguments(function, _VERL_ARGUMENTS, _FURTHER_ARGUMENTS)
    offered = ", ".join([*_VERL_ARGUMENTS, *_FURTHER_ARGUMENTS])
    check_arguments(function, [*wanted, *kwargs], f"{name} in {file} can only be given {offered} and reward.kwargs")

    def call(reply: Reply) -> Any:
        facts = _facts(reply)
        # The same row serves every reply to its prompt, so the function must not be able to change it.
        return function(**copy.deepcopy({key: facts[key] for key in wanted} | dict(kwargs)))

    if inspect.iscoroutinefunction(function):
        return _concurrently(call, name)
    return _one_by_one(call, name)


def _one_by_one(call: Callable[[Reply], Any], name: str) -> _Judging:
    def judge(replies: Sequence[Reply]) -> list[Verdict]:
        verdicts = []
        for reply in replies:
            with _watched(name, f"a reply to {reply.problem.where}"):
                result = call(reply)
            verdicts.append(_verdict(result, name, reply))
        return verdicts

    return judge


def _concurrently(call: Callable[[Reply], Any], name: str) -> _Judging:
    runner = _lasting_runner()

    async def judge_one(reply: Reply, slots: asyncio.Semaphore) -> Verdict:
        async with slots:
            with _watched(name, f"a reply to {reply.problem.where}"):
                result = await call(reply)
        return _verdict(result, name, reply)

    async def judge_all(replies: Sequence[Reply]) -> list[Verdict]:
        slots = asyncio.Semaphore(CONCURRENT_REWARDS)
        return await asyncio.gather(*(judge_one(reply, slots) for reply in replies))

    return lambda replies: runner.run(judge_all(replies))


def _lasting_runner() -> asyncio.Runner:
    """One event loop serves the whole run, since a function may keep connections open."""
    runner = asyncio.Runner()
    atexit.register(runner.close)
    return runner


def _trl_function(function: Callable[..., Any], name: str, kwargs: Mapping[str, Any], answer_column: str) -> _Judging:
    """It is called once for all replies, and each argument is a list."""
    runner = _lasting_runner()

    def judge(replies: Sequence[Reply]) -> list[Verdict | None]:
        rows = [_trl_row(reply, answer_column) for reply in replies]
        columns = dict.fromkeys(key for row in rows for key in row)
        wanted = wanted_arguments(function, columns)
        check_arguments(
            function, [*wanted, *kwargs], f"{name} can only be given {', '.join(columns)} and reward.kwargs"
        )
        arguments = {key: [copy.deepcopy(row.get(key)) for row in rows] for key in wanted}
        with _watched(name, f"a batch that begins with {replies[0].problem.where}"):
            results = function(**(arguments | dict(kwargs)))
            if inspect.iscoroutine(results):
                results = runner.run(results)
        if not hasattr(results, "__len__") or len(results) != len(replies):
            raise UserError(f"{name} must give a list with a reward for each of its {len(replies)} completions.")
        pairs = zip(results, replies, strict=True)
        return [None if result is None else _verdict(result, name, reply) for result, reply in pairs]

    return judge


def _trl_row(reply: Reply, answer_column: str) -> dict[str, Any]:
    """TRL passes the data's columns by name. A prompt that was plain text stays so, as does its completion."""
    problem = reply.problem
    row = _facts(reply)
    del row["solution_str"]
    if isinstance(problem.extra_info, dict):
        row = problem.extra_info | row
    if answer_column:
        row[answer_column] = problem.ground_truth
    row["completion_ids"] = list(reply.tokens)
    if problem.is_text:
        return row | {"prompts": problem.messages[-1]["content"], "completions": reply.text}
    return row | {"prompts": problem.messages, "completions": reply.messages}


@contextmanager
def _watched(name: str, subject: str) -> Iterator[None]:
    """Name the row on which the user's function fails or seems stuck."""
    slow = f"{name} has been judging {subject} for {SLOW_REWARD_SECONDS:g} s; still waiting."
    notice = threading.Timer(SLOW_REWARD_SECONDS, lambda: print(slow, file=sys.stderr))
    notice.daemon = True
    notice.start()
    try:
        yield
    except (Exception, SystemExit) as error:  # An exit(0) in code under test would end the run as if it were done.
        raise UserError(f"{name} failed on {subject}:\n{short_trace(error)}") from None
    finally:
        notice.cancel()


def _verdict(result: Any, name: str, reply: Reply) -> Verdict:
    """A result is a number, or a dict with a `score`."""
    score = result
    extra = {}
    if isinstance(result, dict):
        score = result.get("score")
        extra = {str(key): value for key, value in result.items() if key != "score"}
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(score):
            return Verdict(float(score), extra)
    raise UserError(f"{name} must give a finite number, but gave {result!r} for a reply to {reply.problem.where}.")
