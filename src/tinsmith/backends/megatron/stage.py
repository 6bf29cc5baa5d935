"""One rank's part of megatron-core's model. Its parameters are views of one buffer, which can be swapped."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import nn

from tinsmith.backends.megatron.checkpoint import load_pieces
from tinsmith.backends.megatron.modules import Layer, block_spec
from tinsmith.backends.megatron.names import OUTER_KEYS, fused_tensors, module_parameter
from tinsmith.batching.packed import round_up
from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import EMBEDDING, FINAL_NORM, UNEMBEDDING, VALUE_HEAD, Shape
from tinsmith.models.adapter import sites_of
from tinsmith.models.rotary import Rotary
from tinsmith.models.sharding import TensorShard

ALIGNMENT = 64
"""In numbers. Fast kernels need aligned weights."""


@dataclass(frozen=True)
class BufferRange:
    """Where a tensor lies in a flat buffer."""

    start: int
    shape: Shape

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.start : self.start + math.prod(self.shape)].view(self.shape)


class Stage:
    """The model chunks of a pipeline rank, as narrow as tensor and expert parallelism make them.

    It has no weights of its own. They lie in a flat buffer of `size` numbers, the base model's or a full model's, to
    which it is `bound` for a pass. So all tenants share one set of megatron-core's modules.
    """

    def __init__(self, arch: ModelDescription, config: TransformerConfig, device: torch.device) -> None:
        self.arch = arch
        self.config = config
        self.device = device
        self.shard = TensorShard(
            arch,
            rank=parallel_state.get_tensor_model_parallel_rank(),
            size=config.tensor_model_parallel_size,
            expert_rank=parallel_state.get_expert_model_parallel_rank(),
            expert_size=config.expert_model_parallel_size,
        )
        self.rotary = Rotary(arch, device)

        self.chunks = self._build_chunks()
        self.is_first: bool = self.chunks[0].pre_process
        self.is_last: bool = self.chunks[-1].post_process
        self.layers: list[Layer] = [layer for chunk in self.chunks for layer in chunk.decoder.layers]
        self.layer_indices = tuple(layer.layer_number - 1 for layer in self.layers)
        """Those of its layers in the whole model."""
        self.sites = sites_of(self.shard.local, self.layer_indices)
        for layer, sites in zip(self.layers, self.sites.layers, strict=True):
            for name, projection in layer.projections.items():
                projection.site = sites[name]

        self.size = 0
        self.ranges: dict[str, BufferRange] = {}
        """Of this rank's shard of each Hugging Face tensor."""
        self._parameters: dict[nn.Parameter, BufferRange] = {}
        self._gradients = torch.empty(0)
        self._lay_out()

    @property
    def unembedding_name(self) -> str:
        return EMBEDDING if self.arch.tied_embeddings else UNEMBEDDING

    def view(self, buffer: torch.Tensor, name: str) -> torch.Tensor:
        """This rank's shard of a tensor within a buffer, without padding."""
        return self.shard.unpad(name, self.ranges[name].view(buffer))

    def load(self, folder: Path) -> torch.Tensor:
        """A new buffer with the base model's weights."""
        weights = torch.zeros(self.size, device=self.device, dtype=self.config.params_dtype)
        load_pieces(folder, self.shard, {name: self.view(weights, name) for name in self.ranges})
        return weights

    @contextlib.contextmanager
    def bound(self, weights: torch.Tensor, gradients: torch.Tensor | None) -> Iterator[None]:
        """Compute with these `weights`, and train them if there is a float32 buffer for their `gradients`."""
        for parameter, buffer_range in self._parameters.items():
            parameter.data = buffer_range.view(weights)
            parameter.requires_grad_(gradients is not None)
        if gradients is not None:
            self._gradients = gradients
        try:
            yield
        finally:
            nothing = weights.new_empty(0)
            self._gradients = nothing
            for parameter in self._parameters:
                parameter.data = nothing
                parameter.grad = None
            for layer in self.layers:
                layer.forget_batch()

    def _build_chunks(self) -> list[GPTModel]:
        count = self.config.virtual_pipeline_model_parallel_size
        if count is None:
            return [self._build_chunk(None)]
        return [self._build_chunk(index) for index in range(count)]

    def _build_chunk(self, index: int | None) -> GPTModel:
        layers = get_num_layers_to_build(self.config, index)
        first_layer = get_transformer_layer_offset(self.config, index)
        return GPTModel(
            self.config,
            block_spec(self.arch, layers, first_layer),
            vocab_size=self.shard.local.vocab_size * self.shard.size,
            max_sequence_length=self.arch.context_length,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=index),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=index),
            share_embeddings_and_output_weights=self.arch.tied_embeddings,
            position_embedding_type="none",  # The attention rotates by each token's position in its own sequence.
            vp_stage=index,
        )

    def _lay_out(self) -> None:
        """Give every parameter, and each tensor in it, a place in the buffer."""
        for parameter, names in self._parameters_with_tensors():
            self._parameters[parameter] = BufferRange(self.size, tuple(parameter.shape))
            for name in names:
                self._reserve(name)
            self.size = round_up(self.size, ALIGNMENT)
            parameter.register_post_accumulate_grad_hook(partial(self._collect, self._adds_gradient(names[0])))
            parameter.data = parameter.new_empty(0)
        if self.is_last:
            self._reserve(VALUE_HEAD)
        self.size = round_up(max(self.size, 1), ALIGNMENT)

    def _reserve(self, name: str) -> None:
        shape = self.shard.local.tensors[name].shape
        self.ranges[name] = BufferRange(self.size, shape)
        self.size += math.prod(shape)

    def _parameters_with_tensors(self) -> Iterator[tuple[nn.Parameter, list[str]]]:
        """Each parameter, and the Hugging Face tensors that it stacks."""
        if self.is_first:
            yield self.chunks[0].get_parameter(OUTER_KEYS[EMBEDDING]), [EMBEDDING]
        layers = dict(zip(self.layer_indices, self.layers, strict=True))
        for tensors in fused_tensors(self.arch).values():
            first = tensors[0]
            if first.layer is not None and first.layer in layers:
                parameter = layers[first.layer].get_parameter(module_parameter(self.arch, first))
                yield parameter, [tensor.name for tensor in tensors]
        if self.is_last:
            last = self.chunks[-1]
            yield last.get_parameter(OUTER_KEYS[FINAL_NORM]), [FINAL_NORM]
            # A tied output layer has a weight of its own only where the embedding lies on another rank.
            if last.output_layer.weight is not None and not self.arch.classifier:
                yield last.output_layer.weight, [self.unembedding_name]

    def _adds_gradient(self, name: str) -> bool:
        """Whether this rank's gradient of a tensor counts. A step sums those of all its copies.

        Without sequence parallelism, each copy of a norm or a bias gets the whole gradient, so only one may count.
        """
        is_first_copy = self.shard.rank % self.shard.copies(name) == 0
        return self.config.sequence_parallel or self.shard.is_partial(name) or is_first_copy

    def _collect(self, adds_gradient: bool, parameter: nn.Parameter) -> None:
        if adds_gradient and parameter.grad is not None:
            self._parameters[parameter].view(self._gradients).add_(parameter.grad)
        parameter.grad = None
