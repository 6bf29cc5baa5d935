"""One step of supervised fine-tuning."""

import numpy as np
import tinker

from tinsmith.rl.algorithm import Metrics, Outcome, timed
from tinsmith.rl.checkpoints import State
from tinsmith.rl.config.supervised import SftConfig
from tinsmith.rl.models import adam, open_model
from tinsmith.rl.supervised.batches import ExampleSets, chat_logprobs, datums, score, trained_counts


def chat_weights(counts: np.ndarray, aggregation: str) -> np.ndarray:
    """What turns the chats' summed losses into a mean over all trained tokens, or over the chats' own means."""
    if aggregation == "token-mean":
        return np.full(len(counts), 1 / counts.sum())
    return 1 / (counts * len(counts))


class SftTrainer:
    """Lowers the cross-entropy of the assistant's tokens, with one optimiser step for each batch."""

    def __init__(self, config: SftConfig, examples: ExampleSets, service: tinker.ServiceClient, state: State) -> None:
        self.config = config
        self._examples = examples
        self._actor = open_model(service, config, "actor", state.models.get("actor"), state.start)
        self.models = {"actor": self._actor}

    def step(self, step: int) -> Outcome:
        config = self.config
        chats = [chat for (chat,) in self._examples.batch(config, step)]
        counts = trained_counts(chats)
        weights = chat_weights(counts, config.update.aggregation)
        params = adam(config.actor, step, config.steps)
        metrics: Metrics = {}
        with timed(metrics, "update"):
            pass_future = self._actor.forward_backward(datums(chats, weights), "cross_entropy")
            step_future = self._actor.optim_step(params)
            metrics["sft/loss"] = -weights @ chat_logprobs(chats, pass_future.result())
            metrics["actor/grad_norm"] = (step_future.result().metrics or {})["grad_norm"]
        metrics["actor/learning_rate"] = params.learning_rate
        metrics["length/tokens"] = sum(len(sequence.tokens) for chat in chats for sequence in chat)
        metrics["length/trained_tokens"] = counts.sum()
        return metrics, []

    def validate(self) -> Outcome:
        """The mean loss of all trained tokens."""
        chats = [chat for (chat,) in self._examples.validation]
        metrics: Metrics = {}
        if chats:
            with timed(metrics, "validation"):
                wait_for_logprobs = score(self._actor, chats)
                metrics["validation/loss"] = -wait_for_logprobs().sum() / trained_counts(chats).sum()
        return metrics, []

    def save(self, state: State) -> State:
        return state
