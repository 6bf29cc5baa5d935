"""The bytes of a journal entry: a header, JSON, and then the arrays. Decoding runs no stored code."""

import json
import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xxhash

from tinsmith.store.errors import UnknownFormatError
from tinsmith.store.formats import RecordFormat

VERSION = 1
"""The first version of the format. Each of a codec's upgrade steps adds one."""
HEADER = struct.Struct("<IIQ")
"""The version, the length of the JSON, and the XXH3 of all that follows, seeded with that length.

Every version keeps this header and checksum, so that a newer entry can be told from a damaged one.
"""
ALIGNMENT = 8
COPY_BYTES = 4 << 20
"""An array is copied in pieces of this size, between which the event loop can run."""
_SCALARS = (str, int, float)


@dataclass(frozen=True)
class StoredRecord:
    """A record as it was stored, before it becomes an instance of a class."""

    tag: str
    fields: dict[str, Any]
    """Scalars, arrays, lists, tuples, dicts and further `StoredRecord`s."""


Upgrade = Callable[[StoredRecord], StoredRecord]
"""Takes a record from one version to the next. It is given every record of an entry, the innermost first."""


class Readable(Protocol):
    def read(self, length: int, /) -> bytes: ...


class Codec:
    """Turns scalars, lists, tuples, mappings with text keys, numeric arrays and given dataclasses into bytes and back.

    It writes the newest version. It reads an older one by taking it through `upgrades`, the first of which leads from
    version 1 to 2. A dataclass that is given without a `RecordFormat` is stored under the names that it has now.
    """

    def __init__(self, classes: Iterable[RecordFormat | type], upgrades: Sequence[Upgrade] = ()) -> None:
        self._upgrades = upgrades
        self._by_tag: dict[str, RecordFormat] = {}
        self._by_class: dict[type, RecordFormat] = {}
        for record in classes:
            if not isinstance(record, RecordFormat):
                record = RecordFormat.from_present_names(record)
            if record.tag in self._by_tag or record.tag in ("array", "list", "tuple", "dict"):
                raise TypeError(f"The tag {record.tag} is taken.")
            self._by_tag[record.tag] = record
            self._by_class[record.cls] = record

    @property
    def version(self) -> int:
        return VERSION + len(self._upgrades)

    def encode(self, value: object) -> bytearray:
        content = bytearray()
        text = json.dumps(self._flatten(value, content)).encode()
        text += b" " * (-len(text) % ALIGNMENT)
        content[:0] = bytes(HEADER.size) + text  # In front of the arrays, without a second copy of them.
        checksum = xxhash.xxh3_64_intdigest(memoryview(content)[HEADER.size :], seed=len(text))
        HEADER.pack_into(content, 0, self.version, len(text), checksum)
        return content

    def decode(self, content: bytes) -> Any:
        """Raises `UnknownFormatError` for what a newer codec wrote, and another `ValueError` for what is damaged."""
        version, length, checksum = _unpack_header(content)
        body = memoryview(content)[HEADER.size :]
        if checksum != xxhash.xxh3_64_intdigest(body, seed=length):
            raise ValueError("its checksum does not match")
        if version > self.version:
            raise UnknownFormatError(f"it has format version {version}, and this Tinsmith reads up to {self.version}")
        if version < VERSION:
            raise ValueError(f"there is no format version {version}")
        value = _unflatten(json.loads(bytes(body[:length])), body[length:])
        for upgrade in self._upgrades[version - VERSION :]:
            value = _map_records(value, upgrade)
        return _map_records(value, self._instantiate)

    def is_current(self, entry: Readable, size: int) -> bool:
        """Whether an entry of `size` bytes has the newest version and only known names. This reads none of its arrays.

        It verifies no checksum either, so only `decode` can tell why an entry is not current.
        """
        version, length, _ = _unpack_header(entry.read(HEADER.size))
        if version != self.version or length > size:
            return False
        try:
            flat = json.loads(entry.read(length))
        except ValueError:
            return False
        return self._has_known_names(flat)

    def _has_known_names(self, flat: Any) -> bool:
        match flat:
            case ["array", *_]:
                return True
            case ["list" | "tuple", *items]:
                return all(map(self._has_known_names, items))
            case ["dict", dict(items)]:
                return all(map(self._has_known_names, items.values()))
            case [str(tag), dict(fields)] if tag in self._by_tag:
                known_fields = fields.keys() <= self._by_tag[tag].attributes.keys()
                return known_fields and all(map(self._has_known_names, fields.values()))
        return not isinstance(flat, list)

    def _flatten(self, value: Any, arrays: bytearray) -> Any:
        """Scalars stand for themselves. All else becomes a list that starts with a tag."""
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, _SCALARS):
            return value
        record = self._by_class.get(type(value))
        if record:
            return [record.tag, {name: self._flatten(item, arrays) for name, item in record.to_fields(value).items()}]
        if isinstance(value, np.ndarray):
            start = len(arrays)
            raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
            for offset in range(0, len(raw), COPY_BYTES):
                arrays += raw[offset : offset + COPY_BYTES]
            arrays += bytes(-len(arrays) % ALIGNMENT)
            return ["array", value.dtype.str, value.shape, start]
        if isinstance(value, list):
            return ["list", *(self._flatten(item, arrays) for item in value)]
        if isinstance(value, tuple):
            return ["tuple", *(self._flatten(item, arrays) for item in value)]
        if isinstance(value, Mapping):
            return ["dict", {key: self._flatten(item, arrays) for key, item in value.items()}]
        raise TypeError(f"The journal cannot hold a {type(value).__name__}.")

    def _instantiate(self, stored: StoredRecord) -> Any:
        if stored.tag not in self._by_tag:
            raise UnknownFormatError(f"it has the unknown tag {stored.tag!r}")
        return self._by_tag[stored.tag].from_fields(stored.fields)


def _unpack_header(content: bytes) -> tuple[int, int, int]:
    """A header that is cut short is filled with zeros, and then fails its checksum."""
    return HEADER.unpack(bytes(content[: HEADER.size]).ljust(HEADER.size, b"\0"))


def _unflatten(flat: Any, arrays: memoryview) -> Any:
    """Undo `Codec._flatten`, but leave each record as a `StoredRecord`."""
    match flat:
        case ["array", dtype, shape, start]:
            return np.frombuffer(arrays, dtype, math.prod(shape), start).reshape(shape)
        case ["list", *items]:
            return [_unflatten(item, arrays) for item in items]
        case ["tuple", *items]:
            return tuple(_unflatten(item, arrays) for item in items)
        case ["dict", items]:
            return {key: _unflatten(item, arrays) for key, item in items.items()}
        case [tag, dict(fields)]:
            return StoredRecord(tag, {name: _unflatten(item, arrays) for name, item in fields.items()})
        case [tag, *_]:
            raise UnknownFormatError(f"it has the unknown tag {tag!r}")
    return flat


def _map_records(value: Any, convert: Callable[[StoredRecord], Any]) -> Any:
    """Replace each record within a value by what `convert` makes of it, the innermost first."""
    if isinstance(value, StoredRecord):
        return convert(StoredRecord(value.tag, _map_records(value.fields, convert)))
    if isinstance(value, dict):
        return {key: _map_records(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_map_records(item, convert) for item in value)
    return value
