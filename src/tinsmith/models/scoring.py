"""The output layer and the loss, a chunk of tokens at a time, so that a batch's logits never exist at once."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
import torch.distributed as dist

from tinsmith.batching.chunks import Chunk, cut_chunks
from tinsmith.kernels import download, upload
from tinsmith.kernels.lora import lora_backward, lora_forward
from tinsmith.kernels.routing import LowRank, Routing, Site
from tinsmith.losses import LOSSES, evaluate
from tinsmith.models.softmax import FusedSoftmax, Softmax, TemperedSoftmax, VocabularyShard
from tinsmith.protocol.training import Examples

Scored = tuple[LowRank | None, Examples]
"""Some tokens of a batch, and their adapter."""
LOGIT_CHUNKS = 3
"""The logits of two chunks exist at once, and the gradient of one."""
FUSED_LOGIT_CHUNKS = 2
"""A fused softmax turns its own into the gradient. So its chunks can be larger, and the host has fewer to launch."""


@dataclass(frozen=True)
class _LaunchedChunk:
    """A chunk whose forward pass has been launched, with what its backward pass needs."""

    as_cut: Chunk
    chunk: Chunk
    """The same lines, in the order in which they are computed."""
    rows: torch.Tensor
    hidden: torch.Tensor
    low: torch.Tensor
    softmax: Softmax | TemperedSoftmax | FusedSoftmax
    wait_for_scores: Callable[[], list[np.ndarray]]

    @cached_property
    def table(self) -> np.ndarray:
        """Its lines' scores, once the device has them."""
        (table,) = self.wait_for_scores()
        return table

    def has_failed(self) -> bool:
        """Whether a fused softmax has left a line without a score."""
        return isinstance(self.softmax, FusedSoftmax) and not np.isfinite(self.table).all()


@dataclass(frozen=True)
class OutputLayer:
    """The language-model head with its adapters: from hidden states to the scores, and back.

    It lies outside autograd. A chunk's backward pass runs while its logits still exist. The next chunk's forward pass
    comes in between, so that the device has work while the host evaluates the loss.
    """

    weight: torch.Tensor
    site: Site
    chunk_rows: int
    weight_gradient: torch.Tensor | None = None
    """float32, if the weight itself is trained. The backward pass adds to it."""

    def score(
        self,
        hidden: torch.Tensor,
        segments: Sequence[Scored],
        grad: torch.Tensor | None,
        rows: np.ndarray | None = None,
    ) -> list[np.ndarray]:
        """Each segment's scores. Given `grad`, zeros like `hidden`, fill that in and train the adapters.

        `rows` has the row of `hidden` for each token of the segments in turn. By default each has the next row.
        """
        if rows is None:
            rows = np.arange(len(hidden))
        all_examples = [examples for _, examples in segments]
        known_gradients = None
        if grad is not None and any(LOSSES[examples.loss].whole_datums for examples in all_examples):
            # A chunk may end within a datum, so such a loss needs a forward pass of its own first.
            first_pass = zip(all_examples, self.score(hidden, segments, None, rows), strict=True)
            known_gradients = [evaluate(examples, scores)[1] for examples, scores in first_pass]
        scores = [np.empty(examples.score_shape, np.float32) for examples in all_examples]
        finish = partial(self._finish, segments=segments, scores=scores, known_gradients=known_gradients, grad=grad)
        launched: deque[_LaunchedChunk] = deque()

        def finish_oldest() -> None:
            if launched[0].has_failed():  # Apart, it needs a gradient beside its logits, and so goes in halves.
                for half in launched.popleft().as_cut.halves():
                    finish(self._launch_apart(hidden, segments, half))
            else:
                finish(launched.popleft())

        for chunk in cut_chunks(all_examples, rows, self._chunk_size(segments)):
            launched.append(self._launch(hidden, segments, chunk, backward=grad is not None))
            if len(launched) > 1:
                finish_oldest()
        finish_oldest()
        return scores

    def _launch(
        self, all_hidden: torch.Tensor, segments: Sequence[Scored], as_cut: Chunk, backward: bool
    ) -> _LaunchedChunk:
        if not self._fuses([segments[overlap.segment] for overlap in as_cut.overlaps], len(as_cut.rows)):
            return self._launch_apart(all_hidden, segments, as_cut)
        # A fused backward pass takes the first lines, up to the last that has a gradient.
        chunk = as_cut.with_first(_is_weighted(segments, as_cut)) if backward else as_cut
        device = all_hidden.device
        rows = upload(chunk.rows, device)
        hidden = all_hidden.index_select(0, rows)
        routing = _routing(segments, chunk.segments, device)
        softmax = FusedSoftmax(hidden, self.weight, self.site, routing, upload(chunk.targets, device), backward)
        return _LaunchedChunk(as_cut, chunk, rows, hidden, softmax.low, softmax, download(softmax.scores))

    def _launch_apart(self, all_hidden: torch.Tensor, segments: Sequence[Scored], chunk: Chunk) -> _LaunchedChunk:
        """The product first, and then the softmax."""
        rows = upload(chunk.rows, all_hidden.device)
        hidden = all_hidden.index_select(0, rows)
        logits, low = lora_forward(hidden, self.weight, self.site, _routing(segments, chunk.segments, hidden.device))
        softmax = self._softmax(logits, segments, chunk)
        return _LaunchedChunk(chunk, chunk, rows, hidden, low, softmax, download(softmax.scores))

    def _chunk_size(self, segments: Sequence[Scored]) -> int:
        """Larger if every chunk of over the usual size will be fused."""
        if self._fuses(segments, self.chunk_rows):
            return self.chunk_rows * LOGIT_CHUNKS // FUSED_LOGIT_CHUNKS
        return self.chunk_rows

    def _fuses(self, segments: Sequence[Scored], lines: int) -> bool:
        """For a chunk with so many lines of these segments."""
        is_plain = all(examples.targets.shape[1] == 1 and not examples.is_tempered for _, examples in segments)
        runs = 2 * len({id(adapter) for adapter, _ in segments})  # Each has weighted lines, and others.
        return is_plain and self._shard() is None and FusedSoftmax.takes(lines, runs, self.weight)

    def _finish(
        self,
        launched: _LaunchedChunk,
        segments: Sequence[Scored],
        scores: list[np.ndarray],
        known_gradients: list[np.ndarray] | None,
        grad: torch.Tensor | None,
    ) -> None:
        chunk = launched.chunk
        table = launched.table
        for overlap in chunk.overlaps:
            _, examples = segments[overlap.segment]
            scores[overlap.segment][overlap.tokens] = table[overlap.lines[:, None], examples.score_columns]
        if grad is None:
            return

        gradients = np.zeros_like(table)
        for overlap in chunk.overlaps:
            _, examples = segments[overlap.segment]
            if known_gradients is None:
                _, gradient = evaluate(examples, scores[overlap.segment][overlap.tokens], overlap.tokens.start)
            else:
                gradient = known_gradients[overlap.segment][overlap.tokens]
            with np.errstate(all="ignore"):  # What is not finite is reported to its tenant, by the step.
                gradients[overlap.lines[:, None], examples.score_columns] += gradient

        if gradients.any():
            self._backward(launched, segments, gradients, grad)

    def _backward(
        self, launched: _LaunchedChunk, segments: Sequence[Scored], gradients: np.ndarray, grad: torch.Tensor
    ) -> None:
        """From the `gradients` of a chunk's scores. Prompts and other tokens without one skip this."""
        device = grad.device
        active = np.flatnonzero(gradients.any(axis=1))
        factors = None
        if isinstance(launched.softmax, FusedSoftmax):
            active = np.arange(active[-1] + 1)
            lines: slice | torch.Tensor = slice(len(active))
            grad_logits, factors = launched.softmax.factored_gradients(upload(gradients[active], device))
        else:
            lines = upload(active, device)
            grad_logits = launched.softmax.logit_gradients(lines, upload(gradients[active], device))
        routing = _routing(segments, launched.chunk.segments[active], device)
        low = launched.low[lines, :, : routing.rank].contiguous()
        hidden = launched.hidden[lines]
        if factors is not None:  # Each product takes them from its narrow side, so that no kernel rewrites the logits.
            hidden.mul_(factors)
            low.mul_(factors[:, None])
        grad_hidden = lora_backward(grad_logits, hidden, low, self.weight, self.site, routing)
        if factors is not None:
            grad_hidden.mul_(factors)
        grad.index_add_(0, launched.rows[lines], grad_hidden)
        if self.weight_gradient is not None:
            self.weight_gradient.add_(grad_logits.T @ hidden)

    def _softmax(self, logits: torch.Tensor, segments: Sequence[Scored], chunk: Chunk) -> Softmax | TemperedSoftmax:
        shard = self._shard()
        if shard is not None:
            shard.hide_padding(logits)
        targets = upload(chunk.targets, logits.device)
        data = [segments[overlap.segment][1] for overlap in chunk.overlaps]
        if not any(examples.is_tempered for examples in data):
            return Softmax(logits, targets, shard)
        scales = np.array([1 / examples.temperature for _, examples in segments], np.float32)[chunk.segments]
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


def _routing(segments: Sequence[Scored], owners: np.ndarray, device: torch.device) -> Routing:
    """For lines that each take the adapter of the segment that `owners` names."""
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    counts = np.diff(starts, append=len(owners)).tolist()
    adapters = [segments[owner][0] for owner in owners[starts]]
    return Routing(list(zip(adapters, counts, strict=True)), device)


def _is_weighted(segments: Sequence[Scored], chunk: Chunk) -> np.ndarray:
    """[lines]: which are likely to get a gradient. A wrong guess costs only time."""
    is_weighted = np.zeros(len(chunk.rows), bool)
    for overlap in chunk.overlaps:
        inputs = segments[overlap.segment][1].inputs
        weights = inputs["weights"] if "weights" in inputs else inputs["advantages"]
        is_weighted[overlap.lines] |= weights[overlap.tokens, 0] != 0
    return is_weighted


def score_values(
    hidden: torch.Tensor,
    head: torch.Tensor,
    examples: Examples,
    grads: tuple[torch.Tensor, torch.Tensor] | None,
    rows: np.ndarray | None = None,
) -> np.ndarray:
    """The values under a float32 `head` [1, hidden]. The loss's gradient is added to `grads`, those of both.

    `rows` has the row of `hidden` for each token. By default each has the next row.
    """
    indices = upload(np.arange(len(hidden)) if rows is None else rows, hidden.device)
    states = hidden.index_select(0, indices).float()
    values = (states @ head.T).cpu().numpy()
    if grads:
        gradient = upload(evaluate(examples, values)[1], hidden.device)
        hidden_grad, head_grad = grads
        hidden_grad.index_add_(0, indices, (gradient @ head).to(hidden_grad.dtype))
        head_grad.add_(gradient.T @ states)
    return values
