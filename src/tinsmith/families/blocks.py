"""The blocks that layers are made of. Each lists its own tensors, so no other code needs to know their names."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self

from tinsmith.errors import UserError
from tinsmith.families.rope import Rope
from tinsmith.families.tensors import INPUTS, OUTPUTS, FusedLinear, HeadWeight, Linear, LoraGroup, Norm, Split


class BlockConfig(Protocol):
    """One half of a layer: its sizes and options. The torch and JAX decoders each have its arithmetic."""

    name: ClassVar[str]
    """The block's module in a torch layer."""
    lora_group: ClassVar[LoraGroup]

    @property
    def projections(self) -> tuple[FusedLinear, ...]: ...

    @property
    def norms(self) -> tuple[Norm, ...]:
        """Those within the block, which act on what tensor parallelism has split."""

    @property
    def head_weights(self) -> tuple[HeadWeight, ...]: ...

    @property
    def activation_width(self) -> int:
        """How many numbers the backward pass keeps for one token, besides the block's input and output."""

    def require_divisible(self, size: int, key: str) -> None:
        """Refuse a count of tensor-parallel ranks. `key` is the one of `--backend-config` that asked for it."""

    def narrowed(self, size: int) -> Self:
        """The part that each of `size` tensor-parallel ranks computes."""

    def stored_settings(self) -> dict[str, Any]:
        """What a checkpoint records of the block. The keys are a stored format, and never change.

        An option that is added later is left out while it is off, so that older checkpoints still match.
        """


def require_whole_heads(heads: int, what: str, size: int, key: str) -> None:
    if heads % size:
        raise UserError(f"{key} is {size}, which must divide the model's {heads} {what}.")


def require_whole_or_copied_heads(heads: int, what: str, size: int, key: str) -> None:
    """For heads that several others share. With more ranks than those, each rank holds a copy of one."""
    if heads % size and size % heads:
        raise UserError(f"{key} is {size}, which must divide the model's {heads} {what} or be a multiple.")


@dataclass(frozen=True)
class KVState:
    """What attention remembers of a sequence while it is sampled: a key and a value for each token, kept in pages."""

    num_kv_heads: int
    head_dim: int
    window: int | None
    """With a window, only that many of the latest tokens are ever read again."""

    @property
    def numbers_per_token(self) -> int:
        return 2 * self.num_kv_heads * self.head_dim


@dataclass(frozen=True)
class AttentionConfig:
    """Causal grouped-query attention with rotary position embeddings."""

    name: ClassVar[str] = "attention"
    lora_group: ClassVar[LoraGroup] = "attn"

    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    window: int | None = None
    """How many tokens a token attends to, itself included. `None` is all the tokens before it."""
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    gated: bool = False
    """Whether `q_proj` gives each head a gate after its query. The gate's sigmoid multiplies the head's output."""
    rotated_dim: int | None = None
    """How many of a head's first channels RoPE turns, if not all."""
    sinks: bool = False
    """Whether each head's softmax has one more, learned logit, whose value is zero."""

    @property
    def rotary_dim(self) -> int:
        return self.rotated_dim or self.head_dim

    @property
    def state(self) -> KVState:
        return KVState(self.num_kv_heads, self.head_dim, self.window)

    @property
    def projections(self) -> tuple[FusedLinear, ...]:
        hidden = self.hidden_size
        queries = self.num_heads * self.head_dim
        keys = self.num_kv_heads * self.head_dim
        gates = queries if self.gated else 0
        q = Linear("self_attn.q_proj", queries + gates, hidden, Split(OUTPUTS, self.num_heads))
        k = Linear("self_attn.k_proj", keys, hidden, Split(OUTPUTS, self.num_kv_heads))
        v = Linear("self_attn.v_proj", keys, hidden, Split(OUTPUTS, self.num_kv_heads))
        o = Linear("self_attn.o_proj", hidden, queries, Split(INPUTS, self.num_heads))
        return FusedLinear("qkv", (q, k, v), self.qkv_bias), FusedLinear("output", (o,), self.output_bias)

    @property
    def norms(self) -> tuple[Norm, ...]:
        if not self.qk_norm:
            return ()
        return Norm("q_norm", "self_attn.q_norm", self.head_dim), Norm("k_norm", "self_attn.k_norm", self.head_dim)

    @property
    def head_weights(self) -> tuple[HeadWeight, ...]:
        if not self.sinks:
            return ()
        return (HeadWeight("sinks", "self_attn.sinks", (self.num_heads,), self.num_heads),)

    @property
    def activation_width(self) -> int:
        gating = 2 * self.num_heads if self.gated else 0
        return (3 * (self.num_heads + self.num_kv_heads) + gating) * self.head_dim

    def require_divisible(self, size: int, key: str) -> None:
        require_whole_heads(self.num_heads, "attention heads", size, key)
        require_whole_or_copied_heads(self.num_kv_heads, "key-value heads", size, key)

    def narrowed(self, size: int) -> Self:
        return replace(self, num_heads=self.num_heads // size, num_kv_heads=max(1, self.num_kv_heads // size))

    def stored_settings(self) -> dict[str, Any]:
        settings = {
            "num_heads": self.num_heads,
            "num_kv_heads": self.num_kv_heads,
            "head_dim": self.head_dim,
            "rope": self.rope.stored_settings(),
            "qk_norm": self.qk_norm,
            "qkv_bias": self.qkv_bias,
            "output_bias": self.output_bias,
        }
        if self.window is not None:
            settings["sliding_window"] = self.window
        if self.gated:
            settings["gated_attention"] = True
        if self.rotated_dim is not None:
            settings["rotated_dim"] = self.rotated_dim
        if self.sinks:
            settings["attention_sinks"] = True
        return settings


@dataclass(frozen=True)
class MlpConfig:
    """A dense SwiGLU MLP."""

    name: ClassVar[str] = "mlp"
    lora_group: ClassVar[LoraGroup] = "mlp"

    hidden_size: int
    intermediate_size: int
    bias: bool = False

    @property
    def projections(self) -> tuple[FusedLinear, ...]:
        hidden = self.hidden_size
        width = self.intermediate_size
        gate = Linear("mlp.gate_proj", width, hidden, Split(OUTPUTS, width))
        up = Linear("mlp.up_proj", width, hidden, Split(OUTPUTS, width))
        down = Linear("mlp.down_proj", hidden, width, Split(INPUTS, width))
        return FusedLinear("gate_up", (gate, up), self.bias), FusedLinear("down", (down,), self.bias)

    @property
    def norms(self) -> tuple[Norm, ...]:
        return ()

    @property
    def head_weights(self) -> tuple[HeadWeight, ...]:
        return ()

    @property
    def activation_width(self) -> int:
        return 3 * self.intermediate_size

    def require_divisible(self, size: int, key: str) -> None:
        if self.intermediate_size % size:
            raise UserError(f"{key} is {size}, which must divide the model's MLP width of {self.intermediate_size}.")

    def narrowed(self, size: int) -> Self:
        return replace(self, intermediate_size=self.intermediate_size // size)

    def stored_settings(self) -> dict[str, Any]:
        return {"intermediate_size": self.intermediate_size, "mlp_bias": self.bias}
