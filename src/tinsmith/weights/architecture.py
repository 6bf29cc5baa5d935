"""A dense model's sizes as one flat record, for users' scripts. Tinsmith itself works from `tinsmith.families`."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tinsmith.errors import UserError
from tinsmith.families import all_families, read_description
from tinsmith.families.blocks import AttentionConfig, MlpConfig
from tinsmith.families.description import ModelDescription
from tinsmith.families.layer import LayerConfig
from tinsmith.families.rope import Rope

FAMILIES = {model_type: family.CLASS_PREFIX for model_type, family in all_families().items()}


@dataclass(frozen=True)
class Architecture:
    """A decoder whose layers all have the same sizes. It can be passed wherever a `ModelDescription` is taken."""

    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    end_tokens: tuple[int, ...]
    classifier: bool
    windows: tuple[int | None, ...] = (None,)
    """Each layer's sliding window. A shorter tuple is repeated."""

    def __getattr__(self, name: str) -> Any:
        """What only the description has, such as `layers` and `tensors`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(_describe(self), name)


def read_architecture(folder: Path) -> Architecture:
    """Read `config.json`, and refuse by name whatever Tinsmith would not compute exactly."""
    arch = read_description(folder)
    if arch.delta_nets:
        raise UserError(f"The layers of a {arch.family} model differ; describe it with families.read_description.")
    attention = arch.attentions[0]
    mlp = arch.layers[0].mlp
    windows = tuple(each.window for each in arch.attentions)
    return Architecture(
        family=arch.family,
        vocab_size=arch.vocab_size,
        hidden_size=arch.hidden_size,
        intermediate_size=mlp.intermediate_size,
        num_layers=arch.num_layers,
        num_heads=attention.num_heads,
        num_kv_heads=attention.num_kv_heads,
        head_dim=attention.head_dim,
        context_length=arch.context_length,
        norm_eps=arch.norm_eps,
        rope=attention.rope,
        tied_embeddings=arch.tied_embeddings,
        qk_norm=attention.qk_norm,
        qkv_bias=attention.qkv_bias,
        output_bias=attention.output_bias,
        mlp_bias=mlp.bias,
        end_tokens=arch.end_tokens,
        classifier=arch.classifier,
        windows=windows if any(windows) else (None,),
    )


@cache
def _describe(flat: Architecture) -> ModelDescription:
    layers = []
    for index in range(flat.num_layers):
        attention = AttentionConfig(
            hidden_size=flat.hidden_size,
            num_heads=flat.num_heads,
            num_kv_heads=flat.num_kv_heads,
            head_dim=flat.head_dim,
            rope=flat.rope,
            window=flat.windows[index % len(flat.windows)],
            qk_norm=flat.qk_norm,
            qkv_bias=flat.qkv_bias,
            output_bias=flat.output_bias,
        )
        layers.append(LayerConfig(attention, MlpConfig(flat.hidden_size, flat.intermediate_size, flat.mlp_bias)))
    return ModelDescription(
        family=flat.family,
        vocab_size=flat.vocab_size,
        hidden_size=flat.hidden_size,
        layers=tuple(layers),
        norm_eps=flat.norm_eps,
        context_length=flat.context_length,
        tied_embeddings=flat.tied_embeddings,
        end_tokens=flat.end_tokens,
        classifier=flat.classifier,
    )
