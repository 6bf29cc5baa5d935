"""Unpacking a quantised weight for the length of one product."""

from dataclasses import dataclass
from functools import cache

import torch

from tinsmith.families.quantization import Format
from tinsmith.kernels import uses_triton
from tinsmith.weights.packing import POWERS_OF_TWO, byte_levels


@dataclass(frozen=True)
class PackedWeight:
    """A frozen matrix, or a stack of experts' matrices, as the device holds it. Both tensors are bytes.

    Each row has scales of its own, for equal groups of its weights, so rows can be stacked and sharded freely.
    """

    format: Format
    codes: torch.Tensor
    scales: torch.Tensor


def plain_weight(
    weight: torch.Tensor | PackedWeight, dtype: torch.dtype, ends: torch.Tensor | None = None
) -> torch.Tensor:
    """The weight as a product takes it. Both passes call this, so that no unpacked weight is kept between them."""
    if isinstance(weight, PackedWeight):
        return unpack(weight, dtype, ends)
    return weight


def unpack(weight: PackedWeight, dtype: torch.dtype, ends: torch.Tensor | None = None) -> torch.Tensor:
    """Each level times its scale, in float32, and then rounded to `dtype`.

    A stack comes with the `ends` of its experts' pairs. The matrix of an expert without pairs is left unwritten.
    """
    codes = weight.codes
    levels, powers_of_two = _tables(weight.format, codes.device)
    scales = weight.scales if weight.format == "mxfp4" else weight.scales.view(torch.float32)
    output = codes.new_empty((*codes.shape[:-1], codes.shape[-1] * levels.shape[1]), dtype=dtype)
    if uses_triton(codes.device):
        from tinsmith.kernels import unpacking_triton

        unpacking_triton.unpack(output, codes, scales, levels, powers_of_two, ends)
    elif ends is None:
        _unpack_matrix(output, codes, scales, levels, powers_of_two)
    else:
        for expert in ends.diff(prepend=ends.new_zeros(1)).nonzero().flatten().tolist():
            _unpack_matrix(output[expert], codes[expert], scales[expert], levels, powers_of_two)
    return output


@cache
def _tables(format: Format, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """They are kept for good, because CUDA graphs hold their addresses."""
    return torch.tensor(byte_levels(format), device=device), torch.tensor(POWERS_OF_TWO, device=device)


def _unpack_matrix(
    output: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, levels: torch.Tensor, powers_of_two: torch.Tensor
) -> None:
    if scales.dtype == torch.uint8:
        scales = powers_of_two[scales.int()]
    # Looking up a byte's levels as one wide number is several times faster than looking up a row of two.
    entries = levels.view(torch.int64 if levels.shape[1] == 2 else torch.int32).flatten()
    values = entries.index_select(0, codes.flatten().int()).view(torch.float32)
    torch.mul(values.view(*scales.shape, -1), scales[..., None], out=output.view(*scales.shape, -1))
