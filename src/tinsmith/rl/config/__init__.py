"""The trainer's settings. The key `algorithm` chooses the class that a config file is checked against."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from tinsmith.errors import UserError
from tinsmith.rl.config import reinforcement, shared, supervised
from tinsmith.rl.config_file import MisplacedOverrideError, explain_invalid, read_settings
from tinsmith.rl.key_hints import all_keys, hint_for

_CLASSES: list[type[shared.RunConfig]] = [supervised.SftConfig, supervised.DpoConfig, reinforcement.Config]
SCHEMAS = {name: schema for schema in _CLASSES for name in get_args(schema.model_fields["algorithm"].annotation)}
"""The class for each algorithm."""
_RECIPES = {
    "rloo": 'grpo.baseline = "leave-one-out"',
    "dr_grpo": 'grpo.divide_by_std = false and update.aggregation = "constant"',
    "dapo": "dapo.dynamic_sampling = true, actor.clip_high = 0.28 and a dapo.overlong_buffer",
    "gspo": 'actor.loss = "gspo"',
    "cispo": 'actor.loss = "cispo"',
}
"""Methods that have a name of their own elsewhere, and are settings of GRPO here."""


def load_config(path: Path | None, overrides: Sequence[str] = ()) -> shared.RunConfig:
    """Read and check a config file, with overrides such as `actor.learning_rate=1e-5`. They may be all there is."""
    try:
        settings = read_settings(path, overrides)
    except MisplacedOverrideError as error:
        hints = (hint_for(error.key, None, schema) for schema in reversed(_CLASSES))
        raise UserError(f"{error}{next(filter(None, hints), '')}.") from None
    prefix = f"{path}: " if path else ""
    algorithm = str(settings.get("algorithm")).lower()
    if algorithm not in SCHEMAS:
        raise UserError(f"{prefix}{_explain_algorithm(settings)}.")
    schema = SCHEMAS[algorithm]
    try:
        return schema.model_validate(settings, context=path.parent if path else None)
    except ValidationError as error:
        problem = _key_of_another_algorithm(error, algorithm) or explain_invalid(error, schema)
        raise UserError(f"{prefix}{problem}.") from None


def _explain_algorithm(settings: dict[str, Any]) -> str:
    names = ", ".join(SCHEMAS)
    if "algorithm" not in settings:
        return f"the key algorithm is required, and is one of {names}"
    given = settings["algorithm"]
    if isinstance(given, dict):
        return f"algorithm is not a section, but one of {names}{hint_for('algorithm', given, reinforcement.Config)}"
    recipe = _RECIPES.get(str(given).lower())
    hint = f"; for that, use grpo with {recipe}" if recipe else ""
    return f"algorithm should be one of {names}, but is {given!r}{hint}"


def _key_of_another_algorithm(error: ValidationError, algorithm: str) -> str | None:
    known_elsewhere = {key for schema in _CLASSES for key in all_keys(schema)}
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden" and key in known_elsewhere:
            return f"{key} has no effect when algorithm is {algorithm}"
    return None
