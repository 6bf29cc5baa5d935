"""The shape of a base model, read from its Hugging Face configuration."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tinsmith.errors import UserError

FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3"}
HEADS = ("ForCausalLM", "ForSequenceClassification")
ROPE_TYPES = ("default", "linear", "llama3")


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings. The last three fields are those of `llama3` scaling."""

    theta: float
    scaling: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_length: int = 8192

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Radians per position for each pair of channels, rounded at the same places as in transformers."""
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        frequencies = 1 / (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        if self.scaling != "llama3":
            return frequencies / np.float32(self.factor)
        turns = self.original_length / (2 * math.pi / frequencies)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clip(0, 1)
        return (1 - kept) * frequencies / np.float32(self.factor) + kept * frequencies


@dataclass(frozen=True)
class Architecture:
    """A pre-norm decoder with grouped-query attention and a SwiGLU MLP."""

    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    end_tokens: tuple[int, ...]
    classifier: bool
    """The folder holds a scalar `score` layer in place of `lm_head`, as a reward model does."""


def read_architecture(folder: Path) -> Architecture:
    """Read `config.json`, and refuse by name whatever Tinsmith would not compute exactly."""
    config = read_json(folder / "config.json")
    family = config.get("model_type", "unknown")
    name = (config.get("architectures") or [f"{FAMILIES.get(family, family)}ForCausalLM"])[0]
    if family not in FAMILIES or name not in (FAMILIES[family] + head for head in HEADS):
        raise UserError(f"The architecture {name} is not supported; Tinsmith runs {', '.join(FAMILIES.values())}.")
    _refuse_variants(name, config)
    attention_bias = family != "qwen2" and bool(config.get("attention_bias"))
    try:
        heads = config["num_attention_heads"]
        return Architecture(
            family=family,
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            num_layers=config["num_hidden_layers"],
            num_heads=heads,
            num_kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or (128 if family == "qwen3" else config["hidden_size"] // heads),
            context_length=config["max_position_embeddings"],
            norm_eps=config.get("rms_norm_eps", 1e-6),
            rope=_read_rope(config),
            tied_embeddings=bool(config.get("tie_word_embeddings")),
            qk_norm=family == "qwen3",
            qkv_bias=family == "qwen2" or attention_bias,
            output_bias=attention_bias,
            mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
            end_tokens=_read_end_tokens(folder, config),
            classifier=name.endswith("ForSequenceClassification"),
        )
    except KeyError as key:
        raise UserError(f"{folder / 'config.json'} lacks the key {key}.") from None


def _refuse_variants(name: str, config: dict[str, Any]) -> None:
    variants = {
        "quantised weights": config.get("quantization_config"),
        "sliding-window attention": config.get("use_sliding_window"),
        f"the activation {config.get('hidden_act')}": config.get("hidden_act", "silu") != "silu",
        "attention dropout": config.get("attention_dropout"),
        "more than one label": name.endswith("ForSequenceClassification") and len(config.get("id2label", "01")) != 1,
    }
    for variant, present in variants.items():
        if present:
            raise UserError(f"{name} with {variant} is not supported.")


def _read_rope(config: dict[str, Any]) -> Rope:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if scaling not in ROPE_TYPES:
        raise UserError(f"The RoPE scaling {scaling} is not supported; Tinsmith runs {', '.join(ROPE_TYPES)}.")
    theta = float(rope.get("rope_theta") or config.get("rope_theta") or 10_000)
    if scaling == "llama3":
        bands = rope["low_freq_factor"], rope["high_freq_factor"], rope["original_max_position_embeddings"]
        return Rope(theta, scaling, rope["factor"], *bands)
    return Rope(theta, scaling, rope["factor"] if scaling == "linear" else 1.0)


def _read_end_tokens(folder: Path, config: dict[str, Any]) -> tuple[int, ...]:
    generation = folder / "generation_config.json"
    tokens = read_json(generation).get("eos_token_id") if generation.exists() else None
    if tokens is None:
        tokens = config.get("eos_token_id")
    return (tokens,) if isinstance(tokens, int) else tuple(tokens or ())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object.")
    return content
