"""Where attention's backward kernels put their gradients.

A kernel that has a tile of them in registers can take it back through the rotation and the norm as well. It then writes
the gradient of the fused projection's output, and saves a trip through memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels.pointwise_triton import head_norm_backward, rotate_backward


class Rotating(NamedTuple):
    """The arguments with which `split_rotate` made queries and keys from a fused projection's output."""

    rotation: Tensor
    norms: tuple[Tensor, ...]
    eps: float


class Destination(NamedTuple):
    """For the queries, the keys or the values. The kernels take it as one argument."""

    grad: Tensor | None
    """[tokens, heads, head_dim]. `None` compiles this gradient's part of the work away."""
    row_stride: int
    rotation: Tensor | None = None
    """If given, the gradient is that of the `inputs` of `split_rotate`, which are laid out like it."""
    inputs: Tensor | None = None
    norm: Tensor | None = None
    eps: float = 0.0


NOWHERE = Destination(None, 0)


class Destinations(NamedTuple):
    """Those of one backward pass."""

    queries: Destination
    keys: Destination
    values: Destination
    gradients: tuple[Tensor | None, ...]
    """What they fill, for autograd: the gradients of q, k, v and qkv."""


def destinations(q: Tensor, k: Tensor, qkv: Tensor | None, rotating: Rotating | None) -> Destinations:
    """For the gradients of the queries, keys and values, or else for that of the `qkv` that they were made from."""
    if qkv is None or rotating is None:
        grads = torch.empty_like(q), torch.empty_like(k), torch.empty_like(k)
        queries, keys, values = (Destination(grad, grad.stride(0)) for grad in grads)
        return Destinations(queries, keys, values, (*grads, None))
    rotation, norms, eps = rotating
    tokens, heads, dim = q.shape
    counts = [heads, k.shape[1], k.shape[1]]
    grad = torch.empty_like(qkv)
    grad_q, grad_k, grad_v = grad.view(tokens, -1, dim).split(counts, dim=1)
    q_inputs, k_inputs, _ = qkv.view(tokens, -1, dim).split(counts, dim=1)
    q_norm, k_norm = norms or (None, None)
    queries = Destination(grad_q, grad.stride(0), rotation, q_inputs, q_norm, eps)
    keys = Destination(grad_k, grad.stride(0), rotation, k_inputs, k_norm, eps)
    return Destinations(queries, keys, Destination(grad_v, grad.stride(0)), (None, None, None, grad))


@triton.jit
def store_gradient(to: Destination, grad: tl.tensor, rows: tl.tensor, head: tl.tensor, is_real: tl.tensor) -> None:
    """`grad` is float32 [rows, head_dim], of one head."""
    DIM: tl.constexpr = grad.shape[1]
    HALF: tl.constexpr = DIM // 2
    mask = is_real[:, None]
    starts = rows[:, None].to(tl.int64) * to.row_stride + head * DIM
    if to.grad is None:
        pass
    elif to.rotation is None:
        tl.store(to.grad + starts + tl.arange(0, DIM)[None, :], grad, mask)
    else:
        channels = tl.arange(0, HALF)[None, :]
        cells = starts + channels
        cosines = to.rotation + rows[:, None].to(tl.int64) * DIM + channels
        first, second = grad.reshape(grad.shape[0], 2, HALF).permute(0, 2, 1).split()
        first, second = rotate_backward(first, second, tl.load(cosines, mask), tl.load(cosines + HALF, mask))
        if to.norm is not None:
            first *= tl.load(to.norm + channels)
            second *= tl.load(to.norm + HALF + channels)
            first, second = head_norm_backward(first, second, to.inputs + cells, mask, to.eps)
        tl.store(to.grad + cells, first, mask)
        tl.store(to.grad + cells + HALF, second, mask)
