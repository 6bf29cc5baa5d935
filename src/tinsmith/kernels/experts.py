"""The experts' products. A *pair* is a token with one of its chosen experts, and an expert's pairs lie together.

Unless the experts are divided among ranks, no shape depends on the router's choices, so a CUDA graph can hold it all.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from tinsmith.families.experts import ClampedSwiGlu
from tinsmith.kernels import exact, uses_triton
from tinsmith.kernels.lora import add_adapters, add_adapters_backward
from tinsmith.kernels.products import grouped_linear, grouped_product
from tinsmith.kernels.routing import Routing, Site
from tinsmith.kernels.unpacking import PackedWeight, plain_weight

ROW_ALIGNMENT = 16
"""torch's grouped product takes only rows of a multiple of this many bytes."""
CAPTURING_CAPABILITIES = (9, 10)
"""On other GPUs, or in another type than bfloat16, it reads its group sizes on the host."""


def can_capture_experts(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the grouped product may run inside a CUDA graph."""
    major, _ = torch.cuda.get_device_capability(device)
    return dtype == torch.bfloat16 and major in CAPTURING_CAPABILITIES


@dataclass(frozen=True)
class SortedPairs:
    """The pairs of one rank's experts, sorted by expert, and within an expert by token."""

    tokens: torch.Tensor
    """[pairs]"""
    experts: torch.Tensor
    """[pairs], counted from this rank's first."""
    ends: torch.Tensor
    """int32 [experts]: where each one's pairs end."""

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class Pairs(SortedPairs):
    """Sorted pairs, with the way from the router's choices to them and back."""

    choices: torch.Tensor
    """[pairs]: each one's index in the flattened [tokens, top_k] choices."""
    places: torch.Tensor
    """[tokens, top_k]: where each choice lies among the pairs. For another rank's expert, just past their end."""


def top_experts(scores: torch.Tensor, count: int) -> torch.Tensor:
    """Each row's best, the best first. How `topk` orders equal scores depends on the batch's size."""
    if exact.ENABLED:
        return scores.argsort(dim=1, descending=True, stable=True)[:, :count]
    return scores.topk(count, dim=1).indices


def sort_pairs(chosen: torch.Tensor, experts: int, held_here: torch.Tensor | None = None) -> Pairs:
    """`chosen` is [tokens, top_k], counted from this rank's first expert. `held_here` says which are its own."""
    if held_here is not None:
        chosen = chosen.where(held_here, experts)
    sorted_experts, choices = chosen.flatten().sort(stable=True)
    numbers = torch.arange(experts, device=chosen.device)
    ends = torch.searchsorted(sorted_experts, numbers, right=True, out_int32=True)
    places = torch.empty_like(choices).scatter_(0, choices, torch.arange(len(choices), device=chosen.device))
    if held_here is not None:
        count = int(ends[-1])
        choices = choices[:count]
        sorted_experts = sorted_experts[:count]
        places = places.clamp(max=count)
    return Pairs(choices // chosen.shape[1], sorted_experts, ends, choices, places.view(chosen.shape))


def copy_to_pairs(x: torch.Tensor, pairs: Pairs) -> torch.Tensor:
    """[tokens, width] -> [pairs, width]"""
    return _CopyToPairs.apply(x, pairs)


def sum_over_pairs(y: torch.Tensor, pairs: Pairs) -> torch.Tensor:
    """[pairs, width] -> [tokens, width]. A token's terms are added in the order of its choices, whatever the batch."""
    return _SumOverPairs.apply(y, pairs)


class _CopyToPairs(torch.autograd.Function):
    """Autograd's own backward pass would add with atomics, in any order and in the model's type."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, pairs: Pairs) -> torch.Tensor:
        ctx.pairs = pairs
        return x.index_select(0, pairs.tokens)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return sum_over_pairs(grad, ctx.pairs), None


class _SumOverPairs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, pairs: Pairs) -> torch.Tensor:
        ctx.pairs = pairs
        if uses_triton(y.device) and len(y):
            from tinsmith.kernels.experts_triton import sum_rows

            return sum_rows(y, pairs.places)
        if len(pairs) < pairs.places.numel():
            y = F.pad(y, (0, 0, 0, 1))
        return F.embedding(pairs.places, y).sum(dim=1)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return copy_to_pairs(grad, ctx.pairs), None


def weighted_activation(
    gate: torch.Tensor,  # [pairs, width]
    up: torch.Tensor,  # [pairs, width]
    weights: torch.Tensor,  # float32 [pairs]
    clamped: ClampedSwiGlu | None,
) -> torch.Tensor:
    """The experts' activation, times each pair's weight."""
    if uses_triton(gate.device) and len(gate):
        from tinsmith.kernels.experts_triton import WeightedActivation

        return WeightedActivation.apply(gate, up, weights, clamped)
    scales = weights.to(gate.dtype)[:, None]
    if clamped is None:
        return F.silu(gate) * up * scales
    gate = gate.clamp(max=clamped.limit)
    up = up.clamp(-clamped.limit, clamped.limit)
    return gate * torch.sigmoid(clamped.alpha * gate) * (up + 1) * scales


def expert_linear(
    x: torch.Tensor,  # [pairs, inputs]
    weight: torch.Tensor | PackedWeight,  # [experts, outputs, inputs]
    ends: torch.Tensor,  # as in `Pairs`
    site: Site,
    a_routing: Routing,
    b_routing: Routing,
) -> torch.Tensor:
    """Each pair times its expert's weight, plus its tenant's adapter. The routings say where its A and its B are."""
    if not a_routing.rank and not isinstance(weight, PackedWeight):
        return grouped_linear(x, weight, ends)
    return _ExpertLinear.apply(x, weight, ends, site, a_routing, b_routing)


class _ExpertLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor | PackedWeight,
        ends: torch.Tensor,
        site: Site,
        a_routing: Routing,
        b_routing: Routing,
    ) -> torch.Tensor:
        output = grouped_linear(x, plain_weight(weight, x.dtype, ends), ends)
        low = add_adapters(output, x, site, a_routing, b_routing)
        ctx.save_for_backward(x, low, ends)
        ctx.weight = weight
        ctx.adapters = site, a_routing, b_routing
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, low, ends = ctx.saved_tensors
        grad_x = grouped_product(grad, plain_weight(ctx.weight, x.dtype, ends), ends)
        add_adapters_backward(grad_x, grad, x, low, *ctx.adapters)
        return grad_x, None, None, None, None, None
