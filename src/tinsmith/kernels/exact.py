"""The exact mode, in which a token's numbers have the same bits in any batch, in the sampler as in the trainer.

Like torch's own switch for deterministic algorithms, it holds for a whole process. It needs the Triton kernels.
"""

from typing import Any

import torch

ENABLED = False
"""`serve --exact` sets it in the worker, before any kernel runs."""


def with_value(differentiable: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """`value`, whose gradient goes to `differentiable`: the same quantity, computed in another order."""
    return _WithValue.apply(differentiable, value)


class _WithValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, differentiable: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None
