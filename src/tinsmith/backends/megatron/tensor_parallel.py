"""The way into and out of a module that tensor parallelism splits, with or without sequence parallelism."""

import torch
from megatron.core import tensor_parallel as tp
from megatron.core.transformer import TransformerConfig


def gather_tokens(x: torch.Tensor, config: TransformerConfig) -> torch.Tensor:
    """The input of a column-parallel module. The backward pass sums the ranks' gradients."""
    if config.sequence_parallel:
        return tp.gather_from_sequence_parallel_region(x)
    return tp.copy_to_tensor_model_parallel_region(x)


def sum_terms(term: torch.Tensor, config: TransformerConfig) -> torch.Tensor:
    """The output of a row-parallel module, from each rank's term of it."""
    if config.sequence_parallel:
        return tp.reduce_scatter_to_sequence_parallel_region(term)
    return tp.reduce_from_tensor_model_parallel_region(term)
