"""Reading a request's options: each is honoured, changes nothing here, or is refused in a sentence that names it."""

import re
from typing import Any, ClassVar, Self, TypeVar

from pydantic import ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from tinsmith.errors import UserError
from tinsmith.protocol.wire.bodies import MOST_FAULTS, brief
from tinsmith.protocol.wire.fields import Request

KINDS = {
    "bool": "true or false",
    "dict": "an object",
    "finite": "a finite number",
    "float": "a number",
    "int": "a whole number",
    "list": "a list",
    "model": "an object",
    "string": "a string",
}
"""What a value must be, by the first word of pydantic's name for the fault."""
DEMANDS = {
    "greater_than": "be more than {gt}",
    "greater_than_equal": "be at least {ge}",
    "less_than": "be less than {lt}",
    "less_than_equal": "be at most {le}",
    "literal_error": "be {expected}",
    "missing": "be given",
    "string_pattern_mismatch": "not hold the NUL character",
    "string_too_long": "have at most {max_length} characters",
    "string_too_short": "not be empty",
    "too_long": "have at most {max_length} entries",
    "too_short": "not be empty",
    "unknown_part": "be an object of the type 'text' or 'image_url'",
}
FORM = re.compile(r"str|constrained-\w+|bool|.*\[.*|[A-Z]\w+")
"""How pydantic names one of a field's several forms, within the place of a fault."""


class KnownOptions(Request):
    """An object of options. One that is not a field is refused, unless its value is null or listed as harmless."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    harmless: ClassVar[dict[str, list[object]]] = {}
    """For options of other servers, the values that ask for what Tinsmith does anyway."""

    @model_validator(mode="after")
    def _refuse_others(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is None or value in self.harmless.get(name, []):
                continue
            if name in self.harmless:
                raise ValueError(f"Tinsmith does not support this value of the option {name}; leave the option out.")
            raise ValueError(f"Tinsmith does not support the option {brief(name)}; leave it out.")
        return self


Body = TypeVar("Body", bound=Request)


def read_body(kind: type[Body], body: bytes) -> Body:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        raise UserError(_refusal(error)) from None


def _refusal(error: ValidationError) -> str:
    """A field with several forms fails in each. The one that was meant fails deepest, or by more than its type."""
    if error.error_count() > MOST_FAULTS:
        return f"The request has {error.error_count():,} invalid values."
    faults = error.errors(include_input=False, include_url=False)
    in_first_field = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    meant = max(in_first_field, key=lambda fault: (not fault["type"].endswith("_type"), len(_path(fault))))
    if meant["type"] == "value_error":
        return str(meant["ctx"]["error"])
    if meant["type"] == "json_invalid":
        return f"The request's body is not JSON: {meant['ctx']['error']}."
    forms = [meant]
    if meant["type"].endswith("_type"):
        forms = [fault for fault in in_first_field if _path(fault) == _path(meant)]
    demands = dict.fromkeys(_demand(fault) for fault in forms)
    return f"{_name(meant)} must {' or '.join(demands).replace(' or be ', ' or ')}."


def _path(fault: ErrorDetails) -> list[int | str]:
    return [part for part in fault["loc"] if not FORM.fullmatch(str(part))]


def _name(fault: ErrorDetails) -> str:
    """Such as `messages[2].role`."""
    if fault["loc"][-1:] == ("[key]",):
        return f"Each key of {fault['loc'][0]}"
    parts = [f"[{part}]" if isinstance(part, int) else f".{part}" for part in _path(fault)]
    return brief("".join(parts).lstrip(".")) or "The request"


def _demand(fault: ErrorDetails) -> str:
    if fault["type"] in DEMANDS:
        bounds: dict[str, Any] = {name: _plain(value) for name, value in fault.get("ctx", {}).items()}
        return DEMANDS[fault["type"]].format(**bounds)
    return f"be {KINDS.get(fault['type'].partition('_')[0], 'another value')}"


def _plain(bound: object) -> object:
    """2.0 reads better as 2."""
    if isinstance(bound, float) and bound.is_integer():
        return int(bound)
    return bound
