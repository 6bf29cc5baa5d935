"""Where each Hugging Face tensor lies in a checkpoint of megatron-core's own GPTModel."""

from collections.abc import Sequence
from dataclasses import dataclass

from tinsmith.backends.megatron.names import LINEARS, OUTER_KEYS, layer_parameter
from tinsmith.families.blocks import AttentionConfig
from tinsmith.families.delta_net import DeltaNetConfig
from tinsmith.families.description import ModelDescription
from tinsmith.families.experts import ExpertsConfig
from tinsmith.families.tensors import Shape, TensorSpec

FUSED_NORMS = {
    "attention_norm": "self_attention.linear_qkv.layer_norm_weight",
    "mlp_norm": "mlp.linear_fc1.layer_norm_weight",
}
"""A checkpoint keeps these two where TransformerEngine would, which fuses each norm with the product after it."""
MIXTURE_NORM = "pre_mlp_layernorm.weight"
"""Before experts TransformerEngine fuses nothing, while megatron-core's own layers still do. So it has both keys."""
MIXTURE_KEYS = {
    "mlp.router.weight": "mlp.router.weight",
    "mlp.router.bias": "mlp.router.bias",
    "mlp.expert_gate.weight": "mlp.experts.experts.linear_fc1.weight",
    "mlp.expert_gate.bias": "mlp.experts.experts.linear_fc1.bias",
    "mlp.expert_up.weight": "mlp.experts.experts.linear_fc1.weight",
    "mlp.expert_up.bias": "mlp.experts.experts.linear_fc1.bias",
    "mlp.expert_down.weight": "mlp.experts.experts.linear_fc2.weight",
    "mlp.expert_down.bias": "mlp.experts.experts.linear_fc2.bias",
    "mlp.gate_up.weight": "mlp.shared_experts.linear_fc1.weight",
    "mlp.down.weight": "mlp.shared_experts.linear_fc2.weight",
    "mlp.shared_gate.weight": "mlp.shared_experts.gate_weight",
}
"""By the tensor table's `parameter` within its layer."""
DELTA_NET_KEYS = {
    "input_layernorm.weight": "in_proj.layer_norm_weight",
    "linear_attn.in_proj_q.weight": "in_proj.weight.query",
    "linear_attn.in_proj_k.weight": "in_proj.weight.key",
    "linear_attn.in_proj_v.weight": "in_proj.weight.value",
    "linear_attn.in_proj_z.weight": "in_proj.weight.z",
    "linear_attn.in_proj_b.weight": "in_proj.weight.beta",
    "linear_attn.in_proj_a.weight": "in_proj.weight.alpha",
    "linear_attn.conv1d_q.weight": "conv1d.weight.query",
    "linear_attn.conv1d_k.weight": "conv1d.weight.key",
    "linear_attn.conv1d_v.weight": "conv1d.weight.value",
    "linear_attn.A_log": "A_log",
    "linear_attn.dt_bias": "dt_bias",
    "linear_attn.out_proj.weight": "out_proj.weight",
    # megatron-core's `out_norm.weight` is this less 1. That would be rounded, and could not be undone exactly.
    "linear_attn.norm.weight": "out_norm.scale",
}
"""Within `self_attention`, by the tensor's name within its layer."""


@dataclass(frozen=True)
class Place:
    """A tensor's rows come in blocks of one `height`, which go to the rows `starts` of the stored tensor `key`."""

    key: str
    global_shape: Shape
    height: int
    starts: Sequence[int]
    layer: tuple[int, ...]
    """Its index along a first axis that counts layers, if the key has one."""


class CheckpointLayout:
    """If all layers are of one kind, a key stacks the same tensor of all of them. Otherwise it names its layer."""

    def __init__(self, arch: ModelDescription) -> None:
        self.arch = arch
        self._is_stacked = len({tuple(map(type, layer.blocks)) for layer in arch.layers}) == 1
        self._by_key: dict[tuple[int | None, str], list[TensorSpec]] = {}
        for tensor in arch.tensors.values():
            if tensor.layer is not None:
                self._by_key.setdefault((tensor.layer, self._key_in_layer(tensor)), []).append(tensor)

    def place(self, tensor: TensorSpec) -> Place:
        """In a stack of experts, the rows are along the second axis."""
        if tensor.layer is None:
            return Place(OUTER_KEYS[tensor.name], tensor.shape, tensor.shape[0], [0], ())
        key = self._key_in_layer(tensor)
        together = self._by_key[tensor.layer, key]
        axis = int(tensor.by_expert)
        rows = [each.shape[axis] for each in together]
        position = together.index(tensor)
        mixer = self.arch.layers[tensor.layer].mixer
        if isinstance(mixer, AttentionConfig) and len(together) > 1 and key.startswith(LINEARS["qkv"]):
            height, starts = _blocks_by_kv_head(mixer, rows, position)
        else:
            height, starts = rows[position], [sum(rows[:position])]
        prefix, layer, layers = self.of_layer(tensor.layer)
        shape = (*layers, *tensor.shape[:axis], sum(rows), *tensor.shape[axis + 1 :])
        return Place(prefix + key, shape, height, starts, layer)

    def of_layer(self, index: int) -> tuple[str, tuple[int, ...], Shape]:
        """How a layer's keys begin, and its offset and the length along an axis of layers, if there is one."""
        if self._is_stacked:
            return "decoder.layers.", (index,), (self.arch.num_layers,)
        return f"decoder.layers.{index}.", (), ()

    def _key_in_layer(self, tensor: TensorSpec) -> str:
        assert tensor.layer is not None
        layer = self.arch.layers[tensor.layer]
        parameter = tensor.parameter.removeprefix(f"layers.{tensor.layer}.")
        if isinstance(layer.mixer, DeltaNetConfig) and tensor.local_name in DELTA_NET_KEYS:
            return f"self_attention.{DELTA_NET_KEYS[tensor.local_name]}"
        if isinstance(layer.mlp, ExpertsConfig) and parameter in MIXTURE_KEYS:
            return MIXTURE_KEYS[parameter]
        return FUSED_NORMS.get(parameter) or layer_parameter(tensor)


def _blocks_by_kv_head(attention: AttentionConfig, rows: Sequence[int], position: int) -> tuple[int, list[int]]:
    """megatron-core keeps each key-value head behind its queries and their gates. `rows` are those of q, k and v."""
    groups = attention.num_kv_heads
    heights = [count // groups for count in rows]
    firsts = [group * sum(heights) + sum(heights[:position]) for group in range(groups)]
    if position > 0 or not attention.gated:
        return heights[position], firsts
    # transformers has each head's gate right behind its query.
    gates = heights[0] // 2
    within = [head + half for head in range(0, gates, attention.head_dim) for half in (0, gates)]
    return attention.head_dim, [first + offset for first in firsts for offset in within]
