"""The parts of a chat model's reply, in whichever format it wrote them."""

from dataclasses import dataclass, field
from typing import Any

from tinsmith.weights.tool_calls import ToolCall


@dataclass
class ReplyParts:
    """A reply, or what a piece of it adds to each part."""

    thinking: str = ""
    answer: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    malformed_calls: int = 0
    """How many blocks began as calls and could not be read. Their text is part of the answer."""

    def add(self, following: "ReplyParts") -> None:
        self.thinking += following.thinking
        self.answer += following.answer
        self.tool_calls += following.tool_calls
        self.malformed_calls += following.malformed_calls

    def for_template(self) -> dict[str, Any]:
        """The assistant's message, for the chat's next turn."""
        message: dict[str, Any] = {"role": "assistant", "content": self.answer}
        if self.thinking:
            message["reasoning_content"] = self.thinking
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message
