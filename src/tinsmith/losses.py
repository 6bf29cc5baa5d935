"""Every loss, defined once for all backends.

A loss maps a model's scores (the logprobs of the targets, or values) to a loss for each token and to its gradient with
respect to those scores. Both are worked out here, on the host and in float64; a backend only carries the gradient back
through the model. Losses are summed, never averaged, so the way a batch is split cannot change the update.

A backend scores at the temperature that was asked for, and adds the entropy as a last score. No formula sees either.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tinsmith.protocol.training import ENTROPY_WEIGHTS, ROUTES, Examples

Terms = tuple[np.ndarray, np.ndarray]
"""The terms of the loss and their gradient with respect to the scores."""


@dataclass(frozen=True)
class Loss:
    """One entry of `LOSSES`: a formula, and all that the wire, the engine and the backends must know about it."""

    formula: Callable[..., Terms]
    """Takes the scores [T, K], then each input and each config key by name."""
    inputs: tuple[str, ...]
    """What each datum must bring, besides its targets."""
    optional_inputs: Mapping[str, float] = field(default_factory=dict)
    """What it may bring, and the value that stands in otherwise."""
    config: Mapping[str, float] = field(default_factory=dict)
    """Its keys and their defaults."""
    head: str = "logits"
    """The kind of model that it trains."""
    wide: bool = False
    """Whether clients may send several targets for each token."""
    whole_datums: bool = False
    """Whether a token's gradient depends on the rest of its datum. The formula then also takes `lengths`."""
    needs_sampler_top_k: bool = False
    """Whether each datum must say which samples its targets came from. The engine then widens the targets by the
    sampler's recorded top k, and adds their probabilities as the input `sampler_probs`."""


def cross_entropy(scores: np.ndarray, weights: np.ndarray) -> Terms:
    return -weights * scores, -weights


def importance_sampling(scores: np.ndarray, logprobs: np.ndarray, advantages: np.ndarray) -> Terms:
    terms = -np.exp(scores - logprobs) * advantages
    return terms, terms


def _clipped(ratio: np.ndarray, advantages: np.ndarray, low: float, high: float) -> Terms:
    """PPO's objective. The ratio is the exponential of the scores, so an unclipped term is its own gradient."""
    unclipped = -ratio * advantages
    clipped = -ratio.clip(low, high) * advantages
    return np.maximum(unclipped, clipped), np.where(clipped > unclipped, 0.0, unclipped)


def ppo(
    scores: np.ndarray,
    logprobs: np.ndarray,
    advantages: np.ndarray,
    clip_low_threshold: float,
    clip_high_threshold: float,
) -> Terms:
    return _clipped(np.exp(scores - logprobs), advantages, clip_low_threshold, clip_high_threshold)


def kl_estimate(estimator: str, scores: np.ndarray, reference_logprobs: np.ndarray) -> Terms:
    """One sampled token's estimate of KL(policy, reference): `k1`, `k2` or `k3`."""
    drift = scores - reference_logprobs
    if estimator == "k1":
        return drift, np.ones_like(drift)
    if estimator == "k2":
        return drift**2 / 2, drift
    excess = np.expm1(np.minimum(-drift, LARGEST_K3))
    k3 = excess + drift
    return np.minimum(k3, LARGEST_K3), np.where(k3 > LARGEST_K3, 0.0, -excess)


def ppo_kl(
    scores: np.ndarray,
    logprobs: np.ndarray,
    advantages: np.ndarray,
    weights: np.ndarray,
    reference_logprobs: np.ndarray,
    clip_low_threshold: float,
    clip_high_threshold: float,
    dual_clip: float,
    **kl_coefficients: float,
) -> Terms:
    """`ppo` with a weight for each token, a KL penalty, and a cap on the ratio where the advantage is negative."""
    terms, gradient = ppo(scores, logprobs, advantages, clip_low_threshold, clip_high_threshold)
    if dual_clip > 0:
        cap = -dual_clip * advantages
        capped = (advantages < 0) & (terms > cap)
        terms = np.where(capped, cap, terms)
        gradient = np.where(capped, 0.0, gradient)
    return _weighted_with_kl((terms, gradient), scores, weights, reference_logprobs, kl_coefficients)


def _weighted_with_kl(
    policy: Terms,
    scores: np.ndarray,
    weights: np.ndarray,
    reference_logprobs: np.ndarray,
    kl_coefficients: Mapping[str, float],
) -> Terms:
    terms, gradient = policy
    for estimator, coefficient in kl_coefficients.items():
        if coefficient:
            penalty, slope = kl_estimate(estimator, scores, reference_logprobs)
            terms = terms + coefficient * penalty
            gradient = gradient + coefficient * slope
    return weights * terms, weights * gradient


def cispo(
    scores: np.ndarray,
    logprobs: np.ndarray,
    advantages: np.ndarray,
    clip_low_threshold: float,
    clip_high_threshold: float,
) -> Terms:
    """REINFORCE, weighted by the clipped ratio, through which no gradient flows."""
    ratio = np.exp(scores - logprobs).clip(clip_low_threshold, clip_high_threshold)
    return cross_entropy(scores, ratio * advantages)


def cispo_kl(
    scores: np.ndarray,
    logprobs: np.ndarray,
    advantages: np.ndarray,
    weights: np.ndarray,
    reference_logprobs: np.ndarray,
    clip_low_threshold: float,
    clip_high_threshold: float,
    **kl_coefficients: float,
) -> Terms:
    """`cispo` with a weight for each token, and a KL penalty."""
    policy = cispo(scores, logprobs, advantages, clip_low_threshold, clip_high_threshold)
    return _weighted_with_kl(policy, scores, weights, reference_logprobs, kl_coefficients)


def dro(scores: np.ndarray, logprobs: np.ndarray, advantages: np.ndarray, beta: float) -> Terms:
    """REINFORCE with a quadratic penalty on the distance from the sampler's logprobs."""
    drift = scores - logprobs
    return -scores * advantages + beta / 2 * drift**2, beta * drift - advantages


def gspo(
    scores: np.ndarray,
    logprobs: np.ndarray,
    advantages: np.ndarray,
    sequence_ratio_mask: np.ndarray,
    clip_low_threshold: float,
    clip_high_threshold: float,
    lengths: np.ndarray,
) -> Terms:
    """`ppo` with one ratio for each datum: the geometric mean of its masked tokens' ratios."""
    starts = np.cumsum(lengths) - lengths
    counts = np.add.reduceat(sequence_ratio_mask, starts)
    log_ratio_sums = np.add.reduceat((scores - logprobs) * sequence_ratio_mask, starts)
    datum_ratios = np.exp(log_ratio_sums / np.where(counts == 0, 1, counts))
    return _clipped(datum_ratios.repeat(lengths, axis=0), advantages, clip_low_threshold, clip_high_threshold)


def gspo_kl(
    scores: np.ndarray,
    logprobs: np.ndarray,
    advantages: np.ndarray,
    weights: np.ndarray,
    reference_logprobs: np.ndarray,
    clip_low_threshold: float,
    clip_high_threshold: float,
    lengths: np.ndarray,
    **kl_coefficients: float,
) -> Terms:
    """`gspo` with a weight for each token, and a KL penalty. A datum's ratio is over its tokens that have a weight."""
    counted = (weights != 0).astype(scores.dtype)
    policy = gspo(scores, logprobs, advantages, counted, clip_low_threshold, clip_high_threshold, lengths)
    return _weighted_with_kl(policy, scores, weights, reference_logprobs, kl_coefficients)


def stable_reinforce(
    scores: np.ndarray, logprobs: np.ndarray, advantages: np.ndarray, sampler_probs: np.ndarray
) -> Terms:
    """REINFORCE with score centering. The sampled token's `logprobs` come with every datum but do not enter it.

    The engine widens the targets: column 0 is the sampled token and the others are the sampler's top k, with their
    probabilities in `sampler_probs`. A column with probability 0 is padding.
    """
    sampler_top = sampler_probs[:, 1:]
    trainer_top = np.where(sampler_top > 0, np.exp(scores[:, 1:]), 0.0)
    centering = sampler_top - _tail_mass(sampler_top) / _tail_mass(trainer_top) * trainer_top
    weights = advantages * np.concatenate([np.ones_like(advantages), -centering], axis=1)
    return cross_entropy(scores, weights)


def _tail_mass(top_probs: np.ndarray) -> np.ndarray:
    return np.maximum(1 - top_probs.sum(axis=1, keepdims=True), SMALLEST_TAIL)


def value(scores: np.ndarray, returns: np.ndarray, weights: np.ndarray, values: np.ndarray, clip_range: float) -> Terms:
    """Half the squared error; where the old `values` are given, the worse of that and PPO's clipped one."""
    error = scores - returns
    clipped_scores = np.where(np.isnan(values), scores, scores.clip(values - clip_range, values + clip_range))
    clipped_error = clipped_scores - returns
    terms = weights * np.maximum(error**2, clipped_error**2) / 2
    gradient = np.where(clipped_error**2 > error**2, 0.0, weights * error)
    return terms, gradient


SMALLEST_TAIL = 1e-6
"""The mass outside a top k is lost in float32 rounding below this."""
LARGEST_K3 = 10.0
"""k3 grows exponentially, so that without a cap one unlikely token could outweigh its whole batch."""
POLICY = ("logprobs", "advantages")
_WEIGHTED_POLICY = (*POLICY, "weights", "reference_logprobs")
_NO_KL = {"k1": 0.0, "k2": 0.0, "k3": 0.0}


def _clip(low: float, high: float) -> dict[str, float]:
    return {"clip_low_threshold": low, "clip_high_threshold": high}


LOSSES = {
    "cross_entropy": Loss(cross_entropy, ("weights",), wide=True),
    "importance_sampling": Loss(importance_sampling, POLICY),
    "ppo": Loss(ppo, POLICY, config=_clip(0.8, 1.2)),
    "ppo_kl": Loss(ppo_kl, _WEIGHTED_POLICY, config=_clip(0.8, 1.2) | {"dual_clip": 0.0} | _NO_KL),
    "cispo": Loss(cispo, POLICY, config=_clip(0.0, 4.0)),
    "cispo_kl": Loss(cispo_kl, _WEIGHTED_POLICY, config=_clip(0.0, 4.0) | _NO_KL),
    "dro": Loss(dro, POLICY, config={"beta": 0.05}),
    "gspo": Loss(gspo, (*POLICY, "sequence_ratio_mask"), config=_clip(1 - 3e-4, 1 + 4e-4), whole_datums=True),
    "gspo_kl": Loss(gspo_kl, _WEIGHTED_POLICY, config=_clip(1 - 3e-4, 1 + 4e-4) | _NO_KL, whole_datums=True),
    "stable_reinforce": Loss(stable_reinforce, POLICY, needs_sampler_top_k=True),
    "value": Loss(value, ("returns", "weights"), {"values": np.nan}, {"clip_range": 0.5}, head="value"),
}


def evaluate(examples: Examples, scores: np.ndarray, start: int = 0) -> tuple[float, np.ndarray]:
    """The summed loss and its float32 gradient, for the scores of the tokens from `start` on.

    A loss over `whole_datums` needs the scores of all the tokens.
    """
    with np.errstate(all="ignore"):  # What is not finite is reported to its tenant, by the pass or by the step.
        terms, gradient = loss_terms(examples, scores, start)
        return float(terms.sum()), gradient.astype(np.float32)


def loss_terms(examples: Examples, scores: np.ndarray, start: int = 0) -> Terms:
    """What `evaluate` adds up: float64 terms shaped like the targets, and their gradient shaped like the `scores`."""
    loss = LOSSES[examples.loss]
    rows = slice(start, start + len(scores))
    arguments = {name: values[rows].astype(np.float64) for name, values in examples.inputs.items() if name != ROUTES}
    if loss.whole_datums:
        arguments["lengths"] = examples.lengths
    scores = scores.astype(np.float64)
    if examples.entropy_coefficient is None:
        terms, gradient = loss.formula(scores, **arguments, **examples.config)
        return terms, np.broadcast_to(gradient, scores.shape)

    logprobs = scores[:, :-1]
    entropies = scores[:, -1:]
    entropy_gradient = -examples.entropy_coefficient * arguments.pop(ENTROPY_WEIGHTS)
    terms, gradient = loss.formula(logprobs, **arguments, **examples.config)
    terms = np.hstack([terms[:, :1] + entropy_gradient * entropies, terms[:, 1:]])
    return terms, np.hstack([np.broadcast_to(gradient, logprobs.shape), entropy_gradient])
