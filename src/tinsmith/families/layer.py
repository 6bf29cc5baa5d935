"""A decoder layer, and its entries in the tensor table."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tinsmith.families.blocks import AttentionConfig, BlockConfig, MlpConfig
from tinsmith.families.delta_net import DeltaNetConfig
from tinsmith.families.experts import ExpertsConfig
from tinsmith.families.tensors import INPUTS, OUTPUTS, FusedLinear, Norm, Shape, Split, TensorSpec, for_each_expert

MixerConfig = AttentionConfig | DeltaNetConfig


@dataclass(frozen=True)
class LayerConfig:
    """A pre-norm decoder layer: a mixer, which carries information between tokens, and then an MLP."""

    mixer: MixerConfig
    mlp: MlpConfig | ExpertsConfig

    @property
    def blocks(self) -> tuple[BlockConfig, ...]:
        return self.mixer, self.mlp

    @property
    def norms(self) -> tuple[Norm, ...]:
        """The one before each block."""
        return (
            Norm(f"{self.mixer.name}_norm", "input_layernorm", self.mixer.hidden_size),
            Norm(f"{self.mlp.name}_norm", "post_attention_layernorm", self.mlp.hidden_size),
        )

    def narrowed(self, size: int, expert_parallel_size: int = 1) -> "LayerConfig":
        mlp = self.mlp.narrowed(size)
        if isinstance(mlp, ExpertsConfig):
            mlp = replace(mlp, expert_parallel_size=mlp.expert_parallel_size * expert_parallel_size)
        return LayerConfig(self.mixer.narrowed(size), mlp)

    def tensors(self, index: int) -> Iterator[TensorSpec]:
        """The table entries of this layer, if it is the model's layer number `index`."""

        prefix = f"model.layers.{index}."

        def entry(
            local_name: str, shape: Shape, parameter: str, section_of: str | None = None, **role: Any
        ) -> TensorSpec:
            if section_of is not None:
                role["section_of"] = prefix + section_of
            return TensorSpec(prefix + local_name, shape, index, local_name, f"layers.{index}.{parameter}", **role)

        def entries_of(block: BlockConfig, projection: FusedLinear) -> Iterator[TensorSpec]:
            path = f"{block.name}.{projection.name}"
            for linear in projection.linears:
                yield entry(
                    f"{linear.module}.weight",
                    (linear.outputs, linear.inputs),
                    f"{path}.weight",
                    linear.section_of,
                    split=linear.split,
                    partial_gradient=True,
                    lora_group=block.lora_group if projection.adapted else None,
                )
                if projection.bias:
                    # A row-parallel product's bias is added after the ranks' outputs have been summed.
                    is_added_last = projection.split_axis == INPUTS
                    yield entry(
                        f"{linear.module}.bias",
                        (linear.outputs,),
                        f"{path}.bias",
                        split=None if is_added_last else linear.split,
                        partial_gradient=not is_added_last,
                    )

        for block in self.blocks:
            for projection in block.projections:
                for tensor in entries_of(block, projection):
                    yield for_each_expert(tensor, projection.experts) if projection.experts else tensor
        for norm in self.norms:
            yield entry(f"{norm.module}.weight", (norm.size,), norm.name)
        for block in self.blocks:
            for norm in block.norms:
                yield entry(f"{norm.module}.weight", (norm.size,), f"{block.name}.{norm.name}", partial_gradient=True)
            for weight in block.head_weights:
                yield entry(
                    weight.name,
                    weight.shape,
                    f"{block.name}.{weight.parameter}",
                    weight.section_of,
                    split=Split(OUTPUTS, weight.heads),
                    partial_gradient=True,
                )
