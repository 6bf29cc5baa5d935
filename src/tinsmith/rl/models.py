"""A run's models on the server: opening them, and their optimisers' settings."""

import tinker

from tinsmith.rl.advantages import learning_rate
from tinsmith.rl.config.shared import Learner, RunConfig


def open_model(
    service: tinker.ServiceClient, config: RunConfig, role: str, checkpoint: str | None, start: str | None = None
) -> tinker.TrainingClient:
    """The "actor" or the "critic", with its optimiser from a `checkpoint` of this run, or else new.

    A new actor has the weights at the `tinker://` path `start`, if there is one.
    """
    metadata = {"name": f"{config.output_dir.name} {role}"}
    if role == "critic":
        metadata["head"] = "value"
    if checkpoint:
        return service.create_training_client_from_state_with_optimizer(checkpoint, user_metadata=metadata).result()
    if start and role == "actor":
        return service.create_training_client_from_state(start, user_metadata=metadata).result()
    rank = getattr(config, role).lora_rank
    return service.create_lora_training_client(config.model, rank, config.seed, user_metadata=metadata).result()


def open_frozen(service: tinker.ServiceClient, model: str, path: str | None) -> tinker.SamplingClient:
    """A sampler on the weights at a `tinker://` path, or else on the base model: a reference, or a teacher."""
    if path is None:
        return service.create_sampling_client(base_model=model).result()
    return service.create_sampling_client(model_path=path).result()


def adam(learner: Learner, step: int, steps: int) -> tinker.AdamParams:
    """The optimiser's settings in step `step` of `steps`."""
    return tinker.AdamParams(
        learning_rate=learning_rate(learner, step, steps),
        beta1=learner.beta1,
        beta2=learner.beta2,
        eps=learner.eps,
        weight_decay=learner.weight_decay,
        grad_clip_norm=learner.grad_clip_norm,
    )
