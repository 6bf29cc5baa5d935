"""The two sweeps over a chunk of logits that training needs."""

import torch

from tinsmith.kernels import uses_triton


def log_normalizers(logits: torch.Tensor) -> torch.Tensor:
    """Each row's log-sum-exp, in float32."""
    if uses_triton(logits.device):
        from tinsmith.kernels import softmax_triton

        return softmax_triton.log_normalizers(logits)
    return logits.float().logsumexp(dim=1)


def logit_gradients(
    logits: torch.Tensor, normalizers: torch.Tensor, rows: torch.Tensor, targets: torch.Tensor, grad: torch.Tensor
) -> torch.Tensor:
    """The gradient of the chosen `rows` of logits, given `grad` [rows, K] of their `targets`' logprobs."""
    totals, normalizers = grad.sum(dim=1, keepdim=True), normalizers[rows, None]
    if not uses_triton(logits.device):
        result = logits[rows].float().sub_(normalizers).exp_().mul_(-totals)
        return result.scatter_add_(1, targets, grad).to(logits.dtype)
    from tinsmith.kernels import softmax_triton

    # At a likely target the two terms nearly cancel, so those cells are worked out in float32 and rounded once.
    result = softmax_triton.scaled_softmax(logits, normalizers, rows, -totals)
    first = torch.searchsorted(targets.sort(dim=1).values, targets)  # A target may stand twice in a row.
    cells = torch.zeros_like(grad).scatter_add_(1, first, grad).gather(1, first)
    cells -= totals * (logits[rows[:, None], targets].float() - normalizers).exp()
    return result.scatter_(1, targets, cells.to(result.dtype))
