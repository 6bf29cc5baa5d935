"""The torch decoder of every family, over packed tokens. Its caller brings the routing, and what mixes tokens."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tinsmith.families.blocks import AttentionConfig, MlpConfig
from tinsmith.families.delta_net import DeltaNetConfig
from tinsmith.families.description import ModelDescription
from tinsmith.families.experts import ExpertsConfig
from tinsmith.kernels.lora import lora_linear
from tinsmith.kernels.pointwise import add_norm
from tinsmith.kernels.routing import Routing
from tinsmith.models import fused_layers
from tinsmith.models.adapter import sites_of
from tinsmith.models.blocks import (
    PLAIN_EXPERTS,
    Attend,
    Attention,
    Block,
    DeltaNet,
    ExpertContext,
    ForwardContext,
    Mlp,
    Recur,
    meta_parameter,
)
from tinsmith.models.experts import Experts, require_aligned_experts
from tinsmith.models.rotary import Rotary
from tinsmith.models.sharding import TensorShard

BLOCKS: dict[type, Callable[[ModelDescription, int], Block]] = {
    AttentionConfig: Attention,
    DeltaNetConfig: DeltaNet,
    MlpConfig: Mlp,
    ExpertsConfig: Experts,
}
"""The blocks that the torch decoder has, by the type of their config."""


class ImageEmbeddings(NamedTuple):
    """The rows of a batch that stand for images, and what the vision tower gives in place of their embeddings."""

    rows: torch.Tensor
    values: torch.Tensor


class Layer(nn.Module):
    """A pre-norm layer around any mixer and any MLP.

    It takes and returns the last block's output apart from the residual, so that their sum is fused with a norm.
    """

    def __init__(self, arch: ModelDescription, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.eps = arch.norm_eps
        self.norm_offset = arch.norm_offset
        self.attention = attention
        self.mlp = mlp
        self.attention_norm = meta_parameter(arch.hidden_size)
        self.mlp_norm = meta_parameter(arch.hidden_size)

    def forward(
        self, x: torch.Tensor, residual: torch.Tensor, batch: ForwardContext
    ) -> tuple[torch.Tensor, torch.Tensor]:
        x, residual = add_norm(x, residual, self.attention_norm, self.eps, self.norm_offset)
        x = self.attention(x, batch)
        x, residual = add_norm(x, residual, self.mlp_norm, self.eps, self.norm_offset)
        return self.mlp(x, batch), residual


class Decoder(nn.Module):
    """The model that a `ModelDescription` describes, for trainer and sampler alike.

    It is made without weights; `tinsmith.models.loading` gives it those.
    """

    def __init__(self, arch: ModelDescription, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        require_aligned_experts(arch, dtype)
        self.arch = arch
        self.device = device
        self.dtype = dtype
        self.shard = TensorShard(arch)
        self.embedding = meta_parameter(arch.vocab_size, arch.hidden_size)
        self.layers = nn.ModuleList()
        for index, layer in enumerate(arch.layers):
            mixer = BLOCKS[type(layer.mixer)](arch, index)
            mlp = BLOCKS[type(layer.mlp)](arch, index)
            self.layers.append(Layer(arch, mixer, mlp))
        self.norm = meta_parameter(arch.hidden_size)
        if arch.classifier:
            self.score = meta_parameter(1, arch.hidden_size)
        elif not arch.tied_embeddings:
            self.lm_head = meta_parameter(arch.vocab_size, arch.hidden_size)
        self.unembedding_site = sites_of(arch).unembedding
        self._rotary = Rotary(arch, device)

    @property
    def unembedding(self) -> torch.Tensor:
        return self.embedding if self.arch.tied_embeddings else self.lm_head

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        if not self.embedding.requires_grad:
            return self.embedding[tokens]  # For up to 16 tokens, `F.embedding` takes one after the other on a GPU.
        return F.embedding(tokens, self.embedding)

    def forward(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        routing: Routing,
        attend: Attend,
        recompute: float = 0,
        recur: Recur | None = None,
        images: ImageEmbeddings | None = None,
        experts: ExpertContext = PLAIN_EXPERTS,
    ) -> torch.Tensor:
        """The final, normalised states [T, hidden].

        `recompute` is the share of the layers that the backward pass runs again. Those are the first ones, whose turn
        comes when the others have freed their memory.
        """
        context = ForwardContext(self._rotary(positions), routing, attend, recur, experts)
        residual = self.embed(tokens)
        if images is not None:
            residual = residual.index_copy(0, images.rows, images.values)
        if fused_layers.takes(self.layers, residual, routing):
            x, residual = fused_layers.run(cast(list[fused_layers.DenseLayer], list(self.layers)), residual, context)
        else:
            x, residual = self._run_layers(residual, context, recompute)
        hidden, _ = add_norm(x, residual, self.norm, self.arch.norm_eps, self.arch.norm_offset)
        return hidden

    def _run_layers(
        self, residual: torch.Tensor, context: ForwardContext, recompute: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Adapters are trained as the gradient passes by, so it has to flow down to the first layer.
        x = torch.zeros_like(residual, requires_grad=torch.is_grad_enabled())
        for index, layer in enumerate(self.layers):
            if index < recompute * len(self.layers):
                x, residual = checkpoint(layer, x, residual, context, use_reentrant=False, preserve_rng_state=False)
            else:
                x, residual = layer(x, residual, context)
        return x, residual

    def hidden(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        routing: Routing,
        attend: Attend,
        recur: Recur | None = None,
        images: ImageEmbeddings | None = None,
        experts: ExpertContext = PLAIN_EXPERTS,
    ) -> torch.Tensor:
        """The same states, for inference."""
        with torch.no_grad():
            return self(tokens, positions, routing, attend, recur=recur, images=images, experts=experts)

    def logits(self, hidden: torch.Tensor, routing: Routing) -> torch.Tensor:
        return lora_linear(hidden, self.unembedding, self.unembedding_site, routing)
