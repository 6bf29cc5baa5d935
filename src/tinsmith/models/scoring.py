"""The output layer and the loss, a chunk of tokens at a time, so that a batch's logits never exist at once."""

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
class _Piece:
    """The part of one segment that lies in a chunk."""

    segment: int
    own_rows: slice
    chunk_rows: slice


@dataclass(frozen=True)
class OutputLayer:
    weight: torch.Tensor
    site: Site
    chunk_rows: int
    weight_gradient: torch.Tensor | None = None
    """float32, if the weight itself is trained. The backward pass adds to it."""

    def score(self, hidden: torch.Tensor, segments: Sequence[Scored], grad: torch.Tensor | None) -> list[np.ndarray]:
        """Each segment's logprobs. Given `grad`, zeros like `hidden`, fill that in and train the adapters."""
        known: list[np.ndarray | None] = [None] * len(segments)
        if grad is not None and any(LOSSES[examples.loss].whole_datums for _, examples in segments):
            scores = self.score(hidden, segments, None)
            known = [evaluate(examples, own)[1] for (_, examples), own in zip(segments, scores, strict=True)]
        scores = [np.empty(examples.targets.shape, np.float32) for _, examples in segments]
        for rows, pieces in self._chunks(segments):
            self._score_chunk(hidden[rows], segments, pieces, scores, known, None if grad is None else grad[rows])
        return scores

    def _chunks(self, segments: Sequence[Scored]) -> Iterator[tuple[slice, list[_Piece]]]:
        bounds = np.cumsum([0, *(len(examples.tokens) for _, examples in segments)]).tolist()
        size = -(-bounds[-1] // -(-bounds[-1] // self.chunk_rows))
        for start in range(0, bounds[-1], size):
            stop, pieces = min(start + size, bounds[-1]), []
            for index, first in enumerate(bounds[:-1]):
                low, high = max(start, first), min(stop, bounds[index + 1])
                if low < high:
                    pieces.append(_Piece(index, slice(low - first, high - first), slice(low - start, high - start)))
            yield slice(start, stop), pieces

    def _score_chunk(
        self,
        hidden: torch.Tensor,
        segments: Sequence[Scored],
        pieces: list[_Piece],
        scores: list[np.ndarray],
        known: list[np.ndarray | None],
        grad: torch.Tensor | None,
    ) -> None:
        device, adapters = hidden.device, [segments[piece.segment][0] for piece in pieces]
        parts = [segments[piece.segment][1].targets[piece.own_rows] for piece in pieces]
        targets = upload(_stack(parts).astype(np.int64), device)
        routing = Routing([(adapter, len(part)) for adapter, part in zip(adapters, parts, strict=True)], device)
        logits, low = lora_forward(hidden, self.weight, self.site, routing)
        normalizers, chosen = self._normalize(logits, targets)
        logprobs = (chosen - normalizers[:, None]).cpu().numpy()
        for piece, part in zip(pieces, parts, strict=True):
            scores[piece.segment][piece.own_rows] = logprobs[piece.chunk_rows, : part.shape[1]]
        if grad is None:
            return

        gradients = _stack(
            [
                evaluate(segments[piece.segment][1], scores[piece.segment][piece.own_rows], piece.own_rows.start)[1]
                if (whole := known[piece.segment]) is None
                else whole[piece.own_rows]
                for piece in pieces
            ]
        )
        # Prompts and other tokens without a gradient skip the backward pass here.
        active = np.asarray(gradients.any(axis=1))
        if active.any():
            rows, weights = upload(np.flatnonzero(active), device), upload(gradients[active], device)
            grad_logits = self._logit_gradients(logits, normalizers, rows, targets[rows], weights)
            counts = [int(active[piece.chunk_rows].sum()) for piece in pieces]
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
        size, (own, columns) = self.group.size(), self._locate(targets)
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
        own = (targets >= self.vocabulary.start) & (targets < self.vocabulary.stop)
        return own, (targets - self.vocabulary.start) * own


def _stack(parts: list[np.ndarray]) -> np.ndarray:
    """One below the other, the narrower ones padded with zeros."""
    width = max(part.shape[1] for part in parts)
    return np.concatenate([p if p.shape[1] == width else np.pad(p, [(0, 0), (0, width - p.shape[1])]) for p in parts])


def score_values(
    hidden: torch.Tensor, head: torch.Tensor, examples: Examples, grads: tuple[torch.Tensor, torch.Tensor] | None
) -> np.ndarray:
    """The values under a float32 `head` [1, hidden]. The loss's gradient is added to `grads`, those of both."""
    states = hidden.float()
    values = (states @ head.T).cpu().numpy()
    if grads:
        gradient = upload(evaluate(examples, values)[1], hidden.device)
        grads[0].add_(gradient @ head)
        grads[1].add_(gradient.T @ states)
    return values
