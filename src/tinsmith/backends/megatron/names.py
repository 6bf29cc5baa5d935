"""Which models megatron-core can hold, and what it calls their tensors."""

from collections import defaultdict
from dataclasses import replace

from tinsmith.errors import UserError
from tinsmith.families.blocks import AttentionConfig, MlpConfig
from tinsmith.families.delta_net import DeltaNetConfig
from tinsmith.families.description import ModelDescription
from tinsmith.families.experts import ExpertsConfig
from tinsmith.families.tensors import EMBEDDING, FINAL_NORM, UNEMBEDDING, VALUE_HEAD, TensorSpec

BLOCKS = (AttentionConfig, DeltaNetConfig, MlpConfig, ExpertsConfig)
"""The blocks that this backend has."""

OUTER_KEYS = {
    EMBEDDING: "embedding.word_embeddings.weight",
    FINAL_NORM: "decoder.final_layernorm.weight",
    UNEMBEDDING: "output_layer.weight",
    VALUE_HEAD: "output_layer.weight",
}
"""The tensors outside the layers, in megatron-core's model and in its checkpoints."""

LINEARS = {
    "qkv": "self_attention.linear_qkv",
    "output": "self_attention.linear_proj",
    "gate_up": "mlp.linear_fc1",
    "down": "mlp.linear_fc2",
}
"""The module of a megatron-core layer, by the name of the `FusedLinear`."""
DELTA_NET_LINEARS = {"gate": "self_attention.linear_gate", "rates": "self_attention.linear_rates"}
"""The further ones of a layer with a delta net."""

LAYER_PARAMETERS = {
    "attention_norm": "input_layernorm.weight",
    "attention.qkv.weight": "self_attention.linear_qkv.weight",
    "attention.qkv.bias": "self_attention.linear_qkv.bias",
    "attention.q_norm": "self_attention.q_layernorm.weight",
    "attention.k_norm": "self_attention.k_layernorm.weight",
    "attention.sinks": "self_attention.core_attention.softmax_offset",
    "attention.output.weight": "self_attention.linear_proj.weight",
    "attention.output.bias": "self_attention.linear_proj.bias",
    "attention.gate.weight": "self_attention.linear_gate.weight",
    "attention.rates.weight": "self_attention.linear_rates.weight",
    "attention.conv": "self_attention.conv",
    "attention.a_log": "self_attention.a_log",
    "attention.dt_bias": "self_attention.dt_bias",
    "attention.norm": "self_attention.norm",
    "mlp_norm": "pre_mlp_layernorm.weight",
    "mlp.gate_up.weight": "mlp.linear_fc1.weight",
    "mlp.gate_up.bias": "mlp.linear_fc1.bias",
    "mlp.down.weight": "mlp.linear_fc2.weight",
    "mlp.down.bias": "mlp.linear_fc2.bias",
}
"""The parameter of a megatron-core layer, by the tensor table's `parameter` within its layer."""


def require_supported(arch: ModelDescription) -> None:
    """megatron-core has one set of sizes for each kind of block. Only windows and RoPE may differ."""
    arch.require_blocks(BLOCKS, "megatron")
    attention = arch.attentions[0]
    first_of_kind: dict[type, MlpConfig | ExpertsConfig] = {}
    for index, layer in enumerate(arch.layers):
        differs = layer.mlp != first_of_kind.setdefault(type(layer.mlp), layer.mlp)
        if isinstance(layer.mixer, AttentionConfig):
            differs |= replace(layer.mixer, window=attention.window, rope=attention.rope) != attention
        if differs:
            raise UserError(
                f"The megatron backend cannot run this {arch.family} model: layers 0 and {index} differ in shape."
            )


def layer_parameter(tensor: TensorSpec) -> str:
    """The parameter that holds a tensor, within its megatron-core layer."""
    return LAYER_PARAMETERS[tensor.parameter.removeprefix(f"layers.{tensor.layer}.")]


def module_parameter(arch: ModelDescription, tensor: TensorSpec) -> str:
    """The same, in the layers that this backend builds. Their mixtures of experts keep the torch block's names."""
    assert tensor.layer is not None
    name = tensor.parameter.removeprefix(f"layers.{tensor.layer}.")
    if name.startswith("mlp.") and isinstance(arch.layers[tensor.layer].mlp, ExpertsConfig):
        return name
    return layer_parameter(tensor)


def fused_tensors(arch: ModelDescription) -> dict[str, list[TensorSpec]]:
    """The tensors that share each `parameter`, in the order in which they are stacked."""
    fused = defaultdict(list)
    for tensor in arch.tensors.values():
        fused[tensor.parameter].append(tensor)
    return dict(fused)
