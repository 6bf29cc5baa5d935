"""A chat's messages, as clients send them and as chat templates expect them."""

import json
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Discriminator, Field, Tag

from tinsmith.api.openai.images import ImagePart
from tinsmith.errors import UserError
from tinsmith.protocol.wire.fields import Request


class TextPart(Request):
    type: Literal["text"]
    text: str


def _class_of(part: object) -> str | None:
    """By the name of its class, which refusals leave out of a field's name."""
    kind = part.get("type") if isinstance(part, dict) else getattr(part, "type", None)
    return {"text": "TextPart", "image_url": "ImagePart"}.get(str(kind))


Part = Annotated[
    Annotated[TextPart, Tag("TextPart")] | Annotated[ImagePart, Tag("ImagePart")],
    Discriminator(_class_of, custom_error_type="unknown_part", custom_error_message="The part is unknown"),
]


class Message(Request):
    """One message of a chat."""

    model_config = ConfigDict(extra="allow")  # Such as `name` and `tool_calls`, which are the template's business.

    role: str
    content: Annotated[list[Part], Field(fail_fast=True)] | str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content if isinstance(part, TextPart))
        return self.content or ""

    @property
    def images(self) -> list[ImagePart]:
        if isinstance(self.content, list):
            return [part for part in self.content if isinstance(part, ImagePart)]
        return []

    def for_template(self) -> dict[str, Any]:
        """The message as chat templates expect it: with one text unless it has images, and `developer` as `system`."""
        message = self.model_dump(exclude_none=True)
        if self.images:
            message["content"] = [part if part["type"] == "text" else {"type": "image"} for part in message["content"]]
        else:
            message["content"] = self.text
        if self.role == "developer":
            message["role"] = "system"
        if "reasoning" in message:  # vLLM's name for it.
            message.setdefault("reasoning_content", message["reasoning"])
        if message.get("tool_calls") == []:  # Llama 3's template takes the key alone for a call.
            del message["tool_calls"]
        if isinstance(message.get("tool_calls"), list):
            for call in message["tool_calls"]:
                if isinstance(call, dict):
                    _decode_arguments(call.get("function", call))
                    _order_function(call)
        _decode_arguments(message.get("function_call"))
        return message


class _Arguments(dict[str, Any]):
    """A tool call's arguments. For the templates that print them or join them to a text, they are the client's text."""

    def __init__(self, decoded: dict[str, Any], text: str) -> None:
        super().__init__(decoded)
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __add__(self, following: str) -> str:
        return self._text + following

    def __radd__(self, preceding: str) -> str:
        return preceding + self._text


def _decode_arguments(function: object) -> None:
    """Clients send a call's arguments as JSON text, and most templates expect an object, which they encode."""
    if not isinstance(function, dict) or not isinstance(function.get("arguments"), str):
        return
    text = function["arguments"]
    try:
        arguments = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise UserError(f"The arguments of an earlier tool call must be a JSON object, not {text[:80]!r}.")
    function["arguments"] = _Arguments(arguments, text)


def _order_function(call: dict[str, Any]) -> None:
    """Mistral's templates print the whole object. OpenAI's client puts the arguments first, and adds other keys."""
    function = call.get("function")
    if isinstance(function, dict):
        call["function"] = {key: function[key] for key in ("name", "arguments") if key in function}
