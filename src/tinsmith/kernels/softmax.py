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
    logits: torch.Tensor,  # [tokens, vocab]
    normalizers: torch.Tensor,  # [tokens], from `log_normalizers`
    rows: torch.Tensor,  # [chosen]
    targets: torch.Tensor,  # [chosen, K]
    grad: torch.Tensor,  # [chosen, K]
) -> torch.Tensor:
    """The gradient of the chosen `rows` of logits, given the gradient of their `targets`' logprobs."""
    grad_sums = grad.sum(dim=1, keepdim=True)
    lse = normalizers[rows, None]
    if not uses_triton(logits.device):
        result = logits[rows].float().sub_(lse).exp_().mul_(-grad_sums)
        return result.scatter_add_(1, targets, grad).to(logits.dtype)
    from tinsmith.kernels import softmax_triton

    if targets.shape[1] == 1:
        return softmax_triton.scaled_softmax(logits, lse, rows, -grad_sums, targets.contiguous())
    result = softmax_triton.scaled_softmax(logits, lse, rows, -grad_sums)
    # A target may stand twice in a row. Its copies get the same index, under which their gradients are added up.
    indices = torch.searchsorted(targets.sort(dim=1).values, targets)
    at_targets = torch.zeros_like(grad).scatter_add_(1, indices, grad).gather(1, indices)
    # At a likely target the two terms nearly cancel, so these entries are worked out in float32 and rounded once.
    at_targets -= grad_sums * (logits[rows[:, None], targets].float() - lse).exp()
    return result.scatter_(1, targets, at_targets.to(result.dtype))
