"""A mixture of experts in the place of megatron-core's MLP. Its arithmetic and parameters are the torch block's."""

from typing import Any, NamedTuple

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

from tinsmith.backends.megatron.dispatch import Dispatch, GroupTokens
from tinsmith.backends.megatron.tensor_parallel import gather_tokens, sum_terms
from tinsmith.families.description import ModelDescription
from tinsmith.kernels.routing import Routing
from tinsmith.models.blocks import ExpertContext
from tinsmith.models.experts import Experts


class MixtureBatch(NamedTuple):
    """What a mixture needs to know of a micro-batch."""

    routing: Routing
    """Of this context-parallel rank's rows."""
    context: ExpertContext
    """Its `review` sees the rows that this rank routes."""
    group_tokens: GroupTokens | None
    """Under expert parallelism."""


class Mixture(Experts):
    """One rank's part of the experts of layer `index`: some of the experts, and a slice of each one's width.

    Without expert parallelism, each tensor-parallel rank routes all the tokens, and no token needs dispatching.
    With it, a rank routes only those that sequence parallelism has given it.
    """

    batch: MixtureBatch

    def __init__(
        self,
        arch: ModelDescription,
        index: int,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        **_: Any,
    ) -> None:
        super().__init__(arch.narrowed(config.tensor_model_parallel_size, config.expert_model_parallel_size), index)
        self.transformer_config = config
        self.groups = pg_collection
        self.terms = config.tensor_model_parallel_size
        # As in megatron-core's own modules: host memory that is never touched, until the stage binds the weights.
        self.to(config.params_dtype).to_empty(device="cpu").requires_grad_()

    def forward(self, x: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        tokens = self.batch.group_tokens
        if tokens is None:
            return self._on_this_rank(x.squeeze(1)).unsqueeze(1), None
        return self._dispatched(x.squeeze(1), tokens).unsqueeze(1), None

    def _on_this_rank(self, x: torch.Tensor) -> torch.Tensor:
        routing = self.batch.routing
        x = gather_tokens(x, self.transformer_config)
        chosen, weights = self._choose(x, self.batch.context)
        term = self.run_experts(x, chosen, weights, routing)
        if self.config.shared_size:
            term = term + self.run_shared_expert(x, routing)
        return sum_terms(term, self.transformer_config)

    def _dispatched(self, x: torch.Tensor, tokens: GroupTokens) -> torch.Tensor:
        config = self.transformer_config
        chosen, weights = self._choose(x, self.batch.context)
        dispatch = Dispatch(tokens, config, self.groups)
        inputs, pair_weights, pairs = dispatch.send(x, chosen, weights)
        output = dispatch.receive(self.run_pairs(inputs, pair_weights, pairs, tokens.routing))
        if self.config.shared_size:
            term = self.run_shared_expert(gather_tokens(x, config), self.batch.routing)
            output = output + sum_terms(term, config)
        return output
