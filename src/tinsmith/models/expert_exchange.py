"""Expert parallelism: ranks that have tokens and experts of their own bring all their tokens to each rank's experts.

An all-gather sends a token once to each rank. Up to `top_k` ranks, that is no more than sending it to each expert.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import ProcessGroup

from tinsmith.kernels.routing import Routing, Run

NO_EXPERT = -1


class ExpertExchange:
    """The way that one micro-batch of each rank in a group takes to the experts and back, in every layer."""

    def __init__(self, group: ProcessGroup, runs_by_rank: Sequence[Sequence[Run]], device: torch.device) -> None:
        """The runs name this rank's own part of each adapter."""
        counts = [sum(count for _, count in runs) for runs in runs_by_rank]
        self.group = group
        self._own_rows = counts[group.rank()]
        self._padded_rows = max(counts)
        all_runs: list[Run] = []
        for runs, count in zip(runs_by_rank, counts, strict=True):
            all_runs += [*runs, (None, self._padded_rows - count)]
        self.routing = Routing(all_runs, device)
        """Of the gathered rows."""

    def gather(
        self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Every rank's inputs, chosen experts and their weights. Rows of padding choose no expert."""
        return self._gather(x), self._gather(chosen, NO_EXPERT), self._gather(weights)

    def sum_own_rows(self, term: torch.Tensor) -> torch.Tensor:
        """For this rank's tokens, the sum of what each rank's experts gave."""
        return _ReduceScatter.apply(term, self.group)[: self._own_rows]

    def _gather(self, rows: torch.Tensor, padding: int = 0) -> torch.Tensor:
        padded = F.pad(rows, (0, 0, 0, self._padded_rows - self._own_rows), value=padding)
        return _AllGather.apply(padded, self.group)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
        ctx.group = group
        gathered = own.new_empty(group.size() * len(own), own.shape[1])
        dist.all_gather(list(gathered.chunk(group.size())), own.contiguous(), group=group)
        return gathered

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _ReduceScatter.apply(grad, ctx.group), None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
        ctx.group = group
        parts = list(term.contiguous().chunk(group.size()))
        own = torch.empty_like(parts[0])
        dist.reduce_scatter(own, parts, group=group)
        return own

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _AllGather.apply(grad, ctx.group), None
