"""Each loss for one datum, written from its definition and left to autograd. Shares nothing with `tinsmith.losses`."""

import torch


def cross_entropy(lp, weights):
    return -(weights * lp).sum()


def importance_sampling(lp, logprobs, advantages):
    return -((lp - logprobs).exp() * advantages).sum()


def _surrogate(ratio, advantages, low, high):
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages).sum()


def ppo(lp, logprobs, advantages, clip_low_threshold, clip_high_threshold):
    return _surrogate((lp - logprobs).exp(), advantages, clip_low_threshold, clip_high_threshold)


def ppo_kl(
    lp, logprobs, advantages, weights, reference_logprobs, clip_low_threshold, clip_high_threshold, dual_clip, **kl
):
    ratio = (lp - logprobs).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(clip_low_threshold, clip_high_threshold) * advantages)
    if dual_clip:
        gain = torch.where(advantages < 0, torch.maximum(gain, dual_clip * advantages), gain)
    return (weights * (_penalty(reference_logprobs - lp, **kl) - gain)).sum()


def _penalty(gap, k1, k2, k3):
    return -k1 * gap + k2 * gap.square() / 2 + k3 * (gap.exp() - gap - 1).clamp(max=10)


def cispo_kl(lp, logprobs, advantages, weights, reference_logprobs, clip_low_threshold, clip_high_threshold, **kl):
    gain = (lp - logprobs).exp().clamp(clip_low_threshold, clip_high_threshold).detach() * lp * advantages
    return (weights * (_penalty(reference_logprobs - lp, **kl) - gain)).sum()


def gspo_kl(lp, logprobs, advantages, weights, reference_logprobs, clip_low_threshold, clip_high_threshold, **kl):
    counted = (lp - logprobs)[weights != 0].detach()
    ratio = (lp - lp.detach() + (counted.mean() if len(counted) else 0.0)).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(clip_low_threshold, clip_high_threshold) * advantages)
    return (weights * (_penalty(reference_logprobs - lp, **kl) - gain)).sum()


def cispo(lp, logprobs, advantages, clip_low_threshold, clip_high_threshold):
    return -((lp - logprobs).exp().clamp(clip_low_threshold, clip_high_threshold).detach() * lp * advantages).sum()


def dro(lp, logprobs, advantages, beta):
    return -(lp * advantages).sum() + 0.5 * beta * (lp - logprobs).square().sum()


def gspo(lp, logprobs, advantages, sequence_ratio_mask, clip_low_threshold, clip_high_threshold):
    counted = (lp - logprobs)[sequence_ratio_mask > 0].detach()
    mean = counted.mean() if len(counted) else 0.0
    return _surrogate((lp - lp.detach() + mean).exp(), advantages, clip_low_threshold, clip_high_threshold)


def stable_reinforce(lp, logprobs, advantages, sampler_probs):
    total = 0
    for row, advantage, probs in zip(lp, advantages[:, 0], sampler_probs, strict=True):
        recorded = probs[1:] > 0
        q, log_p = probs[1:][recorded], row[1:][recorded]
        rho = (1 - q.sum()) / (1 - log_p.exp().sum())
        total = total - advantage * (row[0] - ((q - rho * log_p.exp()).detach() * log_p).sum())
    return total


def value(predicted, returns, weights, values, clip_range):
    errors = (predicted - returns).square()
    if not values.isnan().all():
        clipped = values + (predicted - values).clamp(-clip_range, clip_range)
        errors = torch.maximum(errors, (clipped - returns).square())
    return 0.5 * (weights * errors).sum()


def total_loss(examples, scores):
    """The sum over the datums, for a torch tensor of scores [T, K], and then the entropy if it is asked for."""
    total, start = 0, 0
    for length in examples.lengths:
        rows = slice(start, start := start + length)
        inputs = {name: torch.tensor(array[rows], dtype=scores.dtype) for name, array in examples.inputs.items()}
        own = scores[rows]
        if examples.entropy_coefficient is not None:
            total = total - examples.entropy_coefficient * (inputs.pop("entropy_weights") * own[:, -1:]).sum()
            own = own[:, :-1]
        total = total + globals()[examples.loss](own, **inputs, **examples.config)
    return total
