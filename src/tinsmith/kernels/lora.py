"""A linear module plus each row's own LoRA adapter.

Adapter gradients do not pass through autograd: the backward pass adds them straight to each adapter's float32 buffer.
"""

from typing import Any

import torch

from tinsmith.kernels import uses_triton
from tinsmith.kernels.routing import Routing, Site


def lora_linear(
    x: torch.Tensor,  # [rows, inputs]
    weight: torch.Tensor,  # [outputs, inputs]
    site: Site,
    routing: Routing,
) -> torch.Tensor:
    """`x @ weight.T` plus the adapters. Those are trained whenever `x` needs a gradient."""
    if not routing.rank or not site.adapted:
        return x @ weight.T
    if torch.is_grad_enabled() and x.requires_grad:
        return _LoraLinear.apply(x, weight, site, routing)
    output, _ = lora_forward(x, weight, site, routing)
    return output


def lora_forward(
    x: torch.Tensor, weight: torch.Tensor, site: Site, routing: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and the scaled low-rank activations [rows, slices, rank] that the backward pass needs."""
    low = x.new_empty(len(x), len(site.outputs), routing.rank)
    if routing.rank and uses_triton(x.device):
        from tinsmith.kernels import lora_triton

        return lora_triton.forward(x.contiguous(), weight, low, site, routing), low
    output = x @ weight.T
    for adapter, rows in routing.runs:
        if adapter is None:
            continue
        for index in range(len(site.outputs)):
            product = x[rows] @ adapter.matrix[site.down(index)] * adapter.scale
            low[rows, index, : product.shape[1]] = product
            output[rows, site.columns(index)].addmm_(product, adapter.matrix[site.up(index)].T)
    return output, low


def lora_backward(
    grad: torch.Tensor,  # [rows, outputs]
    x: torch.Tensor,  # [rows, inputs]
    low: torch.Tensor,  # [rows, slices, rank], from `lora_forward`
    weight: torch.Tensor,  # [outputs, inputs]
    site: Site,
    routing: Routing,
) -> torch.Tensor:
    """Add to the adapters' gradients, and return that of `x`."""
    if routing.rank and uses_triton(x.device):
        from tinsmith.kernels import lora_triton

        return lora_triton.backward(grad.contiguous(), x.contiguous(), low, weight, site, routing)
    grad_x = grad @ weight
    for adapter, rows in routing.runs:
        if adapter is None:
            continue
        assert adapter.gradient is not None
        for index in range(len(site.outputs)):
            grad_slice = grad[rows, site.columns(index)]
            grad_low = grad_slice @ adapter.matrix[site.up(index)] * adapter.scale
            adapter.gradient[site.up(index)].add_(grad_slice.T @ low[rows, index, : grad_low.shape[1]])
            adapter.gradient[site.down(index)].add_(x[rows].T @ grad_low)
            grad_x[rows].addmm_(grad_low, adapter.matrix[site.down(index)].T)
    return grad_x


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, site: Site, routing: Routing) -> torch.Tensor:
        output, low = lora_forward(x, weight, site, routing)
        ctx.save_for_backward(x, low, weight)
        ctx.site = site
        ctx.routing = routing
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        x, low, weight = ctx.saved_tensors
        return lora_backward(grad, x, low, weight, ctx.site, ctx.routing), None, None, None
