"""The sweeps over a chunk of logits for a softmax with a temperature for each row, and for its entropy.

Logits are multiplied by their row's `scales`, the inverse temperatures, in float32, as the sampler does. A logit of
minus infinity is padding.
"""

import torch

from tinsmith.kernels import uses_triton

LOWEST_LOGPROB = -1000.0
"""Its exponential is 0 in float32."""


def log_normalizers(logits: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Each row's log-sum-exp, in float32."""
    if uses_triton(logits.device):
        from tinsmith.kernels import tempered_softmax_triton

        return tempered_softmax_triton.log_normalizers(logits, scales)
    return (logits.float() * scales[:, None]).logsumexp(dim=1)


def entropies(logits: torch.Tensor, scales: torch.Tensor, normalizers: torch.Tensor) -> torch.Tensor:
    """Each row's sum of `-p * log p` over these columns, which may be a part of the vocabulary."""
    if uses_triton(logits.device):
        from tinsmith.kernels import tempered_softmax_triton

        return tempered_softmax_triton.entropies(logits, scales, normalizers)
    logprobs = _logprobs(logits, scales, normalizers)
    return -logprobs.exp().mul_(logprobs).sum(dim=1)


def logit_gradients(
    logits: torch.Tensor,  # [tokens, vocab]
    scales: torch.Tensor,  # [tokens]
    normalizers: torch.Tensor,  # [tokens], from `log_normalizers`
    rows: torch.Tensor,  # [chosen]
    targets: torch.Tensor,  # [chosen, K]
    grad: torch.Tensor,  # [chosen, K]
    offsets: torch.Tensor,  # [chosen]
    slopes: torch.Tensor,  # [chosen]
) -> torch.Tensor:
    """For the chosen `rows`: `grad` at the `targets`, less `p * (offset + slope * log p)`, all times the scale."""
    scales = scales[rows]
    normalizers = normalizers[rows]
    if not uses_triton(logits.device):
        result = _softmax_term(_logprobs(logits[rows], scales, normalizers), offsets, slopes)
        return result.scatter_add_(1, targets, grad).mul_(scales[:, None]).to(logits.dtype)
    from tinsmith.kernels import tempered_softmax_triton

    result = tempered_softmax_triton.softmax_term(logits, rows, scales, normalizers, offsets, slopes)
    # A target may stand twice in a row. Its copies get the same index, under which their gradients are added up.
    indices = torch.searchsorted(targets.sort(dim=1).values, targets)
    at_targets = torch.zeros_like(grad).scatter_add_(1, indices, grad).gather(1, indices)
    # At a likely target the two terms nearly cancel, so these entries are worked out in float32 and rounded once.
    at_targets += _softmax_term(_logprobs(logits[rows[:, None], targets], scales, normalizers), offsets, slopes)
    return result.scatter_(1, targets, (at_targets * scales[:, None]).to(result.dtype))


def _logprobs(logits: torch.Tensor, scales: torch.Tensor, normalizers: torch.Tensor) -> torch.Tensor:
    """Padding gets a finite logprob whose probability is 0, so that their product is 0 too."""
    return (logits.float() * scales[:, None]).sub_(normalizers[:, None]).clamp_(min=LOWEST_LOGPROB)


def _softmax_term(logprobs: torch.Tensor, offsets: torch.Tensor, slopes: torch.Tensor) -> torch.Tensor:
    return (logprobs * slopes[:, None]).add_(offsets[:, None]).mul_(logprobs.exp()).neg_()
