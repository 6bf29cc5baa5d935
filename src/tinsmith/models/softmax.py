"""From a chunk of logits to its scores, and from their gradient back to that of the logits."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from tinsmith.kernels import exact, softmax, tempered_softmax, uses_triton
from tinsmith.kernels.routing import Routing, Site


@dataclass(frozen=True)
class VocabularyShard:
    """One rank's `tokens` of the vocabulary. Its logits have a column for each, and then padding."""

    tokens: slice
    group: dist.ProcessGroup

    def hide_padding(self, logits: torch.Tensor) -> None:
        logits[:, self.tokens.stop - self.tokens.start :] = -torch.inf

    def locate(self, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Which targets are this rank's, and their columns here. The others get column 0."""
        own = (targets >= self.tokens.start) & (targets < self.tokens.stop)
        return own, (targets - self.tokens.start) * own

    def combine(
        self, logits: torch.Tensor, own_normalizers: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's log-sum-exp over the whole vocabulary, and its targets' logits."""
        size = self.group.size()
        own, columns = self.locate(targets)
        # One all-reduce carries a log-sum-exp from each rank, and each target's logit from the rank that has it.
        table = logits.new_zeros(len(logits), size + targets.shape[1], dtype=torch.float32)
        table[:, self.group.rank()] = own_normalizers
        table[:, size:] = logits.gather(1, columns).where(own, 0)
        dist.all_reduce(table, group=self.group)
        return table[:, :size].logsumexp(dim=1), table[:, size:]


class Softmax:
    """The plain softmax. Its `scores` [rows, K] are the logprobs of the targets."""

    def __init__(self, logits: torch.Tensor, targets: torch.Tensor, shard: VocabularyShard | None) -> None:
        self._logits = logits
        self._targets = targets
        self._shard = shard
        self._normalizers = softmax.log_normalizers(logits)
        if shard is None:
            chosen = logits.gather(1, targets)
        else:
            self._normalizers, chosen = shard.combine(logits, self._normalizers, targets)
        self.scores = chosen - self._normalizers[:, None]

    def logit_gradients(self, rows: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        """Of some `rows`, given the gradient of their scores."""
        logits = self._logits
        targets = self._targets[rows]
        if self._shard is None:
            return softmax.logit_gradients(logits, self._normalizers, rows, targets, grad)
        # The other ranks' targets count in the softmax's term, so they pose as column 0, which is then put right.
        _, columns = self._shard.locate(targets)
        result = softmax.logit_gradients(logits, self._normalizers, rows, columns, grad)
        probabilities = (logits[rows, 0] - self._normalizers[rows]).exp()
        at_first_token = grad.where(targets == self._shard.tokens.start, 0).sum(dim=1)
        result[:, 0] = at_first_token - grad.sum(dim=1) * probabilities
        return result


class FusedSoftmax:
    """The plain softmax for one target in each row, computed with the output layer's product. No logits are stored.

    Its `scores` [rows, 1] are NaN where the guess of a row's shift was too far off. That takes a logprob near -80, or
    an adapter that lowers all the row's logits by about 20.
    """

    SHIFT = 30.0
    """The guess is this much above the target's logit without the adapter."""
    TOLERANCE = 50.0
    """How far the guess may be from the log-sum-exp. Then no product of the backward pass leaves bfloat16's range."""

    def __init__(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        site: Site,
        routing: Routing,
        targets: torch.Tensor,
        backward: bool,
    ) -> None:
        from tinsmith.kernels.output_layer_triton import shifted_logits

        shifts = torch.linalg.vecdot(hidden, weight[targets[:, 0]]).float() + self.SHIFT
        self._shifted = shifted_logits(hidden, weight, site, routing, targets, shifts, keep=backward)
        self._targets = targets
        self.low = self._shifted.low
        normalizers = self._shifted.totals.log()
        logprobs = (self._shifted.chosen - normalizers).clamp(max=0)
        self.scores = logprobs.where(normalizers.abs() < self.TOLERANCE, torch.nan)[:, None]

    @staticmethod
    def takes(rows: int, runs: int, weight: torch.Tensor) -> bool:
        if not uses_triton(weight.device):
            return False
        from tinsmith.kernels import output_layer_triton

        return output_layer_triton.takes(rows, runs, weight)

    def factored_gradients(self, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The gradient of the first rows' logits, as a matrix and a float32 factor for each row. Call it once.

        `grad` is that of their scores.
        """
        assert self._shifted.exponentials is not None
        rows = len(grad)
        matrix = self._shifted.exponentials[:rows]
        totals = self._shifted.totals[:rows, None]
        at_targets = self.scores[:rows].expm1() * totals
        matrix.scatter_(1, self._targets[:rows], at_targets.to(matrix.dtype))
        return matrix, -grad / totals


class TemperedSoftmax:
    """A softmax of each row's logits times its scale, which is its inverse temperature.

    Its `scores` [rows, K + 1] are the logprobs of the targets, and then the entropy, or 0 unless `with_entropy`.
    """

    def __init__(
        self,
        logits: torch.Tensor,
        targets: torch.Tensor,
        shard: VocabularyShard | None,
        scales: torch.Tensor,
        with_entropy: bool,
    ) -> None:
        self._logits = logits
        self._targets = targets
        self._shard = shard
        self._scales = scales
        self._normalizers = tempered_softmax.log_normalizers(logits, scales)
        if exact.ENABLED:  # Or a row at temperature 1 would depend on its neighbours' temperatures.
            self._normalizers = torch.where(scales == 1, softmax.log_normalizers(logits), self._normalizers)
        if shard is None:
            chosen = logits.gather(1, targets)
        else:
            self._normalizers, chosen = shard.combine(logits, self._normalizers, targets)
        logprobs = chosen.float() * scales[:, None] - self._normalizers[:, None]

        entropies = torch.zeros_like(scales)
        if with_entropy:
            entropies = tempered_softmax.entropies(logits, scales, self._normalizers)
            if shard is not None:
                dist.all_reduce(entropies, group=shard.group)
        self.scores = torch.cat([logprobs, entropies[:, None]], dim=1)

    def logit_gradients(self, rows: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        """Of some `rows`, given the gradient of their scores.

        With respect to a scaled logit, a logprob has the slope `is_target - p`, and the entropy `-p * (log p + H)`.
        """
        grad_logprobs = grad[:, :-1]
        grad_entropies = grad[:, -1]
        offsets = grad_logprobs.sum(dim=1) + grad_entropies * self.scores[rows, -1]
        targets = self._targets[rows]
        if self._shard is not None:
            own, targets = self._shard.locate(targets)
            grad_logprobs = grad_logprobs.where(own, 0)
        return tempered_softmax.logit_gradients(
            self._logits, self._scales, self._normalizers, rows, targets, grad_logprobs, offsets, grad_entropies
        )
