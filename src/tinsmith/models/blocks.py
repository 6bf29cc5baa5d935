"""The torch arithmetic of each block of `tinsmith.families`. Parameters are made from the block's own list."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from tinsmith.errors import UserError
from tinsmith.families.blocks import BlockConfig
from tinsmith.families.description import ModelDescription
from tinsmith.families.quantization import Format, Quantization
from tinsmith.kernels.attention import Attend
from tinsmith.kernels.delta_net_common import DeltaInputs
from tinsmith.kernels.experts import expert_linear
from tinsmith.kernels.lora import lora_linear
from tinsmith.kernels.mlp import lora_mlp
from tinsmith.kernels.pointwise import delta_rates, gated_norm, sigmoid_gate, split_rotate, split_rotate_gated, swiglu
from tinsmith.kernels.rotated_attention import PackedAttend
from tinsmith.kernels.routing import FixedRouting, Routing, Site
from tinsmith.kernels.streams import side_by_side
from tinsmith.kernels.unpacking import PackedWeight
from tinsmith.models.adapter import sites_of
from tinsmith.models.expert_exchange import ExpertExchange
from tinsmith.models.rotary import Rotations, rotary_key

Recur = Callable[[int, DeltaInputs], torch.Tensor]
"""(index in `arch.delta_nets`, inputs) -> [T, value heads, value_dim]: a delta net's convolution and recurrence.

The trainer's starts each sequence afresh, and the sampler's goes on from the states in its cache.
"""
Review = Callable[[int, torch.Tensor], torch.Tensor]
"""(index in `arch.mixtures`, the router's choices [T, top_k]) -> the experts to run.

The sampler's records them, and the trainer's puts the recorded ones in their place.
"""


@dataclass(frozen=True)
class ExpertContext:
    """What a forward pass adds for mixtures of experts."""

    exchange: ExpertExchange | None = None
    """Under expert parallelism."""
    review: Review | None = None


PLAIN_EXPERTS = ExpertContext()


@dataclass(frozen=True)
class ForwardContext:
    """What every layer needs to know about the tokens of one forward pass."""

    rotations: Rotations
    routing: Routing
    attend: Attend
    recur: Recur | None = None
    """Only a model with delta nets needs it."""
    experts: ExpertContext = PLAIN_EXPERTS


def meta_parameter(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    """A frozen parameter without memory. `tinsmith.models.loading` gives it that."""
    return nn.Parameter(torch.empty(shape, device="meta", dtype=dtype), requires_grad=False)


class Projection(nn.Module):
    """A `FusedLinear`: one product for several linear modules on the same input, plus each row's own adapter.

    Its weight is plain, or else packed: `weight` then holds the codes, and `scales` their scales.
    """

    def __init__(self, site: Site, bias: bool, experts: int = 0) -> None:
        """With `experts` its parameters are stacks, and their block calls `expert_product` and adds the bias."""
        super().__init__()
        rows = (experts, sum(site.outputs)) if experts else (sum(site.outputs),)
        self.site = site
        self.weight = meta_parameter(*rows, site.inputs)
        self.bias = meta_parameter(*rows) if bias else None
        self.format: Format | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it is just a plain weight and its adapters, so that it may be fused with its neighbours."""
        return self.site.adapted and self.bias is None and self.format is None

    def keep_packed(self, quantization: Quantization) -> None:
        """Change to parameters for a packed weight. This comes before they get their memory."""
        if self.site.inputs % quantization.codes_per_byte:
            raise UserError(f"{quantization.format} packs weights in twos, but a rank has rows of {self.site.inputs}.")
        rows = self.weight.shape[:-1]
        code_bytes, scale_bytes = quantization.row_bytes(self.site.inputs)
        self.format = quantization.format
        self.weight = meta_parameter(*rows, code_bytes, dtype=torch.uint8)
        self.scales = meta_parameter(*rows, scale_bytes, dtype=torch.uint8)

    def forward(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        return self.add_bias(self.product(x, routing))

    def product(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        return lora_linear(x, self._operand(), self.site, routing)

    def expert_product(
        self, x: torch.Tensor, ends: torch.Tensor, a_routing: Routing, b_routing: Routing
    ) -> torch.Tensor:
        return expert_linear(x, self._operand(), ends, self.site, a_routing, b_routing)

    def add_bias(self, output: torch.Tensor) -> torch.Tensor:
        return output if self.bias is None else output + self.bias

    def _operand(self) -> torch.Tensor | PackedWeight:
        if self.format is None:
            return self.weight
        return PackedWeight(self.format, self.weight, self.scales)


class Block(nn.Module):
    """Has a `Projection` or a parameter for each projection, norm and head weight of its config, under their names."""

    def __init__(self, config: BlockConfig, sites: dict[str, Site]) -> None:
        super().__init__()
        for projection in config.projections:
            self.add_module(projection.name, Projection(sites[projection.name], projection.bias, projection.experts))
        for norm in config.norms:
            self.register_parameter(norm.name, meta_parameter(norm.size))
        rows: Counter[str] = Counter()
        for weight in config.head_weights:
            rows[weight.parameter] += weight.shape[0]
            self.register_parameter(weight.parameter, meta_parameter(rows[weight.parameter], *weight.shape[1:]))


class Attention(Block):
    """Grouped-query attention of layer `index`."""

    qkv: Projection
    output: Projection
    q_norm: nn.Parameter
    k_norm: nn.Parameter
    sinks: nn.Parameter

    def __init__(self, arch: ModelDescription, index: int) -> None:
        super().__init__(arch.layers[index].mixer, sites_of(arch).layers[index])
        self.index = arch.mixer_index(index)
        self.config = arch.attentions[self.index]
        self.eps = arch.norm_eps
        self.norm_offset = arch.norm_offset

    @property
    def head_norms(self) -> tuple[torch.Tensor, ...]:
        """The weights of the queries' and the keys' norms, or neither."""
        return (self.q_norm, self.k_norm) if self.config.qk_norm else ()

    def forward(self, x: torch.Tensor, batch: ForwardContext) -> torch.Tensor:
        config = self.config
        qkv = self.qkv(x, batch.routing)
        rotation = batch.rotations[rotary_key(config)]
        sinks = (self.sinks,) if config.sinks else ()
        if config.gated:
            both = self.q_norm, self.k_norm
            q, k, v, gate = split_rotate_gated(qkv, config.num_kv_heads, rotation, both, self.eps, self.norm_offset)
            attended = sigmoid_gate(batch.attend(self.index, q, k, v, *sinks), gate)
        elif isinstance(batch.attend, PackedAttend):
            rotating = config.num_kv_heads, rotation, self.head_norms, self.eps
            attended = batch.attend.with_rotation(self.index, qkv, *rotating, *sinks)
        else:
            q, k, v = split_rotate(qkv, config.num_kv_heads, rotation, self.head_norms, self.eps)
            attended = batch.attend(self.index, q, k, v, *sinks)
        return self.output(attended.flatten(1), batch.routing)


class DeltaNet(Block):
    """The gated delta net of layer `index`."""

    qkv: Projection
    gate: Projection
    rates: Projection
    output: Projection
    conv: nn.Parameter
    a_log: nn.Parameter
    dt_bias: nn.Parameter
    norm: nn.Parameter

    def __init__(self, arch: ModelDescription, index: int) -> None:
        super().__init__(arch.layers[index].mixer, sites_of(arch).layers[index])
        self.index = arch.mixer_index(index)
        self.eps = arch.norm_eps

    def forward(self, x: torch.Tensor, batch: ForwardContext) -> torch.Tensor:
        assert batch.recur is not None
        routing = batch.routing
        branches = partial(self.qkv, x, routing), partial(self.gate, x, routing), partial(self._rates, x, routing)
        if isinstance(routing, FixedRouting) and not torch.is_grad_enabled():  # One of the sampler's graphs.
            qkv, gate, (log_decay, beta) = side_by_side(x.device, *branches)
        else:
            qkv, gate, (log_decay, beta) = (branch() for branch in branches)
        read = batch.recur(self.index, DeltaInputs(qkv, self.conv, log_decay, beta))
        return self.output(gated_norm(read, gate, self.norm, self.eps), routing)

    def _rates(self, x: torch.Tensor, routing: Routing) -> tuple[torch.Tensor, torch.Tensor]:
        return delta_rates(self.rates(x, routing), self.a_log, self.dt_bias)


class Mlp(Block):
    """The SwiGLU MLP of layer `index`."""

    gate_up: Projection
    down: Projection

    def __init__(self, arch: ModelDescription, index: int) -> None:
        super().__init__(arch.layers[index].mlp, sites_of(arch).layers[index])

    @property
    def is_plain(self) -> bool:
        return self.gate_up.is_plain and self.down.is_plain

    def forward(self, x: torch.Tensor, batch: ForwardContext) -> torch.Tensor:
        gate_up = self.gate_up
        down = self.down
        if self.is_plain:
            return lora_mlp(x, (gate_up.weight, down.weight), (gate_up.site, down.site), batch.routing)
        return down(swiglu(gate_up(x, batch.routing)), batch.routing)
