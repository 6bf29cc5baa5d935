"""The actor and the critic: models on the server, and one update of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
import tinker

from tinsmith.rl.advantages import token_weights
from tinsmith.rl.algorithm import Metrics
from tinsmith.rl.config.reinforcement import Actor, Config
from tinsmith.rl.rollouts import Rollouts

if TYPE_CHECKING:
    from tinker.types import LossFnType

Pending = Callable[[], Metrics]
"""Waits for an update that has been sent."""

# The SDK's type lists the vendor's losses, but it sends any name.
PPO_KL = cast("LossFnType", "ppo_kl")
VALUE = cast("LossFnType", "value")
_POLICY_LOSSES = {"ppo": PPO_KL, "gspo": cast("LossFnType", "gspo_kl"), "cispo": cast("LossFnType", "cispo_kl")}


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
    weights = _loss_weights(config, rollouts, indices)
    with_entropy = actor.entropy_coefficient > 0 or config.logging.entropy
    # A reply with no advantage, KL term or entropy has no gradient. It still counts in the weights of the others.
    sent = [index for index in indices if weights[index].any()]
    if not (kl_coefficient or with_entropy):
        sent = [index for index in sent if experience.advantages[index].any()]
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
    loss_config = {
        "clip_low_threshold": 1 - actor.clip_low,
        "clip_high_threshold": 1 + actor.clip_high,
        config.kl.estimator: kl_coefficient,
    }
    if actor.loss == "ppo":
        loss_config["dual_clip"] = actor.dual_clip
    if rollouts.temperature != 1:
        loss_config["temperature"] = rollouts.temperature
    if with_entropy:
        loss_config["entropy_coefficient"] = actor.entropy_coefficient
    pass_future = client.forward_backward(datums, _POLICY_LOSSES[actor.loss], loss_config)
    step_future = client.optim_step(params)

    def wait() -> Metrics:
        result = pass_future.result()
        counted = weights[sent] > 0
        log_ratio = (_outputs(result, "logprobs", rollouts, sent) - experience.logprobs[sent]) * counted
        metrics = _step_metrics(result, step_future.result(), params)
        metrics["kl"] = _mean((np.expm1(log_ratio) - log_ratio)[counted])
        for name, clipped in _clipped_tokens(actor, log_ratio, experience.advantages[sent], counted).items():
            metrics[name] = clipped[counted].sum() / max(np.count_nonzero(weights), 1)
        if with_entropy:
            metrics["entropy"] = _mean(_outputs(result, "entropy", rollouts, sent)[counted])
        return metrics

    return wait


def _clipped_tokens(
    actor: Actor, log_ratio: np.ndarray, advantages: np.ndarray, counted: np.ndarray
) -> dict[str, np.ndarray]:
    """Where the loss clips the ratio, under the name of the metric that counts those tokens."""
    if actor.loss == "gspo":
        log_ratio = log_ratio.sum(axis=1, keepdims=True) / counted.sum(axis=1, keepdims=True).clip(min=1)
    ratio = np.exp(log_ratio)
    above = ratio > 1 + actor.clip_high
    below = ratio < 1 - actor.clip_low
    if actor.loss == "cispo":
        return {"clip_fraction": (advantages != 0) & (above | below)}
    clipped = {"clip_fraction": ((advantages > 0) & above) | ((advantages < 0) & below)}
    if actor.loss == "ppo":
        clipped["dual_clip_fraction"] = (advantages < 0) & (ratio > (actor.dual_clip or np.inf))
    return clipped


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
    weights = _loss_weights(config, rollouts, indices)
    datums = [
        rollouts.datum(i, targets=False, weights=weights[i], returns=experience.returns[i], values=experience.values[i])
        for i in indices
    ]
    pass_future = client.forward_backward(datums, VALUE, {"clip_range": clip_range})
    step_future = client.optim_step(params)

    def wait() -> Metrics:
        values = _outputs(pass_future.result(), "values", rollouts, indices.tolist())
        old_values = experience.values[indices]
        returns = experience.returns[indices]
        clipped_values = values.clip(old_values - clip_range, old_values + clip_range)
        # The loss takes the larger of the two errors.
        clipped = abs(clipped_values - returns) > abs(values - returns)
        clip_fraction = _mean(clipped[weights[indices] > 0])
        return _step_metrics(pass_future.result(), step_future.result(), params) | {"clip_fraction": clip_fraction}

    return wait


def _loss_weights(config: Config, rollouts: Rollouts, indices: np.ndarray) -> np.ndarray:
    """[replies, tokens]: each token's share in the loss of the mini-batch at `indices`, and 0 outside it."""
    mask = rollouts.mask
    if config.dapo.mask_cut_off:
        mask = mask & np.array(rollouts.finished)[:, None]
    weights = np.zeros(mask.shape)
    weights[indices] = token_weights(mask[indices], config.update.aggregation, config.rollout.max_tokens)
    return weights


def _outputs(result: tinker.ForwardBackwardOutput, name: str, rollouts: Rollouts, sent: Sequence[int]) -> np.ndarray:
    """One output of the loss as [sent replies, tokens], without the prompts'."""
    matrix = np.zeros((len(sent), rollouts.mask.shape[1]))
    for row, output, length in zip(matrix, result.loss_fn_outputs, rollouts.lengths[list(sent)], strict=True):
        row[:length] = output[name].to_numpy()[-length:]
    return matrix


def _mean(values: np.ndarray) -> float:
    """0 if no token counts, as when every reply was cut off and masked."""
    return float(values.mean()) if len(values) else 0.0


def _step_metrics(
    pass_result: tinker.ForwardBackwardOutput, step_result: tinker.OptimStepResponse, params: tinker.AdamParams
) -> Metrics:
    return {
        "loss": pass_result.metrics["loss:sum"],
        "grad_norm": (step_result.metrics or {})["grad_norm"],
        "learning_rate": params.learning_rate,
    }
