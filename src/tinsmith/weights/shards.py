"""Turning a stream of tensors into safetensors files of bounded size."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tinsmith.families.tensors import Shape
from tinsmith.weights.base_model import DTYPES

Tensors = Iterable[tuple[str, np.ndarray]]
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Deferred:
    """A float32 tensor that is made only when its turn comes to be written, so that a file may exceed the memory."""

    shape: Shape
    make: Callable[[], np.ndarray]
    dtype = DTYPES["F32"]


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
    return [_header(tensors, metadata), *map(_content, tensors.values())]


def write_safetensors(
    path: Path, tensors: Mapping[str, np.ndarray | Deferred], metadata: Mapping[str, str] | None = None
) -> None:
    with path.open("xb") as file:
        file.write(_header(tensors, metadata))
        for tensor in tensors.values():
            file.write(_content(tensor.make() if isinstance(tensor, Deferred) else tensor))


def _header(tensors: Mapping[str, np.ndarray | Deferred], metadata: Mapping[str, str] | None) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    offset = 0
    for name, tensor in tensors.items():
        end = offset + math.prod(tensor.shape) * tensor.dtype.itemsize
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _content(tensor: np.ndarray) -> memoryview:
    return tensor.ravel().view(np.uint8).data
