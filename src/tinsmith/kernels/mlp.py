"""A SwiGLU MLP with plain weights and no biases, plus each row's own adapter. On a GPU, its middle is fused."""

import torch
from torch import Tensor

from tinsmith.kernels import uses_triton
from tinsmith.kernels.lora import lora_linear, takes_split_kernels
from tinsmith.kernels.pointwise import swiglu
from tinsmith.kernels.routing import Routing, Site


def is_fused(device: torch.device, rank: int) -> bool:
    """Whether a large batch takes the fused kernels, which keep less for the backward pass. `rank` is its routing's."""
    if not uses_triton(device):
        return False
    from tinsmith.kernels import mlp_triton

    return mlp_triton.takes_rank(device, rank)


def lora_mlp(x: Tensor, weights: tuple[Tensor, Tensor], sites: tuple[Site, Site], routing: Routing) -> Tensor:
    """The `weights` and `sites` are those of gate and up together, and of down."""
    gate_up_weight, down_weight = weights
    gate_up, down = sites
    if uses_triton(x.device):
        from tinsmith.kernels import mlp_triton

        if mlp_triton.takes(x, routing):
            return mlp_triton.FusedMlp.apply(x, weights, sites, routing)
    if takes_split_kernels(x, routing):
        from tinsmith.kernels.lora_finish_triton import finish_swiglu
        from tinsmith.kernels.lora_split_triton import multiply_segments

        activated = finish_swiglu(multiply_segments(x, gate_up_weight, gate_up, routing), x.dtype)
    else:
        activated = swiglu(lora_linear(x, gate_up_weight, gate_up, routing))
    return lora_linear(activated, down_weight, down, routing)
