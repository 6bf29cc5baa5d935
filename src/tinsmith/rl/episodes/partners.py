"""Who answers the model in an episode: the user's tools, or the user's environment."""

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from tinsmith.errors import UserError
from tinsmith.rl.config import episodes as sections
from tinsmith.rl.episodes import user_side
from tinsmith.rl.episodes.processes import EpisodeProcess, Host
from tinsmith.rl.episodes.template import tokens_between
from tinsmith.rl.problems import Messages, Problem
from tinsmith.rl.prompts import Chat
from tinsmith.rl.rollouts import Episode
from tinsmith.weights.replies import ReplyFormat, ReplyParts
from tinsmith.weights.tool_calls import ToolCall

_PROMPT_ENDING = 16
"""This many of a prompt's last tokens show whether it opens the model's thinking."""


@dataclass(frozen=True)
class Turn:
    """One turn of the model."""

    context: list[int]
    tokens: list[int]
    is_last: bool
    """Whether a limit leaves no room for another."""


class Partner(Protocol):
    """Answers the turns of any number of episodes. What belongs to one is in its `Episode` and its process."""

    host: Host

    @property
    def settings(self) -> sections.Episodes: ...

    async def begin(self, process: EpisodeProcess, problem: Problem, seed: int) -> Messages:
        """The messages that the episode starts from. All episodes of a group have the same `seed`."""

    async def answer(self, process: EpisodeProcess, episode: Episode, turn: Turn) -> Messages | None:
        """Record the turn in `episode`, and give the messages that follow it. `None` if the episode is complete."""

    async def end(self, process: EpisodeProcess) -> None: ...


class Tools:
    """Runs the calls in a turn. A turn without any is the model's final answer."""

    def __init__(self, settings: sections.Tools, chat: Chat) -> None:
        """From here on, `chat` shows the model the tools."""
        self.settings = settings
        self.host = Host(partial(user_side.Toolbox, Path(settings.file), settings.functions), settings.file)
        self._names = settings.functions
        self._chat = chat
        self._format = ReplyFormat.of(chat.tokenizer)
        self._pattern = re.compile(settings.call_pattern, re.DOTALL) if settings.call_pattern else None
        if self._pattern is None:
            if self._format.calls is None:
                raise UserError(
                    "The chat template has no tool calls in a form that Tinsmith reads; give another as "
                    "data.chat_template, or describe your own form in the prompt and in tools.call_pattern."
                )
            chat.variables["tools"] = self.host.description
        self._check_template()

    def _check_template(self) -> None:
        """A template that cannot hold a tool's result is refused now, and not at the first call."""
        call = ToolCall(self._names[0], {})
        turn = ReplyParts(answer="call", tool_calls=[] if self._pattern else [call]).for_template()
        messages = [{"role": "user", "content": "question"}, turn]
        tokens_between(self._chat, messages, [_result_message(call, "result")], [0])

    async def begin(self, process: EpisodeProcess, problem: Problem, seed: int) -> Messages:
        return problem.messages

    async def answer(self, process: EpisodeProcess, episode: Episode, turn: Turn) -> Messages | None:
        calls = self._read_turn(episode, turn)
        if not calls:
            return None
        results: Messages = []
        if turn.is_last:  # Nobody would read the results.
            return results
        for call in calls:
            episode.tool_calls += 1
            text, ran = await process.call("call", call.name, call.arguments)
            if not ran:
                episode.tool_calls -= 1
                episode.invalid_calls += 1
            results.append(_result_message(call, text))
        return results

    def _read_turn(self, episode: Episode, turn: Turn) -> list[ToolCall]:
        """Add the turn's message to the episode, and give its calls."""
        if self._pattern:
            text = self._chat.decode(turn.tokens)
            episode.messages.append({"role": "assistant", "content": text})
            return _numbered([self._call_of(match) for match in self._pattern.finditer(text)], episode)
        decode = self._chat.tokenizer.decode
        words = turn.tokens[:-1] if turn.tokens[-1] in self._chat.stop_tokens else turn.tokens
        parts = self._format.parse(decode(words), decode(turn.context[-_PROMPT_ENDING:]), self.host.description)
        parts.tool_calls = _numbered(parts.tool_calls, episode)
        episode.invalid_calls += parts.malformed_calls
        episode.messages.append(parts.for_template())
        return parts.tool_calls

    def _call_of(self, match: re.Match[str]) -> ToolCall:
        arguments = {name: text for name, text in match.groupdict().items() if text is not None}
        return ToolCall(arguments.pop("tool", self._names[0]), arguments)

    async def end(self, process: EpisodeProcess) -> None:
        pass


def _numbered(calls: list[ToolCall], episode: Episode) -> list[ToolCall]:
    """Some templates show a call's id to the model, so a random one would make a run unrepeatable."""
    earlier = sum(message["role"] == "tool" for message in episode.messages)
    return [replace(call, id=f"call{number:05}") for number, call in enumerate(calls, earlier)]


def _result_message(call: ToolCall, text: str) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": text}


class Environment:
    """Gives every turn to the episode's instance of the user's class, which answers and rewards it."""

    def __init__(self, settings: sections.Environment, chat: Chat) -> None:
        self.settings = settings
        load = partial(user_side.Environment, Path(settings.file), settings.name, settings.kwargs)
        self.host = Host(load, settings.file)
        self.takes_answers = "ground_truth" in self.host.description
        self._chat = chat

    async def begin(self, process: EpisodeProcess, problem: Problem, seed: int) -> Messages:
        offered = {
            "messages": problem.messages,
            "ground_truth": problem.ground_truth,
            "data_source": problem.data_source,
            "extra_info": problem.extra_info,
            "seed": seed,
        }
        opening = await process.call("reset", offered)
        if not opening:
            return problem.messages
        *earlier, last = problem.messages
        if isinstance(opening, str) and last["role"] == "user":  # Some templates refuse two user messages in a row.
            return [*earlier, last | {"content": f"{last['content']}\n\n{opening}"}]
        return problem.messages + _as_messages(opening)

    async def answer(self, process: EpisodeProcess, episode: Episode, turn: Turn) -> Messages | None:
        text = self._chat.decode(turn.tokens)
        episode.messages.append({"role": "assistant", "content": text})
        observation, reward, done = await process.call("step", text)
        episode.reward += reward
        return None if done else _as_messages(observation)

    async def end(self, process: EpisodeProcess) -> None:
        if process.is_idle:
            await process.call("close")


def _as_messages(observation: str | Messages) -> Messages:
    if isinstance(observation, str):
        return [{"role": "user", "content": observation}]
    return observation
