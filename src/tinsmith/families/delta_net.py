"""The gated delta net: a mixer that keeps a state of fixed size in place of every token's key and value."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from tinsmith.families.blocks import require_whole_heads, require_whole_or_copied_heads
from tinsmith.families.tensors import (
    INPUTS,
    OUTPUTS,
    FusedLinear,
    HeadWeight,
    Linear,
    LoraGroup,
    Norm,
    Shape,
    Split,
)

L2_EPS = 1e-6
"""Added to the squared length of each query and key."""
QKV = "linear_attn.in_proj_qkv.weight"
FILTERS = "linear_attn.conv1d.weight"
PENDING_UPDATES = 3
"""How many updates of a memory a GPU's decode steps hold back. The step after them writes all at once."""


@dataclass(frozen=True)
class RecurrentState:
    """What a delta net remembers of a sequence while it is sampled, however long that is."""

    memory_shape: Shape
    """[value heads, key_dim, value_dim], kept in float32."""
    conv_shape: Shape
    """[conv_width - 1, channels]: the convolution's latest inputs, oldest first, in the model's type."""

    @property
    def pending_shape(self) -> Shape:
        """[value heads, PENDING_UPDATES, numbers] in float32: a key, what is added under it, and the log of a decay."""
        heads, key_dim, value_dim = self.memory_shape
        return heads, PENDING_UPDATES, key_dim + value_dim + 1


@dataclass(frozen=True)
class DeltaNetConfig:
    """A gated delta net (Yang, Kautz and Hatamizadeh, 2024).

    Queries, keys and values pass a short causal convolution and SiLU, and queries and keys are scaled to length 1.
    Each value head has a memory, which maps keys to values. A token first lets the memory decay, then moves what it
    returns for the token's key towards the token's value, and then reads it with the token's query.
    The result is normalised, and multiplied by the SiLU of a gate.
    """

    name: ClassVar[str] = "attention"
    lora_group: ClassVar[LoraGroup] = "attn"

    hidden_size: int
    num_key_heads: int
    """Each has one query and one key, and serves consecutive value heads."""
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        keys = self.num_key_heads * self.key_dim
        return keys, keys, self.num_value_heads * self.value_dim

    @property
    def state(self) -> RecurrentState:
        memory_shape = (self.num_value_heads, self.key_dim, self.value_dim)
        return RecurrentState(memory_shape, (self.conv_width - 1, sum(self.qkv_widths)))

    @property
    def projections(self) -> tuple[FusedLinear, ...]:
        hidden = self.hidden_size
        heads = self.num_value_heads
        values = heads * self.value_dim
        qkv = tuple(
            Linear(f"linear_attn.in_proj_{letter}", width, hidden, Split(OUTPUTS, count), QKV)
            for letter, width, count in self._qkv_sections()
        )
        gate = Linear("linear_attn.in_proj_z", values, hidden, Split(OUTPUTS, heads))
        decay = Linear("linear_attn.in_proj_a", heads, hidden, Split(OUTPUTS, heads))
        beta = Linear("linear_attn.in_proj_b", heads, hidden, Split(OUTPUTS, heads))
        output = Linear("linear_attn.out_proj", hidden, values, Split(INPUTS, heads))
        return (
            FusedLinear("qkv", qkv, bias=False),
            FusedLinear("gate", (gate,), bias=False),
            FusedLinear("rates", (decay, beta), bias=False, adapted=False),
            FusedLinear("output", (output,), bias=False),
        )

    @property
    def norms(self) -> tuple[Norm, ...]:
        return (Norm("norm", "linear_attn.norm", self.value_dim),)

    @property
    def head_weights(self) -> tuple[HeadWeight, ...]:
        filters = [
            HeadWeight("conv", f"linear_attn.conv1d_{letter}.weight", (width, 1, self.conv_width), count, FILTERS)
            for letter, width, count in self._qkv_sections()
        ]
        heads = self.num_value_heads
        a_log = HeadWeight("a_log", "linear_attn.A_log", (heads,), heads)
        dt_bias = HeadWeight("dt_bias", "linear_attn.dt_bias", (heads,), heads)
        return *filters, a_log, dt_bias

    @property
    def activation_width(self) -> int:
        """The convolution's input and output, normalised queries and keys, and the gate, result and their product."""
        keys, _, values = self.qkv_widths
        return 2 * sum(self.qkv_widths) + 2 * keys + 4 * values

    def require_divisible(self, size: int, key: str) -> None:
        require_whole_heads(self.num_value_heads, "linear value heads", size, key)
        require_whole_or_copied_heads(self.num_key_heads, "linear key heads", size, key)

    def narrowed(self, size: int) -> Self:
        key_heads = max(1, self.num_key_heads // size)
        return replace(self, num_key_heads=key_heads, num_value_heads=self.num_value_heads // size)

    def stored_settings(self) -> dict[str, Any]:
        return {
            "linear_key_heads": self.num_key_heads,
            "linear_value_heads": self.num_value_heads,
            "linear_key_dim": self.key_dim,
            "linear_value_dim": self.value_dim,
            "linear_conv_width": self.conv_width,
        }

    def _qkv_sections(self) -> list[tuple[str, int, int]]:
        """For queries, keys and values: the letter, the count of channels, and the count of heads."""
        heads = (self.num_key_heads, self.num_key_heads, self.num_value_heads)
        return list(zip("qkv", self.qkv_widths, heads, strict=True))
