"""The one description of a base model, from which loading, sharding, adapters and memory plans are derived."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tinsmith.errors import UserError
from tinsmith.families.blocks import AttentionConfig
from tinsmith.families.delta_net import DeltaNetConfig
from tinsmith.families.experts import ExpertsConfig
from tinsmith.families.layer import LayerConfig
from tinsmith.families.quantization import BLOCKS, Quantization, QuantizeFlag
from tinsmith.families.tensors import EMBEDDING, FINAL_NORM, OUTPUTS, UNEMBEDDING, VALUE_HEAD, Split, TensorSpec
from tinsmith.families.vision import NoVision, VisionConfig

NO_TOWER = NoVision("this model has no vision tower")


@dataclass(frozen=True)
class ModelDescription:
    """The architecture of a decoder: an embedding, a list of layers, a final norm and an output layer.

    It holds sizes and options, and no weights. Variables of this type are named `arch`.
    """

    family: str
    """The `model_type` of its config."""
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    norm_eps: float
    context_length: int
    tied_embeddings: bool
    end_tokens: tuple[int, ...]
    classifier: bool
    """The folder holds a scalar `score` layer in place of `lm_head`, as a reward model does."""
    norm_offset: float = 0.0
    """Added to the weight of every RMS norm but a delta net's own. It is 1 where those weights are centred on zero."""
    vision: VisionConfig | NoVision = NO_TOWER
    """How it takes images, or why it takes none."""
    quantization: Quantization | None = None

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def attentions(self) -> tuple[AttentionConfig, ...]:
        """The mixers that keep keys and values, in order."""
        return tuple(layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionConfig))

    @cached_property
    def delta_nets(self) -> tuple[DeltaNetConfig, ...]:
        """The mixers that keep a recurrent state, in order."""
        return tuple(layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNetConfig))

    @cached_property
    def mixtures(self) -> tuple[ExpertsConfig, ...]:
        """The MLPs that are mixtures of experts, in order."""
        return tuple(layer.mlp for layer in self.layers if isinstance(layer.mlp, ExpertsConfig))

    def mixer_index(self, layer: int) -> int:
        """The place of a layer's mixer in `attentions` or in `delta_nets`, and so in its cache."""
        kind = type(self.layers[layer].mixer)
        return sum(type(earlier.mixer) is kind for earlier in self.layers[:layer])

    def mixture_index(self, layer: int) -> int:
        """The place of a layer's MLP in `mixtures`."""
        return sum(isinstance(earlier.mlp, ExpertsConfig) for earlier in self.layers[:layer])

    @cached_property
    def tensors(self) -> Mapping[str, TensorSpec]:
        """The tensor table: every base tensor by its Hugging Face name, with both kinds of output layer.

        `tinsmith.weights.parameters` picks out those that a folder holds, or that a tenant trains.
        """
        table = (self.vocab_size, self.hidden_size)
        by_vocabulary = Split(OUTPUTS, self.vocab_size, padded=True)
        specs = [TensorSpec(EMBEDDING, table, None, EMBEDDING, "embedding", by_vocabulary)]
        for index, layer in enumerate(self.layers):
            specs += layer.tensors(index)
        specs += [
            TensorSpec(FINAL_NORM, (self.hidden_size,), None, FINAL_NORM, "norm"),
            TensorSpec(UNEMBEDDING, table, None, UNEMBEDDING, "lm_head", by_vocabulary, lora_group="unembed"),
            TensorSpec(VALUE_HEAD, (1, self.hidden_size), None, VALUE_HEAD, "score"),
        ]
        return {spec.name: spec for spec in specs}

    @cached_property
    def sections(self) -> Mapping[str, list[TensorSpec]]:
        """The Hugging Face tensors that the table has only in sections, each with those."""
        sections: dict[str, list[TensorSpec]] = {}
        for tensor in self.tensors.values():
            if tensor.section_of is not None:
                sections.setdefault(tensor.section_of, []).append(tensor)
        return sections

    @cached_property
    def packed_tensors(self) -> frozenset[str]:
        """The names of the weights that the base model keeps packed. A copy that is trained has none."""
        if self.quantization is None:
            return frozenset()
        return self.quantization.select(self.tensors.values())

    @property
    def rounded_to(self) -> str | None:
        """The format that the weights are rounded to while they are loaded, if any."""
        if self.quantization is None or self.quantization.published:
            return None
        return self.quantization.format

    def quantized(self, quantize: QuantizeFlag | None) -> "ModelDescription":
        """The model under this value of `--quantize`. One that is published in that format stays as it is."""
        if quantize is None or (self.quantization and self.quantization.format == quantize):
            return self
        return replace(self, quantization=Quantization(quantize, BLOCKS[quantize]))

    def with_layers(self, layers: Collection[LayerConfig]) -> "ModelDescription":
        """The same model with other layers, such as those of one pipeline stage."""
        return replace(self, layers=tuple(layers))

    def narrowed(self, size: int, expert_parallel_size: int = 1) -> "ModelDescription":
        """What each of `size` tensor-parallel ranks computes, as a model of its own. The vocabulary is rounded up."""
        layers = tuple(layer.narrowed(size, expert_parallel_size) for layer in self.layers)
        return replace(self, vocab_size=-(-self.vocab_size // size), layers=layers)

    def require_expert_parallel(self, size: int) -> None:
        """Refuse an `expert_parallel_size` that does not divide the experts."""
        if size > 1 and not self.mixtures:
            raise UserError(f"expert_parallel_size is {size}, but a {self.family} model has no experts.")
        for mixture in self.mixtures:
            if mixture.num_experts % size:
                raise UserError(
                    f"expert_parallel_size is {size}, which must divide the model's {mixture.num_experts} experts."
                )

    def require_blocks(self, implemented: Collection[type], backend: str) -> None:
        """Refuse a model with a kind of block that a backend does not have."""
        for layer in self.layers:
            for block in layer.blocks:
                if type(block) not in implemented:
                    kind = type(block).__name__.removesuffix("Config")
                    raise UserError(f"The {backend} backend cannot run {self.family} models: it has no {kind} block.")

    def stored_settings(self) -> dict[str, Any]:
        """What a checkpoint records of its base model: all that changes what its tensors mean.

        The keys are a stored format, and never change. A block's setting is one value if all layers agree, and
        otherwise a list with an entry for each layer.
        """
        settings: dict[str, Any] = {
            "family": self.family,
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "num_layers": self.num_layers,
            "norm_eps": self.norm_eps,
            "tied_embeddings": self.tied_embeddings,
        }
        if self.norm_offset:
            settings["norm_offset"] = self.norm_offset
        by_layer = [layer.mixer.stored_settings() | layer.mlp.stored_settings() for layer in self.layers]
        for key in dict.fromkeys(key for layer in by_layer for key in layer):
            values = [layer.get(key) for layer in by_layer]
            all_agree = all(value == values[0] for value in values)
            settings[key] = values[0] if all_agree else values
        return settings
