"""Which tensors a model has and a tenant trains, and their first values. Every backend starts from these."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import UNEMBEDDING, VALUE_HEAD, LoraGroup, Shape, TensorSpec, lora_names, lora_tensors

Part = Literal["weights", "first_moments", "second_moments", "gradients"]
"""The four float32 values that training keeps for each trainable number."""


class AdaptedModule(NamedTuple):
    """The LoRA settings of one module, such as `model.layers.0.mlp.up_proj`."""

    name: str
    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class ModelSpec:
    """What a tenant trains: a LoRA adapter, or with `rank` 0 all the weights."""

    rank: int
    seed: int = 0
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True
    head: Literal["logits", "value"] = "logits"
    alpha: float = 32.0
    modules: tuple[AdaptedModule, ...] = ()
    """All the adapted modules, for an uploaded adapter that leaves some out or gives them ranks or alphas of their own.

    `rank` and `alpha` are then those of the widest, and each `train_` flag says whether any is in its group.
    """

    def __post_init__(self) -> None:
        """Stored formats give the modules back as lists."""
        object.__setattr__(self, "modules", tuple(AdaptedModule(*module) for module in self.modules))

    @property
    def is_lora(self) -> bool:
        return self.rank > 0

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def relative_scales(self) -> dict[str, float]:
        """For each module whose scale is not `scale`: the name of its B, and the ratio of the two.

        Kernels know one scale for an adapter, so they are given that B times the ratio.
        """
        ratios = {lora_names(module.name)[1]: module.scale / self.scale for module in self.modules}
        return {name: ratio for name, ratio in ratios.items() if not math.isclose(ratio, 1)}

    @property
    def lora_groups(self) -> set[LoraGroup]:
        """The weights that carry an adapter. A value model has no output layer to adapt."""
        chosen: dict[LoraGroup, bool] = {
            "attn": self.train_attn,
            "mlp": self.train_mlp,
            "unembed": self.train_unembed and self.head == "logits",
        }
        return {group for group, is_trained in chosen.items() if is_trained}


def base_tensors(arch: ModelDescription, head: str = "logits") -> dict[str, TensorSpec]:
    """Every tensor of the whole model with this head, under its Hugging Face name. A tied `lm_head` is left out."""
    tensors = dict(arch.tensors)
    if head != "value":
        del tensors[VALUE_HEAD]
    if head == "value" or arch.tied_embeddings:
        del tensors[UNEMBEDDING]
    return tensors


def adapted_weights(arch: ModelDescription, spec: ModelSpec) -> list[TensorSpec]:
    """The base weights that carry this tenant's adapter."""
    if spec.modules:
        return [arch.tensors[f"{module.name}.weight"] for module in spec.modules]
    groups = spec.lora_groups
    return [tensor for tensor in arch.tensors.values() if tensor.lora_group in groups]


def lora_matrices(arch: ModelDescription, spec: ModelSpec) -> list[tuple[TensorSpec, TensorSpec]]:
    """The A and B on each of those weights."""
    ranks = {module.name: module.rank for module in spec.modules}
    return [lora_tensors(weight, ranks.get(weight.module, spec.rank)) for weight in adapted_weights(arch, spec)]


def at_one_scale(spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The weights, as arrays of any library, that give the adapter's function if every module has `spec.scale`."""
    ratios = spec.relative_scales
    for name, tensor in tensors:
        if name in ratios:
            yield name, tensor * ratios[name]
        else:
            yield name, tensor


def with_rank(name: str, matrix: np.ndarray, rank: int) -> np.ndarray:
    """An A or a B, padded with zeros up to a rank."""
    axis = -2 if name.endswith(".lora_A.weight") else -1
    margins = [(0, 0)] * matrix.ndim
    margins[axis] = (0, rank - matrix.shape[axis])
    return np.pad(matrix, margins)


def trainable_tensors(arch: ModelDescription, spec: ModelSpec) -> dict[str, TensorSpec]:
    """Exactly the tensors that a tenant trains, saves and publishes."""
    if not spec.is_lora:
        return base_tensors(arch, spec.head)
    tensors = [matrix for pair in lora_matrices(arch, spec) for matrix in pair]
    if spec.head == "value":
        tensors.append(arch.tensors[VALUE_HEAD])
    return {tensor.name: tensor for tensor in tensors}


def base_shapes(arch: ModelDescription, head: str = "logits") -> dict[str, Shape]:
    return {name: tensor.shape for name, tensor in base_tensors(arch, head).items()}


def stored_shapes(arch: ModelDescription) -> dict[str, Shape]:
    """The tensors in the base model's own folder."""
    return base_shapes(arch, "value" if arch.classifier else "logits")


def trainable_shapes(arch: ModelDescription, spec: ModelSpec) -> dict[str, Shape]:
    return {name: tensor.shape for name, tensor in trainable_tensors(arch, spec).items()}


def count_weights(arch: ModelDescription) -> int:
    """How many numbers the base model has."""
    return sum(math.prod(shape) for shape in stored_shapes(arch).values())


def count_adapter_weights(arch: ModelDescription, rank: int) -> int:
    """How many numbers an adapter on every module has."""
    return sum(math.prod(shape) for shape in trainable_shapes(arch, ModelSpec(rank)).values())


def adapted_modules(arch: ModelDescription, spec: ModelSpec) -> dict[str, Shape]:
    """The (outputs, inputs) of each module that carries an adapter, such as `model.layers.0.mlp.up_proj`."""
    return {weight.module: weight.shape for weight in adapted_weights(arch, spec)}


def layer_linears(arch: ModelDescription) -> dict[str, tuple[int, int]]:
    """The (outputs, inputs) of each linear module in the first layer."""
    projections = [projection for block in arch.layers[0].blocks for projection in block.projections]
    return {linear.module: (linear.outputs, linear.inputs) for each in projections for linear in each.linears}


def random_weights(arch: ModelDescription, spec: ModelSpec) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors that start at random, which are the LoRA A matrices. A new value head starts at zero.

    They are uniform within 1/sqrt(inputs), as in PEFT, and depend only on the seed, the name and the shape.
    """
    if not spec.is_lora:
        return
    for a, _ in lora_matrices(arch, spec):
        generator = np.random.default_rng([spec.seed % 2**64, zlib.crc32(a.name.encode())])
        bound = np.float32(a.shape[-1] ** -0.5)
        values = generator.random(a.shape, np.float32)
        values *= 2
        values -= 1
        values *= bound
        yield a.name, values
