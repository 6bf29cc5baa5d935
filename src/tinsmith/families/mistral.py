"""Mistral: Llama's layers without biases. Attention slides over a window, unless `sliding_window` is null."""

from tinsmith.families.config import Config
from tinsmith.families.dense import dense_layers, read_windows
from tinsmith.families.layer import LayerConfig

CLASS_PREFIX = "Mistral"
DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8}


def read_layers(config: Config) -> list[LayerConfig]:
    return dense_layers(config, windows=read_windows(config))
