"""The trainer's settings. The key `algorithm` chooses the class that a config file is checked against."""

from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from tinsmith.errors import UserError
from tinsmith.rl.config import reinforcement, shared
from tinsmith.rl.config_file import explain_invalid, read_settings

_CLASSES: list[type[shared.RunConfig]] = [reinforcement.Config]
SCHEMAS = {name: schema for schema in _CLASSES for name in get_args(schema.model_fields["algorithm"].annotation)}
"""The class for each algorithm."""


def load_config(path: Path, overrides: Sequence[str] = ()) -> shared.RunConfig:
    """Read and check a config file, with overrides such as `actor.learning_rate=1e-5`."""
    settings = read_settings(path, overrides)
    schema = SCHEMAS.get(str(settings.get("algorithm")).lower(), reinforcement.Config)
    try:
        return schema.model_validate(settings, context=path.parent)
    except ValidationError as error:
        raise UserError(f"{path}: {explain_invalid(error, schema)}.") from None
