"""Turning a stream of tensors into safetensors files of bounded size."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from tinsmith.weights.base_model import DTYPES

Tensors = Iterable[tuple[str, np.ndarray]]
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def group_by_size(tensors: Tensors, limit: int) -> Iterator[dict[str, np.ndarray]]:
    """Groups of at most `limit` bytes, or of one larger tensor. Each is emptied when the next is asked for."""
    group: dict[str, np.ndarray] = {}
    size = 0
    for name, tensor in tensors:
        if group and size + tensor.nbytes > limit:
            yield group
            group.clear()
            size = 0
        group[name] = tensor
        size += tensor.nbytes
    if group:
        yield group


def encode_safetensors(
    tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None
) -> list[bytes | memoryview]:
    """The pieces of a file, as views of the tensors. The library would copy them all while holding the GIL."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    pieces = []
    offset = 0
    for name, tensor in tensors.items():
        span = [offset, offset + tensor.nbytes]
        offset += tensor.nbytes
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        pieces.append(tensor.ravel().view(np.uint8).data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *pieces]


def write_safetensors(path: Path, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None) -> None:
    with path.open("xb") as file:
        file.writelines(encode_safetensors(tensors, metadata))
