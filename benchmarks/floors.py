"""The least time in which a device could do each workload: arithmetic for training, memory reads for decoding.

A prompt that several sequences share counts once, in training and in decoding.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from yardstick import GROUP, rollout_lengths, sft_lengths, think_lengths

from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import TensorSpec
from tinsmith.samplers.builtin.sizing import state_bytes
from tinsmith.weights.parameters import ModelSpec, adapted_weights, trainable_tensors

AGENT_TASKS = 4
AGENT_TURNS = 4


class Span(NamedTuple):
    """The positions from `start` up to `stop`, of which `count` distinct copies exist."""

    start: int
    stop: int
    count: int = 1


class Read(NamedTuple):
    """Keys and values that are read for `steps` decode steps, by sequences that have `context` tokens at the first."""

    span: Span
    context: int
    steps: int


@dataclass(frozen=True)
class Floors:
    arch: ModelDescription
    scale: float
    flops: float
    bytes_per_second: float
    itemsize: int

    def seconds(self, workload: str) -> float:
        rollouts = [(prompt, [reply] * GROUP) for prompt, reply in rollout_lengths(32, self.scale)]
        replies = np.reshape([self._scaled(reply) for reply in think_lengths()], (-1, GROUP))
        thoughts = [(self._scaled(200), own) for own in replies.tolist()]
        return {
            "latency": self._training([Span(0, 32)]),
            "sft": self._training([Span(0, length) for length in sft_lengths(64, self.scale)]),
            "tenants": self._training([Span(0, length) for length in sft_lengths(32, self.scale)]),
            "rollout": self._rollout(rollouts),
            "rl": self._rl_step(rollouts),
            "stream": self._rollout([(self._scaled(128), [self._scaled(512)])]),
            "think": self._rl_step(thoughts),
            "agent": self._agent(),
        }[workload]

    def _scaled(self, tokens: int) -> int:
        return max(2, int(tokens * self.scale))

    def _rl_step(self, groups: list[tuple[int, list[int]]]) -> float:
        """Each group is the length of a prompt, and those of its replies."""
        spans = [Span(0, prompt) for prompt, _ in groups]
        spans += [Span(prompt, prompt + reply - 1) for prompt, replies in groups for reply in replies]
        return self._rollout(groups) + self._training(spans)

    def _rollout(self, groups: list[tuple[int, list[int]]]) -> float:
        prompts = [Read(Span(0, prompt), prompt, max(replies)) for prompt, replies in groups]
        own = [Read(Span(prompt, prompt + reply), prompt, reply) for prompt, replies in groups for reply in replies]
        return self._prefill([read.span for read in prompts]) + self._decoding(prompts, own)

    def _agent(self) -> float:
        system = self._scaled(3000)
        prompt = system + self._scaled(1000)
        reply = self._scaled(128)
        episodes = AGENT_TASKS * GROUP
        prompts = [Span(0, system), Span(system, prompt, AGENT_TASKS)]
        seconds = self._prefill(prompts)
        context = prompt
        for turn in range(AGENT_TURNS):
            if turn:
                answers = Span(context, context + self._scaled(256), episodes)
                seconds += self._prefill([answers])
                context = answers.stop
            own = Read(Span(prompt, context + reply, episodes), context, reply)
            seconds += self._decoding([Read(span, context, reply) for span in prompts], [own])
            context += reply
        return seconds + self._training([*prompts, Span(prompt, context - 1, episodes)])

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

    def _training(self, spans: list[Span]) -> float:
        """A frozen weight takes two products and a trained one three. Attention takes thrice its forward pass."""
        tokens = count_tokens(spans)
        operations = tokens * (4 * self._frozen() + 6 * self._adapter()) + 3 * self._attention_operations(spans)
        return max(operations / self.flops, 2 * self._frozen(tokens) * self.itemsize / self.bytes_per_second)

    def _prefill(self, spans: list[Span]) -> float:
        """A prompt's tokens need no output layer."""
        weights = self._frozen() + self._adapter() - self.arch.vocab_size * self.arch.hidden_size
        return (2 * weights * count_tokens(spans) + self._attention_operations(spans)) / self.flops

    def _attention_operations(self, spans: list[Span]) -> float:
        """Of a forward pass: two products for each pair of a query and a key that it sees."""
        operations = 0
        for attention in self.arch.attentions:
            seen = [np.arange(span.start + 1, span.stop + 1).clip(max=attention.window) for span in spans]
            pairs = sum(span.count * int(keys.sum()) for span, keys in zip(spans, seen, strict=True))
            operations += 4 * attention.num_heads * attention.head_dim * pairs
        return operations

    def _decoding(self, shared: list[Read], own: list[Read]) -> float:
        """Each step reads the weights and all keys and values once, or does its arithmetic if that is slower."""
        steps = np.arange(max(read.steps for read in own))
        running = sum(read.span.count * (steps < read.steps) for read in own)
        cached = 0
        for state in (attention.state for attention in self.arch.attentions):
            for span, context, count in shared + own:
                end = context + steps
                first = np.maximum(span.start, end - (state.window or end))
                tokens = (np.minimum(span.stop, end) - first).clip(min=0)
                cached += state.numbers_per_token * span.count * tokens * (steps < count)
        weights = self._frozen(running) + self._adapter(running)
        states = 2 * state_bytes(self.arch, self.itemsize) * running  # Each is read and written.
        reading = ((weights + cached) * self.itemsize + states) / self.bytes_per_second
        operations = 2 * (self._frozen() + self._adapter()) * running
        return float(np.maximum(reading, operations / self.flops).sum())


def count_tokens(spans: list[Span]) -> int:
    return sum(span.count * (span.stop - span.start) for span in spans)
