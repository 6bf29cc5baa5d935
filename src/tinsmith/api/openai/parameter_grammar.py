"""The grammar of a call's arguments in Qwen3.5's form, where each is `<parameter=KEY>`, a value and a closing tag."""

import json
import re
from typing import Any

from tinsmith.api.openai.lark import Lark, literal, one_of
from tinsmith.api.openai.tools import Schema, Tool
from tinsmith.errors import UserError
from tinsmith.protocol.wire.bodies import brief
from tinsmith.weights.schemas import ANNOTATIONS, END_PARAMETER, BareText, bare_text, properties

ENFORCED_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
"""Of the schema of all the arguments. That of a single one may have any keyword that llguidance knows."""
KEY = re.compile(r"[^>\n]+")
CLOSING = f"\n{END_PARAMETER}\n"


def call_style(tool: Tool) -> dict[str, Any]:
    """JSON as templates write it. Unless the tool is strict, a keyword that cannot be enforced is passed over."""
    return {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": not tool.strict}


def parameters_grammar(lark: Lark, tool: Tool, label: str) -> str:
    """The parameters come in the order of the schema. `label` names that in a refusal."""
    schema = tool.parameters
    others = sorted(schema.keys() - ENFORCED_KEYWORDS - ANNOTATIONS)
    if others and tool.strict:
        raise UserError(
            f"{label} cannot be enforced: in this model's calls, {brief(others[0])} cannot span parameters."
        )
    required = schema.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise UserError(f"{label} cannot be enforced: required must be a list of names.")

    additional = schema.get("additionalProperties", True)
    declared = dict(properties(schema))
    for key in required:
        declared.setdefault(key, additional)
    if "properties" not in schema and not required and additional is True:
        value = lark.terminal(f"{lark.text_without(END_PARAMETER)} {literal(CLOSING)}")
        return rf"(/<parameter=[^>\n]+>\n/ {value})*"

    parameters = []
    needed = set(required)
    for key, value_schema in declared.items():
        if value_schema is False and key not in needed:
            continue
        if not KEY.fullmatch(key):
            raise UserError(f"{label} cannot be enforced: this model cannot write the parameter name '{brief(key)}'.")
        opening = literal(f"<parameter={key}>\n")
        parameter = f"({opening} {_value(lark, value_schema, tool, label)})"
        parameters.append(parameter if key in needed else f"{parameter}?")
    return " ".join(parameters)


def _value(lark: Lark, schema: Any, tool: Tool, label: str) -> str:
    """A value with its closing tag."""
    text = bare_text(schema, tool.parameters)
    if text is not None:
        return lark.terminal(f"{_text(lark, text)} {literal(CLOSING)}")
    standalone: Schema = {"allOf": [_with_moved_references(schema)]}
    if '"$ref"' in json.dumps(schema):
        standalone["$defs"] = {"root": _with_moved_references(tool.parameters)}
    return f"{lark.json(standalone, call_style(tool), label)} {literal(CLOSING)}"


def _text(lark: Lark, text: BareText) -> str:
    if text.choices:
        forms = [literal(choice) for choice in text.choices]
    else:
        longest = "" if text.longest is None else text.longest
        forms = [f"{lark.text_without(END_PARAMETER)} & /(?s:.{{{text.shortest},{longest}}})/"]
    if text.nullable:
        forms += ['"null"', '"None"']
    return one_of(forms)


def _with_moved_references(schema: Any) -> Any:
    """A copy whose references still hold once the tool's whole schema has moved to `#/$defs/root`."""
    if isinstance(schema, list):
        return [_with_moved_references(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _with_moved_references(value) for key, value in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/root{reference[1:]}"
    return moved
