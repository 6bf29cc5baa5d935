"""The arithmetic of PPO and GRPO. Matrices are [replies, tokens], and `mask` is true on the tokens that count."""

import math

import numpy as np

from tinsmith.rl.config.shared import Learner


def gae(
    rewards: np.ndarray, values: np.ndarray, mask: np.ndarray, gamma: float, lam: float
) -> tuple[np.ndarray, np.ndarray]:
    """Generalised advantage estimates, and the returns that the critic should learn. Masked tokens are stepped over."""
    advantages = np.zeros(mask.shape)
    next_value = np.zeros(len(mask))
    next_advantage = np.zeros(len(mask))
    for position in reversed(range(mask.shape[1])):
        td_error = rewards[:, position] + gamma * next_value - values[:, position]
        advantages[:, position] = td_error + gamma * lam * next_advantage
        next_value = np.where(mask[:, position], values[:, position], next_value)
        next_advantage = np.where(mask[:, position], advantages[:, position], next_advantage)
    return advantages * mask, (advantages + values) * mask


def whiten(advantages: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Shift and scale to mean 0 and variance 1 over the tokens that count."""
    counted = advantages[mask]
    variance = counted.var(ddof=1) if len(counted) > 1 else 0.0
    return (advantages - counted.mean()) / math.sqrt(variance + 1e-8) * mask


def group_advantages(rewards: np.ndarray, group_size: int, divide_by_std: bool = True) -> np.ndarray:
    """Each reply's reward against those of the other replies to its prompt, which stand next to it."""
    groups = rewards.reshape(-1, group_size)
    groups = groups - groups[:, :1]  # Equal rewards give exactly zero, however their mean would round.
    centred = groups - groups.mean(axis=1, keepdims=True)
    if not divide_by_std:
        return centred.ravel()
    std = groups.std(axis=1, ddof=1, keepdims=True)
    return (centred / (std + 1e-6)).ravel()


def leave_one_out_advantages(rewards: np.ndarray, group_size: int) -> np.ndarray:
    """RLOO: each reply's reward minus the mean of the others in its group."""
    return group_advantages(rewards, group_size, divide_by_std=False) * group_size / (group_size - 1)


def groups_that_vary(rewards: np.ndarray, group_size: int) -> np.ndarray:
    """For each group, whether any reply has an advantage over another."""
    return np.ptp(rewards.reshape(-1, group_size), axis=1) > 0


def overlong_penalties(lengths: np.ndarray, max_tokens: int, buffer: int) -> np.ndarray:
    """DAPO's soft limit: from 0 where the last `buffer` tokens begin, up to 1 at `max_tokens`."""
    return np.maximum(lengths - (max_tokens - buffer), 0) / buffer


def pass_at_k(passed: np.ndarray, k: int) -> float:
    """The chance that one of k replies passes, from [prompts, replies]. The unbiased estimate of Chen et al., 2021."""
    replies = passed.shape[1]
    all_fail = [math.comb(replies - int(count), k) / math.comb(replies, k) for count in passed.sum(axis=1)]
    return 1 - float(np.mean(all_fail))


def token_weights(mask: np.ndarray, aggregation: str, max_tokens: int = 1) -> np.ndarray:
    """The weights that turn the server's sum over tokens into a mean over tokens, or over the replies' own means.

    `constant` is Dr. GRPO's: it divides by the most tokens that the replies could have had.
    """
    if aggregation == "constant":
        return mask / (len(mask) * max_tokens)
    if aggregation == "token-mean":
        return mask / max(mask.sum(), 1)
    counts = mask.sum(axis=1, keepdims=True)
    return mask / counts.clip(min=1) / max(np.count_nonzero(counts), 1)


def adapt_kl_coefficient(coefficient: float, kl: float, target: float, replies: int, horizon: int) -> float:
    """The proportional controller of Ziegler et al., 2019."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coefficient * (1 + error * replies / horizon)


def learning_rate(learner: Learner, step: int, steps: int) -> float:
    """The rate in a step, counted from 1. Warm-up ends at the peak, and decay ends just after the last step."""
    if step <= learner.warmup_steps:
        return learner.learning_rate * step / learner.warmup_steps
    progress = (step - 1 - learner.warmup_steps) / (steps - learner.warmup_steps)
    match learner.decay:
        case "constant":
            remaining = 1.0
        case "linear":
            remaining = 1 - progress
        case "cosine":
            remaining = (1 + math.cos(math.pi * progress)) / 2
    return learner.learning_rate * (learner.final_fraction + (1 - learner.final_fraction) * remaining)
