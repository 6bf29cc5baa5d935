"""Qwen3's mixtures of experts: Qwen3's attention, and experts in place of the MLP in all layers or in some."""

from dataclasses import replace

from tinsmith.families.config import Config
from tinsmith.families.experts import count_experts, read_experts
from tinsmith.families.layer import LayerConfig
from tinsmith.families.qwen3 import read_layers as read_dense_layers

CLASS_PREFIX = "Qwen3Moe"
DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "decoder_sparse_step": 1,
}


def read_layers(config: Config) -> list[LayerConfig]:
    # Unlike in dense Qwen3, heads share the hidden size by default, and a window covers every layer.
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    layers = read_dense_layers(config | {"head_dim": head_dim, "max_window_layers": 0, "layer_types": None})
    if not count_experts(config):
        return layers
    experts = read_experts(config, "moe_intermediate_size", normalized=bool(config.get("norm_topk_prob")))
    dense_numbers = config.get("mlp_only_layers") or []
    for number, layer in enumerate(layers):
        if number not in dense_numbers and (number + 1) % config["decoder_sparse_step"] == 0:
            layers[number] = replace(layer, mlp=experts)
    return layers
