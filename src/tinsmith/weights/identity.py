"""Telling one base model from another by its content, wherever it lies and whatever it is called."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import xxhash

from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.quantization import QuantizeFlag
from tinsmith.families.tensors import Shape
from tinsmith.weights.base_model import is_folder, map_stored_weights
from tinsmith.weights.experts import read_flat
from tinsmith.weights.megatron import ConvertedWeights, is_converted
from tinsmith.weights.packing import ROUNDING_VERSION
from tinsmith.weights.parameters import stored_shapes
from tinsmith.weights.random_model import MARKER, is_random

RUNS_PER_TENSOR = 4
RUN_LENGTH = 1024
"""Fingerprints are stored, so neither of these numbers may ever change."""
SHOWN_DIGITS = 12
RANDOM = "random-"
"""How the fingerprint of `--random-weights` begins."""
ROUNDED = "+"
"""Under `--quantize`, the files' fingerprint goes on with this, the format and the rounding's version: `+nf4-1`."""


@dataclass(frozen=True)
class BaseIdentity:
    """Which base model something was trained on, and where that was found. Only the fingerprint is ever compared."""

    name: str
    """A hub name or a folder, as the user gave it."""
    fingerprint: str
    commit: str | None = None
    """Of a hub model."""
    folder: str | None = None
    """The absolute path of a local model."""

    def __str__(self) -> str:
        short = self.fingerprint[:SHOWN_DIGITS]
        if self.quantize:
            short += f", rounded to {self.quantize}"
        if self.commit:
            return f"{self.name} (revision {self.commit}, fingerprint {short})"
        return f"{self.folder} (fingerprint {short})"

    @property
    def is_random(self) -> bool:
        return self.fingerprint.startswith(RANDOM)

    @property
    def files_fingerprint(self) -> str:
        """That of the weights before `--quantize` rounded them."""
        return self.fingerprint.partition(ROUNDED)[0]

    @property
    def quantize(self) -> QuantizeFlag | None:
        """What `--quantize` rounded the weights to. A model that is published packed has its own fingerprint."""
        for flag in get_args(QuantizeFlag):
            if f"{ROUNDED}{flag}-" in self.fingerprint:
                return flag
        return None

    @property
    def flags(self) -> str:
        """The flags that ask for this model."""
        quantize = f" --quantize {self.quantize}" if self.quantize else ""
        if self.is_random:
            return f"--base-model {self.name} --random-weights{quantize}"
        if self.commit:
            return f"--base-model {self.name} --revision {self.commit}{quantize}"
        return "--base-model with a folder that holds those weights" + (quantize and f", and{quantize}")

    def change_of_form(self, other: "BaseIdentity") -> str | None:
        """If only `--quantize` sets the `other` apart from this model: how to run Tinsmith to get this one."""
        if self.files_fingerprint != other.files_fingerprint or self.quantize == other.quantize:
            return None
        return f"with --quantize {self.quantize}" if self.quantize else "without --quantize"

    def require_in(self, folder: Path) -> None:
        """Refuse a folder that is about to be read as the served model, and holds another."""
        found = fingerprint(folder)
        if found != self.files_fingerprint:
            raise UserError(
                f"The server runs {self}, but {folder} holds another model (fingerprint {found[:SHOWN_DIGITS]}); "
                "put the server's model there, or start the server again."
            )

    def require_unchanged(self) -> None:
        """For whoever reads a local model again. A commit of a hub model cannot change."""
        if self.folder:
            self.require_in(Path(self.folder))

    def to_json(self) -> dict[str, Any]:
        """The stored form, in checkpoints, exports and the database. Its keys never change."""
        return {"name": self.name, "fingerprint": self.fingerprint, "commit": self.commit, "folder": self.folder}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["name"], stored["fingerprint"], stored["commit"], stored["folder"])


def identity_of(name: str, folder: Path, quantize: QuantizeFlag | None = None) -> BaseIdentity:
    """`folder` is what `fetch_model` gave for `name`, with the weights."""
    found = fingerprint(folder)
    if read_description(folder).quantized(quantize).rounded_to:
        found += f"{ROUNDED}{quantize}-{ROUNDING_VERSION}"
    if is_folder(name):
        return BaseIdentity(name, found, folder=str(folder))
    # The hub's cache names each snapshot's folder after its commit.
    return BaseIdentity(name, found, commit=folder.name)


def require_same_base(what: str, trained_on: BaseIdentity | None, given: BaseIdentity) -> None:
    """Refuse to put an adapter onto other weights. One that does not record its base passes."""
    if trained_on and trained_on.fingerprint != given.fingerprint:
        remedy = trained_on.change_of_form(given) or f"with {trained_on.flags}"
        raise UserError(
            f"{what} was trained on {trained_on}, and this is another base model: {given}. "
            f"Run Tinsmith {remedy}, or with --allow-other-base to use it on this one all the same."
        )


def fingerprint(folder: Path) -> str:
    """A hash of a model's architecture, and of a few thousand values from each of its tensors.

    Hashing all of a large model would take minutes. Training changes values throughout a tensor, so a sample shows it.
    The values are hashed as float32, so neither the files' layout nor a wider type makes a difference.
    """
    arch = read_description(folder)
    settings = json.loads(json.dumps(arch.stored_settings()), parse_int=float)  # A config may say 10000 or 10000.0.
    digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True).encode())
    if is_random(folder):
        digest.update(MARKER.encode())
        if arch.quantization:  # They are rounded as the real ones are published.
            digest.update(repr((arch.quantization.format, arch.quantization.block, ROUNDING_VERSION)).encode())
        return RANDOM + digest.hexdigest()
    for values in _sampled_values(folder, stored_shapes(arch)):
        digest.update(values.astype("<f4").tobytes())
    return digest.hexdigest()


def _sampled_values(folder: Path, shapes: Mapping[str, Shape]) -> Iterator[np.ndarray]:
    runs = [(name, run) for name in sorted(shapes) for run in _runs(prod(shapes[name]))]
    if is_converted(folder):
        converted = ConvertedWeights(folder, shapes)
        return (converted.read_flat(name, run) for name, run in runs)
    stored = map_stored_weights(folder, shapes)
    return (read_flat(stored[name], run) for name, run in runs)


def _runs(size: int) -> list[slice]:
    """Evenly spaced runs of a flat tensor. They avoid its ends, where an embedding has rows that are never trained."""
    if size <= RUNS_PER_TENSOR * RUN_LENGTH:
        return [slice(0, size)]
    spacing = size // RUNS_PER_TENSOR
    first = (spacing - RUN_LENGTH) // 2
    starts = [first + index * spacing for index in range(RUNS_PER_TENSOR)]
    return [slice(start, start + RUN_LENGTH) for start in starts]
