"""Llama 2 and 3, and the models that use their class, such as SmolLM2."""

from tinsmith.families.config import Config
from tinsmith.families.dense import dense_layers
from tinsmith.families.layer import LayerConfig

CLASS_PREFIX = "Llama"
DEFAULTS = {"max_position_embeddings": 2048}


def read_layers(config: Config) -> list[LayerConfig]:
    attention_bias = bool(config.get("attention_bias"))
    mlp_bias = bool(config.get("mlp_bias"))
    return dense_layers(config, qkv_bias=attention_bias, output_bias=attention_bias, mlp_bias=mlp_bias)
