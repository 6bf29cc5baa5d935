"""The products with a packed weight, plus each row's adapter.

The weight is unpacked for the forward pass and again for the backward pass, and never kept in between.
"""

from typing import Any

import torch

from tinsmith.kernels.lora import add_adapters, add_adapters_backward, lora_backward, lora_forward
from tinsmith.kernels.products import grouped_linear, grouped_product
from tinsmith.kernels.routing import Routing, Site
from tinsmith.kernels.unpacking import PackedWeight, unpack


def packed_linear(x: torch.Tensor, weight: PackedWeight, site: Site, routing: Routing) -> torch.Tensor:
    """As `lora_linear`, for a site that can carry adapters."""
    return _PackedLinear.apply(x, weight, site, routing)


def packed_expert_linear(
    x: torch.Tensor, weight: PackedWeight, ends: torch.Tensor, site: Site, a_routing: Routing, b_routing: Routing
) -> torch.Tensor:
    """As `expert_linear`. Only the experts that have pairs are unpacked."""
    return _PackedExpertLinear.apply(x, weight, ends, site, a_routing, b_routing)


class _PackedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: PackedWeight, site: Site, routing: Routing) -> torch.Tensor:
        output, low = lora_forward(x, unpack(weight, x.dtype), site, routing)
        ctx.save_for_backward(x, low)
        ctx.weight = weight
        ctx.adapters = site, routing
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, low = ctx.saved_tensors
        return lora_backward(grad, x, low, unpack(ctx.weight, x.dtype), *ctx.adapters), None, None, None


class _PackedExpertLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: PackedWeight,
        ends: torch.Tensor,
        site: Site,
        a_routing: Routing,
        b_routing: Routing,
    ) -> torch.Tensor:
        output = grouped_linear(x, unpack(weight, x.dtype, ends), ends)
        low = add_adapters(output, x, site, a_routing, b_routing)
        ctx.save_for_backward(x, low, ends)
        ctx.weight = weight
        ctx.adapters = site, a_routing, b_routing
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, low, ends = ctx.saved_tensors
        grad_x = grouped_product(grad, unpack(ctx.weight, x.dtype, ends), ends)
        add_adapters_backward(grad_x, grad, x, low, *ctx.adapters)
        return grad_x, None, None, None, None, None
