"""Expert parallelism through megatron-core's token dispatchers, which here also say whose token each row is.

The tensor- and expert-parallel ranks of a stage each route some tokens. All of those are numbered through, rank by
rank, and every dispatched row comes with its token's number. From that the expert's rank finds the tenant's adapter.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel as tp
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.token_dispatcher import MoEAllGatherTokenDispatcher, MoEAlltoAllTokenDispatcher

from tinsmith.kernels import upload
from tinsmith.kernels.experts import SortedPairs
from tinsmith.kernels.routing import Routing, Run


class _AllToAll(MoEAlltoAllTokenDispatcher):
    """Sends a token to the rank of each expert that it chose."""

    @staticmethod
    def arrival_order(tensor_size: int, expert_size: int) -> list[int]:
        """The ranks of the group, in the order in which an expert gets their rows."""
        return np.arange(expert_size * tensor_size).reshape(expert_size, tensor_size).T.ravel().tolist()

    def dispatched_numbers(self, first_number: int) -> torch.Tensor:
        """The token's number for each row that was just dispatched to this rank. They take the same way."""
        sent = first_number + self.reversed_local_input_permutation_mapping
        received = tp.all_to_all(self.ep_group, sent, self.output_splits, self.input_splits)
        numbers, *_ = self.dispatch_postprocess(received, received)
        return numbers


class _AllGather(MoEAllGatherTokenDispatcher):
    """Sends every token to every rank, which picks out those for its experts."""

    @staticmethod
    def arrival_order(tensor_size: int, expert_size: int) -> list[int]:
        return list(range(expert_size * tensor_size))

    def dispatched_numbers(self, first_number: int) -> torch.Tensor:
        return self.reversed_local_input_permutation_mapping


DISPATCHERS: dict[str, type[_AllToAll | _AllGather]] = {"alltoall": _AllToAll, "allgather": _AllGather}
"""By `moe_token_dispatcher_type`."""


class GroupTokens:
    """The tokens of one micro-batch of each rank in the tensor- and expert-parallel group. All layers share it."""

    def __init__(
        self, runs_by_rank: Sequence[Sequence[Run]], own_rank: int, config: TransformerConfig, device: torch.device
    ) -> None:
        """The runs are of the rows that each rank routes, and name this rank's own part of each adapter."""
        dispatcher = DISPATCHERS[config.moe_token_dispatcher_type]
        order = dispatcher.arrival_order(config.tensor_model_parallel_size, config.expert_model_parallel_size)
        counts = [sum(count for _, count in runs) for runs in runs_by_rank]
        self.rows_each = max(counts)
        """How many numbers each rank takes up. Those with fewer tokens leave some unused."""
        self.first_number = order.index(own_rank) * self.rows_each
        all_runs: list[Run] = []
        for rank in order:
            all_runs += [*runs_by_rank[rank], (None, self.rows_each - counts[rank])]
        self.routing = Routing(all_runs, device)
        """By the tokens' numbers."""


class Dispatch:
    """One layer's way to the experts and back. Use it once: its dispatcher keeps the micro-batch's tensors alive."""

    def __init__(self, tokens: GroupTokens, config: TransformerConfig, groups: ProcessGroupCollection) -> None:
        count = config.num_moe_experts // config.expert_model_parallel_size
        first = groups.ep.rank() * count
        dispatcher = DISPATCHERS[config.moe_token_dispatcher_type]
        self._dispatcher = dispatcher(count, list(range(first, first + count)), config, groups)
        self._tokens = tokens
        self._experts = config.num_moe_experts
        self._own_rows = 0

    def send(
        self,
        x: torch.Tensor,  # [tokens, hidden]
        chosen: torch.Tensor,  # [tokens, top_k]
        weights: torch.Tensor,  # [tokens, top_k], in float32
    ) -> tuple[torch.Tensor, torch.Tensor, SortedPairs]:
        """The inputs and weights of the pairs that this rank's experts get, and which pairs those are."""
        dispatcher = self._dispatcher
        self._own_rows = len(x)
        probs = weights.new_zeros(len(x), self._experts).scatter(1, chosen, weights)
        routing_map = torch.zeros_like(probs, dtype=torch.bool).scatter_(1, chosen, True)
        if isinstance(dispatcher, _AllGather):  # It needs equally many rows from all. The added ones choose no expert.
            padding = (0, 0, 0, self._tokens.rows_each - len(x))
            x, routing_map, probs = (F.pad(each, padding) for each in (x, routing_map, probs))

        x, probs = dispatcher.dispatch_preprocess(x, routing_map, probs)
        x, probs = dispatcher.token_dispatch(x, probs)
        inputs, counts, probs = dispatcher.dispatch_postprocess(x, probs)
        numbers = dispatcher.dispatched_numbers(self._tokens.first_number)
        experts = np.arange(len(counts)).repeat(counts.numpy())
        ends = counts.numpy().cumsum(dtype=np.int32)
        return inputs, probs, SortedPairs(numbers, upload(experts, x.device), upload(ends, x.device))

    def receive(self, outputs: torch.Tensor) -> torch.Tensor:
        """From the `outputs` of this rank's pairs, the sum for each of its own tokens.

        The dispatcher adds a token's terms with atomics, so it is given float32, in which their order hardly matters.
        """
        dispatcher = self._dispatcher
        if isinstance(dispatcher, _AllGather):
            returned = dispatcher.token_combine(dispatcher.combine_preprocess(outputs.float()))
        else:
            returned = dispatcher.token_combine(dispatcher.combine_preprocess(outputs)).float()
        return dispatcher.combine_postprocess(returned)[: self._own_rows].to(outputs.dtype)
