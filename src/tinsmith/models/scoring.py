"""The output layer and the loss, a chunk of tokens at a time, so that a batch's logits never exist at once."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from tinsmith.kernels import upload
from tinsmith.kernels.lora import lora_backward, lora_forward
from tinsmith.kernels.routing import LowRank, Routing, Site
from tinsmith.losses import LOSSES, evaluate
from tinsmith.models.softmax import Softmax, TemperedSoftmax, VocabularyShard
from tinsmith.protocol.training import Examples

Scored = tuple[LowRank | None, Examples]
"""Consecutive rows of a batch, and their adapter."""


@dataclass(frozen=True)
class _Overlap:
    """The rows of one segment that lie in a chunk: counted within the segment, and within the chunk."""

    segment: int
    segment_rows: slice
    chunk_rows: slice


@dataclass(frozen=True)
class OutputLayer:
    """The language-model head with its adapters: from hidden states to the scores, and back.

    It lies outside autograd. The backward pass of each chunk follows at once on its forward pass, while its logits
    still exist.
    """

    weight: torch.Tensor
    site: Site
    chunk_rows: int
    weight_gradient: torch.Tensor | None = None
    """float32, if the weight itself is trained. The backward pass adds to it."""

    def score(self, hidden: torch.Tensor, segments: Sequence[Scored], grad: torch.Tensor | None) -> list[np.ndarray]:
        """Each segment's scores. Given `grad`, zeros like `hidden`, fill that in and train the adapters."""
        all_examples = [examples for _, examples in segments]
        known_gradients = None
        if grad is not None and any(LOSSES[examples.loss].whole_datums for examples in all_examples):
            # A chunk may end within a datum, so such a loss needs a forward pass of its own first.
            first_pass = zip(all_examples, self.score(hidden, segments, None), strict=True)
            known_gradients = [evaluate(examples, scores)[1] for examples, scores in first_pass]
        scores = [np.empty(examples.score_shape, np.float32) for examples in all_examples]
        for rows, overlaps in self._chunks(all_examples):
            chunk_grad = None if grad is None else grad[rows]
            self._score_chunk(hidden[rows], segments, overlaps, scores, known_gradients, chunk_grad)
        return scores

    def _chunks(self, segments: Sequence[Examples]) -> Iterator[tuple[slice, list[_Overlap]]]:
        """As few chunks as `chunk_rows` allows, of about equal size."""
        bounds = np.cumsum([0, *(len(examples.tokens) for examples in segments)]).tolist()
        total = bounds[-1]
        size = math.ceil(total / math.ceil(total / self.chunk_rows))
        for start in range(0, total, size):
            stop = min(start + size, total)
            overlaps = []
            for index, (first, end) in enumerate(itertools.pairwise(bounds)):
                low = max(start, first)
                high = min(stop, end)
                if low < high:
                    overlaps.append(_Overlap(index, slice(low - first, high - first), slice(low - start, high - start)))
            yield slice(start, stop), overlaps

    def _score_chunk(
        self,
        hidden: torch.Tensor,
        segments: Sequence[Scored],
        overlaps: list[_Overlap],
        scores: list[np.ndarray],
        known_gradients: list[np.ndarray] | None,
        grad: torch.Tensor | None,
    ) -> None:
        device = hidden.device
        adapters = [segments[overlap.segment][0] for overlap in overlaps]
        own_examples = [segments[overlap.segment][1] for overlap in overlaps]
        own_targets = [segments[overlap.segment][1].targets[overlap.segment_rows] for overlap in overlaps]
        targets = upload(_stack(own_targets).astype(np.int64), device)
        routing = Routing(list(zip(adapters, map(len, own_targets), strict=True)), device)
        logits, low = lora_forward(hidden, self.weight, self.site, routing)
        softmax = self._softmax(logits, targets, own_examples, list(map(len, own_targets)))
        table = softmax.scores.cpu().numpy()
        for overlap, examples in zip(overlaps, own_examples, strict=True):
            scores[overlap.segment][overlap.segment_rows] = table[overlap.chunk_rows, examples.score_columns]
        if grad is None:
            return

        gradients = np.zeros_like(table)
        for overlap, examples in zip(overlaps, own_examples, strict=True):
            own_rows = overlap.segment_rows
            if known_gradients is None:
                _, gradient = evaluate(examples, scores[overlap.segment][own_rows], own_rows.start)
            else:
                gradient = known_gradients[overlap.segment][own_rows]
            gradients[overlap.chunk_rows, examples.score_columns] = gradient

        # Prompts and other tokens without a gradient skip the backward pass here.
        active = np.asarray(gradients.any(axis=1))
        if not active.any():
            return
        rows = upload(np.flatnonzero(active), device)
        grad_logits = softmax.logit_gradients(rows, upload(gradients[active], device))
        counts = [int(active[overlap.chunk_rows].sum()) for overlap in overlaps]
        routing = Routing(list(zip(adapters, counts, strict=True)), device)
        low = low[rows, :, : routing.rank].contiguous()
        grad[rows] = lora_backward(grad_logits, hidden[rows], low, self.weight, self.site, routing)
        if self.weight_gradient is not None:
            self.weight_gradient.add_(grad_logits.T @ hidden[rows])

    def _softmax(
        self, logits: torch.Tensor, targets: torch.Tensor, data: list[Examples], counts: list[int]
    ) -> Softmax | TemperedSoftmax:
        """Of a chunk that has `counts` rows of each of the `data`."""
        shard = self._shard()
        if shard is not None:
            shard.hide_padding(logits)
        if not any(examples.is_tempered for examples in data):
            return Softmax(logits, targets, shard)
        scales = np.array([1 / examples.temperature for examples in data], np.float32).repeat(counts)
        with_entropy = any(examples.has_entropy for examples in data)
        return TemperedSoftmax(logits, targets, shard, upload(scales, logits.device), with_entropy)

    def _shard(self) -> VocabularyShard | None:
        return None


@dataclass(frozen=True, kw_only=True)
class SplitOutputLayer(OutputLayer):
    """The rows of one rank's `vocabulary`, then padding. The ranks of the `group` score the same tokens together.

    The gradient of the hidden states comes back as this rank's term, which the caller sums over the group.
    """

    vocabulary: slice
    group: dist.ProcessGroup

    def _shard(self) -> VocabularyShard:
        return VocabularyShard(self.vocabulary, self.group)


def _stack(parts: list[np.ndarray]) -> np.ndarray:
    """One below the other, the narrower ones padded with zeros."""
    width = max(part.shape[1] for part in parts)
    stacked = np.zeros((sum(map(len, parts)), width), parts[0].dtype)
    start = 0
    for part in parts:
        stacked[start : start + len(part), : part.shape[1]] = part
        start += len(part)
    return stacked


def score_values(
    hidden: torch.Tensor, head: torch.Tensor, examples: Examples, grads: tuple[torch.Tensor, torch.Tensor] | None
) -> np.ndarray:
    """The values under a float32 `head` [1, hidden]. The loss's gradient is added to `grads`, those of both."""
    states = hidden.float()
    values = (states @ head.T).cpu().numpy()
    if grads:
        gradient = upload(evaluate(examples, values)[1], hidden.device)
        hidden_grad, head_grad = grads
        hidden_grad.add_(gradient @ head)
        head_grad.add_(gradient.T @ states)
    return values
