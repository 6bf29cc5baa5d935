"""One rank's part of megatron-core's model. Its parameters are views of one buffer, which can be swapped."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from torch import nn

from tinsmith.backends.megatron.checkpoint import load_pieces
from tinsmith.backends.megatron.modules import Layer, block_spec
from tinsmith.families.tensors import EMBEDDING, UNEMBEDDING, VALUE_HEAD, Shape
from tinsmith.models.adapter import FUSED, sites_of
from tinsmith.models.loading import NORMS
from tinsmith.models.sharding import TensorShard
from tinsmith.weights.architecture import Architecture
from tinsmith.weights.parameters import base_shapes

ALIGNMENT = 64
"""In numbers. Fast kernels need aligned weights."""


@dataclass(frozen=True)
class Slot:
    start: int
    shape: Shape

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.start : self.start + math.prod(self.shape)].view(self.shape)


class Stage:
    """The model chunks of a pipeline rank, as narrow as tensor parallelism makes them.

    A gradient is the sum of what all holders of a tensor have added up, in whatever way they came to share it.
    """

    def __init__(self, arch: Architecture, config: TransformerConfig, device: torch.device) -> None:
        self.arch, self.config, self.device = arch, config, device
        rank = parallel_state.get_tensor_model_parallel_rank()
        self.shard = TensorShard(arch, rank, config.tensor_model_parallel_size)
        virtual = config.virtual_pipeline_model_parallel_size
        self.chunks = [self._build_chunk(index) for index in (range(virtual) if virtual else [None])]
        self.is_first, self.is_last = self.chunks[0].pre_process, self.chunks[-1].post_process
        self.layers: list[Layer] = [layer for chunk in self.chunks for layer in chunk.decoder.layers]
        self.local = replace(self.shard.local, num_layers=len(self.layers))
        """The shape of this rank's part of an adapter."""
        if not self.is_last:
            self.local = replace(self.local, vocab_size=0)
        for layer, sites in zip(self.layers, sites_of(self.local).layers, strict=True):
            for name, projection in layer.projections.items():
                projection.site = sites[name]
        self.size = 0
        self.slots: dict[str, Slot] = {}
        """Where this rank's piece of each Hugging Face tensor lies in a buffer of `size` numbers."""
        self._parameters: dict[nn.Parameter, Slot] = {}
        self._gradients = torch.empty(0)
        self._lay_out()

    def owns(self, name: str) -> bool:
        """Whether this rank's copy of a piece that it holds is the one that counts."""
        replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
        return replica == 0 and self.shard.owns(name) and (self.is_first or name != EMBEDDING)

    def piece(self, buffer: torch.Tensor, name: str) -> torch.Tensor:
        return self.shard.unpad(name, self.slots[name].view(buffer))

    def load(self, folder: Path) -> torch.Tensor:
        """A new buffer with the base model's weights."""
        weights = torch.zeros(self.size, device=self.device, dtype=self.config.params_dtype)
        load_pieces(folder, self.shard, {name: self.piece(weights, name) for name in self.slots})
        return weights

    @contextlib.contextmanager
    def bound(self, weights: torch.Tensor, gradients: torch.Tensor | None) -> Iterator[None]:
        """Compute with these `weights`, and train them if there is a float32 buffer for their `gradients`."""
        for parameter, slot in self._parameters.items():
            parameter.data = slot.view(weights)
            parameter.requires_grad_(gradients is not None)
        if gradients is not None:
            self._gradients = gradients
        try:
            yield
        finally:
            self._gradients = nothing = weights.new_empty(0)
            for parameter in self._parameters:
                parameter.data, parameter.grad = nothing, None
            for projection in (projection for layer in self.layers for projection in layer.projections.values()):
                projection.__dict__.pop("batch", None)  # It would keep deleted adapters alive.

    def _build_chunk(self, index: int | None) -> GPTModel:
        arch, ends = self.arch, {"ignore_virtual": False, "vp_stage": index}
        return GPTModel(
            self.config,
            block_spec(arch, get_num_layers_to_build(self.config, index)),
            vocab_size=self.shard.local.vocab_size * self.shard.size,
            max_sequence_length=arch.context_length,
            pre_process=parallel_state.is_pipeline_first_stage(**ends),
            post_process=parallel_state.is_pipeline_last_stage(**ends),
            share_embeddings_and_output_weights=arch.tied_embeddings,
            position_embedding_type="none",  # The attention rotates by each token's position in its own sequence.
            vp_stage=index,
        )

    def _lay_out(self) -> None:
        shapes = base_shapes(replace(self.shard.local, tied_embeddings=False))
        for parameter, names in self._sources():
            self._parameters[parameter] = Slot(self.size, tuple(parameter.shape))
            for name in names:
                self._reserve(name, shapes[name])
            self.size += -self.size % ALIGNMENT
            # Without sequence parallelism, each copy of a norm or a bias gets the whole gradient.
            counts = self.config.sequence_parallel or self.shard.is_partial(names[0]) or self.shard.owns(names[0])
            parameter.register_post_accumulate_grad_hook(partial(self._collect, counts))
            parameter.data = parameter.new_empty(0)
        if self.is_last:
            self._reserve(VALUE_HEAD, (1, self.arch.hidden_size))
        self.size += -self.size % ALIGNMENT or ALIGNMENT

    def _reserve(self, name: str, shape: Shape) -> None:
        self.slots[name] = Slot(self.size, shape)
        self.size += math.prod(shape)

    def _sources(self) -> Iterator[tuple[nn.Parameter, list[str]]]:
        """Each parameter, and the Hugging Face tensors that it stacks."""
        first, last = self.chunks[0], self.chunks[-1]
        if self.is_first:
            yield first.embedding.word_embeddings.weight, [EMBEDDING]
        for layer in self.layers:
            prefix, attention = f"model.layers.{layer.layer_number - 1}", layer.self_attention
            norms = layer.input_layernorm, layer.pre_mlp_layernorm, attention.q_layernorm, attention.k_layernorm
            for norm, module in zip(norms, NORMS.values(), strict=True):
                if norm is not None:
                    yield norm.weight, [f"{prefix}.{module}.weight"]
            for name, projection in layer.projections.items():
                for kind, parameter in projection.named_parameters():
                    yield parameter, [f"{prefix}.{module}.{kind}" for module in FUSED[name]]
        if self.is_last:
            yield last.decoder.final_layernorm.weight, ["model.norm.weight"]
            if last.output_layer.weight is not None and not self.arch.classifier:
                yield last.output_layer.weight, [EMBEDDING if self.arch.tied_embeddings else UNEMBEDDING]

    def _collect(self, counts: bool, parameter: nn.Parameter) -> None:
        if counts and parameter.grad is not None:
            self._parameters[parameter].view(self._gradients).add_(parameter.grad)
        parameter.grad = None
