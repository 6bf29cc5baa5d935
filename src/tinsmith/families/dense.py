"""The layers that dense families share: attention and a SwiGLU MLP, sized by the keys that Llama's config has."""

from collections.abc import Sequence

from tinsmith.errors import UserError
from tinsmith.families.blocks import AttentionConfig, MlpConfig
from tinsmith.families.config import Config
from tinsmith.families.layer import LayerConfig
from tinsmith.families.rope import read_rope

FULL, SLIDING = "full_attention", "sliding_attention"
"""The entries of a config's `layer_types`."""
DEFAULT_WINDOW = 4096
"""What transformers takes when a config that slides has no `sliding_window` key."""


def dense_layers(
    config: Config,
    *,
    windows: Sequence[int | None] | None = None,
    default_head_dim: int | None = None,
    qk_norm: bool = False,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    sinks: bool = False,
) -> list[LayerConfig]:
    """Layers that are alike but for their `windows`. By default, heads share the hidden size evenly."""
    hidden_size = config["hidden_size"]
    num_heads = config["num_attention_heads"]
    if config["num_hidden_layers"] < 1:
        raise UserError("num_hidden_layers must be at least 1.")
    rope = read_rope(config)
    mlp = MlpConfig(hidden_size, config["intermediate_size"], mlp_bias)
    layers = []
    for window in windows or [None] * config["num_hidden_layers"]:
        attention = AttentionConfig(
            hidden_size=hidden_size,
            num_heads=num_heads,
            num_kv_heads=config.get("num_key_value_heads") or num_heads,
            head_dim=config.get("head_dim") or default_head_dim or hidden_size // num_heads,
            rope=rope,
            window=window,
            qk_norm=qk_norm,
            qkv_bias=qkv_bias,
            output_bias=output_bias,
            sinks=sinks,
        )
        layers.append(LayerConfig(attention, mlp))
    return layers


def read_windows(config: Config, first_sliding: int = 0) -> list[int | None]:
    """Each layer's sliding window. Without `layer_types`, the layers from `first_sliding` on have one."""
    count = config["num_hidden_layers"]
    window = config.get("sliding_window", DEFAULT_WINDOW)
    if window is not None and (type(window) is not int or window < 1):
        raise UserError(f"sliding_window must be a positive integer or null, not {window!r}.")
    layer_types = config.get("layer_types")
    if layer_types is None:
        return [window if index >= first_sliding else None for index in range(count)]
    if all(kind == FULL for kind in layer_types):  # However many, as in a config whose count of layers was edited.
        return [None] * count
    if len(layer_types) != count or any(kind not in (FULL, SLIDING) for kind in layer_types):
        raise UserError(f"layer_types must name {FULL} or {SLIDING} for each of the {count} layers.")
    if window is None:
        raise UserError(f"layer_types names {SLIDING}, but the config sets no sliding window.")
    return [window if kind == SLIDING else None for kind in layer_types]
