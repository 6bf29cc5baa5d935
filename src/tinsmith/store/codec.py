"""The bytes of a journal entry: a version, a checksum, JSON, and then the arrays. Decoding runs no stored code."""

import dataclasses
import json
import math
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

VERSION = 1
HEADER = struct.Struct("<IIQ")
"""The version, the length of the JSON, and the XXH3 of all that follows, seeded with that length."""
ALIGNMENT = 8


class Codec:
    """Encodes scalars, lists, tuples, mappings with text keys, numeric arrays and the given dataclasses."""

    def __init__(self, classes: Iterable[type]) -> None:
        self._classes = {kind.__name__: kind for kind in classes}

    def encode(self, value: object) -> bytearray:
        arrays = bytearray()
        text = json.dumps(self._flatten(value, arrays)).encode()
        text += b" " * (-len(text) % ALIGNMENT)
        content = bytearray(HEADER.size) + text + arrays
        checksum = xxhash.xxh3_64_intdigest(memoryview(content)[HEADER.size :], seed=len(text))
        HEADER.pack_into(content, 0, VERSION, len(text), checksum)
        return content

    def decode(self, content: bytes) -> Any:
        """Raises `ValueError` for anything that `encode` did not write."""
        body = memoryview(content)[HEADER.size :]
        version, length, checksum = HEADER.unpack(bytes(content[: HEADER.size]).ljust(HEADER.size, b"\0"))
        if checksum != xxhash.xxh3_64_intdigest(body, seed=length):
            raise ValueError("its checksum does not match")
        if version != VERSION:
            raise ValueError(f"it has format version {version}, and this Tinsmith reads {VERSION}")
        return self._rebuild(json.loads(bytes(body[:length])), body[length:])

    def _flatten(self, value: Any, arrays: bytearray) -> Any:
        """Scalars stand for themselves. All else becomes a list that starts with the name of its type."""
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, np.ndarray):
            start = len(arrays)
            arrays += np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
            arrays += bytes(-len(arrays) % ALIGNMENT)
            return ["array", value.dtype.str, value.shape, start]
        if isinstance(value, list | tuple):
            return ["list" if isinstance(value, list) else "tuple", *(self._flatten(item, arrays) for item in value)]
        if isinstance(value, Mapping):
            return ["dict", {key: self._flatten(item, arrays) for key, item in value.items()}]
        name = type(value).__name__
        if not dataclasses.is_dataclass(value) or name not in self._classes:
            raise TypeError(f"The journal cannot hold a {name}.")
        fields = (field.name for field in dataclasses.fields(value))
        return [name, {field: self._flatten(getattr(value, field), arrays) for field in fields}]

    def _rebuild(self, value: Any, arrays: memoryview) -> Any:
        match value:
            case ["array", dtype, shape, start]:
                return np.frombuffer(arrays, dtype, math.prod(shape), start).reshape(shape)
            case ["list" | "tuple" as name, *items]:
                return (list if name == "list" else tuple)(self._rebuild(item, arrays) for item in items)
            case [name, fields]:
                fields = {key: self._rebuild(item, arrays) for key, item in fields.items()}
                return fields if name == "dict" else self._classes[name](**fields)
        return value
