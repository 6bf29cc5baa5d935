"""Qwen3: each head's queries and keys are normalised."""

from tinsmith.families.config import Config
from tinsmith.families.dense import dense_layers
from tinsmith.families.layer import LayerConfig
from tinsmith.families.qwen2 import read_qwen_windows

CLASS_PREFIX = "Qwen3"
DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32}


def read_layers(config: Config) -> list[LayerConfig]:
    attention_bias = bool(config.get("attention_bias"))
    return dense_layers(
        config,
        windows=read_qwen_windows(config),
        default_head_dim=128,
        qk_norm=True,
        qkv_bias=attention_bias,
        output_bias=attention_bias,
    )
