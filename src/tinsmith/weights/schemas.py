"""What a tool's JSON schema says of one parameter, for the models that write strings without quotes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MOST_SCHEMAS_IN_A_UNION = 256
TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
}
END_PARAMETER = "</parameter>"
ANNOTATIONS = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "$comment",
    "$schema",
}
"""The keywords that ask nothing of a value."""


@dataclass(frozen=True)
class BareText:
    """A parameter whose value is its text as it stands."""

    choices: list[str]
    """If there are any, it is one of these."""
    shortest: int
    longest: int | None
    nullable: bool


def bare_text(schema: object, root: Mapping[str, Any]) -> BareText | None:
    """`None` unless the schema is that of a simple string, or of that or null. Any other value is written as JSON."""
    nullable = False
    rules = _opened(schema, root)
    members = rules.get("anyOf")
    if rules.keys() == {"anyOf"} and isinstance(members, list) and len(members) == 2:
        others = [one for one in (_opened(member, root) for member in members) if one != {"type": "null"}]
        if len(others) != 1:
            return None
        nullable = True
        [rules] = others

    declared = rules.pop("type", None)
    if rules.keys() in ({"enum"}, {"const"}):
        choices = rules.get("enum", [rules.get("const")])
        if declared not in (None, "string") or not isinstance(choices, list) or not choices:
            return None
        is_text = all(isinstance(choice, str) and END_PARAMETER not in choice for choice in choices)
        return BareText(choices, 0, None, nullable) if is_text else None

    if declared in (["string", "null"], ["null", "string"]):
        nullable = True
    elif declared != "string":
        return None
    shortest = rules.pop("minLength", 0)
    longest = rules.pop("maxLength", None)
    if rules or type(shortest) is not int or type(longest) not in (int, type(None)):
        return None
    return BareText([], shortest, longest, nullable)


def _opened(schema: object, root: Mapping[str, Any]) -> dict[str, Any]:
    """A schema's rules, or those of the schema that it only refers to."""
    if isinstance(schema, dict) and schema.keys() - ANNOTATIONS == {"$ref"} and isinstance(schema["$ref"], str):
        schema = _referenced(schema["$ref"], root)
    if not isinstance(schema, dict):
        return {}
    return {keyword: value for keyword, value in schema.items() if keyword not in ANNOTATIONS}


def properties(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """The schema of each property of an object."""
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def _alternatives(schema: object, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The schemas that a value may follow, once unions and references into `root` have been opened."""
    found: list[Mapping[str, Any]] = []
    unopened = [schema]
    opened: set[int] = set()  # References may form a loop.
    for _ in range(MOST_SCHEMAS_IN_A_UNION):
        if not unopened:
            return found
        one = unopened.pop()
        if id(one) in opened:
            continue
        opened.add(id(one))
        if not isinstance(one, dict):
            found.append({})
            continue
        members = one.get("anyOf") or one.get("oneOf") or one.get("allOf")
        if "type" not in one and isinstance(one.get("$ref"), str):
            unopened.append(_referenced(one["$ref"], root))
        elif "type" not in one and isinstance(members, list):
            unopened.extend(reversed(members))
        else:
            found.append(one)
    return [{}]  # There are too many to look through for each value, so it may be anything.


def json_types(schema: object, root: Mapping[str, Any]) -> set[str]:
    """The types that a schema allows, where an integer is a `number`. It is empty if the schema does not say."""
    types: set[str] = set()
    for one in _alternatives(schema, root):
        declared = one.get("type")
        if isinstance(declared, str):
            types.add(declared)
        elif isinstance(declared, list):
            types.update(name for name in declared if isinstance(name, str))
        elif "const" in one:
            types.add(type_of(one["const"]))
        elif isinstance(one.get("enum"), list):
            types.update(TYPE_NAMES.get(kind, "object") for kind in set(map(type, one["enum"])))
        else:
            return set()
    return {"number" if name == "integer" else name for name in types}


def type_of(value: object) -> str:
    """JSON's name for the type of a value."""
    return TYPE_NAMES.get(type(value), "object")


def _referenced(reference: str, root: Mapping[str, Any]) -> object:
    target: object = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target
