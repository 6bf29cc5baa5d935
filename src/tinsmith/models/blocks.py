"""The torch arithmetic of each block in `tinsmith.families.blocks`. Parameters are made from the block's own list."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from tinsmith.families.blocks import AttentionConfig, BlockConfig, MlpConfig
from tinsmith.families.description import ModelDescription
from tinsmith.kernels.lora import lora_linear
from tinsmith.kernels.pointwise import split_rotate, swiglu
from tinsmith.kernels.routing import Routing, Site
from tinsmith.models.adapter import sites_of
from tinsmith.models.rotary import Rotations, rotary_key

Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""(layer, queries [T, heads, dim], keys and values [T, kv_heads, dim]) -> [T, heads, dim]. Values may be strided.

The trainer's attends within a packed batch, and the sampler's over its KV cache. Either applies the layer's window.
"""


@dataclass(frozen=True)
class ForwardContext:
    """What every layer needs to know about the tokens of one forward pass."""

    rotations: Rotations
    routing: Routing
    attend: Attend


def meta_parameter(*shape: int) -> nn.Parameter:
    """A frozen parameter without memory. `tinsmith.models.loading` gives it that."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class Projection(nn.Module):
    """A `FusedLinear`: one product for several linear modules on the same input, plus each row's own adapter."""

    def __init__(self, site: Site, bias: bool) -> None:
        super().__init__()
        self.site = site
        self.weight = meta_parameter(sum(site.outputs), site.inputs)
        self.bias = meta_parameter(sum(site.outputs)) if bias else None

    def forward(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        return self.add_bias(lora_linear(x, self.weight, self.site, routing))

    def add_bias(self, output: torch.Tensor) -> torch.Tensor:
        return output if self.bias is None else output + self.bias


class Block(nn.Module):
    """Has a `Projection` or a parameter for each projection and norm that its config lists, under their names."""

    def __init__(self, config: BlockConfig, sites: dict[str, Site]) -> None:
        super().__init__()
        for projection in config.projections:
            self.add_module(projection.name, Projection(sites[projection.name], projection.bias))
        for norm in config.norms:
            self.register_parameter(norm.name, meta_parameter(norm.size))


class Attention(Block):
    """Grouped-query attention of layer `index`."""

    qkv: Projection
    output: Projection
    q_norm: nn.Parameter
    k_norm: nn.Parameter

    def __init__(self, arch: ModelDescription, index: int) -> None:
        config = arch.layers[index].mixer
        super().__init__(config, sites_of(arch).layers[index])
        self.config = config
        self.index = index
        self.eps = arch.norm_eps

    def forward(self, x: torch.Tensor, batch: ForwardContext) -> torch.Tensor:
        config = self.config
        norms = (self.q_norm, self.k_norm) if config.qk_norm else ()
        rotation = batch.rotations[rotary_key(config)]
        q, k, v = split_rotate(self.qkv(x, batch.routing), config.num_kv_heads, rotation, norms, self.eps)
        attended = batch.attend(self.index, q, k, v)
        return self.output(attended.flatten(1), batch.routing)


class Mlp(Block):
    """The SwiGLU MLP of layer `index`."""

    gate_up: Projection
    down: Projection

    def __init__(self, arch: ModelDescription, index: int) -> None:
        super().__init__(arch.layers[index].mlp, sites_of(arch).layers[index])

    def forward(self, x: torch.Tensor, batch: ForwardContext) -> torch.Tensor:
        return self.down(swiglu(self.gate_up(x, batch.routing)), batch.routing)


BLOCKS: dict[type, Callable[[ModelDescription, int], Block]] = {AttentionConfig: Attention, MlpConfig: Mlp}
"""The blocks that the torch decoder has, by the type of their config."""
