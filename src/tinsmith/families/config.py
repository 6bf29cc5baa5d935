"""Reading the JSON files of a Hugging Face folder."""

import json
from pathlib import Path
from typing import Any

from tinsmith.errors import UserError

Config = dict[str, Any]
"""The content of a `config.json`."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object.")
    return content


def read_end_tokens(folder: Path, config: Config) -> tuple[int, ...]:
    """The tokens that end a text. Those of `generation_config.json` take precedence."""
    tokens = None
    generation = folder / "generation_config.json"
    if generation.exists():
        tokens = read_json(generation).get("eos_token_id")
    if tokens is None:
        tokens = config.get("eos_token_id")
    if isinstance(tokens, int):
        return (tokens,)
    return tuple(tokens or ())
