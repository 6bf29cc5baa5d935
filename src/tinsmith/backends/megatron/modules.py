"""The parts that plug into megatron-core's layer spec where TransformerEngine's would: LoRA and packed mixers.

megatron-core's activations are [tokens, batch, width]. A packed micro-batch has a batch of 1, which the kernels drop.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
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

from tinsmith.backends.megatron.dispatch import GroupTokens
from tinsmith.backends.megatron.experts import Mixture, MixtureBatch
from tinsmith.backends.megatron.names import DELTA_NET_LINEARS, LINEARS
from tinsmith.backends.megatron.tensor_parallel import gather_tokens, sum_terms
from tinsmith.families.blocks import AttentionConfig
from tinsmith.families.delta_net import DeltaNetConfig
from tinsmith.families.description import ModelDescription
from tinsmith.families.experts import ExpertsConfig
from tinsmith.families.layer import MixerConfig
from tinsmith.kernels.attention import Packing, packed_attention
from tinsmith.kernels.delta_net import AnyDeltaPacking, packed_delta_net
from tinsmith.kernels.delta_net_common import DeltaInputs
from tinsmith.kernels.lora import lora_linear
from tinsmith.kernels.pointwise import delta_rates, gated_norm, rms_norm, split_rotate, split_rotate_gated, swiglu
from tinsmith.kernels.routing import Routing, Site
from tinsmith.kernels.tree_attention import TreePacking
from tinsmith.models.blocks import PLAIN_EXPERTS, ExpertContext, Projection
from tinsmith.models.rotary import Rotations, rotary_key


@dataclass(frozen=True)
class Packed:
    """A micro-batch as the layers see it. It travels through megatron-core as `packed_seq_params`."""

    packing: Packing | TreePacking
    """Of all the tokens. The next two cover this context-parallel rank's."""
    routing: Routing
    rotations: Rotations
    delta_packing: AnyDeltaPacking | None = None
    group_tokens: GroupTokens | None = None
    """Under expert parallelism."""
    experts: ExpertContext = PLAIN_EXPERTS
    qkv_format = "thd"


class Adapted:
    """A linear module that adds each token's adapter while its own weight is frozen."""

    weight: nn.Parameter
    site: Site
    batch: Packed

    def __init__(self, *args: Any, has_bias: bool, **kwargs: Any) -> None:
        # megatron-core has one switch for the biases of attention and of the MLP, where Llama has two.
        kwargs["bias"] = has_bias
        kwargs["skip_bias_add"] = isinstance(self, Row)
        super().__init__(*args, **kwargs)

    def adapted(self, x: torch.Tensor) -> torch.Tensor:
        return lora_linear(x.squeeze(1), self.weight, self.site, self.batch.routing).unsqueeze(1)


class Column(Adapted, tp.ColumnParallelLinear):
    """Each rank computes some of the outputs, from the whole input."""

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, None]:
        if self.weight.requires_grad:
            return super().forward(x)
        output = self.adapted(gather_tokens(x, self.config))
        if self.bias is not None:
            output = output + self.bias
        return output, None


class Row(Adapted, tp.RowParallelLinear):
    """Each rank has some of the inputs, and the ranks' outputs are summed. The layer adds the bias that it returns."""

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self.weight.requires_grad:
            return super().forward(x)
        return sum_terms(self.adapted(x), self.config), self.bias


class Norm(nn.RMSNorm):
    """torch's RMS norm, with the constructor that megatron-core calls."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.offset = float(config.layernorm_zero_centered_gamma)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        assert self.eps is not None
        return rms_norm(x.to(self.weight.dtype), self.weight, self.eps, self.offset)  # The residual may be float32.


class Attention(SelfAttention):
    """The attention block, which rotates each token by its position in its own sequence.

    Its fused weight stacks all queries, then keys, then values, as the LoRA and rotation kernels expect.
    """

    def __init__(self, *args: Any, block: AttentionConfig, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.block = block

    def get_query_key_value_tensors(self, x: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        qkv, _bias = self.linear_qkv(x)
        rotation = self.linear_qkv.batch.rotations[rotary_key(self.block)]
        kv_heads = self.num_query_groups_per_partition
        eps = self.config.layernorm_epsilon
        parts: tuple[torch.Tensor, ...]
        if self.block.gated:  # megatron-core applies the gate, which comes fourth.
            both = self.q_layernorm.weight, self.k_layernorm.weight
            parts = split_rotate_gated(qkv.squeeze(1), kv_heads, rotation, both, eps, self.q_layernorm.offset)
        else:
            norms = (self.q_layernorm.weight, self.k_layernorm.weight) if self.block.qk_norm else ()
            parts = split_rotate(qkv.squeeze(1), kv_heads, rotation, norms, eps)
        return tuple(part.unsqueeze(1) for part in parts)


class DeltaNet(nn.Module):
    """A gated delta net in attention's place. Tensor parallelism gives each rank some of its heads."""

    def __init__(self, config: TransformerConfig, block: DeltaNetConfig, **_: Any) -> None:
        super().__init__()
        ranks = config.tensor_model_parallel_size
        self.block = block.narrowed(ranks)
        self.eps = config.layernorm_epsilon
        hidden = block.hidden_size
        heads = self.block.num_value_heads
        channels = sum(self.block.qkv_widths)
        values = heads * block.value_dim

        common = dict(config=config, init_method=config.init_method, has_bias=False)
        self.linear_qkv = Column(hidden, ranks * channels, **common)
        self.linear_gate = Column(hidden, ranks * values, **common)
        self.linear_rates = Column(hidden, ranks * 2 * heads, **common)
        self.linear_proj = Row(ranks * values, hidden, input_is_parallel=True, **common)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, dtype=config.params_dtype))

        self.conv = parameter(channels, 1, block.conv_width)
        self.a_log = parameter(heads)
        self.dt_bias = parameter(heads)
        self.norm = parameter(block.value_dim)

    def forward(self, x: torch.Tensor, packed_seq_params: Packed, **_: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        packing = packed_seq_params.delta_packing
        assert packing is not None
        qkv, gate, rates = (
            linear(x)[0].squeeze(1) for linear in (self.linear_qkv, self.linear_gate, self.linear_rates)
        )
        log_decay, beta = delta_rates(rates, self.a_log, self.dt_bias)
        read = packed_delta_net(self.block, DeltaInputs(qkv, self.conv, log_decay, beta), packing)
        return self.linear_proj(gated_norm(read, gate, self.norm, self.eps).unsqueeze(1))


class CoreAttention(nn.Module):
    """Causal attention within each packed sequence, and within the layer's sliding `window` if it has one.

    Context-parallel ranks trade their tokens of all heads for all tokens of some heads, and back afterwards. Each then
    attends over whole sequences, so the work is even whatever the lengths, and a window may reach across ranks.
    """

    def __init__(
        self,
        pg_collection: Any,
        window: int | None = None,
        sinks: bool = False,
        *,
        config: TransformerConfig | None = None,
        **_: Any,
    ) -> None:
        super().__init__()
        self.group = pg_collection.cp
        self.window = window
        self.softmax_offset: nn.Parameter | None = None
        """megatron-core's name for the heads' sinks."""
        if sinks:
            assert config is not None
            heads = config.num_attention_heads // config.tensor_model_parallel_size
            self.softmax_offset = nn.Parameter(torch.empty(heads, dtype=config.params_dtype))

    def forward(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, packed_seq_params: Packed, **__: Any
    ) -> torch.Tensor:
        packing = packed_seq_params.packing
        if self.group.size() == 1:
            return packed_attention(q, k, v, packing, self.window, self.softmax_offset)
        heads = q.shape[1]
        copies = self._kv_copies(heads, k.shape[1])
        if copies > 1:
            k = k.repeat_interleave(copies, dim=1)
            v = v.repeat_interleave(copies, dim=1)
        q = self._scatter_heads(q)
        k = self._scatter_heads(k)
        v = self._scatter_heads(v)
        output = packed_attention(q, k, v, packing, self.window, self._own_sinks())
        return self._gather_heads(output)[:, :heads]

    def _own_sinks(self) -> torch.Tensor | None:
        """Those of the heads that `_scatter_heads` gives this rank."""
        sinks = self.softmax_offset
        if sinks is None:
            return None
        ranks = self.group.size()
        return F.pad(sinks, (0, -len(sinks) % ranks)).view(ranks, -1)[self.group.rank()]

    def _kv_copies(self, heads: int, kv_heads: int) -> int:
        """How often to repeat each key-value head, so that every rank gets those that belong to its queries."""
        ranks = self.group.size()
        if heads % ranks:
            return heads // kv_heads
        return ranks // math.gcd(kv_heads, ranks)

    def _scatter_heads(self, x: torch.Tensor) -> torch.Tensor:
        """[tokens, heads, dim] to [ranks * tokens, heads / ranks, dim], with heads of zeros if those do not divide."""
        ranks = self.group.size()
        missing_heads = -x.shape[1] % ranks
        if missing_heads:
            x = F.pad(x, (0, 0, 0, missing_heads))
        by_rank = x.unflatten(1, (ranks, -1)).transpose(0, 1)
        return tp.all_to_all(self.group, by_rank.flatten(0, 1))

    def _gather_heads(self, x: torch.Tensor) -> torch.Tensor:
        """The way back, with the added heads still there."""
        by_rank = tp.all_to_all(self.group, x).unflatten(0, (self.group.size(), -1))
        return by_rank.transpose(0, 1).flatten(1, 2)


class Mlp(MLP):
    """The SwiGLU MLP, with the fused activation."""

    def forward(self, x: torch.Tensor, **_: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        gate_up, _bias = self.linear_fc1(x)
        return self.linear_fc2(swiglu(gate_up.squeeze(1)).unsqueeze(1))


class Layer(TransformerLayer):
    """megatron-core's layer, which also tells its linear modules of the micro-batch, for they get only their input."""

    @cached_property
    def projections(self) -> dict[str, Column | Row | Projection]:
        """By the name of the `FusedLinear`."""
        paths = dict(LINEARS)
        if isinstance(self.self_attention, DeltaNet):
            paths |= DELTA_NET_LINEARS
        if isinstance(self.mlp, Mixture):
            paths = {name: path for name, path in paths.items() if not path.startswith("mlp.")}
            paths |= {projection.name: f"mlp.{projection.name}" for projection in self.mlp.config.projections}
        return {name: self.get_submodule(path) for name, path in paths.items()}

    def forward(self, *args: Any, packed_seq_params: Packed, **kwargs: Any) -> Any:
        # Recomputation comes through here again, so each module sees the right micro-batch then too.
        batch = packed_seq_params
        for projection in self.projections.values():
            if isinstance(projection, Adapted):
                projection.batch = batch
        if isinstance(self.mlp, Mixture):
            self.mlp.batch = MixtureBatch(batch.routing, batch.experts, batch.group_tokens)
        return super().forward(*args, packed_seq_params=batch, **kwargs)

    def forget_batch(self) -> None:
        """Its routing would keep deleted adapters alive."""
        for module in (*self.projections.values(), self.mlp):
            if hasattr(module, "batch"):
                del module.batch


def block_spec(arch: ModelDescription, layers: int, first_layer: int = 0) -> TransformerBlockSubmodules:
    """What megatron-core builds a chunk of the model from: this many `layers`, from `first_layer` on."""
    specs = [_layer_spec(arch, index) for index in range(first_layer, first_layer + layers)]
    return TransformerBlockSubmodules(specs, layer_norm=Norm)


def _mixer_spec(mixer: MixerConfig) -> ModuleSpec:
    if isinstance(mixer, DeltaNetConfig):
        return ModuleSpec(DeltaNet, {"block": mixer})
    head_norm = Norm if mixer.qk_norm else None
    attention = SelfAttentionSubmodules(
        linear_qkv=partial(Column, has_bias=mixer.qkv_bias),
        core_attention=partial(CoreAttention, window=mixer.window, sinks=mixer.sinks),
        linear_proj=partial(Row, has_bias=mixer.output_bias),
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    return ModuleSpec(Attention, {"attn_mask_type": AttnMaskType.causal, "block": mixer}, attention)


def _mlp_builder(arch: ModelDescription, index: int) -> Callable[..., nn.Module]:
    mlp = arch.layers[index].mlp
    if isinstance(mlp, ExpertsConfig):
        return partial(Mixture, arch, index)
    linears = MLPSubmodules(
        linear_fc1=partial(Column, has_bias=mlp.bias),
        linear_fc2=partial(Row, has_bias=mlp.bias),
    )
    return partial(Mlp.as_mlp_submodule, submodules=linears)


def _layer_spec(arch: ModelDescription, index: int) -> ModuleSpec:
    submodules = TransformerLayerSubmodules(
        input_layernorm=Norm,
        self_attention=_mixer_spec(arch.layers[index].mixer),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=Norm,
        mlp=_mlp_builder(arch, index),
        mlp_bda=get_bias_dropout_add,
    )
    return ModuleSpec(Layer, submodules=submodules)
