"""Putting a batch's rows in another order and back, with a backward pass that needs no atomics."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tinsmith.kernels import upload


class Reordering:
    """A permutation of rows. It copies nothing if they are in that order already."""

    def __init__(self, order: np.ndarray, device: torch.device) -> None:
        self._moves_rows = bool((np.diff(order) != 1).any())
        self._order, self._inverse = upload(np.stack([order, np.argsort(order)]), device)

    def apply(self, x: Tensor) -> Tensor:
        return _Permute.apply(x, self._order, self._inverse) if self._moves_rows else x

    def undo(self, x: Tensor) -> Tensor:
        return _Permute.apply(x, self._inverse, self._order) if self._moves_rows else x


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.inverse), None, None
