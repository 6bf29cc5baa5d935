"""One step of direct preference optimisation (Rafailov et al., 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tinker

from tinsmith.rl.algorithm import Metrics, Outcome, timed
from tinsmith.rl.checkpoints import State
from tinsmith.rl.config.supervised import Dpo, DpoConfig
from tinsmith.rl.models import adam, open_model
from tinsmith.rl.supervised.batches import EncodedChat, Example, ExampleSets, datums, score, trained_counts

TIE = 1e-4
"""Two replies tie if their logprobs have moved alike to within this, as all do before the first step."""


@dataclass(frozen=True)
class DpoLoss:
    """The loss of a batch of pairs."""

    figures: Metrics
    gradient: np.ndarray
    """[pairs, 2], with respect to the logprobs of the chosen and the rejected replies."""


def dpo_loss(logprobs: np.ndarray, reference: np.ndarray, counts: np.ndarray, settings: Dpo) -> DpoLoss:
    """Each array is [pairs, 2], with the chosen reply first. `counts` are the replies' numbers of tokens."""
    rewards = settings.beta * (logprobs - reference)
    margins = rewards[:, 0] - rewards[:, 1]
    smoothing = settings.label_smoothing
    loss_if_chosen_wins = np.logaddexp(0, -margins)
    loss_if_rejected_wins = np.logaddexp(0, margins)
    loss = ((1 - smoothing) * loss_if_chosen_wins + smoothing * loss_if_rejected_wins).mean()
    chosen_probability = np.exp(-loss_if_chosen_wins)
    slope = settings.beta * (chosen_probability - (1 - smoothing)) / len(margins)
    gradient = np.stack([slope, -slope], axis=1)

    sft_weight = settings.sft_coefficient / counts[:, 0].sum()
    loss -= sft_weight * logprobs[:, 0].sum()
    gradient[:, 0] -= sft_weight

    wins = np.where(abs(margins) < settings.beta * TIE, 0.5, margins > 0)
    figures = {
        "loss": loss,
        "accuracy": wins.mean(),
        "margin": margins.mean(),
        "chosen_reward": rewards[:, 0].mean(),
        "rejected_reward": rewards[:, 1].mean(),
    }
    return DpoLoss(figures, gradient)


class DpoTrainer:
    """Makes each chosen reply likelier than its rejected one, measured against the weights that the run began with.

    The loss is worked out here, from a forward pass. Its gradient then becomes the weights of a `cross_entropy` pass.
    """

    def __init__(self, config: DpoConfig, examples: ExampleSets, service: tinker.ServiceClient, state: State) -> None:
        self.config = config
        self._examples = examples
        self._actor = open_model(service, config, "actor", state.models.get("actor"), state.start)
        self.models = {"actor": self._actor}
        self._reference = _open_reference(service, config, state.start)
        self._validation_reference: np.ndarray | None = None

    def step(self, step: int) -> Outcome:
        config = self.config
        chats = _chats(self._examples.batch(config, step))
        params = adam(config.actor, step, config.steps)
        metrics: Metrics = {}
        with timed(metrics, "update"):
            wait_for_reference = score(self._reference, chats)
            wait_for_logprobs = score(self._actor, chats)
            loss = self._loss(chats, wait_for_logprobs(), wait_for_reference())
            pass_future = self._actor.forward_backward(datums(chats, -loss.gradient.ravel()), "cross_entropy")
            step_future = self._actor.optim_step(params)
            pass_future.result()
            metrics["actor/grad_norm"] = (step_future.result().metrics or {})["grad_norm"]
        metrics["actor/learning_rate"] = params.learning_rate
        metrics["length/tokens"] = sum(len(sequence.tokens) for chat in chats for sequence in chat)
        metrics["length/trained_tokens"] = trained_counts(chats).sum()
        return metrics | {f"dpo/{name}": value for name, value in loss.figures.items()}, []

    def validate(self) -> Outcome:
        chats = _chats(self._examples.validation)
        if not chats:
            return {}, []
        metrics: Metrics = {}
        with timed(metrics, "validation"):
            if self._validation_reference is None:
                self._validation_reference = score(self._reference, chats)()
            loss = self._loss(chats, score(self._actor, chats)(), self._validation_reference)
        return metrics | {f"validation/{name}": value for name, value in loss.figures.items()}, []

    def save(self, state: State) -> State:
        return state

    def _loss(self, chats: list[EncodedChat], logprobs: np.ndarray, reference: np.ndarray) -> DpoLoss:
        counts = trained_counts(chats)
        return dpo_loss(logprobs.reshape(-1, 2), reference.reshape(-1, 2), counts.reshape(-1, 2), self.config.dpo)


def _chats(pairs: Sequence[Example]) -> list[EncodedChat]:
    """Each pair's chosen chat, and then its rejected one."""
    return [chat for pair in pairs for chat in pair]


def _open_reference(service: tinker.ServiceClient, config: DpoConfig, start: str | None) -> tinker.TrainingClient:
    """It is scored by the trainer's own kernels: a sampler's would round differently, and shift every margin."""
    metadata = {"name": f"{config.output_dir.name} reference"}
    if start:
        return service.create_training_client_from_state(start, user_metadata=metadata).result()
    # An adapter that has never been trained changes nothing.
    return service.create_lora_training_client(config.model, rank=1, user_metadata=metadata).result()
