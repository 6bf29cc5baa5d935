"""The names, shapes and first values of a model's tensors. Every backend starts from these, so all agree."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tinsmith.weights.architecture import Architecture

Shape = tuple[int, ...]
Part = Literal["weights", "first_moments", "second_moments", "gradients"]
"""The four float32 values that training keeps for each trainable number."""

EMBEDDING = "model.embed_tokens.weight"
UNEMBEDDING = "lm_head.weight"
VALUE_HEAD = "score.weight"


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


def layer_linears(arch: Architecture) -> dict[str, tuple[int, int]]:
    """The (outputs, inputs) of each linear module in a decoder layer."""
    hidden, wide = arch.hidden_size, arch.intermediate_size
    queries, keys = arch.num_heads * arch.head_dim, arch.num_kv_heads * arch.head_dim
    return {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
    }


def base_shapes(arch: Architecture, head: str = "logits") -> dict[str, Shape]:
    """Every tensor of the whole model under its Hugging Face name. A tied `lm_head` is left out."""
    shapes: dict[str, Shape] = {EMBEDDING: (arch.vocab_size, arch.hidden_size)}
    for index in range(arch.num_layers):
        layer = f"model.layers.{index}"
        for module, shape in layer_linears(arch).items():
            shapes[f"{layer}.{module}.weight"] = shape
            attention_bias = arch.output_bias if module.endswith("o_proj") else arch.qkv_bias
            if arch.mlp_bias if module.startswith("mlp") else attention_bias:
                shapes[f"{layer}.{module}.bias"] = shape[:1]
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"{layer}.{norm}.weight"] = (arch.hidden_size,)
        for norm in ("q_norm", "k_norm") if arch.qk_norm else ():
            shapes[f"{layer}.self_attn.{norm}.weight"] = (arch.head_dim,)
    shapes["model.norm.weight"] = (arch.hidden_size,)
    if head == "value":
        shapes[VALUE_HEAD] = (1, arch.hidden_size)
    elif not arch.tied_embeddings:
        shapes[UNEMBEDDING] = (arch.vocab_size, arch.hidden_size)
    return shapes


def adapted_modules(arch: Architecture, spec: ModelSpec) -> dict[str, tuple[int, int]]:
    """The (outputs, inputs) of each module that carries an adapter, such as `model.layers.0.mlp.up_proj`."""
    modules = {
        f"model.layers.{index}.{module}": shape
        for index in range(arch.num_layers)
        for module, shape in layer_linears(arch).items()
        if (spec.train_mlp if module.startswith("mlp") else spec.train_attn)
    }
    if spec.train_unembed and spec.head == "logits":
        modules["lm_head"] = (arch.vocab_size, arch.hidden_size)
    return modules


def lora_names(module: str) -> tuple[str, str]:
    """PEFT's names for a module's two matrices: A is [rank, inputs] and B is [outputs, rank]."""
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


def trainable_shapes(arch: Architecture, spec: ModelSpec) -> dict[str, Shape]:
    """Exactly the tensors that a model trains, saves and publishes."""
    if not spec.is_lora:
        return base_shapes(arch, spec.head)
    shapes: dict[str, Shape] = {}
    for module, (outputs, inputs) in adapted_modules(arch, spec).items():
        down, up = lora_names(module)
        shapes[down], shapes[up] = (spec.rank, inputs), (outputs, spec.rank)
    if spec.head == "value":
        shapes[VALUE_HEAD] = (1, arch.hidden_size)
    return shapes


def random_weights(arch: Architecture, spec: ModelSpec) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors that start at random, which are the LoRA A matrices. A new value head starts at zero.

    They are uniform within 1/sqrt(inputs), as in PEFT, and depend only on the seed, the name and the shape.
    """
    for name, shape in trainable_shapes(arch, spec).items():
        if name.endswith("lora_A.weight"):
            generator = np.random.default_rng([spec.seed % 2**64, zlib.crc32(name.encode())])
            yield name, (generator.random(shape, np.float32) * 2 - 1) * np.float32(shape[1] ** -0.5)
