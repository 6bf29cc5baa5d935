"""The decoder of every supported family, over packed tokens. Its caller brings the attention and the routing."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tinsmith.kernels.lora import lora_linear
from tinsmith.kernels.pointwise import add_norm, split_rotate, swiglu
from tinsmith.kernels.routing import Routing, Site
from tinsmith.models.adapter import sites_of
from tinsmith.models.sharding import TensorShard
from tinsmith.weights.architecture import Architecture

Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""(layer, queries [T, heads, dim], keys and values [T, kv_heads, dim]) -> [T, heads, dim]. Values may be strided."""


@dataclass(frozen=True)
class Batch:
    """What every layer needs to know about the tokens."""

    rotation: torch.Tensor
    routing: Routing
    attend: Attend


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class Projection(nn.Module):
    """One or several linear modules on the same input, with their adapters."""

    def __init__(self, site: Site, bias: bool) -> None:
        super().__init__()
        self.site = site
        self.weight = _parameter(sum(site.outputs), site.inputs)
        self.bias = _parameter(sum(site.outputs)) if bias else None

    def forward(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        output = lora_linear(x, self.weight, self.site, routing)
        return output if self.bias is None else output + self.bias


class Attention(nn.Module):
    def __init__(self, arch: Architecture, index: int) -> None:
        super().__init__()
        sites = sites_of(arch).layers[index]
        self.arch, self.index = arch, index
        self.qkv, self.output = Projection(sites["qkv"], arch.qkv_bias), Projection(sites["output"], arch.output_bias)
        if arch.qk_norm:
            self.q_norm, self.k_norm = _parameter(arch.head_dim), _parameter(arch.head_dim)

    def forward(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        arch = self.arch
        norms = (self.q_norm, self.k_norm) if arch.qk_norm else ()
        q, k, v = split_rotate(self.qkv(x, batch.routing), arch.num_kv_heads, batch.rotation, norms, arch.norm_eps)
        return self.output(batch.attend(self.index, q, k, v).flatten(1), batch.routing)


class Mlp(nn.Module):
    def __init__(self, arch: Architecture, index: int) -> None:
        super().__init__()
        sites = sites_of(arch).layers[index]
        self.gate_up, self.down = Projection(sites["gate_up"], arch.mlp_bias), Projection(sites["down"], arch.mlp_bias)

    def forward(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        return self.down(swiglu(self.gate_up(x, batch.routing)), batch.routing)


class Layer(nn.Module):
    """Takes and returns the last block's output apart from the residual, so that their sum is fused with a norm."""

    def __init__(self, arch: Architecture, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.eps, self.attention, self.mlp = arch.norm_eps, attention, mlp
        self.attention_norm, self.mlp_norm = _parameter(arch.hidden_size), _parameter(arch.hidden_size)

    def forward(self, x: torch.Tensor, residual: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        x, residual = add_norm(x, residual, self.attention_norm, self.eps)
        x, residual = add_norm(self.attention(x, batch), residual, self.mlp_norm, self.eps)
        return self.mlp(x, batch), residual


class Decoder(nn.Module):
    """Made without weights; `tinsmith.models.loading` gives it those."""

    def __init__(self, arch: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.arch, self.device, self.dtype = arch, device, dtype
        self.shard = TensorShard(arch)
        self.embedding = _parameter(arch.vocab_size, arch.hidden_size)
        self.layers = nn.ModuleList(Layer(arch, Attention(arch, i), Mlp(arch, i)) for i in range(arch.num_layers))
        self.norm = _parameter(arch.hidden_size)
        if arch.classifier:
            self.score = _parameter(1, arch.hidden_size)
        elif not arch.tied_embeddings:
            self.lm_head = _parameter(arch.vocab_size, arch.hidden_size)
        self.unembedding_site = sites_of(arch).unembedding
        self._frequencies = torch.from_numpy(arch.rope.frequencies(arch.head_dim)).to(device)

    @property
    def unembedding(self) -> torch.Tensor:
        return self.embedding if self.arch.tied_embeddings else self.lm_head

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return F.embedding(tokens, self.embedding)

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, routing: Routing, attend: Attend, recompute: bool = False
    ) -> torch.Tensor:
        angles = positions[:, None] * self._frequencies
        batch = Batch(torch.cat([angles.cos(), angles.sin()], dim=1), routing, attend)
        residual = self.embed(tokens)
        # Adapters are trained as the gradient passes by, so it has to flow down to the first layer.
        x = torch.zeros_like(residual, requires_grad=torch.is_grad_enabled())
        for layer in self.layers:
            if recompute:
                x, residual = checkpoint(layer, x, residual, batch, use_reentrant=False, preserve_rng_state=False)
            else:
                x, residual = layer(x, residual, batch)
        return add_norm(x, residual, self.norm, self.arch.norm_eps)[0]

    def hidden(self, tokens: torch.Tensor, positions: torch.Tensor, routing: Routing, attend: Attend) -> torch.Tensor:
        """The final, normalised states [T, hidden], for inference."""
        with torch.no_grad():
            return self(tokens, positions, routing, attend)

    def logits(self, hidden: torch.Tensor, routing: Routing) -> torch.Tensor:
        return lora_linear(hidden, self.unembedding, self.unembedding_site, routing)
