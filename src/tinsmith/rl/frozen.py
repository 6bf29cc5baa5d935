"""Weights that only score replies: the reference of the KL penalty, and the teacher of distillation."""

from functools import cached_property

import numpy as np
import tinker

from tinsmith.rl.models import open_frozen
from tinsmith.rl.rollouts import Rollouts


class Frozen:
    """The weights at a `tinker://` path, or else the base model."""

    def __init__(self, service: tinker.ServiceClient, model: str, path: str | None) -> None:
        self._service = service
        self._model = model
        self._path = path
        self._sampler = open_frozen(service, model, path)

    def logprobs(self, rollouts: Rollouts) -> np.ndarray:
        """[replies, tokens], at the temperature that the replies were sampled at."""
        if rollouts.temperature == 1:
            return rollouts.matrix(rollouts.logprobs_under(self._sampler))
        # A sampler scores given tokens at temperature 1 only.
        no_weights = np.zeros(rollouts.mask.shape[1])
        datums = [rollouts.datum(index, weights=no_weights) for index in range(len(rollouts.replies))]
        result = self._untrained.forward(datums, "cross_entropy", {"temperature": rollouts.temperature}).result()
        return rollouts.matrix(output["logprobs"].to_numpy() for output in result.loss_fn_outputs)

    @cached_property
    def _untrained(self) -> tinker.TrainingClient:
        """The same weights as a model that never takes a step. A new adapter changes nothing."""
        metadata = {"name": "frozen scorer"}
        if self._path:
            return self._service.create_training_client_from_state(self._path, user_metadata=metadata).result()
        return self._service.create_lora_training_client(self._model, rank=1, user_metadata=metadata).result()
