"""The decoder under tensor parallelism: a narrower model on each rank, whose blocks add up their outputs."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import ProcessGroup

from tinsmith.devices.collectives import neighbours
from tinsmith.kernels.lora import lora_linear
from tinsmith.kernels.routing import Routing
from tinsmith.models.decoder import Decoder, Projection
from tinsmith.models.sharding import TensorShard


class _SumOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
        ctx.mark_dirty(x)
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


class _SumGradients(torch.autograd.Function):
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


class _SplitOutputs(_SplitProjection):
    def forward(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        return super().forward(_SumGradients.apply(x, self.group), routing)


class _SplitInputs(_SplitProjection):
    def forward(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        output = _SumOutputs.apply(lora_linear(x, self.weight, self.site, routing), self.group)
        return output if self.bias is None else output + self.bias


class SplitDecoder(Decoder):
    """Its `arch` is the narrower model's. It works together with its neighbouring ranks, which get the same inputs."""

    def __init__(self, shard: TensorShard, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(shard.local, device, dtype)
        self.shard, self.group = shard, neighbours(shard.size)
        for layer in self.layers:
            for block, first, last in (("attention", "qkv", "output"), ("mlp", "gate_up", "down")):
                module = layer.get_submodule(block)
                setattr(module, first, _SplitOutputs(getattr(module, first), self.group))
                setattr(module, last, _SplitInputs(getattr(module, last), self.group))

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        own = tokens - self.shard.vocabulary.start
        inside = own.clamp(0, self.arch.vocab_size - 1)
        rows = F.embedding(inside, self.embedding).masked_fill((own != inside)[:, None], 0)
        return _SumOutputs.apply(rows, self.group)

    def logits(self, hidden: torch.Tensor, routing: Routing) -> torch.Tensor:
        """Of the whole vocabulary, on every rank, so that all draw the same tokens."""
        own = super().logits(hidden, routing)
        parts = [torch.empty_like(own) for _ in range(self.shard.size)]
        dist.all_gather(parts, own, group=self.group)
        padding = self.shard.size * self.arch.vocab_size - self.shard.arch.vocab_size
        return torch.cat([*parts[:-1], parts[-1][:, : self.arch.vocab_size - padding]], dim=1)


def make_decoder(shard: TensorShard, device: torch.device, dtype: torch.dtype) -> Decoder:
    """Without weights."""
    return SplitDecoder(shard, device, dtype) if shard.size > 1 else Decoder(shard.arch, device, dtype)
