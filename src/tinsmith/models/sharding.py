"""Which part of each named tensor a tensor- or expert-parallel rank holds. It all follows from the tensor table."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from tinsmith.devices.tensors import as_tensor
from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import EMBEDDING, TensorSpec, lora_tensors

Region = tuple[slice, ...]
"""An index into a whole tensor. It may have fewer entries than that has dimensions."""


def require_divisible(arch: ModelDescription, size: int, key: str) -> None:
    """`key` is the one of `--backend-config` that asked for `size` ranks."""
    for layer in arch.layers:
        for block in layer.blocks:
            block.require_divisible(size, key)


@dataclass(frozen=True)
class TensorShard:
    """One tensor-parallel rank's part of the model `arch`, and of any adapter on it.

    Its methods take a tensor's name. One that the model does not have raises `KeyError`.
    """

    arch: ModelDescription
    rank: int = 0
    size: int = 1
    expert_rank: int = 0
    expert_size: int = 1
    """Expert parallelism divides the experts' tensors once more, by expert, and copies all the others."""

    @cached_property
    def local(self) -> ModelDescription:
        """The part as a narrower model, the same on every rank: the last one pads its vocabulary with zeros."""
        return self.arch.narrowed(self.size, self.expert_size)

    @property
    def kv_copies(self) -> int:
        """The most ranks that hold the same key-value head."""
        return max(1, self.size // min(attention.num_kv_heads for attention in self.arch.attentions))

    @cached_property
    def vocabulary(self) -> slice:
        """The token ids whose rows this rank holds."""
        return self.region(EMBEDDING)[0]

    def region(self, name: str) -> Region:
        """What this rank holds of a tensor, without padding."""
        tensor = self._tensors[name]
        experts: Region = ()
        if tensor.by_expert:
            count = tensor.shape[0] // self.expert_size
            experts = (slice(self.expert_rank * count, (self.expert_rank + 1) * count),)
        if tensor.split is None:
            return experts
        length = tensor.shape[tensor.split.axis]
        copies = self.copies(name)
        width = -(-length // (self.size // copies))
        start = self.rank // copies * width
        whole_axes = (slice(None),) * (tensor.split.axis - len(experts))
        return (*experts, *whole_axes, slice(start, min(start + width, length)))

    def take(self, name: str, whole: Any) -> Any:
        """That region, as a view of a torch or NumPy tensor."""
        return whole[self.region(name)]

    def cut(self, name: str, whole: np.ndarray | torch.Tensor) -> torch.Tensor:
        """That region with its padding, as the narrower model holds it."""
        if self.size == 1 and self.expert_size == 1:
            return as_tensor(whole)
        values = as_tensor(self.take(name, whole))
        if not self._is_padded(name):
            return values
        return F.pad(values, (0, 0, 0, self.local.vocab_size - len(values)))

    def unpad(self, name: str, local: Any) -> Any:
        """The narrower model's tensor without its padding, as a view."""
        if not self._is_padded(name):
            return local
        return local[: self.vocabulary.stop - self.vocabulary.start]

    def copies(self, name: str) -> int:
        """How many consecutive tensor-parallel ranks hold the same region."""
        split = self._tensors[name].split
        if split is None:
            return self.size
        return max(1, self.size // split.units)

    def owns(self, name: str) -> bool:
        """Whether this is the first rank that holds the region, whose copy counts in a norm or a gathered tensor."""
        if self.expert_rank > 0 and self.is_on_every_expert_rank(name):
            return False
        return self.rank % self.copies(name) == 0

    def is_on_every_expert_rank(self, name: str) -> bool:
        """Whether expert parallelism copies the tensor. Each copy then gets a term of the gradient."""
        return self.expert_size > 1 and not self._tensors[name].by_expert

    def layer_of(self, name: str) -> int | None:
        return self._tensors[name].layer

    def is_partial(self, name: str) -> bool:
        """Whether each copy sees only its own rank's term of the gradient, so that those have to be summed.

        Sequence parallelism would add the layer norms, the biases after attention and the MLP, and a value head.
        """
        return self.copies(name) > 1 and self._tensors[name].partial_gradient

    @cached_property
    def _tensors(self) -> dict[str, TensorSpec]:
        """The base tensors and every LoRA matrix. An adapter's rank is never split, so any will do here."""
        tensors = dict(self.arch.tensors)
        for weight in self.arch.tensors.values():
            if weight.lora_group:
                tensors |= {matrix.name: matrix for matrix in lora_tensors(weight, rank=1)}
        return tensors

    def _is_padded(self, name: str) -> bool:
        split = self._tensors[name].split
        return split is not None and split.padded
