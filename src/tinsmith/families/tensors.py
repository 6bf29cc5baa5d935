"""The terms in which a block lists its tensors, and the table entry that each tensor gets."""

from dataclasses import dataclass, replace
from typing import Literal

Shape = tuple[int, ...]
LoraGroup = Literal["attn", "mlp", "unembed"]
"""Which of the SDK's `train_attn`, `train_mlp` and `train_unembed` puts an adapter on a weight."""

OUTPUTS, INPUTS = 0, 1
"""The axes of a linear module's weight."""

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
UNEMBEDDING = "lm_head.weight"
VALUE_HEAD = "score.weight"


@dataclass(frozen=True)
class Split:
    """How tensor parallelism divides a tensor among ranks."""

    axis: int
    units: int
    """The indivisible pieces along that axis, such as heads. With more ranks than units, ranks hold copies."""
    padded: bool = False
    """Whether the units need not divide evenly, because the last rank fills its share up with zeros."""


@dataclass(frozen=True)
class Linear:
    """A linear module of the Hugging Face model, or a section of one."""

    module: str
    """Its name within a layer, such as "self_attn.q_proj"."""
    outputs: int
    inputs: int
    split: Split | None
    """`None` if every tensor-parallel rank holds all of it, as for a router."""
    section_of: str | None = None
    """As in `TensorSpec`, but within the layer."""


@dataclass(frozen=True)
class FusedLinear:
    """Linear modules that read the same input. The torch backends stack their weights into one product."""

    name: str
    linears: tuple[Linear, ...]
    bias: bool
    adapted: bool = True
    """Whether its modules can carry adapters."""
    experts: int = 0
    """If not 0, its one module has this many weights and biases, which are stacked along a new first axis."""

    @property
    def split_axis(self) -> int | None:
        """`OUTPUTS` for a column-parallel product, `INPUTS` for a row-parallel one, and `None` for a whole one."""
        split = self.linears[0].split
        return None if split is None else split.axis


@dataclass(frozen=True)
class Norm:
    """An RMS norm of the Hugging Face model."""

    name: str
    """Its parameter in the torch block."""
    module: str
    """Its name within a layer, such as "self_attn.q_norm"."""
    size: int


@dataclass(frozen=True)
class HeadWeight:
    """A tensor with some rows for each head that is no linear module's, such as a depthwise convolution's filters."""

    parameter: str
    """Its parameter in the torch block. Tensors with the same one are stacked."""
    name: str
    """Its name within a layer, such as "linear_attn.A_log"."""
    shape: Shape
    heads: int
    section_of: str | None = None
    """As in `TensorSpec`, but within the layer."""


@dataclass(frozen=True)
class TensorSpec:
    """One named tensor of a model or of an adapter, with all that code may want to know of its role."""

    name: str
    """As Hugging Face or PEFT has it."""
    shape: Shape
    layer: int | None
    local_name: str
    """The name without PEFT's prefix and the layer's, such as "mlp.up_proj.lora_A.weight"."""
    parameter: str
    """The torch decoder's parameter. Tensors with the same one are fused: they are stacked in the table's order."""
    split: Split | None = None
    """`None` if every tensor-parallel rank holds all of it."""
    partial_gradient: bool = False
    """Whether each rank that holds a copy computes only its own term of the gradient."""
    lora_group: LoraGroup | None = None
    """Set for a weight that can carry an adapter, and for that adapter's two matrices."""
    section_of: str | None = None
    """The larger Hugging Face tensor that this is some rows of, such as `in_proj_qkv` for `in_proj_q`.

    Sections are stacked in the table's order. Each is split by its own heads, and carries its own adapter.
    """
    by_expert: bool = False
    """Whether its first axis counts experts, which expert parallelism divides. `split` counts that axis too."""

    @property
    def module(self) -> str:
        """The Hugging Face module that a base tensor belongs to, such as "model.layers.0.mlp.up_proj"."""
        return self.name.rpartition(".")[0]


def lora_names(module: str) -> tuple[str, str]:
    """PEFT's names for a module's two matrices: A is [rank, inputs] and B is [outputs, rank]."""
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


def for_each_expert(tensor: TensorSpec, experts: int) -> TensorSpec:
    """A stack of such tensors."""
    split = tensor.split and replace(tensor.split, axis=tensor.split.axis + 1)
    return replace(tensor, shape=(experts, *tensor.shape), split=split, partial_gradient=True, by_expert=True)


def lora_tensors(weight: TensorSpec, rank: int) -> tuple[TensorSpec, TensorSpec]:
    """The A and B of an adapter on a weight.

    The matrix that shares the weight's split side is split with it, and the other is copied to every rank.
    On experts, each expert has its own of the first, and all share the second, which touches the model's width.
    """
    outputs, inputs = weight.shape[-2:]
    split = weight.split
    if split is not None and weight.by_expert:
        split = replace(split, axis=split.axis - 1)

    def matrix(name: str, kind: str, shape: Shape, shared_axis: int) -> TensorSpec:
        is_split = split is not None and split.axis == shared_axis
        single = replace(
            weight,
            name=name,
            shape=shape,
            local_name=f"{weight.local_name.removesuffix('.weight')}.{kind}.weight",
            split=split if is_split else None,
            partial_gradient=True,
            section_of=None,
            by_expert=False,
        )
        if weight.by_expert and is_split:
            return for_each_expert(single, weight.shape[0])
        return single

    a_name, b_name = lora_names(weight.module)
    return matrix(a_name, "lora_A", (rank, inputs), INPUTS), matrix(b_name, "lora_B", (outputs, rank), OUTPUTS)
