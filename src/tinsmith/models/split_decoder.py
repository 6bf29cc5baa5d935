"""The decoder under tensor parallelism: a narrower model on each rank, whose blocks add up their outputs."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import ProcessGroup

from tinsmith.devices.collectives import neighbours
from tinsmith.families.description import ModelDescription
from tinsmith.families.experts import ExpertsConfig
from tinsmith.families.tensors import INPUTS, OUTPUTS
from tinsmith.kernels.routing import Routing
from tinsmith.models.blocks import ForwardContext, Projection
from tinsmith.models.decoder import Decoder
from tinsmith.models.experts import Experts
from tinsmith.models.sharding import TensorShard


class _SumOutputs(torch.autograd.Function):
    """An all-reduce in the forward pass."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
        ctx.mark_dirty(x)
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


class _SumGradients(torch.autograd.Function):
    """An all-reduce in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        grad = grad.contiguous()
        dist.all_reduce(grad, group=ctx.group)
        return grad, None


class _SplitProjection(Projection):
    def __init__(self, local: Projection, group: ProcessGroup) -> None:
        super().__init__(local.site, local.bias is not None)
        self.group = group

    @property
    def is_plain(self) -> bool:
        return False


class _ColumnParallel(_SplitProjection):
    """Each rank computes some of the outputs, from the whole input."""

    def forward(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        return super().forward(_SumGradients.apply(x, self.group), routing)


class _RowParallel(_SplitProjection):
    """Each rank has some of the inputs, and computes one term of the whole output."""

    def forward(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        return self.add_bias(_SumOutputs.apply(self.product(x, routing), self.group))


class _SplitExperts(Experts):
    """Each rank routes alike, and computes one term of the output. One all-reduce serves the whole block."""

    def __init__(self, arch: ModelDescription, index: int, group: ProcessGroup) -> None:
        super().__init__(arch, index)
        self.group = group
        self.terms = group.size()

    def forward(self, x: torch.Tensor, batch: ForwardContext) -> torch.Tensor:
        term = super().forward(_SumGradients.apply(x, self.group), batch)
        return _SumOutputs.apply(term.clone(), self.group)  # It may be a view, and the sum is made in place.


_BY_SPLIT_AXIS: dict[int | None, type[_SplitProjection]] = {OUTPUTS: _ColumnParallel, INPUTS: _RowParallel}


class SplitDecoder(Decoder):
    """One tensor-parallel rank's decoder. Its neighbouring ranks get the same inputs, and compute together with it.

    Its `arch` is the narrower model's; the whole one is `shard.arch`.
    """

    def __init__(self, shard: TensorShard, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(shard.local, device, dtype)
        self.shard = shard
        self.group = neighbours(shard.size)
        for index, (layer, config) in enumerate(zip(self.layers, self.arch.layers, strict=True)):
            for block in config.blocks:
                if isinstance(block, ExpertsConfig):
                    layer.add_module(block.name, _SplitExperts(self.arch, index, self.group))
                    continue
                module = layer.get_submodule(block.name)
                for projection in block.projections:
                    parallel = _BY_SPLIT_AXIS[projection.split_axis]
                    module.add_module(projection.name, parallel(getattr(module, projection.name), self.group))

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        """Each rank looks up the tokens of its own part of the vocabulary, and gives zeros for the others."""
        rows = tokens - self.shard.vocabulary.start
        clamped = rows.clamp(0, self.arch.vocab_size - 1)
        is_elsewhere = rows != clamped
        embedded = F.embedding(clamped, self.embedding).masked_fill(is_elsewhere[:, None], 0)
        return _SumOutputs.apply(embedded, self.group)

    def logits(self, hidden: torch.Tensor, routing: Routing) -> torch.Tensor:
        """Of the whole vocabulary, on every rank, so that all draw the same tokens."""
        own = super().logits(hidden, routing)
        parts = [torch.empty_like(own) for _ in range(self.shard.size)]
        dist.all_gather(parts, own, group=self.group)
        padding = self.shard.size * self.arch.vocab_size - self.shard.arch.vocab_size
        parts[-1] = parts[-1][:, : self.arch.vocab_size - padding]
        return torch.cat(parts, dim=1)


def make_decoder(shard: TensorShard, device: torch.device, dtype: torch.dtype) -> Decoder:
    """Without weights."""
    if shard.size > 1:
        return SplitDecoder(shard, device, dtype)
    decoder = Decoder(shard.local if shard.expert_size > 1 else shard.arch, device, dtype)
    decoder.shard = shard
    return decoder
