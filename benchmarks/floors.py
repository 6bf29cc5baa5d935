"""The least time in which a device could do each workload: arithmetic for training, memory reads for decoding."""

import math
from dataclasses import dataclass

import numpy as np
from yardstick import GROUP, rollout_lengths, sft_lengths

from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import TensorSpec
from tinsmith.samplers.builtin.sizing import state_bytes
from tinsmith.weights.parameters import ModelSpec, adapted_weights, trainable_tensors


@dataclass(frozen=True)
class Floors:
    arch: ModelDescription
    scale: float
    flops: float
    bytes_per_second: float
    itemsize: int

    def seconds(self, workload: str) -> float:
        rollouts = [prompt + reply - 1 for prompt, reply in rollout_lengths(32, self.scale)] * GROUP
        return {
            "latency": self._training([32]),
            "sft": self._training(sft_lengths(64, self.scale)),
            "tenants": self._training(sft_lengths(32, self.scale)),
            "rollout": self._rollout(),
            "rl": self._rollout() + self._training(rollouts),
        }[workload]

    def _frozen(self, tokens: int | np.ndarray = 1) -> float | np.ndarray:
        """The weights of the linear modules that so many tokens use, the output layer included."""
        return self._used(adapted_weights(self.arch, ModelSpec(32)), tokens)

    def _adapter(self, tokens: int | np.ndarray = 1) -> float | np.ndarray:
        return self._used(list(trainable_tensors(self.arch, ModelSpec(32)).values()), tokens)

    def _used(self, tensors: list[TensorSpec], tokens: int | np.ndarray) -> float | np.ndarray:
        """Each token is taken to pick its experts at random."""
        common = sum(math.prod(tensor.shape) for tensor in tensors if not tensor.by_expert)
        if not self.arch.mixtures:
            return common
        mixture = self.arch.mixtures[0]
        picked_share = 1 - (1 - mixture.top_k / mixture.num_experts) ** tokens
        return common + picked_share * sum(math.prod(tensor.shape) for tensor in tensors if tensor.by_expert)

    def _training(self, lengths: list[int]) -> float:
        """A frozen weight takes two products and a trained one three. Causal attention takes six half-sized ones."""
        operations = sum(lengths) * (4 * self._frozen() + 6 * self._adapter())
        for attention in self.arch.attentions:
            # A window leaves out the pairs of tokens that lie further apart.
            pairs = sum(n**2 - max(0, n - (attention.window or n)) ** 2 for n in lengths)
            operations += 6 * attention.num_heads * attention.head_dim * pairs
        return max(operations / self.flops, 2 * self._frozen(sum(lengths)) * self.itemsize / self.bytes_per_second)

    def _rollout(self) -> float:
        """Each step reads the weights once and every sequence's keys and values, or does its arithmetic if slower."""
        prompts, replies = np.array(rollout_lengths(32, self.scale)).T
        steps = np.arange(replies.max())[:, None]
        running = GROUP * (steps < replies)
        weights = self._frozen(running.sum(1)) + self._adapter(running.sum(1))
        cached = 0
        for state in (attention.state for attention in self.arch.attentions):
            cached += state.numbers_per_token * (running * (prompts + steps).clip(max=state.window)).sum(1)
        states = 2 * state_bytes(self.arch, self.itemsize) * running.sum(1)  # Each is read and written.
        reading = ((weights + cached) * self.itemsize + states) / self.bytes_per_second
        operations = 2 * (self._frozen() + self._adapter()) * running.sum(1)
        return float(np.maximum(reading, operations / self.flops).sum())
