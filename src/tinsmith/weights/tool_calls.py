"""The forms in which chat models write tool calls, and reading each of them.

transformers' reply parser is not used: it raises on a malformed call, which a model in training often writes, and it
trims the white space of a parameter's value, which may be indented code.
"""

import json
import re
import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tinsmith.weights.schemas import bare_text, json_types, properties, type_of

Schemas = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each tool's arguments, by the tool's name."""

CALL_ID_LENGTH = 9
"""Mistral's templates accept nothing but nine letters and digits."""
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Qwen3.5's template prints these values as Python does, and so the model may too."""


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))


@dataclass(frozen=True)
class ToolCall:
    """One call that a model wrote. Its name and arguments have not been checked against any tool."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=new_call_id, compare=False)

    def for_template(self) -> dict[str, Any]:
        """The call as an entry of a message's `tool_calls`."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class CallForm(ABC):
    """One way to write tool calls: a block of text that begins with one of the `openers`."""

    openers: tuple[str, ...]
    closer = ""
    """What ends a block. Without one, it runs to the end of the reply."""
    whole_answer = False
    """Whether a block counts only at the very start of the answer."""
    block: re.Pattern[str]
    """With a `closer`, this matches a block through its end. It skips over values, which may hold the closer too."""

    @abstractmethod
    def read(self, block: str, schemas: Schemas) -> list[ToolCall]:
        """The calls in a block, whose closer may be missing. Raises `ValueError` if it is malformed."""


class TaggedJson(CallForm):
    """Hermes, Qwen2.5 and Qwen3: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

    openers = ("<tool_call>",)
    closer = "</tool_call>"
    block = re.compile(r'(?:"(?:[^"\\]|\\.)*+"|(?!</tool_call>)[^"])*+</tool_call>', re.DOTALL)

    def read(self, block: str, schemas: Schemas) -> list[ToolCall]:
        body = block.removeprefix("<tool_call>").removesuffix(self.closer)
        return [_call_from(_load(body))]


class TaggedParameters(CallForm):
    """Qwen3.5: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`, a tag a line.

    A string is written bare and any other value as JSON, so only the tool's schema tells the two apart.
    """

    openers = ("<tool_call>",)
    closer = "</tool_call>"
    block = re.compile(r"(?:<parameter=.*?(?:</parameter>|\Z)|(?!</tool_call>).)*+</tool_call>", re.DOTALL)
    _function = re.compile(r"<tool_call>\s*+<function=([^>\n]+)>\s*+(.*)</function>\s*+(?:</tool_call>)?", re.DOTALL)
    _parameter = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*+(?=<parameter=|\Z)", re.DOTALL)

    def read(self, block: str, schemas: Schemas) -> list[ToolCall]:
        function = self._function.fullmatch(block)
        if function is None:
            raise ValueError("The block holds no function.")
        name, body = function.groups()
        schema = schemas.get(name, {})
        arguments = {}
        position = 0
        while position < len(body):
            parameter = self._parameter.match(body, position)
            if parameter is None:
                raise ValueError("The function holds something other than parameters.")
            key, text = parameter.groups()
            arguments[key] = _typed_value(text, properties(schema).get(key, schema.get("additionalProperties")), schema)
            position = parameter.end()
        return [ToolCall(name, arguments)]


class BareJson(CallForm):
    """Llama 3: the whole answer is `{"name": ..., "parameters": {...}}`, or several of those with `;` between them.

    An answer in JSON looks the same, so it is a call only if it names one of the tools.
    """

    openers = ("<|python_tag|>", "{")
    whole_answer = True

    def read(self, block: str, schemas: Schemas) -> list[ToolCall]:
        rest = block.removeprefix("<|python_tag|>").strip()
        calls = []
        while rest:
            value, end = _DECODER.raw_decode(rest)
            calls.append(_call_from(value))
            rest = rest[end:].lstrip("; \n")
        if not calls or any(call.name not in schemas for call in calls):
            raise ValueError("The JSON names no tool.")
        return calls


class JsonList(CallForm):
    """Mistral: `[TOOL_CALLS] [{"name": ..., "arguments": {...}}, ...]`, to the end of the reply."""

    openers = ("[TOOL_CALLS]",)

    def read(self, block: str, schemas: Schemas) -> list[ToolCall]:
        values = _load(block.removeprefix("[TOOL_CALLS]"))
        if not isinstance(values, list) or not values:
            raise ValueError("The calls are not a list.")
        return [_call_from(value) for value in values]


FORMS = (TaggedJson(), TaggedParameters(), JsonList(), BareJson())


def _typed_value(text: str, schema: object, root: Mapping[str, Any]) -> Any:
    """The value that a parameter's text stands for. What fits none of its schema's types is a string."""
    bare = bare_text(schema, root)
    if bare is not None:
        return None if bare.nullable and text in ("null", "None") else text
    types = json_types(schema, root)
    try:
        value = _load(PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    if not types or type_of(value) in types:
        return value
    return text


def read_call(name: str, arguments: str) -> ToolCall:
    """For a form that has the name apart from the JSON. Raises `ValueError` if that is malformed."""
    return _call_from({"name": name, "arguments": arguments})


def _call_from(value: object) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("The call has no name.")
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):  # Some models encode them a second time.
        arguments = _load(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("The call's arguments are not an object.")
    return ToolCall(value["name"], arguments)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON.")


# Models write line breaks within strings as they are, which only the lenient decoder reads.
_DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)
_load = _DECODER.decode
