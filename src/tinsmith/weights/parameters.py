"""Which tensors a model has and a tenant trains, and their first values. Every backend starts from these."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import UNEMBEDDING, VALUE_HEAD, LoraGroup, Shape, TensorSpec, lora_tensors

Part = Literal["weights", "first_moments", "second_moments", "gradients"]
"""The four float32 values that training keeps for each trainable number."""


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

    @property
    def is_lora(self) -> bool:
        return self.rank > 0

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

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
    groups = spec.lora_groups
    return [tensor for tensor in arch.tensors.values() if tensor.lora_group in groups]


def trainable_tensors(arch: ModelDescription, spec: ModelSpec) -> dict[str, TensorSpec]:
    """Exactly the tensors that a tenant trains, saves and publishes."""
    if not spec.is_lora:
        return base_tensors(arch, spec.head)
    tensors = [matrix for weight in adapted_weights(arch, spec) for matrix in lora_tensors(weight, spec.rank)]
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
    for weight in adapted_weights(arch, spec):
        a, _ = lora_tensors(weight, spec.rank)
        generator = np.random.default_rng([spec.seed % 2**64, zlib.crc32(a.name.encode())])
        bound = np.float32(a.shape[1] ** -0.5)
        yield a.name, (generator.random(a.shape, np.float32) * 2 - 1) * bound
