"""Qwen3.5, 3.6 and 3.8: three layers in four are gated delta nets, and the fourth has gated attention."""

from pathlib import Path

from tinsmith.errors import UserError
from tinsmith.families.blocks import AttentionConfig, MlpConfig
from tinsmith.families.config import Config, decoder_config, read_json
from tinsmith.families.delta_net import DeltaNetConfig
from tinsmith.families.dense import FULL
from tinsmith.families.layer import LayerConfig, MixerConfig
from tinsmith.families.rope import read_rope
from tinsmith.families.vision import VisionConfig, read_image_processor

CLASS_PREFIX = "Qwen3_5"
NORM_OFFSET = 1.0
LINEAR = "linear_attention"
ROPE_SECTIONS = (11, 11, 10)
PATCH_SETTINGS = {"patch_size": "patch_size", "merge_size": "spatial_merge_size"}
"""The image processor's keys that must agree with the tower's."""


def read_layers(config: Config) -> list[LayerConfig]:
    mlp = MlpConfig(config["hidden_size"], config["intermediate_size"])
    return [LayerConfig(mixer, mlp) for mixer in read_mixers(config)]


def read_mixers(config: Config) -> list[MixerConfig]:
    mixers: dict[str, MixerConfig] = {FULL: _read_attention(config), LINEAR: _read_delta_net(config)}
    return [mixers[kind] for kind in _read_layer_types(config)]


def read_vision(folder: Path) -> VisionConfig:
    config = read_json(folder / "config.json")
    tower = config.get("vision_config")
    if not tower:
        raise UserError("this copy of the model has no vision tower")
    processor = read_image_processor(folder)
    for key, tower_key in PATCH_SETTINGS.items():
        if processor[key] != tower[tower_key]:
            raise UserError(f"the {key} of this model's image processor is not that of its vision tower")
    if not processor.get("do_resize", True):
        raise UserError("an image processor without do_resize is not supported")
    size = processor.get("size") or {}
    decoder = decoder_config(config)
    rope = decoder.get("rope_scaling") or decoder.get("rope_parameters") or {}
    return VisionConfig(
        image_token=config["image_token_id"],
        token_side=processor["patch_size"] * processor["merge_size"],
        min_pixels=processor.get("min_pixels") or size["shortest_edge"],
        max_pixels=processor.get("max_pixels") or size["longest_edge"],
        rope_sections=tuple(rope.get("mrope_section", ROPE_SECTIONS)),
    )


def _read_layer_types(config: Config) -> list[str]:
    count = config["num_hidden_layers"]
    kinds = config.get("layer_types")
    if kinds is None:
        interval = config.get("full_attention_interval", 4)
        kinds = [LINEAR if number % interval else FULL for number in range(1, count + 1)]
    if len(kinds) != count or any(kind not in (FULL, LINEAR) for kind in kinds):
        raise UserError(f"layer_types must name {FULL} or {LINEAR} for each of the {count} layers.")
    if FULL not in kinds:
        raise UserError(f"A model without any {FULL} layer is not supported.")
    return kinds


def _read_attention(config: Config) -> AttentionConfig:
    key = "partial_rotary_factor"
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    rotated_share = rope.pop(key, None) or config.get(key) or 0.25
    # The frequencies are those of a head that has only the rotated channels.
    whole_head = config | {"rope_scaling": rope, "rope_parameters": rope, key: None}
    head_dim = config.get("head_dim", 256)
    bias = bool(config.get("attention_bias"))
    return AttentionConfig(
        hidden_size=config["hidden_size"],
        num_heads=config["num_attention_heads"],
        num_kv_heads=config["num_key_value_heads"],
        head_dim=head_dim,
        rope=read_rope(whole_head),
        qk_norm=True,
        qkv_bias=bias,
        output_bias=bias,
        gated=True,
        rotated_dim=int(head_dim * rotated_share),
    )


def _read_delta_net(config: Config) -> DeltaNetConfig:
    gate = config.get("output_gate_type") or "swish"
    if gate not in ("silu", "swish"):
        raise UserError(f"A delta net whose output_gate_type is {gate} is not supported.")
    delta_net = DeltaNetConfig(
        hidden_size=config["hidden_size"],
        num_key_heads=config["linear_num_key_heads"],
        num_value_heads=config["linear_num_value_heads"],
        key_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        conv_width=config["linear_conv_kernel_dim"],
    )
    if delta_net.num_value_heads % delta_net.num_key_heads:
        raise UserError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
    return delta_net
