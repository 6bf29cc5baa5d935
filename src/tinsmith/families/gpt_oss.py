"""gpt-oss: attention with sinks, which slides in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from tinsmith.families.config import Config
from tinsmith.families.dense import FULL, SLIDING, dense_layers, read_windows
from tinsmith.families.experts import ClampedSwiGlu, read_experts
from tinsmith.families.layer import LayerConfig

CLASS_PREFIX = "GptOss"
DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
"""What a config without any RoPE settings gets."""


def read_layers(config: Config) -> list[LayerConfig]:
    alternating = [FULL if number % 2 else SLIDING for number in range(config["num_hidden_layers"])]
    config = config | {
        "layer_types": config.get("layer_types") or alternating,
        "rope_parameters": config.get("rope_parameters") or YARN,
    }
    clamped = ClampedSwiGlu(config["swiglu_alpha"], config["swiglu_limit"])
    experts = read_experts(config, "intermediate_size", bias=True, clamped=clamped, router_module="mlp.router")
    bias = bool(config["attention_bias"])
    layers = dense_layers(config, windows=read_windows(config), qkv_bias=bias, output_bias=bias, sinks=True)
    return [replace(layer, mlp=experts) for layer in layers]
