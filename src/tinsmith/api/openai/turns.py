"""The assistant's message of one chat choice, with its thinking and its tool calls apart from its answer."""

import json
import re

from tinsmith.weights.harmony import HarmonyParser
from tinsmith.weights.replies import ReplyParser
from tinsmith.weights.tool_calls import ToolCall

STRING_OR_INFINITY = re.compile(r'("(?:[^"\\]|\\.)*+")|Infinity')


class Turn:
    """Turns one choice's text into a message, or into the deltas of a streamed one. A call comes in one delta."""

    def __init__(self, parser: ReplyParser | HarmonyParser, several_calls: bool, streamed: bool) -> None:
        self._parser = parser
        self._several_calls = several_calls
        self._streamed = streamed
        self._begun = False
        self._calls = 0

    def extend(self, text: str, finish_reason: str | None) -> tuple[dict[str, object], str | None]:
        """What the text adds to the message, and the choice's finish reason."""
        parts = self._parser.feed(text, last=finish_reason is not None)
        calls = parts.tool_calls
        if not self._several_calls:
            calls = calls[: 1 - self._calls]

        message: dict[str, object] = {} if self._begun else {"role": "assistant"}
        self._begun = True
        message["content"] = parts.answer
        if parts.thinking:
            message["reasoning_content"] = parts.thinking
        if calls:
            message["tool_calls"] = [self._call_json(call, index) for index, call in enumerate(calls, self._calls)]
            self._calls += len(calls)
            if not self._streamed:
                message["content"] = parts.answer or None
        if finish_reason == "stop" and self._calls:
            finish_reason = "tool_calls"
        return message, finish_reason

    def _call_json(self, call: ToolCall, index: int) -> dict[str, object]:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        # A number too large for a float was read as infinity, for which JSON has no word.
        arguments = STRING_OR_INFINITY.sub(lambda match: match[1] or "1e999", arguments)
        function = {"name": _encodable(call.name), "arguments": _encodable(arguments)}
        entry: dict[str, object] = {"id": call.id, "type": "function", "function": function}
        if self._streamed:
            entry["index"] = index
        return entry


def _encodable(text: str) -> str:
    """A model may write the escape of half a surrogate pair, which has to stay an escape."""
    return text.encode(errors="backslashreplace").decode()
