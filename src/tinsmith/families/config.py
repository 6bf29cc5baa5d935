"""Reading the JSON files of a Hugging Face folder."""

import json
import re
from pathlib import Path
from typing import Any

from tinsmith.errors import UserError

Config = dict[str, Any]
"""The content of a `config.json`."""
WHOLE_MODEL_KEYS = (
    "model_type",
    "architectures",
    "tie_word_embeddings",
    "eos_token_id",
    "quantization_config",
    "id2label",
    "num_labels",
)
"""Where these stand beside a `text_config`, they take precedence over its own."""
ADDED_TOKENS = re.compile(r'"added_tokens"\s*:\s*')


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object.")
    return content


def decoder_config(config: Config) -> Config:
    """The decoder's settings. A model with a vision tower nests them under `text_config`, beside the whole model's."""
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        return config
    return nested | {key: config[key] for key in WHOLE_MODEL_KEYS if config.get(key) is not None}


def read_end_tokens(folder: Path, config: Config) -> tuple[int, ...]:
    """The tokens that end a text: those of `generation_config.json`, or else of the config, and the tokenizer's.

    Qwen3.5 up to 9B names the token that ends a turn only in its tokenizer.
    """
    tokens = None
    generation = folder / "generation_config.json"
    if generation.exists():
        tokens = read_json(generation).get("eos_token_id")
    if tokens is None:
        tokens = config.get("eos_token_id")
    if isinstance(tokens, int):
        tokens = [tokens]
    of_tokenizer = [token for token in _tokenizer_end_tokens(folder) if token < config["vocab_size"]]
    return tuple(dict.fromkeys([*(tokens or ()), *of_tokenizer]))


def _tokenizer_end_tokens(folder: Path) -> list[int]:
    """The id of the tokenizer's `eos_token`, if it has one. A model needs no tokenizer until a request has text."""
    try:
        end = read_json(folder / "tokenizer_config.json")["eos_token"]
        if isinstance(end, dict):
            end = end["content"]
        # Parsing the whole vocabulary would take a third of a second.
        _, rest = ADDED_TOKENS.split((folder / "tokenizer.json").read_text(encoding="utf-8"), maxsplit=1)
        added, _ = json.JSONDecoder().raw_decode(rest)
        return [int(token["id"]) for token in added if token["content"] == end]
    except (UserError, OSError, ValueError, KeyError, TypeError):
        return []
