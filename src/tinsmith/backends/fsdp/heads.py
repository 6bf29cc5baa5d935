"""From a micro-batch's hidden states to its scores, and back to their gradient, for each kind of model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from tinsmith.backends.fsdp.full_model import FullModel
from tinsmith.backends.tenant import TenantState
from tinsmith.batching.chunks import rows_by_segment
from tinsmith.families.tensors import VALUE_HEAD
from tinsmith.kernels.routing import LowRank
from tinsmith.models.decoder import Decoder
from tinsmith.models.scoring import OutputLayer, SplitOutputLayer, score_values
from tinsmith.models.split_decoder import SplitDecoder
from tinsmith.protocol.training import Examples


@dataclass(frozen=True)
class Heads:
    """The scored rows of one micro-batch, on their way through an output layer or through value heads."""

    data: list[Examples]
    hidden: torch.Tensor
    grad: torch.Tensor | None
    """For a backward pass: zeros like `hidden`, to be filled in."""
    logit_rows: int
    rows: np.ndarray | None = None
    """The row of `hidden` for each token of the `data`. By default each has the next row."""

    def score_adapters(self, decoder: Decoder, models: Sequence[TenantState]) -> list[np.ndarray]:
        """There is a model for each of the `data`, and all have the same kind of head."""
        if models[0].spec.head == "logits":
            return self._logprobs(decoder, [model.adapter for model in models], None)
        heads = [(model.tensor("weights", VALUE_HEAD), model.tensor("gradients", VALUE_HEAD)) for model in models]
        return self._values(heads)

    def score_full(self, model: FullModel) -> list[np.ndarray]:
        """The head lies outside autograd. Its gradient is put where autograd would, for FSDP and a tied embedding."""
        is_value = model.spec.head == "value"
        head = model.decoder.score if is_value else model.decoder.unembedding
        gradient_shape = (0,) if self.grad is None else head.shape
        gradient = head.new_zeros(gradient_shape, dtype=torch.float32)
        if is_value:
            scores = self._values([(head.detach().float(), gradient)] * len(self.data))
        else:
            scores = self._logprobs(model.decoder, [None] * len(self.data), gradient)
        if self.grad is not None:
            head.grad = gradient.to(head.dtype)
        return scores

    def _logprobs(
        self, decoder: Decoder, adapters: Sequence[LowRank | None], weight_gradient: torch.Tensor | None
    ) -> list[np.ndarray]:
        fields = decoder.unembedding.detach(), decoder.unembedding_site, self.logit_rows, weight_gradient
        segments = list(zip(adapters, self.data, strict=True))
        if not isinstance(decoder, SplitDecoder):
            return OutputLayer(*fields).score(self.hidden, segments, self.grad, self.rows)
        layer = SplitOutputLayer(*fields, vocabulary=decoder.shard.vocabulary, group=decoder.group)
        scores = layer.score(self.hidden, segments, self.grad, self.rows)
        if self.grad is not None:
            dist.all_reduce(self.grad, group=decoder.group)
        return scores

    def _values(self, heads: list[tuple[torch.Tensor, torch.Tensor]]) -> list[np.ndarray]:
        """`heads` has a weight and its gradient for each of the `data`."""
        rows = rows_by_segment(self.data, np.arange(len(self.hidden)) if self.rows is None else self.rows)
        scores = []
        for (head, gradient), examples, own_rows in zip(heads, self.data, rows, strict=True):
            grads = None if self.grad is None else (self.grad, gradient)
            scores.append(score_values(self.hidden, head, examples, grads, own_rows))
        return scores
