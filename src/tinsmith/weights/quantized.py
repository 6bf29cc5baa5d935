"""The tensors of a quantised base model: those that published files hold packed, and those that `--quantize` rounds.

- Block-FP8: beside an 8-bit tensor stands one whose name goes on with `_scale_inv`, with a scale for each block.
- MXFP4: `*_blocks` is [experts, outputs, groups, 16 bytes], and `*_scales` has an exponent for each group.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.families.quantization import Quantization
from tinsmith.weights.experts import ExpertStack, expert_tensors, fused_place, separate_names
from tinsmith.weights.packing import FP8, PackedMatrix, RoundedMatrix
from tinsmith.weights.parameters import stored_shapes

PACKED_DTYPES = {"F8_E4M3": FP8, "U8": np.dtype(np.uint8)}
FP8_SCALES = "_scale_inv"
MXFP4_CODES = "_blocks"
MXFP4_SCALES = "_scales"
UNPACKED_COPIES = 3
"""One product's weights are unpacked at a time, but the trainer's graphs and the sampler's each keep that room."""


def join_scales(in_files: Mapping[str, np.ndarray], quantization: Quantization, where: str) -> dict[str, Any]:
    """The files' tensors as an unquantised model's files name them: codes and their scales become one tensor."""
    joined: dict[str, Any] = dict(in_files)
    for name, tensor in in_files.items():
        if quantization.format == "fp8" and tensor.dtype == FP8 and tensor.ndim in (2, 3):
            codes = tensor.view(np.uint8)
            scales_name = name + FP8_SCALES
        elif quantization.format == "mxfp4" and name.endswith(MXFP4_CODES) and tensor.ndim == 4:
            codes = joined.pop(name).reshape(*tensor.shape[:2], -1)
            name = name.removesuffix(MXFP4_CODES)
            scales_name = name + MXFP4_SCALES
        else:
            continue
        if scales_name not in joined:
            raise UserError(f"The weights in {where} lack the tensor {scales_name}.")
        joined[name] = _packed_tensor(quantization, codes, joined.pop(scales_name), f"{scales_name} in {where}")
    for name, tensor in joined.items():
        if tensor.dtype in PACKED_DTYPES.values() or name.endswith(FP8_SCALES):
            raise UserError(f"{name} in {where} is no part of a matrix in {quantization.format}.")
    return joined


def _packed_tensor(
    quantization: Quantization, codes: np.ndarray, scales: np.ndarray, what: str
) -> PackedMatrix | ExpertStack:
    *experts, rows, row_bytes = codes.shape
    columns = row_bytes * quantization.codes_per_byte
    height, width = quantization.block
    grid = (*experts, math.ceil(rows / height), math.ceil(columns / width))
    if scales.shape != grid:
        raise UserError(f"{what} has the shape {scales.shape}, but blocks of {height} by {width} imply {grid}.")
    if codes.dtype != np.uint8 or scales.dtype == FP8 or (scales.dtype == np.uint8) != (quantization.scale_bytes == 1):
        raise UserError(f"{what}, or the tensor that it scales, does not have the type that {quantization.format} has.")
    if not experts:
        return PackedMatrix(quantization, codes, scales, range(rows))
    matrices = [PackedMatrix(quantization, *pair, range(rows)) for pair in zip(codes, scales, strict=True)]
    return ExpertStack((*experts, rows, columns), PackedMatrix.dtype, matrices.__getitem__)


def separate_packed_experts(arch: ModelDescription, joined: Mapping[str, Any], where: str) -> dict[str, PackedMatrix]:
    """Each expert's own matrices, out of fused tensors that are packed. Those are never transposed."""
    separate = {}
    for tensor in expert_tensors(arch):
        place = fused_place(arch, tensor)
        fused: Any = joined.get(place.name)
        if not isinstance(fused, ExpertStack):
            continue
        shape = (place.shape[0], *place.shape[:0:-1]) if place.transposed else place.shape
        if fused.shape != shape:
            raise UserError(f"{place.name} in {where} unpacks to {fused.shape}, but config.json implies {shape}.")
        for number, name in enumerate(separate_names(tensor)):
            separate[name] = matrix_of(fused, number).narrow(place.outputs)
    return separate


def matrix_of(stack: Any, expert: int) -> Any:
    """One expert of a stack, without unpacking it."""
    return stack.read_expert(expert) if isinstance(stack, ExpertStack) else stack[expert]


def require_packed(name: str, tensor: Any, where: str) -> None:
    """Refuse plain values for a tensor which the config says is packed."""
    matrices = [tensor] if tensor.ndim == 2 else [matrix_of(tensor, number) for number in range(len(tensor))]
    if not all(isinstance(matrix, PackedMatrix) for matrix in matrices):
        raise UserError(f"{name} in {where} is not quantised, but modules_to_not_convert does not name it.")


def rounded(arch: ModelDescription, name: str, tensor: Any) -> Any:
    """A tensor that the model keeps packed, rounded to its format; and any other as it is. Nothing is read yet."""
    quantization = arch.quantization
    if quantization is None or name not in arch.packed_tensors:
        return tensor
    if tensor.ndim == 2:
        return RoundedMatrix(quantization, tensor)
    return ExpertStack(
        tensor.shape, RoundedMatrix.dtype, lambda expert: RoundedMatrix(quantization, matrix_of(tensor, expert))
    )


def frozen_bytes(arch: ModelDescription, itemsize: int) -> int:
    """What the base model takes on a device that keeps it packed, if its other numbers have `itemsize` bytes."""
    total = 0
    for name, shape in stored_shapes(arch).items():
        if arch.quantization and name in arch.packed_tensors:
            total += math.prod(shape[:-1]) * sum(arch.quantization.row_bytes(shape[-1]))
        else:
            total += math.prod(shape) * itemsize
    return total


def unpacking_bytes(arch: ModelDescription, itemsize: int) -> int:
    """The room that a device keeps for unpacking the largest product's weights."""
    by_parameter: dict[str, int] = {}
    for name in arch.packed_tensors:
        tensor = arch.tensors[name]
        by_parameter[tensor.parameter] = by_parameter.get(tensor.parameter, 0) + math.prod(tensor.shape)
    return UNPACKED_COPIES * max(by_parameter.values(), default=0) * itemsize
