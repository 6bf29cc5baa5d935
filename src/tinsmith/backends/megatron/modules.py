"""The parts that plug into megatron-core's layer spec where TransformerEngine's would: LoRA and packed attention."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel as tp
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import nn

from tinsmith.kernels.attention import Packing, packed_attention
from tinsmith.kernels.lora import lora_linear
from tinsmith.kernels.pointwise import split_rotate, swiglu
from tinsmith.kernels.routing import Routing, Site
from tinsmith.weights.architecture import Architecture


@dataclass(frozen=True)
class Packed:
    """A micro-batch as the layers see it. It travels through megatron-core as `packed_seq_params`."""

    packing: Packing
    """Of all the tokens. The other two cover this context-parallel rank's."""
    routing: Routing
    rotation: torch.Tensor
    qkv_format = "thd"


def gather_tokens(x: torch.Tensor, config: TransformerConfig) -> torch.Tensor:
    """The input of a module that is split by its outputs. The backward pass sums the ranks' gradients."""
    if config.sequence_parallel:
        return tp.gather_from_sequence_parallel_region(x)
    return tp.copy_to_tensor_model_parallel_region(x)


class Adapted:
    """A linear module that adds each token's adapter while its own weight is frozen."""

    weight: nn.Parameter
    site: Site
    batch: Packed

    def __init__(self, *args: Any, has_bias: bool, **kwargs: Any) -> None:
        """megatron-core has one switch for the biases of attention and of the MLP, where Llama has two."""
        super().__init__(*args, **kwargs | {"bias": has_bias, "skip_bias_add": isinstance(self, Row)})

    def adapted(self, x: torch.Tensor) -> torch.Tensor:
        return lora_linear(x.squeeze(1), self.weight, self.site, self.batch.routing).unsqueeze(1)


class Column(Adapted, tp.ColumnParallelLinear):
    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, None]:
        if self.weight.requires_grad:
            return super().forward(x)
        output = self.adapted(gather_tokens(x, self.config))
        return output if self.bias is None else output + self.bias, None


class Row(Adapted, tp.RowParallelLinear):
    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self.weight.requires_grad:
            return super().forward(x)
        if self.sequence_parallel:
            return tp.reduce_scatter_to_sequence_parallel_region(self.adapted(x)), self.bias
        return tp.reduce_from_tensor_model_parallel_region(self.adapted(x)), self.bias


class Norm(nn.RMSNorm):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.to(self.weight.dtype))  # The residual may be float32.


class Attention(SelfAttention):
    """Its fused weight stacks all queries, then keys, then values, as the LoRA and rotation kernels expect."""

    def get_query_key_value_tensors(self, x: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        qkv, rotation = self.linear_qkv(x)[0].squeeze(1), self.linear_qkv.batch.rotation
        norms = (self.q_layernorm.weight, self.k_layernorm.weight) if self.config.qk_layernorm else ()
        heads = split_rotate(qkv, self.num_query_groups_per_partition, rotation, norms, self.config.layernorm_epsilon)
        return tuple(part.unsqueeze(1) for part in heads)


class CoreAttention(nn.Module):
    """Context-parallel ranks trade their tokens of all heads for all tokens of some heads, and back afterwards.

    Each then attends over whole sequences, so the work is even whatever the lengths, and no mask is needed.
    """

    def __init__(self, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self.group = pg_collection.cp

    def forward(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, packed_seq_params: Packed, **__: Any
    ) -> torch.Tensor:
        size, heads, kv_heads = self.group.size(), q.shape[1], k.shape[1]
        if size == 1:
            return packed_attention(q, k, v, packed_seq_params.packing)
        copies = heads // kv_heads if heads % size else size // math.gcd(kv_heads, size)
        if copies > 1:
            k, v = k.repeat_interleave(copies, dim=1), v.repeat_interleave(copies, dim=1)
        output = packed_attention(self._split(q), self._split(k), self._split(v), packed_seq_params.packing)
        return tp.all_to_all(self.group, output).unflatten(0, (size, -1)).transpose(0, 1).flatten(1, 2)[:, :heads]

    def _split(self, x: torch.Tensor) -> torch.Tensor:
        """[tokens, heads, dim] to [ranks * tokens, heads / ranks, dim], with heads of zeros if those do not divide."""
        if spare := -x.shape[1] % self.group.size():
            x = F.pad(x, (0, 0, 0, spare))
        return tp.all_to_all(self.group, x.unflatten(1, (self.group.size(), -1)).transpose(0, 1).flatten(0, 1))


class Mlp(MLP):
    def forward(self, x: torch.Tensor, **_: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self.linear_fc2(swiglu(self.linear_fc1(x)[0].squeeze(1)).unsqueeze(1))


class Layer(TransformerLayer):
    @property
    def projections(self) -> dict[str, Column | Row]:
        """Under the keys of `FUSED`."""
        attention, mlp = self.self_attention, self.mlp
        return dict(qkv=attention.linear_qkv, output=attention.linear_proj, gate_up=mlp.linear_fc1, down=mlp.linear_fc2)

    def forward(self, *args: Any, packed_seq_params: Packed, **kwargs: Any) -> Any:
        # megatron-core passes its linear modules nothing but their input. Recomputation comes through here again.
        for projection in self.projections.values():
            projection.batch = packed_seq_params
        return super().forward(*args, packed_seq_params=packed_seq_params, **kwargs)


def block_spec(arch: Architecture, layers: int) -> TransformerBlockSubmodules:
    head_norm = Norm if arch.qk_norm else None
    qkv, output = partial(Column, has_bias=arch.qkv_bias), partial(Row, has_bias=arch.output_bias)
    attention = SelfAttentionSubmodules(qkv, CoreAttention, output, q_layernorm=head_norm, k_layernorm=head_norm)
    mlp = MLPSubmodules(partial(Column, has_bias=arch.mlp_bias), partial(Row, has_bias=arch.mlp_bias))
    layer = TransformerLayerSubmodules(
        input_layernorm=Norm,
        self_attention=ModuleSpec(Attention, {"attn_mask_type": AttnMaskType.causal}, attention),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=Norm,
        mlp=partial(Mlp.as_mlp_submodule, submodules=mlp),
        mlp_bda=get_bias_dropout_add,
    )
    return TransformerBlockSubmodules([ModuleSpec(Layer, submodules=layer)] * layers, layer_norm=Norm)
