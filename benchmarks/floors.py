"""The least time in which a device could do each workload: arithmetic for training, memory reads for decoding."""

from dataclasses import dataclass

import numpy as np
from yardstick import GROUP, rollout_lengths, sft_lengths

from tinsmith.weights.architecture import Architecture
from tinsmith.weights.parameters import ModelSpec, layer_linears, trainable_shapes


@dataclass(frozen=True)
class Floors:
    arch: Architecture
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

    @property
    def _frozen(self) -> int:
        layer = sum(outputs * inputs for outputs, inputs in layer_linears(self.arch).values())
        return self.arch.num_layers * layer + self.arch.vocab_size * self.arch.hidden_size

    @property
    def _adapter(self) -> int:
        return sum(rows * columns for rows, columns in trainable_shapes(self.arch, ModelSpec(32)).values())

    def _training(self, lengths: list[int]) -> float:
        """A frozen weight takes two products and a trained one three. Causal attention takes six half-sized ones."""
        width = self.arch.num_layers * self.arch.num_heads * self.arch.head_dim
        operations = sum(n * (4 * self._frozen + 6 * self._adapter) + 6 * width * n * n for n in lengths)
        return max(operations / self.flops, 2 * self._frozen * self.itemsize / self.bytes_per_second)

    def _rollout(self) -> float:
        """Each step reads the weights once and every sequence's keys and values, or does its arithmetic if slower."""
        prompts, replies = np.array(rollout_lengths(32, self.scale)).T
        steps = np.arange(replies.max())[:, None]
        running, weights = GROUP * (steps < replies), self._frozen + self._adapter
        per_token = 2 * self.arch.num_layers * self.arch.num_kv_heads * self.arch.head_dim
        reading = (weights + per_token * (running * (prompts + steps)).sum(1)) * self.itemsize / self.bytes_per_second
        return float(np.maximum(reading, 2 * weights * running.sum(1) / self.flops).sum())
