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
from tinsmith.kernels.softmax import log_normalizers, logit_gradients
from tinsmith.losses import LOSSES, evaluate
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
    """The language-model head with its adapters: from hidden states to the targets' logprobs, and back.

    It lies outside autograd. The backward pass of each chunk follows at once on its forward pass, while its logits
    still exist.
    """

    weight: torch.Tensor
    site: Site
    chunk_rows: int
    weight_gradient: torch.Tensor | None = None
    """float32, if the weight itself is trained. The backward pass adds to it."""

    def score(self, hidden: torch.Tensor, segments: Sequence[Scored], grad: torch.Tensor | None) -> list[np.ndarray]:
        """Each segment's logprobs. Given `grad`, zeros like `hidden`, fill that in and train the adapters."""
        all_examples = [examples for _, examples in segments]
        known_gradients = None
        if grad is not None and any(LOSSES[examples.loss].whole_datums for examples in all_examples):
            # A chunk may end within a datum, so such a loss needs a forward pass of its own first.
            first_pass = zip(all_examples, self.score(hidden, segments, None), strict=True)
            known_gradients = [evaluate(examples, scores)[1] for examples, scores in first_pass]
        scores = [np.empty(examples.targets.shape, np.float32) for examples in all_examples]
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
        own_targets = [segments[overlap.segment][1].targets[overlap.segment_rows] for overlap in overlaps]
        targets = upload(_stack(own_targets).astype(np.int64), device)
        routing = Routing(list(zip(adapters, map(len, own_targets), strict=True)), device)
        logits, low = lora_forward(hidden, self.weight, self.site, routing)
        normalizers, chosen = self._normalize(logits, targets)
        logprobs = (chosen - normalizers[:, None]).cpu().numpy()
        for overlap, own in zip(overlaps, own_targets, strict=True):
            scores[overlap.segment][overlap.segment_rows] = logprobs[overlap.chunk_rows, : own.shape[1]]
        if grad is None:
            return

        own_gradients = []
        for overlap in overlaps:
            index = overlap.segment
            own_rows = overlap.segment_rows
            if known_gradients is None:
                own_gradients.append(evaluate(segments[index][1], scores[index][own_rows], own_rows.start)[1])
            else:
                own_gradients.append(known_gradients[index][own_rows])
        gradients = _stack(own_gradients)

        # Prompts and other tokens without a gradient skip the backward pass here.
        active = np.asarray(gradients.any(axis=1))
        if not active.any():
            return
        rows = upload(np.flatnonzero(active), device)
        grad_logprobs = upload(gradients[active], device)
        grad_logits = self._logit_gradients(logits, normalizers, rows, targets[rows], grad_logprobs)
        counts = [int(active[overlap.chunk_rows].sum()) for overlap in overlaps]
        routing = Routing(list(zip(adapters, counts, strict=True)), device)
        low = low[rows, :, : routing.rank].contiguous()
        grad[rows] = lora_backward(grad_logits, hidden[rows], low, self.weight, self.site, routing)
        if self.weight_gradient is not None:
            self.weight_gradient.add_(grad_logits.T @ hidden[rows])

    def _normalize(self, logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's log-sum-exp, and its targets' logits."""
        return log_normalizers(logits), logits.gather(1, targets)

    def _logit_gradients(self, *arguments: torch.Tensor) -> torch.Tensor:
        return logit_gradients(*arguments)


@dataclass(frozen=True, kw_only=True)
class SplitOutputLayer(OutputLayer):
    """The rows of one rank's `vocabulary`, then padding. The ranks of the `group` score the same tokens together.

    The gradient of the hidden states comes back as this rank's term, which the caller sums over the group.
    """

    vocabulary: slice
    group: dist.ProcessGroup

    def _normalize(self, logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits[:, self.vocabulary.stop - self.vocabulary.start :] = -torch.inf
        size = self.group.size()
        own, columns = self._locate(targets)
        # One all-reduce carries a log-sum-exp from each rank, and each target's logit from the rank that has it.
        table = logits.new_zeros(len(logits), size + targets.shape[1], dtype=torch.float32)
        table[:, self.group.rank()] = log_normalizers(logits)
        table[:, size:] = logits.gather(1, columns).where(own, 0)
        dist.all_reduce(table, group=self.group)
        return table[:, :size].logsumexp(dim=1), table[:, size:]

    def _logit_gradients(self, *arguments: torch.Tensor) -> torch.Tensor:
        """The other ranks' targets count in the softmax's term, so they pose as column 0, which is then put right."""
        logits, normalizers, rows, targets, grad = arguments
        result = logit_gradients(logits, normalizers, rows, self._locate(targets)[1], grad)
        probabilities = (logits[rows, 0] - normalizers[rows]).exp()
        result[:, 0] = grad.where(targets == self.vocabulary.start, 0).sum(dim=1) - grad.sum(dim=1) * probabilities
        return result

    def _locate(self, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Which targets are this rank's, and their columns here. The others get column 0."""
        own = (targets >= self.vocabulary.start) & (targets < self.vocabulary.stop)
        return own, (targets - self.vocabulary.start) * own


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
