"""gpt-oss's chat format, in which a reply is a row of messages, and each has a channel and may have a recipient.

    <|channel|>analysis<|message|>THINKING<|end|><|start|>assistant<|channel|>final<|message|>ANSWER

A message to `functions.NAME` is a call, and its text is the arguments as JSON. It ends the turn.
"""

import enum
import re
from collections.abc import Mapping
from typing import Any

from tinsmith.errors import UserError
from tinsmith.weights.reply_parts import ReplyParts
from tinsmith.weights.tool_calls import read_call

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, END_OF_CALL, END_OF_ANSWER = "<|end|>", "<|call|>", "<|return|>"
HEADER_STARTS = (START, CHANNEL, " to=")
"""The prompt has already begun the first message. A recipient may stand before the channel, or after it."""
ENDS = (END, END_OF_CALL, END_OF_ANSWER)
RECIPIENT = re.compile(r"\sto=([^\s<]+)")
FUNCTIONS = "functions."
EFFORTS = ("low", "medium", "high")
"""The levels of thinking that the model knows. It cannot be told not to think."""


class Reading(enum.Enum):
    """What the held text belongs to."""

    HEADER = enum.auto()
    THINKING = enum.auto()
    ANSWER = enum.auto()
    CALL = enum.auto()


class HarmonyParser:
    """Splits one reply as its text arrives, as `ReplyParser` does for the other formats.

    The `analysis` channel is thinking. Every other message without a recipient is answer, as is text with no header.
    """

    def __init__(self, reads_calls: bool) -> None:
        self._reads_calls = reads_calls
        self._reading = Reading.HEADER
        self._held = ""
        self._recipient = ""

    def feed(self, text: str, *, last: bool = False) -> ReplyParts:
        """Take the reply's next text, decoded with its special tokens."""
        self._held += text
        parts = ReplyParts()
        while self._read_header(last) and self._read_body(parts, last):
            self._reading = Reading.HEADER
        return parts

    def _read_header(self, last: bool) -> bool:
        """Whether a message's text has been reached. A header that the reply's end cuts off is dropped."""
        if self._reading is not Reading.HEADER:
            return True
        if not self._held.startswith(HEADER_STARTS):
            if not last and any(start.startswith(self._held) for start in HEADER_STARTS):
                return False
            self._reading = Reading.ANSWER
            return True
        header, found, rest = self._held.partition(MESSAGE)
        if not found:
            return False
        self._held = rest
        recipient = RECIPIENT.search(header)
        if recipient:
            self._recipient = recipient[1]
            self._reading = Reading.CALL
        elif f"{CHANNEL}analysis" in header:
            self._reading = Reading.THINKING
        else:
            self._reading = Reading.ANSWER
        return True

    def _read_body(self, parts: ReplyParts, last: bool) -> bool:
        """Move what is settled of a message's text into `parts`. Returns whether a marker has ended the message."""
        ends = [(self._held.index(end), end) for end in ENDS if end in self._held]
        if ends:
            length, end = min(ends)
        elif last:
            length, end = len(self._held), ""
        elif self._reading is Reading.CALL:
            return False
        else:
            length, end = _length_before_marker(self._held), ""
        text = self._held[:length]
        self._held = self._held[length + len(end) :]
        if self._reading is Reading.CALL:
            self._add_call(parts, text)
        elif self._reading is Reading.THINKING:
            parts.thinking += text
        else:
            parts.answer += text
        return bool(end)

    def _add_call(self, parts: ReplyParts, arguments: str) -> None:
        """A message to one of the model's built-in tools, such as `browser`, is no call that a client could answer."""
        try:
            if not self._reads_calls or not self._recipient.startswith(FUNCTIONS):
                raise ValueError("The recipient is none of the given tools.")
            parts.tool_calls.append(read_call(self._recipient.removeprefix(FUNCTIONS), arguments))
        except (ValueError, RecursionError):
            parts.answer += arguments
            parts.malformed_calls += 1


def _length_before_marker(text: str) -> int:
    """How much of a text lies before what may become one of the `ENDS`."""
    start = text.rfind("<")
    if start >= 0 and any(end.startswith(text[start:]) for end in ENDS):
        return start
    return len(text)


def is_harmony(template: str) -> bool:
    return CHANNEL in template and MESSAGE in template


def harmony_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """A tool as gpt-oss's template reads it. That fails without a description, which OpenAI's API does not ask for."""
    function = tool["function"]
    return {**tool, "function": {**function, "description": function.get("description") or ""}}


def harmony_message(message: Mapping[str, Any]) -> dict[str, Any]:
    """A message as gpt-oss's template reads it. That would silently leave out all calls but the first."""
    calls = message.get("tool_calls")
    if isinstance(calls, list) and len(calls) > 1:
        raise UserError("This model's chat template takes one tool call in a message; give each call its own message.")
    # Beside a call, the template takes the content for thinking, and refuses to have both.
    if message.get("reasoning_content") and not (calls and message.get("content")):
        return {**message, "thinking": message["reasoning_content"]}
    return dict(message)
