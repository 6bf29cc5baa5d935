"""The actor and the critic: models on the server, and one update of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
import tinker

from tinsmith.rl.advantages import learning_rate, token_weights
from tinsmith.rl.config import Config, Learner
from tinsmith.rl.rollouts import Rollouts

if TYPE_CHECKING:
    from tinker.types import LossFnType

Metrics = dict[str, float]
Pending = Callable[[], Metrics]
"""Waits for an update that has been sent."""

# The SDK's type lists the vendor's losses, but it sends any name.
PPO_KL, VALUE = cast("LossFnType", "ppo_kl"), cast("LossFnType", "value")


@dataclass(frozen=True)
class Experience:
    """Rollouts with everything that an update needs, as [replies, tokens]."""

    rollouts: Rollouts
    logprobs: np.ndarray
    reference_logprobs: np.ndarray
    advantages: np.ndarray
    values: np.ndarray
    returns: np.ndarray


def open_model(
    service: tinker.ServiceClient, config: Config, role: str, checkpoint: str | None
) -> tinker.TrainingClient:
    metadata = {"name": f"{config.output_dir.name} {role}"} | ({"head": "value"} if role == "critic" else {})
    if checkpoint:
        return service.create_training_client_from_state_with_optimizer(checkpoint, user_metadata=metadata).result()
    rank = getattr(config, role).lora_rank
    return service.create_lora_training_client(config.model, rank, config.seed, user_metadata=metadata).result()


def read_values(client: tinker.TrainingClient, sequences: Sequence[list[int]]) -> list[np.ndarray]:
    """A value model's output after each token."""
    datums = []
    for tokens in sequences:
        nothing = tinker.TensorData.from_numpy(np.zeros(len(tokens), np.float32))
        datums.append(tinker.Datum(tinker.ModelInput.from_ints(tokens), {"returns": nothing, "weights": nothing}))
    return [output["values"].to_numpy() for output in client.forward(datums, VALUE).result().loss_fn_outputs]


def adam(learner: Learner, step: int, steps: int) -> tinker.AdamParams:
    shared = learner.model_dump(include={"beta1", "beta2", "eps", "weight_decay", "grad_clip_norm"})
    return tinker.AdamParams(learning_rate=learning_rate(learner, step, steps), **shared)


def update_actor(
    client: tinker.TrainingClient,
    config: Config,
    experience: Experience,
    indices: np.ndarray,
    params: tinker.AdamParams,
    kl_coefficient: float,
) -> Pending:
    """Send one optimiser step on the replies at `indices`."""
    rollouts, actor = experience.rollouts, config.actor
    weights = dict(zip(indices, token_weights(rollouts.mask[indices], config.update.aggregation), strict=True))
    # A reply with no advantage and no KL term has no gradient. It still counts in the weights of the others.
    sent = [index for index in indices if kl_coefficient or experience.advantages[index].any()] or [indices[0]]
    inputs = {name: getattr(experience, name) for name in ("logprobs", "reference_logprobs", "advantages")}
    datums = [rollouts.datum(i, weights=weights[i], **{name: rows[i] for name, rows in inputs.items()}) for i in sent]
    low, high = 1 - actor.clip_low, 1 + actor.clip_high
    settings = {"clip_low_threshold": low, "clip_high_threshold": high, "dual_clip": actor.dual_clip}
    passed = client.forward_backward(datums, PPO_KL, settings | {config.kl.estimator: kl_coefficient})
    stepped = client.optim_step(params)

    def wait() -> Metrics:
        drift = _reply_outputs(passed.result(), "logprobs", rollouts.lengths[sent])
        drift = drift - experience.logprobs[sent][rollouts.mask[sent]]
        ratio, advantages = np.exp(drift), experience.advantages[sent][rollouts.mask[sent]]
        tokens = rollouts.lengths[indices].sum()
        clipped = ((advantages > 0) & (ratio > high)) | ((advantages < 0) & (ratio < low))
        capped = (advantages < 0) & (ratio > (actor.dual_clip or np.inf))
        return _step_metrics(passed.result(), stepped.result(), params) | {
            "clip_fraction": clipped.sum() / tokens,
            "dual_clip_fraction": capped.sum() / tokens,
            "kl": (ratio - 1 - drift).mean(),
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
    rollouts, clip_range = experience.rollouts, config.critic.clip_range
    mask = rollouts.mask[indices]
    datums = [
        rollouts.datum(i, targets=False, weights=weights, returns=experience.returns[i], values=experience.values[i])
        for i, weights in zip(indices, token_weights(mask, config.update.aggregation), strict=True)
    ]
    passed = client.forward_backward(datums, VALUE, {"clip_range": clip_range})
    stepped = client.optim_step(params)

    def wait() -> Metrics:
        values = _reply_outputs(passed.result(), "values", rollouts.lengths[indices])
        old, returns = experience.values[indices][mask], experience.returns[indices][mask]
        clipped = abs(values.clip(old - clip_range, old + clip_range) - returns) > abs(values - returns)
        return _step_metrics(passed.result(), stepped.result(), params) | {"clip_fraction": clipped.mean()}

    return wait


def _reply_outputs(result: tinker.ForwardBackwardOutput, name: str, lengths: np.ndarray) -> np.ndarray:
    outputs = zip(result.loss_fn_outputs, lengths, strict=True)
    return np.concatenate([output[name].to_numpy()[-length:] for output, length in outputs], dtype=np.float64)


def _step_metrics(
    passed: tinker.ForwardBackwardOutput, stepped: tinker.OptimStepResponse, params: tinker.AdamParams
) -> Metrics:
    return {
        "loss": passed.metrics["loss:sum"],
        "grad_norm": (stepped.metrics or {})["grad_norm"],
        "learning_rate": params.learning_rate,
    }
