"""AdamW on float32 buffers, with every setting free to change on each step."""

import torch

from tinsmith.protocol.training import Adam

SMALLEST_EPS = 1e-30
"""Keeps 0 / 0 out of the update when a client sends `eps` 0."""


def squared_norm(gradient: torch.Tensor) -> torch.Tensor:
    """Summed row by row and then in float64: one float32 sum over millions of numbers loses digits on a CPU."""
    return torch.linalg.vector_norm(gradient, dim=-1).double().square().sum()


def adamw_step(
    weights: list[torch.Tensor],
    gradients: list[torch.Tensor],
    first_moments: list[torch.Tensor],
    second_moments: list[torch.Tensor],
    adam: Adam,
    number: int,
    norm: float,
) -> None:
    """Clip by the model's whole gradient `norm`, then update in one fused call."""
    factor = adam.clip_factor(norm)
    if factor < 1:
        torch._foreach_mul_(gradients, factor)
    steps = [torch.full((), float(number), device=weights[0].device)] * len(weights)
    torch._fused_adamw_(
        weights,
        gradients,
        first_moments,
        second_moments,
        [],
        steps,
        lr=adam.learning_rate,
        beta1=adam.beta1,
        beta2=adam.beta2,
        weight_decay=adam.weight_decay,
        eps=max(adam.eps, SMALLEST_EPS),
        amsgrad=False,
        maximize=False,
    )
