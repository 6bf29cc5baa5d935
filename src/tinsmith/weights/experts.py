"""The forms in which files hold a layer's experts, and the way from each to the tensor table's stacks.

- Separate: a tensor for each expert, such as `experts.7.up_proj.weight`.
- Fused: `experts.gate_up_proj` is [experts, 2 * width, hidden], with the gate's rows first, beside `experts.down_proj`.
- gpt-oss's: fused too, but each matrix is transposed, the gate's and the up's outputs alternate, and there are biases.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import Shape, TensorSpec
from tinsmith.weights.packing import QuantizedMatrix

INTERLEAVED_FAMILY = "gpt_oss"
SEPARATE_FAMILY = "qwen3_moe"
"""The one that is published with a tensor for each expert."""


@dataclass(frozen=True)
class ExpertStack:
    """A stack of experts that is not in one piece on disk. Indexing it reads only the experts that are asked for."""

    shape: Shape
    dtype: np.dtype
    read_expert: Callable[[int], np.ndarray | QuantizedMatrix]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, region: int | slice | tuple[int | slice, ...]) -> np.ndarray:
        experts, *within = (region if isinstance(region, tuple) else (region,)) or (slice(None),)
        numbers = range(len(self))[experts]
        if isinstance(numbers, int):
            return self.read_expert(numbers)[*within]
        values = np.empty(np.broadcast_to(0, self.shape)[region].shape, self.dtype)
        for place, number in enumerate(numbers):
            values[place] = self.read_expert(number)[*within]
        return values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def astype(self, dtype: Any) -> np.ndarray:
        return np.asarray(self, dtype)


StoredTensor = np.ndarray | ExpertStack | QuantizedMatrix
"""A tensor that is still on disk. An index, or `np.asarray`, gives an array of any of them."""


@dataclass(frozen=True)
class FusedPlace:
    """Where one of the table's stacks lies in a fused tensor."""

    name: str
    shape: Shape
    """The fused tensor's, as stored."""
    outputs: slice
    transposed: bool

    def view(self, fused: np.ndarray) -> np.ndarray:
        """That stack, as a view that can be written to."""
        if self.transposed:
            fused = fused.swapaxes(1, 2)
        return fused[:, self.outputs]


def fused_place(arch: ModelDescription, tensor: TensorSpec) -> FusedPlace:
    experts_module, projection, kind = tensor.name.rsplit(".", 2)
    count, outputs, *inputs = tensor.shape
    is_interleaved = arch.family == INTERLEAVED_FAMILY
    rows = slice(None)
    if projection != "down_proj":
        rows = gate_up_rows(arch.family, outputs)[("gate_proj", "up_proj").index(projection)]
        projection = "gate_up_proj"
        outputs *= 2
    name = f"{experts_module}.{projection}"
    if kind == "bias":
        return FusedPlace(f"{name}_bias", (count, outputs), rows, transposed=False)
    if is_interleaved:
        return FusedPlace(name, (count, *inputs, outputs), rows, transposed=True)
    return FusedPlace(name, (count, outputs, *inputs), rows, transposed=False)


def gate_up_rows(family: str, width: int) -> list[slice]:
    """Which outputs of `gate_up_proj` are the gate's, and which the up's."""
    if family == INTERLEAVED_FAMILY:
        return [slice(0, None, 2), slice(1, None, 2)]
    return [slice(0, width), slice(width, None)]


def separate_names(tensor: TensorSpec) -> list[str]:
    """The name of each expert's own tensor."""
    experts_module, projection, kind = tensor.name.rsplit(".", 2)
    return [f"{experts_module}.{number}.{projection}.{kind}" for number in range(tensor.shape[0])]


def expert_tensors(arch: ModelDescription) -> list[TensorSpec]:
    return [tensor for tensor in arch.tensors.values() if tensor.by_expert]


def stored_expert_names(arch: ModelDescription) -> set[str]:
    """Every name under which files may hold experts."""
    names = set()
    for tensor in expert_tensors(arch):
        names |= {fused_place(arch, tensor).name, *separate_names(tensor)}
    return names


def stack_experts(arch: ModelDescription, stored: Mapping[str, np.ndarray], where: str) -> dict[str, StoredTensor]:
    """The table's stacks, from `stored` tensors in any of the forms. Nothing is read yet."""

    def find(name: str, shape: Shape) -> np.ndarray:
        if name not in stored:
            raise UserError(f"The weights in {where} lack the tensor {name}.")
        if stored[name].shape != shape:
            raise UserError(f"{name} in {where} has the shape {stored[name].shape}, but config.json implies {shape}.")
        return stored[name]

    stacks: dict[str, StoredTensor] = {}
    for tensor in expert_tensors(arch):
        names = separate_names(tensor)
        if names[0] in stored:
            experts = [find(name, tensor.shape[1:]) for name in names]
            stacks[tensor.name] = ExpertStack(tensor.shape, experts[0].dtype, experts.__getitem__)
        else:
            place = fused_place(arch, tensor)
            stacks[tensor.name] = place.view(find(place.name, place.shape))
    return stacks


def unstack_experts(
    arch: ModelDescription, tensors: Iterable[tuple[str, np.ndarray]], separate: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """The way back: the table's tensors, with the experts in `separate` tensors or else in fused ones."""
    unfinished: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        if name not in arch.tensors or not arch.tensors[name].by_expert:
            yield name, tensor
        elif separate:
            yield from zip(separate_names(arch.tensors[name]), tensor, strict=True)
        else:
            place = fused_place(arch, arch.tensors[name])
            is_complete = place.name in unfinished or place.outputs == slice(None)
            if place.name not in unfinished:
                unfinished[place.name] = np.empty(place.shape, tensor.dtype)
            place.view(unfinished[place.name])[...] = tensor
            if is_complete:
                yield place.name, unfinished.pop(place.name)


def read_flat(tensor: StoredTensor, run: slice) -> np.ndarray:
    """A run of a flattened tensor. Flattening all of a stack, or of a strided view, would copy it."""
    if isinstance(tensor, np.ndarray) and (tensor.ndim == 1 or tensor.flags.c_contiguous):
        return tensor.reshape(-1)[run]
    row_size = int(np.prod(tensor.shape[1:]))
    rows = range(run.start // row_size, -(-run.stop // row_size))
    starts = [row * row_size for row in rows]
    within = [slice(max(run.start - start, 0), min(run.stop - start, row_size)) for start in starts]
    read_row = tensor.read_expert if isinstance(tensor, ExpertStack) else tensor.__getitem__
    return np.concatenate([read_flat(read_row(row), part) for row, part in zip(rows, within, strict=True)])
