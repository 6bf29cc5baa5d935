"""The forward products with frozen weights. In the exact mode, each sums over its inputs in one fixed order.

cuBLAS splits that sum for a small batch, and so rounds a row differently beside other rows.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from tinsmith.kernels import exact

MOST_TRIED_WEIGHTS = 1 << 28
"""A trial of a larger product would take too much memory."""


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """[rows, inputs] and [outputs, inputs] -> [rows, outputs]"""
    if exact.ENABLED and not weight.requires_grad:
        return _OrderedLinear.apply(x, weight, None, x.dtype)
    return x @ weight.T


def repeated_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The same for sizes that come again and again, as in a CUDA graph. It may take cuBLAS in the exact mode too."""
    if exact.ENABLED and x.is_cuda and _cublas_keeps_the_order(len(x), *weight.shape, x.dtype, x.device):
        return x @ weight.T
    return linear(x, weight)


@cache
def _cublas_keeps_the_order(rows: int, outputs: int, inputs: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Tried on sums whose second half cancels the first. Only rounding is left, which any other order changes."""
    from tinsmith.kernels.products_triton import ordered_linear

    if inputs % 2 or outputs * inputs > MOST_TRIED_WEIGHTS:
        return False
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(rows, inputs // 2, generator=generator, device=device, dtype=dtype)
    weight = torch.randn(outputs, inputs // 2, generator=generator, device=device, dtype=dtype)
    x = torch.cat([x, -x], dim=1)
    weight = torch.cat([weight, weight], dim=1)
    return torch.equal(x @ weight.T, ordered_linear(x, weight, None, dtype))


def float32_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The same, without rounding the result to the inputs' type."""
    if exact.ENABLED and not weight.requires_grad:
        return _OrderedLinear.apply(x, weight, None, torch.float32)
    return x.float() @ weight.float().T


def grouped_linear(x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """The same with [groups, outputs, inputs], for groups of consecutive rows that end at the int32 `ends`."""
    if exact.ENABLED and not weight.requires_grad:
        return _OrderedLinear.apply(x, weight, ends, x.dtype)
    return grouped_product(x, weight.mT, ends)


def grouped_product(x: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Each group of rows times its own matrix [inputs, outputs], by torch's kernel."""
    if not len(x):  # A rank without rows must still get gradients, for it to join the backward pass's collectives.
        return x @ matrices[0]
    return F.grouped_mm(x.contiguous(), matrices, offs=ends)


class _OrderedLinear(torch.autograd.Function):
    """Gradients are not promised to be exact, so the backward pass takes torch's kernels."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        from tinsmith.kernels.products_triton import ordered_linear

        ctx.save_for_backward(weight, ends)
        return ordered_linear(x.contiguous(), weight.contiguous(), ends, dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight, ends = ctx.saved_tensors
        if ends is None:
            grad_x = (grad @ weight.to(grad.dtype)).to(weight.dtype)
        else:
            grad_x = grouped_product(grad, weight, ends)
        return grad_x, None, None, None
