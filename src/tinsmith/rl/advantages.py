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


def token_weights(mask: np.ndarray, aggregation: str) -> np.ndarray:
    """The weights that turn the server's sum over tokens into a mean over tokens, or over the replies' own means."""
    if aggregation == "token-mean":
        return mask / mask.sum()
    return mask / mask.sum(axis=1, keepdims=True) / len(mask)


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
