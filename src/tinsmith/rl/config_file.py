"""Reading settings from a TOML file and `key=value` overrides, and saying in one sentence what is wrong with them."""

import contextlib
import json
import re
import tomllib
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from tinsmith.errors import UserError
from tinsmith.rl.key_hints import hint_for
from tinsmith.rl.text_files import read_text

_LENGTHS = ("steps", "epochs")


def read_settings(path: Path | None, overrides: Sequence[str]) -> dict[str, Any]:
    """The file's settings with the overrides applied, as nested dicts that have not been checked."""
    text = read_text(path) if path else ""
    try:
        settings = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}{_lookalike_hint(text, error)}.") from None
    # A length on the command line replaces the file's, in whichever unit that is.
    given = {key.strip() for key, _, value in (override.partition("=") for override in overrides) if value}
    removed = {override.removesuffix("=").strip() for override in overrides if override.endswith("=")}
    if given.intersection(_LENGTHS):
        for key in set(_LENGTHS) - removed:
            settings.pop(key, None)
    for override in overrides:
        _apply_override(settings, override)
    return settings


class MisplacedOverrideError(UserError):
    """An override such as `model.path=x` treats a value as a section."""

    def __init__(self, override: str, section: str) -> None:
        super().__init__(f"The override {override} cannot apply, because {section} is not a section")
        self.key = override.partition("=")[0].strip()


def explain_invalid(error: ValidationError, schema: type[BaseModel]) -> str:
    """The most useful of the problems that pydantic found in settings for `schema`."""
    problems = error.errors()
    # A misspelt key also leaves the right one missing, and the misspelling is the more useful to hear of.
    unknown_keys = [problem for problem in problems if problem["type"] == "extra_forbidden"]
    problem = (unknown_keys or problems)[0]
    key = ".".join(map(str, problem["loc"]))
    match problem["type"]:
        case "missing":
            return f"the key {key} is required"
        case "extra_forbidden":
            return f"there is no key {key}{hint_for(key, problem['input'], schema)}"
        case "string_type" if isinstance(problem["input"], dict):
            return f"{key} is not a section{hint_for(key, problem['input'], schema)}"
        case "value_error":
            # A section's own check begins its message with the name of a key within that section.
            message = str(problem["ctx"]["error"])
            return f"{key}.{message}" if key else message
        case "model_type":
            return f"{key} should be a section, but is {problem['input']!r}"
    # pydantic's messages read like "Input should be greater than 0".
    _, _, expectation = problem["msg"].partition(" ")
    return f"{key} {expectation}, but is {problem['input']!r}"


def _lookalike_hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Text pasted from a web page may hold characters that only look like TOML's own."""
    place = re.search(r"at line (\d+), column (\d+)", str(error))
    if not place:
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    column = int(place[2]) - 1
    character = line[column : column + 1]
    if character.isascii():
        return ""
    return f"; retype the {unicodedata.name(character, 'character').lower()} there"


def _apply_override(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"The override {override} must have the form key=value, such as actor.learning_rate=1e-5.")
    *sections, name = key.strip().split(".")
    table = settings
    for section in sections:
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            raise MisplacedOverrideError(override, section)
    if not text:
        if table.pop(name, None) is None:
            raise UserError(f"The override {override} has no value, and the config has no {key} to remove.")
    elif text.startswith(("[", "{", '"', "'")) or any(map(_is_untyped, sections)):
        table[name] = _parse_value(text)
    elif {"chat_template_kwargs", "kwargs"} & set(sections):
        # Nothing declares these keys' types, and as text "false" would count as true.
        table[name] = _parse_value(text.lower() if text in ("True", "False") else text)
    else:
        # Every other key converts plain text to its own type.
        table[name] = text


def _is_untyped(section: str) -> bool:
    return section == "backend_config" or section.endswith("kwargs")


def _parse_value(text: str) -> Any:
    """A value as it is written in TOML or in JSON. Anything else is a string."""
    with contextlib.suppress(ValueError):
        return tomllib.loads(f"value = {text}")["value"]
    with contextlib.suppress(ValueError):
        return json.loads(text)
    # As text, Python's spelling of false would be true to a template.
    return {"True": True, "False": False}.get(text, text)
