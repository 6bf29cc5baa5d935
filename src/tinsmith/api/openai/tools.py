"""The options that give a reply its form: `tools`, `tool_choice` and `response_format`."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from tinsmith.api.openai.options import KnownOptions
from tinsmith.errors import UserError
from tinsmith.protocol.wire import limits
from tinsmith.protocol.wire.bodies import brief
from tinsmith.protocol.wire.fields import Request

Schema = dict[str, Any]
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class JsonSchema(KnownOptions):
    """The schema is enforced whatever `strict` says. The model sees none of this."""

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    content: Schema | None = Field(None, alias="schema")


class ResponseFormat(KnownOptions):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def answer_schema(self) -> Schema | None:
        """What the answer must fit, unless it is plain text."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise UserError("response_format must have a json_schema if its type is json_schema, and only then.")
        if self.json_schema is not None:
            _check_size(self.json_schema.content, "response_format")
            return self.json_schema.content or {}
        if self.type == "json_object":
            return {"type": "object"}
        return None


class FunctionName(Request):
    name: str


class NamedTool(Request):
    function: FunctionName


class AllowedTools(KnownOptions):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(fail_fast=True, min_length=1, max_length=limits.TOOLS)


class ToolChoice(KnownOptions):
    """One tool that must be called, or those that may be."""

    type: Literal["function", "allowed_tools"]
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    parameters: Schema
    strict: bool
    """Whether its arguments must always fit its parameters."""


@dataclass(frozen=True)
class CallRules:
    """Which calls a reply may or must hold."""

    tools: list[Tool]
    required: bool
    several: bool
    enforced: bool
    """Whether these rules need a grammar. Otherwise the model writes freely, and its calls are only read."""


def read_call_rules(given: list[dict[str, Any]], choice: str | ToolChoice, several: bool) -> CallRules | None:
    """`None` if no tool may be called."""
    _check_size(given, "tools")
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(given):
        tool = _read_tool(entry, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise UserError(f"tools has two functions named {tool.name}.")
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if not tools:
        raise UserError("This tool_choice needs tools.")

    names = list(tools)
    required = choice == "required"
    if isinstance(choice, ToolChoice):
        if choice.type == "function" and choice.function:
            names = [choice.function.name]
            required = True
            several = False
        elif choice.type == "allowed_tools" and choice.allowed_tools:
            names = list(dict.fromkeys(named.function.name for named in choice.allowed_tools.tools))
            required = choice.allowed_tools.mode == "required"
        else:
            raise UserError(f"tool_choice.{choice.type} must be given.")
    for name in names:
        if name not in tools:
            raise UserError(f"tool_choice names {brief(name)}, which is not among the tools.")
    chosen = [tools[name] for name in names]
    enforced = required or len(chosen) < len(tools) or any(tool.strict for tool in chosen)
    return CallRules(chosen, required, several, enforced)


def _read_tool(entry: dict[str, Any], place: str) -> Tool:
    function = entry.get("function")
    if entry.get("type") != "function" or not isinstance(function, dict):
        raise UserError(f"{place} must have the type 'function' and a function; no other kind of tool is supported.")
    name = function.get("name")
    if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
        raise UserError(f"{place}.function.name must have 1 to 128 letters, digits or any of _ . : / -.")
    parameters = function.get("parameters") or NO_PARAMETERS
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise UserError(f"{place}.function.parameters must be the JSON schema of an object.")
    strict = function.get("strict")
    if not isinstance(strict, bool | None):
        raise UserError(f"{place}.function.strict must be true or false.")
    return Tool(name, {"type": "object"} | parameters, bool(strict))


def _check_size(given: object, option: str) -> None:
    size = len(json.dumps(given, ensure_ascii=False))
    if size > limits.SCHEMA_CHARACTERS:
        raise UserError(f"{option} has {size:,} characters as JSON, and may have {limits.SCHEMA_CHARACTERS:,}.")
