"""The torch arithmetic of a mixture of experts."""

from typing import cast

import torch
import torch.nn.functional as F

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.families.experts import ExpertsConfig
from tinsmith.kernels.expert_routing import route_pairs
from tinsmith.kernels.experts import (
    ROW_ALIGNMENT,
    SortedPairs,
    copy_to_pairs,
    sort_pairs,
    sum_over_pairs,
    top_experts,
    weighted_activation,
)
from tinsmith.kernels.pointwise import sigmoid_gate, swiglu
from tinsmith.kernels.products import float32_linear
from tinsmith.kernels.routing import Routing
from tinsmith.models.adapter import sites_of
from tinsmith.models.blocks import Block, ExpertContext, ForwardContext, Projection


class Experts(Block):
    """The mixture of experts of layer `index`, or one rank's part of it.

    Under tensor parallelism a rank has a slice of each expert's width, and returns one term of the output.
    Under expert parallelism it has only some experts, and runs them on the tokens of all the ranks in its group.
    """

    router: Projection
    expert_gate: Projection
    expert_up: Projection
    expert_down: Projection
    gate_up: Projection
    down: Projection
    shared_gate: Projection

    def __init__(self, arch: ModelDescription, index: int) -> None:
        self.config = cast(ExpertsConfig, arch.layers[index].mlp)
        super().__init__(self.config, sites_of(arch).layers[index])
        self.index = arch.mixture_index(index)
        self.terms = 1
        """How many ranks' outputs are added up. Each adds its share of the experts' last bias."""

    def forward(self, x: torch.Tensor, batch: ForwardContext) -> torch.Tensor:
        chosen, weights = self._choose(x, batch.experts)
        exchange = batch.experts.exchange
        if exchange is None:
            output = self.run_experts(x, chosen, weights, batch.routing)
        else:
            first_expert = exchange.group.rank() * self.config.local_experts
            term = self.run_experts(*exchange.gather(x, chosen, weights), exchange.routing, first_expert)
            output = exchange.sum_own_rows(term)
        if self.config.shared_size:
            output = output + self.run_shared_expert(x, batch.routing)
        return output

    def _choose(self, x: torch.Tensor, context: ExpertContext) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's experts, and their weights. Scores in bfloat16 would often tie, so they are float32."""
        scores = self.router.add_bias(float32_linear(x, self.router.weight))
        chosen = top_experts(scores, self.config.top_k)
        if context.review is not None:
            chosen = context.review(self.index, chosen)
        if self.config.normalized:
            return chosen, scores.gather(1, chosen).softmax(dim=1)
        return chosen, scores.softmax(dim=1).gather(1, chosen)

    def run_experts(
        self,
        x: torch.Tensor,  # [tokens, hidden]
        chosen: torch.Tensor,  # [tokens, top_k], among all the model's experts
        weights: torch.Tensor,  # [tokens, top_k]
        routing: Routing,
        first_expert: int | None = None,
    ) -> torch.Tensor:
        """The weighted sum of the chosen experts. With a `first_expert`, of only those that this rank holds."""
        config = self.config
        held_here = None
        if first_expert is not None:
            chosen = chosen - first_expert
            held_here = (chosen >= 0) & (chosen < config.local_experts)
        pairs = sort_pairs(chosen, config.local_experts, held_here)
        pair_weights = weights.flatten().index_select(0, pairs.choices)
        return sum_over_pairs(self.run_pairs(copy_to_pairs(x, pairs), pair_weights, pairs, routing), pairs)

    def run_pairs(
        self,
        inputs: torch.Tensor,  # [pairs, hidden]
        weights: torch.Tensor,  # [pairs]
        pairs: SortedPairs,
        routing: Routing,  # of the tokens
    ) -> torch.Tensor:
        """Each pair's input through its expert, times its weight."""
        config = self.config
        shared, own = route_pairs(routing, pairs, config.intermediate_size, inputs.dtype)

        def bias(module: Projection) -> torch.Tensor:
            assert module.bias is not None
            return F.embedding(pairs.experts, module.bias)

        gate = self.expert_gate.expert_product(inputs, pairs.ends, shared, own)
        up = self.expert_up.expert_product(inputs, pairs.ends, shared, own)
        if config.bias:
            gate = gate + bias(self.expert_gate)
            up = up + bias(self.expert_up)
        # The last product is linear, so the weights go before it, where rows are narrower.
        inner = weighted_activation(gate, up, weights, config.clamped)
        outputs = self.expert_down.expert_product(inner, pairs.ends, own, shared)
        if config.bias:
            outputs = outputs + bias(self.expert_down) * (weights / self.terms).to(inputs.dtype)[:, None]
        return outputs

    def run_shared_expert(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        output = self.down(swiglu(self.gate_up(x, routing)), routing)
        return sigmoid_gate(output, self.shared_gate(x, routing))


def require_aligned_experts(arch: ModelDescription, dtype: torch.dtype) -> None:
    """Refuse widths that the grouped product cannot take. `arch` is one rank's part."""
    multiple = ROW_ALIGNMENT // dtype.itemsize
    for mixture in arch.mixtures:
        if mixture.hidden_size % multiple or mixture.intermediate_size % multiple:
            raise UserError(
                f"On each rank an expert would be {mixture.hidden_size} by {mixture.intermediate_size} numbers, but "
                f"both must be multiples of {multiple}; use less tensor parallelism, or expert_parallel_size."
            )
