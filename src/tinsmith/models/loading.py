"""Filling a decoder's fused, and perhaps sharded, parameters from whole Hugging Face tensors."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from tinsmith.devices.tensors import spread_on
from tinsmith.families.description import ModelDescription
from tinsmith.models.blocks import Projection
from tinsmith.models.decoder import Decoder
from tinsmith.models.sharding import Region, TensorShard
from tinsmith.models.split_decoder import make_decoder
from tinsmith.weights.base_model import map_weights
from tinsmith.weights.packing import Library, QuantizedMatrix
from tinsmith.weights.parameters import stored_shapes
from tinsmith.weights.quantized import matrix_of, rounded


def local(tensor: Any) -> torch.Tensor:
    """This rank's rows of a parameter or gradient that FSDP has sharded, or else all of it."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def local_weights(decoder: Decoder) -> dict[str, torch.Tensor]:
    return {name: local(parameter) for name, parameter in decoder.named_parameters()}


@dataclass(frozen=True)
class Place:
    """Some `rows` of what this rank holds of a `parameter` are this `region` of a Hugging Face tensor."""

    parameter: str
    rows: slice
    region: Region


class Placement:
    """Where each Hugging Face tensor lies in a decoder's `local_weights`, or in anything shaped like them.

    Three things move a tensor's rows: tensor parallelism cuts a region from it, a fused parameter stacks it below
    others, and FSDP leaves each rank a range of that parameter's rows.
    """

    def __init__(self, decoder: Decoder) -> None:
        shard = decoder.shard
        parameters = dict(decoder.named_parameters())
        stacked_rows: Counter[str] = Counter()
        self.places: dict[str, Place] = {}
        for name, shape in stored_shapes(shard.arch).items():
            narrowed = shard.local.tensors[name]
            parameter = parameters[narrowed.parameter]
            rows, *columns = shard.region(name) or (slice(None),)
            start, stop, _ = rows.indices(shape[0])

            # FSDP's range, counted from this tensor's first row in the parameter, and clipped to its rows.
            first = _first_local_row(parameter) - stacked_rows[narrowed.parameter]
            low, high = np.clip([first, first + len(local(parameter))], 0, stop - start).tolist()

            region = (slice(start + low, start + high), *columns)
            self.places[name] = Place(narrowed.parameter, slice(low - first, high - first), region)
            stacked_rows[narrowed.parameter] += narrowed.shape[0]

    def view(self, values: Mapping[str, torch.Tensor], name: str) -> torch.Tensor:
        place = self.places[name]
        return values[place.parameter][place.rows]

    def write(self, values: Mapping[str, torch.Tensor], tensors: Iterable[tuple[str, Any]]) -> None:
        """Keep this rank's part of whole tensors. Of a memory map, no more than that is read."""
        for name, tensor in tensors:
            own = self.view(values, name)
            own.copy_(spread_on(own.device, tensor[self.places[name].region]))


def _first_local_row(parameter: Any) -> int:
    """FSDP gives every rank the same count of rows, rounded up, so the last ones may have fewer or none."""
    mesh = getattr(parameter, "device_mesh", None)
    if mesh is None:
        return 0
    rows_each = -(-len(parameter) // mesh.size())
    return mesh.get_local_rank() * rows_each


def keep_packed(decoder: Decoder) -> Decoder:
    """Make a new decoder hold its weights as the base model does, which may be packed."""
    arch = decoder.shard.arch
    if arch.quantization:
        for parameter in {arch.tensors[name].parameter for name in arch.packed_tensors}:
            projection = decoder.get_submodule(parameter.removesuffix(".weight"))
            cast(Projection, projection).keep_packed(arch.quantization)
    return decoder


def allocate(decoder: Decoder) -> Decoder:
    """Give a new decoder weights of zero. Packed ones stay bytes."""
    parameters = decoder.to(decoder.dtype).named_parameters()
    zeros = {name: torch.zeros_like(parameter, device=decoder.device) for name, parameter in parameters}
    decoder.load_state_dict(zeros, assign=True)
    return decoder


def map_base(folder: Path, arch: ModelDescription) -> Mapping[str, Any]:
    return map_weights(folder, stored_shapes(arch))


def write_weights(decoder: Decoder, tensors: Iterable[tuple[str, Any]]) -> Decoder:
    Placement(decoder).write(local_weights(decoder), tensors)
    return decoder


def write_base(decoder: Decoder, folder: Path) -> Decoder:
    """Fill a decoder that went through `keep_packed`. What has to be rounded is, piece by piece, on its device."""
    arch = decoder.shard.arch
    placement = Placement(decoder)
    weights = local_weights(decoder)
    library = Library(torch, torch.float8_e4m3fn, lambda array: spread_on(decoder.device, array).to(decoder.device))
    for name, tensor in map_base(folder, arch).items():
        if name not in arch.packed_tensors:
            placement.write(weights, [(name, tensor)])
            continue
        if arch.rounded_to:
            tensor = rounded(arch, name, tensor)
        place = placement.places[name]
        codes = placement.view(weights, name)
        scales = weights[place.parameter.removesuffix("weight") + "scales"][place.rows]
        if tensor.ndim == 2:
            _write_packed(codes, scales, tensor, place.region, library)
            continue
        experts, *region = place.region
        for index, expert in enumerate(range(len(tensor))[experts]):
            _write_packed(codes[index], scales[index], matrix_of(tensor, expert), tuple(region), library)
    return decoder


def _write_packed(
    codes: torch.Tensor, scales: torch.Tensor, matrix: QuantizedMatrix, region: Region, library: Library
) -> None:
    """Keep a region of a matrix. It is cut only after packing, so its values are the same in every layout."""
    quantization = matrix.quantization
    whole_axes = (slice(None),) * (2 - len(region))
    rows, columns = (range(size)[part] for size, part in zip(matrix.shape, region + whole_axes, strict=True))
    code_bytes = slice(columns.start // quantization.codes_per_byte, columns.stop // quantization.codes_per_byte)
    group_starts = np.arange(columns.start, columns.stop, quantization.group_size(len(columns)))
    blocks = library.load(group_starts // quantization.block[1])
    for chunk in matrix.chunks(rows):
        chunk_codes, chunk_scales = matrix.packed(chunk, library)
        within = slice(chunk.start - rows.start, chunk.stop - rows.start)
        codes[within] = chunk_codes[:, code_bytes]
        scales.view(chunk_scales.dtype)[within] = chunk_scales[:, blocks]


def load_decoder(
    folder: Path, arch: ModelDescription, device: torch.device, dtype: torch.dtype, rank: int = 0, size: int = 1
) -> Decoder:
    """The frozen base model: whole, or one of `size` tensor-parallel parts."""
    decoder = make_decoder(TensorShard(arch, rank, size), device, dtype)
    return write_base(allocate(keep_packed(decoder)), folder)
