"""The one checkpoint format of all backends and layouts: safetensors shards of whole tensors, and a manifest."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.weights.base_model import map_safetensors
from tinsmith.weights.disk import sync
from tinsmith.weights.identity import BaseIdentity
from tinsmith.weights.parameters import ModelSpec, Part, trainable_shapes
from tinsmith.weights.shards import Tensors, encode_safetensors, group_by_size

VERSION = 2
"""Version 1 has no `base_identity`, and no `modules` in its spec."""
MANIFEST = "checkpoint.json"
SHARD_BYTES = 256 << 20
"""A larger tensor gets a shard to itself. A writer holds one shard in memory."""


@dataclass(frozen=True)
class Shard:
    """One safetensors file of a checkpoint."""

    name: str
    part: Part
    size: int
    checksum: str


@dataclass(frozen=True)
class Manifest:
    """What a checkpoint holds, and what it was trained on."""

    base_model: str
    architecture: dict[str, Any]
    """The base model's `stored_settings`."""
    spec: ModelSpec
    steps: int
    """Adam's step count."""
    shards: tuple[Shard, ...]
    base_identity: BaseIdentity | None = None

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(dict.fromkeys(shard.part for shard in self.shards))

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    def require(self, arch: ModelDescription, parts: Iterable[Part] = ("weights",)) -> None:
        """Refuse a checkpoint of another architecture, or one that lacks a part."""
        settings = arch.stored_settings()
        for key in settings | self.architecture:
            saved = self.architecture.get(key)
            value = settings.get(key)
            if saved != value:
                raise UserError(
                    f"The checkpoint was trained on {self.base_model}, whose {key} is {saved}; this model's is {value}."
                )
        for part in parts:
            if part not in self.parts:
                raise UserError(f"The checkpoint holds no {part.replace('_', ' ')}; load it without the optimiser.")


def write_checkpoint(
    folder: Path,
    base_model: str,
    arch: ModelDescription,
    spec: ModelSpec,
    steps: int,
    tensors: Iterable[tuple[Part, str, np.ndarray]],
    base_identity: BaseIdentity | None = None,
) -> Manifest:
    """Fill a new or empty folder, durably, with the manifest last. The tensors come part after part."""
    with new_folder(folder):
        shards = []
        for part, entries in itertools.groupby(tensors, lambda entry: entry[0]):
            groups = group_by_size(_complete(part, entries, arch, spec), SHARD_BYTES)
            for index, group in enumerate(groups):
                shards.append(_write_shard(folder / f"{part}-{index:05}.safetensors", part, group))
        manifest = Manifest(base_model, arch.stored_settings(), spec, steps, tuple(shards), base_identity)
        content = _encode(manifest)
        content["checksum"] = _seal(content)
        _write_durably(folder / MANIFEST, [json.dumps(content, indent=1).encode()])
        sync(folder, folder.parent)
    return manifest


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[None]:
    """Make a folder to write into, and remove it again if that fails."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists; name a new or empty folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, OSError):
            raise UserError(f"{folder} could not be written: {error.strerror or error}.") from None
        raise


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        content = json.loads(path.read_bytes())
        version = content["version"]
        if version > VERSION:
            raise UserError(
                f"{path} has format version {version}, and this Tinsmith reads up to {VERSION}; upgrade it."
            )
        if content.pop("checksum") != _seal(content):
            raise ValueError
        return _decode(content)
    except OSError as error:
        raise UserError(f"The checkpoint file {path} cannot be read: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"The checkpoint file {path} is corrupt.") from None


def map_part(folder: Path, part: Part) -> dict[str, np.ndarray]:
    """The tensors of a part as memory maps, once each of its files has been checked against the manifest."""
    tensors: dict[str, np.ndarray] = {}
    for shard in read_manifest(folder).shards:
        if shard.part == part:
            _verify(folder / shard.name, shard)
            tensors |= map_safetensors(folder / shard.name)
    return tensors


def _encode(manifest: Manifest) -> dict[str, Any]:
    """The stored format. Every key is spelt out, so that a change to a class changes nothing on disk."""
    spec = manifest.spec
    return {
        "version": VERSION,
        "base_model": manifest.base_model,
        "base_identity": manifest.base_identity.to_json() if manifest.base_identity else None,
        "architecture": manifest.architecture,
        "spec": {
            "rank": spec.rank,
            "seed": spec.seed,
            "train_attn": spec.train_attn,
            "train_mlp": spec.train_mlp,
            "train_unembed": spec.train_unembed,
            "head": spec.head,
            "alpha": spec.alpha,
            "modules": [[module.name, module.rank, module.alpha] for module in spec.modules],
        },
        "steps": manifest.steps,
        "shards": [
            {"name": shard.name, "part": shard.part, "size": shard.size, "checksum": shard.checksum}
            for shard in manifest.shards
        ],
    }


def _decode(content: dict[str, Any]) -> Manifest:
    stored = content["spec"]
    spec = ModelSpec(
        rank=stored["rank"],
        seed=stored["seed"],
        train_attn=stored["train_attn"],
        train_mlp=stored["train_mlp"],
        train_unembed=stored["train_unembed"],
        head=stored["head"],
        alpha=stored["alpha"],
        modules=stored.get("modules", ()),
    )
    shards = tuple(Shard(each["name"], each["part"], each["size"], each["checksum"]) for each in content["shards"])
    base_identity = None
    if content["version"] >= 2 and content["base_identity"]:
        base_identity = BaseIdentity.from_json(content["base_identity"])
    return Manifest(content["base_model"], content["architecture"], spec, content["steps"], shards, base_identity)


def _seal(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def _complete(
    part: Part, entries: Iterable[tuple[Part, str, np.ndarray]], arch: ModelDescription, spec: ModelSpec
) -> Tensors:
    """Pass on the tensors of a part, making sure that they are exactly the model's."""
    missing = trainable_shapes(arch, spec)
    for _, name, tensor in entries:
        if missing.pop(name, None) != tensor.shape or tensor.dtype != np.float32:
            raise ValueError(f"The model's {part} have no {name} of type {tensor.dtype} and shape {tensor.shape}.")
        yield name, tensor
    if missing:
        raise ValueError(f"The model's {part} came without {next(iter(missing))}.")


def _write_shard(path: Path, part: Part, tensors: dict[str, np.ndarray]) -> Shard:
    pieces = encode_safetensors(tensors)
    checksum = xxhash.xxh3_128()
    for piece in pieces:
        checksum.update(piece)
    _write_durably(path, pieces)
    return Shard(path.name, part, sum(map(len, pieces)), checksum.hexdigest())


def _write_durably(path: Path, pieces: Sequence[bytes | memoryview]) -> None:
    with path.open("xb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def _verify(path: Path, shard: Shard) -> None:
    checksum = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                checksum.update(block)
            size = file.tell()
    except OSError as error:
        raise UserError(f"The checkpoint file {path} cannot be read: {error.strerror}.") from None
    if size != shard.size:
        raise UserError(f"The checkpoint file {path} is corrupt: it has {size} bytes instead of {shard.size}.")
    if checksum.hexdigest() != shard.checksum:
        raise UserError(f"The checkpoint file {path} is corrupt: its checksum does not match.")
