"""A linear module plus each row's own LoRA adapter.

Adapter gradients do not pass through autograd: the backward pass adds them straight to each adapter's float32 buffer.
"""

from collections.abc import Iterator
from typing import Any

import torch

from tinsmith.kernels import uses_triton
from tinsmith.kernels.products import linear
from tinsmith.kernels.routing import SMALL_TILE, FixedRouting, LowRank, Routing, Site
from tinsmith.kernels.unpacking import PackedWeight, plain_weight


def lora_linear(
    x: torch.Tensor,  # [rows, inputs]
    weight: torch.Tensor | PackedWeight,  # [outputs, inputs]
    site: Site,
    routing: Routing,
) -> torch.Tensor:
    """`x @ weight.T` plus the adapters. Those are trained whenever `x` needs a gradient."""
    if isinstance(weight, PackedWeight):  # Also without adapters, as autograd would keep it unpacked.
        return _LoraLinear.apply(x, weight, site, routing)
    if not routing.rank or not site.adapted:
        return linear(x, weight)
    if torch.is_grad_enabled() and x.requires_grad:
        return _LoraLinear.apply(x, weight, site, routing)
    if takes_split_kernels(x, routing):
        from tinsmith.kernels.lora_split_plans import plan_for
        from tinsmith.kernels.lora_split_triton import split_linear

        return split_linear(x, weight, site, routing, plan_for(x, site))
    output, _ = lora_forward(x, weight, site, routing)
    return output


def takes_split_kernels(x: torch.Tensor, routing: Routing) -> bool:
    """Whether `lora_split_triton` computes the products: in the sampler's decode steps and short prefills."""
    in_small_graph = isinstance(routing, FixedRouting) and routing.tile_rows == SMALL_TILE
    if not in_small_graph or not uses_triton(x.device) or (torch.is_grad_enabled() and x.requires_grad):
        return False
    from tinsmith.kernels.tiles import LARGE_MEMORY, has_memory

    return has_memory(x.device, LARGE_MEMORY)


def lora_forward(
    x: torch.Tensor, weight: torch.Tensor, site: Site, routing: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and the scaled low-rank activations [rows, slices, rank] that the backward pass needs."""
    if routing.rank and uses_triton(x.device):
        from tinsmith.kernels import lora_triton

        low = x.new_empty(len(x), len(site.outputs), routing.rank)
        return lora_triton.forward(x.contiguous(), weight, low, site, routing), low
    output = linear(x, weight)
    return output, add_adapters(output, x, site, routing, routing)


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
    add_adapters_backward(grad_x, grad, x, low, site, routing, routing)
    return grad_x


def add_adapters(
    output: torch.Tensor, x: torch.Tensor, site: Site, a_routing: Routing, b_routing: Routing
) -> torch.Tensor:
    """Add the adapters to a base product, and return the low-rank activations. Only on experts do routings differ."""
    low = x.new_empty(len(x), len(site.outputs), a_routing.rank)
    if a_routing.rank and uses_triton(x.device):
        from tinsmith.kernels import lora_triton

        lora_triton.add_adapters(output, x.contiguous(), low, site, a_routing, b_routing)
        return low
    for adapter, rows, index, rank in _slices(site, a_routing):
        low[rows, index, :rank] = x[rows] @ adapter.matrix[site.down(index)] * adapter.scale
    for adapter, rows, index, rank in _slices(site, b_routing):
        output[rows, site.columns(index)].addmm_(low[rows, index, :rank], adapter.matrix[site.up(index)].T)
    return low


def add_adapters_backward(
    grad_x: torch.Tensor,
    grad: torch.Tensor,
    x: torch.Tensor,
    low: torch.Tensor,
    site: Site,
    a_routing: Routing,
    b_routing: Routing,
) -> None:
    """Add to the adapters' gradients, and add their part to `grad_x`."""
    if a_routing.rank and uses_triton(x.device):
        from tinsmith.kernels import lora_triton

        lora_triton.add_adapters_backward(grad_x, grad.contiguous(), x.contiguous(), low, site, a_routing, b_routing)
        return
    grad_low = torch.empty_like(low)
    for adapter, rows, index, rank in _slices(site, b_routing):
        assert adapter.gradient is not None
        grad_slice = grad[rows, site.columns(index)]
        grad_low[rows, index, :rank] = grad_slice @ adapter.matrix[site.up(index)] * adapter.scale
        adapter.gradient[site.up(index)].add_(grad_slice.T @ low[rows, index, :rank])
    for adapter, rows, index, rank in _slices(site, a_routing):
        assert adapter.gradient is not None
        adapter.gradient[site.down(index)].add_(x[rows].T @ grad_low[rows, index, :rank])
        grad_x[rows].addmm_(grad_low[rows, index, :rank], adapter.matrix[site.down(index)].T)


def _slices(site: Site, routing: Routing) -> Iterator[tuple[LowRank, slice, int, int]]:
    """For each run that has an adapter, and each slice: the adapter, the rows, the slice's index and the rank."""
    for adapter, rows in routing.runs:
        if adapter is not None:
            for index in range(len(site.outputs)):
                yield adapter, rows, index, adapter.matrix.shape[1]


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor | PackedWeight, site: Site, routing: Routing
    ) -> torch.Tensor:
        output, low = lora_forward(x, plain_weight(weight, x.dtype), site, routing)
        ctx.save_for_backward(x, low)
        ctx.weight = weight
        ctx.site = site
        ctx.routing = routing
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        x, low = ctx.saved_tensors
        weight = plain_weight(ctx.weight, x.dtype)
        return lora_backward(grad, x, low, weight, ctx.site, ctx.routing), None, None, None
