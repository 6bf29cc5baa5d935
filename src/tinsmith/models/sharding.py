"""How tensor parallelism splits each named tensor, of a base model or of an adapter.

Attention is split by heads, the MLP by its inner width, and the embedding and output layer by the vocabulary. A LoRA
matrix is split where it shares the split side of its module; the other matrix is copied to every rank.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from tinsmith.devices.tensors import as_tensor
from tinsmith.errors import UserError
from tinsmith.weights.architecture import Architecture

Region = tuple[slice, ...]
"""An index into a whole tensor. It may have fewer entries than that has dimensions."""

BY_VOCABULARY = ("embed_tokens", "lm_head")
BY_OUTPUTS = (*BY_VOCABULARY, "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
BY_INPUTS = ("o_proj", "down_proj")
KEYS_AND_VALUES = ("k_proj", "v_proj")
HEAD_NORMS = ("q_norm", "k_norm")


def require_divisible(arch: Architecture, size: int, key: str) -> None:
    """`key` is the one of `--backend-config` that asked for `size` ranks."""
    if arch.num_heads % size or arch.intermediate_size % size:
        raise UserError(
            f"{key} is {size}, which must divide both the model's {arch.num_heads} attention heads "
            f"and its MLP width of {arch.intermediate_size}."
        )
    if arch.num_kv_heads % size and size % arch.num_kv_heads:
        raise UserError(
            f"{key} is {size}, which must divide the model's {arch.num_kv_heads} key-value heads or be a multiple."
        )


@dataclass(frozen=True)
class TensorShard:
    """One rank's part of the model `arch`."""

    arch: Architecture
    rank: int = 0
    size: int = 1

    @cached_property
    def local(self) -> Architecture:
        """The part as a narrower model, the same on every rank: the last one pads its vocabulary with zeros."""
        return replace(
            self.arch,
            vocab_size=-(-self.arch.vocab_size // self.size),
            intermediate_size=self.arch.intermediate_size // self.size,
            num_heads=self.arch.num_heads // self.size,
            num_kv_heads=max(1, self.arch.num_kv_heads // self.size),
        )

    @property
    def kv_copies(self) -> int:
        return max(1, self.size // self.arch.num_kv_heads)

    @property
    def vocabulary(self) -> slice:
        start = self.rank * self.local.vocab_size
        return slice(start, min(start + self.local.vocab_size, self.arch.vocab_size))

    def region(self, name: str) -> Region:
        """What this rank holds of a tensor, without padding."""
        module, axis = _split(name)
        if axis is None:
            return ()
        if module in BY_VOCABULARY:
            return (self.vocabulary,)
        heads = self.local.num_kv_heads if module in KEYS_AND_VALUES else self.local.num_heads
        width = self.local.intermediate_size if ".mlp." in name else heads * self.arch.head_dim
        start = self.rank // self.copies(name) * width
        return (*[slice(None)] * axis, slice(start, start + width))

    def take(self, name: str, whole: Any) -> Any:
        """That region, as a view of a torch or NumPy tensor."""
        return whole[self.region(name)]

    def cut(self, name: str, whole: np.ndarray | torch.Tensor) -> torch.Tensor:
        """That region with its padding, as the narrower model holds it."""
        if self.size == 1:
            return as_tensor(whole)
        piece = as_tensor(self.take(name, whole))
        return F.pad(piece, (0, 0, 0, self.local.vocab_size - len(piece))) if _is_padded(name) else piece

    def unpad(self, name: str, local: torch.Tensor) -> torch.Tensor:
        return local[: self.vocabulary.stop - self.vocabulary.start] if _is_padded(name) else local

    def copies(self, name: str) -> int:
        """How many consecutive ranks hold the same region."""
        module, axis = _split(name)
        return self.size if axis is None else self.kv_copies if module in KEYS_AND_VALUES else 1

    def owns(self, name: str) -> bool:
        """Whether this is the first of those ranks, whose copy counts in a norm or a gathered tensor."""
        return self.rank % self.copies(name) == 0

    def is_partial(self, name: str) -> bool:
        """Whether each copy sees only its own rank's term of the gradient, so that those have to be summed.

        Sequence parallelism would add the layer norms, the biases after attention and the MLP, and a value head.
        """
        return self.copies(name) > 1 and (".lora_" in name or _split(name)[0] in (*KEYS_AND_VALUES, *HEAD_NORMS))


def _is_padded(name: str) -> bool:
    module, axis = _split(name)
    return module in BY_VOCABULARY and axis is not None


def _split(name: str) -> tuple[str, int | None]:
    """A tensor's module, and the axis along which the tensor is split."""
    module, kind = (name.removesuffix(".weight") if ".lora_" in name else name).split(".")[-2:]
    if module in BY_OUTPUTS and kind != "lora_A":
        return module, 0
    return module, 1 if module in BY_INPUTS and kind in ("weight", "lora_A") else None
