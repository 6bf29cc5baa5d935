"""A small model's dense layers for the few rows of a decode step or a short prefill, in the fewest kernels.

This computes what `Layer` does. But a product's second kernel also rotates its result, or adds it to the residual for
the next norm, which may be the next layer's.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from tinsmith.kernels import exact
from tinsmith.kernels.lora import takes_split_kernels
from tinsmith.kernels.pointwise import add_norm
from tinsmith.kernels.routing import Routing
from tinsmith.models.blocks import Attention, ForwardContext, Mlp
from tinsmith.models.rotary import rotary_key

WIDEST = 2048
"""A wider model's step waits for its weights. Fusing would hardly shorten it, and may widen the logprob gap."""


class DenseLayer(Protocol):
    """A `Layer` of these two blocks."""

    attention_norm: Tensor
    attention: Attention
    mlp_norm: Tensor
    mlp: Mlp
    eps: float
    norm_offset: float


def takes(layers: torch.nn.ModuleList, embedded: Tensor, routing: Routing) -> bool:
    """Whether `run` is the way through these layers for a batch. It does not round as training does."""
    if exact.ENABLED or torch.is_grad_enabled() or not takes_split_kernels(embedded, routing):
        return False
    return embedded.shape[1] <= WIDEST and all(_is_plain(layer.attention, layer.mlp) for layer in layers)


def _is_plain(attention: object, mlp: object) -> bool:
    if not isinstance(attention, Attention) or not isinstance(mlp, Mlp):
        return False
    projections = attention.qkv, attention.output, mlp.gate_up, mlp.down
    return all(each.is_plain for each in projections) and not attention.config.gated and not attention.config.sinks


def run(layers: Sequence[DenseLayer], residual: Tensor, batch: ForwardContext) -> tuple[Tensor, Tensor]:
    """From the embeddings to the last block's output, and the residual that it has yet to be added to."""
    from tinsmith.kernels.lora_finish_triton import LateNorm, finish, finish_add_norm, finish_rotated, finish_swiglu
    from tinsmith.kernels.lora_split_triton import multiply_segments

    dtype = residual.dtype
    routing = batch.routing
    eps = layers[0].eps
    offset = layers[0].norm_offset
    x: Tensor | LateNorm
    x, residual = add_norm(torch.zeros_like(residual), residual, layers[0].attention_norm, eps, offset)
    for layer, next_layer in zip(layers, [*layers[1:], None], strict=True):
        attention = layer.attention
        qkv = multiply_segments(x, attention.qkv.weight, attention.qkv.site, routing)
        rotation = batch.rotations[rotary_key(attention.config)]
        q, k, v = finish_rotated(qkv, dtype, rotation, attention.head_norms, eps)
        attended = batch.attend(attention.index, q, k, v).flatten(1)
        output = multiply_segments(attended, attention.output.weight, attention.output.site, routing)
        x, residual = finish_add_norm(output, residual, layer.mlp_norm, eps, offset)

        mlp = layer.mlp
        activated = finish_swiglu(multiply_segments(x, mlp.gate_up.weight, mlp.gate_up.site, routing), dtype)
        output = multiply_segments(activated, mlp.down.weight, mlp.down.site, routing)
        if next_layer is not None:
            x, residual = finish_add_norm(output, residual, next_layer.attention_norm, eps, offset)
    return finish(output, dtype), residual
