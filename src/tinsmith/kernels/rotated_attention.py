"""A packed batch's attention together with the norms and the rotation before it, so that their gradients are fused."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tinsmith.kernels import uses_triton
from tinsmith.kernels.attention import Packing, packed_attention, triton_attention
from tinsmith.kernels.pointwise import split_rotate
from tinsmith.kernels.tree_attention import TreePacking


@dataclass(frozen=True)
class PackedAttend:
    """The `Attend` of a batch that has all its own keys, and whose keys nothing else reads."""

    packing: Packing | TreePacking
    windows: Sequence[int | None]
    """For each attention block."""

    def __call__(self, index: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, /) -> Tensor:
        return packed_attention(q, k, v, self.packing, self.windows[index], sinks)

    def with_rotation(
        self,
        index: int,
        qkv: Tensor,
        kv_heads: int,
        rotation: Tensor,
        norms: tuple[Tensor, ...],
        eps: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """The same, on what `split_rotate` makes of these arguments. Trained norms are not fused."""
        if not uses_triton(qkv.device) or any(weight.requires_grad for weight in norms):
            return self(index, *split_rotate(qkv, kv_heads, rotation, norms, eps), sinks)
        from tinsmith.kernels.attention_gradients_triton import Rotating

        q, k, v = split_rotate(qkv.detach(), kv_heads, rotation, norms, eps)
        rotating = Rotating(rotation, norms, eps)
        return triton_attention(q, k, v, self.packing, self.windows[index], sinks, qkv.contiguous(), rotating)
