"""Qwen2 and Qwen2.5: queries, keys and values have biases."""

from tinsmith.families.config import Config
from tinsmith.families.dense import dense_layers, read_windows
from tinsmith.families.layer import LayerConfig

CLASS_PREFIX = "Qwen2"
DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32}


def read_layers(config: Config) -> list[LayerConfig]:
    return dense_layers(config, windows=read_qwen_windows(config), qkv_bias=True)


def read_qwen_windows(config: Config) -> list[int | None]:
    """Qwen's configs name a window even where it is off. Where it is on, the first `max_window_layers` have none."""
    if not config.get("use_sliding_window"):
        config = config | {"sliding_window": None}
    return read_windows(config, first_sliding=config.get("max_window_layers", 28))
