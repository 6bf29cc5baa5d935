"""The actor and the critic: models on the server, and one update of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
import tinker

from tinsmith.rl.advantages import token_weights
from tinsmith.rl.algorithm import Metrics
from tinsmith.rl.config.reinforcement import Config
from tinsmith.rl.rollouts import Rollouts

if TYPE_CHECKING:
    from tinker.types import LossFnType

Pending = Callable[[], Metrics]
"""Waits for an update that has been sent."""

# The SDK's type lists the vendor's losses, but it sends any name.
PPO_KL = cast("LossFnType", "ppo_kl")
VALUE = cast("LossFnType", "value")


@dataclass(frozen=True)
class Experience:
    """Rollouts with everything that an update needs, as [replies, tokens]."""

    rollouts: Rollouts
    logprobs: np.ndarray
    reference_logprobs: np.ndarray
    advantages: np.ndarray
    values: np.ndarray
    returns: np.ndarray


def read_values(client: tinker.TrainingClient, sequences: Sequence[list[int]]) -> list[np.ndarray]:
    """A value model's output after each token."""
    datums = []
    for tokens in sequences:
        # The loss needs these inputs, but only the values are wanted.
        zeros = tinker.TensorData.from_numpy(np.zeros(len(tokens), np.float32))
        datums.append(tinker.Datum(tinker.ModelInput.from_ints(tokens), {"returns": zeros, "weights": zeros}))
    result = client.forward(datums, VALUE).result()
    return [output["values"].to_numpy() for output in result.loss_fn_outputs]


def update_actor(
    client: tinker.TrainingClient,
    config: Config,
    experience: Experience,
    indices: np.ndarray,
    params: tinker.AdamParams,
    kl_coefficient: float,
) -> Pending:
    """Send one optimiser step on the replies at `indices`."""
    rollouts = experience.rollouts
    actor = config.actor
    weights = dict(zip(indices, token_weights(rollouts.mask[indices], config.update.aggregation), strict=True))
    # A reply with no advantage and no KL term has no gradient. It still counts in the weights of the others.
    sent = [index for index in indices if kl_coefficient or experience.advantages[index].any()]
    if not sent:
        sent = [indices[0]]  # A pass needs a datum, and the optimiser takes its step all the same.
    datums = [
        rollouts.datum(
            index,
            weights=weights[index],
            logprobs=experience.logprobs[index],
            reference_logprobs=experience.reference_logprobs[index],
            advantages=experience.advantages[index],
        )
        for index in sent
    ]
    low = 1 - actor.clip_low
    high = 1 + actor.clip_high
    loss_config = {
        "clip_low_threshold": low,
        "clip_high_threshold": high,
        "dual_clip": actor.dual_clip,
        config.kl.estimator: kl_coefficient,
    }
    pass_future = client.forward_backward(datums, PPO_KL, loss_config)
    step_future = client.optim_step(params)

    def wait() -> Metrics:
        mask = rollouts.mask[sent]
        new_logprobs = _reply_outputs(pass_future.result(), "logprobs", rollouts.lengths[sent])
        log_ratio = new_logprobs - experience.logprobs[sent][mask]
        ratio = np.exp(log_ratio)
        advantages = experience.advantages[sent][mask]
        clipped = ((advantages > 0) & (ratio > high)) | ((advantages < 0) & (ratio < low))
        dual_clipped = (advantages < 0) & (ratio > (actor.dual_clip or np.inf))
        tokens = rollouts.lengths[indices].sum()
        return _step_metrics(pass_future.result(), step_future.result(), params) | {
            "clip_fraction": clipped.sum() / tokens,
            "dual_clip_fraction": dual_clipped.sum() / tokens,
            "kl": (ratio - 1 - log_ratio).mean(),
        }

    return wait


def update_critic(
    client: tinker.TrainingClient,
    config: Config,
    experience: Experience,
    indices: np.ndarray,
    params: tinker.AdamParams,
) -> Pending:
    """Send one optimiser step on the replies at `indices`."""
    rollouts = experience.rollouts
    clip_range = config.critic.clip_range
    mask = rollouts.mask[indices]
    datums = [
        rollouts.datum(i, targets=False, weights=weights, returns=experience.returns[i], values=experience.values[i])
        for i, weights in zip(indices, token_weights(mask, config.update.aggregation), strict=True)
    ]
    pass_future = client.forward_backward(datums, VALUE, {"clip_range": clip_range})
    step_future = client.optim_step(params)

    def wait() -> Metrics:
        values = _reply_outputs(pass_future.result(), "values", rollouts.lengths[indices])
        old_values = experience.values[indices][mask]
        returns = experience.returns[indices][mask]
        clipped_values = values.clip(old_values - clip_range, old_values + clip_range)
        # The loss takes the larger of the two errors.
        clipped = abs(clipped_values - returns) > abs(values - returns)
        return _step_metrics(pass_future.result(), step_future.result(), params) | {"clip_fraction": clipped.mean()}

    return wait


def _reply_outputs(result: tinker.ForwardBackwardOutput, name: str, lengths: np.ndarray) -> np.ndarray:
    """One output of the loss for all the replies' tokens, end to end and without the prompts'."""
    outputs = zip(result.loss_fn_outputs, lengths, strict=True)
    return np.concatenate([output[name].to_numpy()[-length:] for output, length in outputs], dtype=np.float64)


def _step_metrics(
    pass_result: tinker.ForwardBackwardOutput, step_result: tinker.OptimStepResponse, params: tinker.AdamParams
) -> Metrics:
    return {
        "loss": pass_result.metrics["loss:sum"],
        "grad_norm": (step_result.metrics or {})["grad_norm"],
        "learning_rate": params.learning_rate,
    }
