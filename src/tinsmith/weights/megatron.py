"""A base model that `tinsmith convert` has turned into a Megatron checkpoint, read by Hugging Face names.

Its index says which bytes of the checkpoint make up each tensor, so reading needs neither torch nor megatron-core.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from tinsmith.errors import UserError
from tinsmith.families.tensors import Shape

VERSION = 1
INDEX = "megatron.json"
BESIDE_DECODER_FILE = "beside_decoder.safetensors"
"""A vision tower, and whatever else megatron-core's model has no place for, as the Hugging Face model had it."""
JSON_FILES = (INDEX, "metadata.json")
"""The others in the folder came from the Hugging Face model."""


def is_converted(folder: Path) -> bool:
    return (folder / INDEX).exists()


class ConvertedWeights(Mapping[str, np.ndarray]):
    """Memory maps in the stored type. The query, key and value tensors lie interleaved, so each look-up copies one."""

    def __init__(self, folder: Path, shapes: Mapping[str, Shape] | None = None) -> None:
        """All the tensors, or only those in `shapes`."""
        try:
            index = json.loads((folder / INDEX).read_bytes())
            version = index["version"]
            if version > VERSION:
                raise UserError(f"{folder} has format version {version}, and this Tinsmith reads up to {VERSION}.")
            self._tensors = index["tensors"]
            self.separate_experts = bool(index.get("separate_experts"))
            """Whether the Hugging Face model had a tensor for each expert."""
            self._files = {name: np.memmap(folder / name, mode="c").view(np.ndarray) for name in index["sizes"]}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder} is not a readable Megatron checkpoint: {error}") from None
        for name, size in index["sizes"].items():
            if len(self._files[name]) != size:
                raise UserError(f"{folder / name} is corrupt: it has {len(self._files[name])} bytes instead of {size}.")
        for name, shape in (shapes or {}).items():
            if name not in self._tensors or tuple(self._tensors[name]["shape"]) != shape:
                raise UserError(f"{folder} holds no {name} of the shape {shape}, which config.json implies.")
        self._tensors = {name: self._tensors[name] for name in shapes or self._tensors}

    def __getitem__(self, name: str) -> np.ndarray:
        entry = self._tensors[name]
        parts = [self._files[file][start:stop] for file, start, stop in entry["bytes"]]
        content = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return content.view(getattr(ml_dtypes, entry["dtype"], entry["dtype"])).reshape(entry["shape"])

    def read_flat(self, name: str, run: slice) -> np.ndarray:
        """A run of a flattened tensor, without reading the rest."""
        entry = self._tensors[name]
        dtype = np.dtype(getattr(ml_dtypes, entry["dtype"], entry["dtype"]))
        first = run.start * dtype.itemsize
        end = run.stop * dtype.itemsize
        parts = []
        offset = 0
        for file, start, stop in entry["bytes"]:
            chunk = self._files[file][start:stop]
            parts.append(chunk[max(first - offset, 0) : max(end - offset, 0)])
            offset += len(chunk)
        return np.concatenate(parts).view(dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
