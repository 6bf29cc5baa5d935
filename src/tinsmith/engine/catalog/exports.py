"""Turning checkpoints into files that other tools read, and streaming those. All but `stream` block."""

import asyncio
import tarfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pyrage

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.store.errors import storing
from tinsmith.weights.checkpoint import read_manifest
from tinsmith.weights.identity import BaseIdentity, require_same_base
from tinsmith.weights.merge import merge
from tinsmith.weights.parameters import ModelSpec
from tinsmith.weights.peft import CONFIG, export_adapter, import_adapter, recorded_base

BLOCK_BYTES = 1 << 20


def export(checkpoint: Path, folder: Path, base_model: str | None, recipients: Sequence[str] = ()) -> None:
    """Write a PEFT adapter, or a whole Hugging Face model if all weights were trained."""
    if read_manifest(checkpoint).spec.is_lora:
        export_adapter(checkpoint, folder)
    else:
        merge(checkpoint, folder, base_model)
    if recipients:
        _encrypt(folder, recipients)


def _encrypt(folder: Path, recipients: Sequence[str]) -> None:
    with storing("The exported files could not be encrypted", pyrage.EncryptError):
        for file in list(folder.iterdir()):
            pyrage.encrypt_file(str(file), f"{file}.age", [age_recipient(key) for key in recipients])
            file.unlink()


def import_files(
    files: Path,
    checkpoint: Path,
    base_model: str,
    arch: ModelDescription,
    revision: str | None = None,
    required_base: BaseIdentity | None = None,
) -> ModelSpec:
    """The way back, for an adapter that is not encrypted. One that names another base than is required is refused."""
    if not (files / CONFIG).exists():
        raise UserError("Of external weights, only unencrypted LoRA adapters can be loaded.")
    if required_base:
        require_same_base("The adapter", recorded_base(files), required_base)
    return import_adapter(files, checkpoint, base_model, arch, revision).spec


def age_recipient(key: str) -> Any:
    scheme = pyrage.ssh if key.startswith("ssh-") else pyrage.x25519
    try:
        return scheme.Recipient.from_str(key)
    except pyrage.RecipientError:
        raise UserError(
            f"age_encryption_recipients: {key[:80]!r} is neither an age1 key nor an SSH public key."
        ) from None


def open_as_tar(folder: Path) -> BinaryIO:
    """The open file outlasts the folder."""
    files = sorted(folder.iterdir())
    archive = folder / "archive.tar"
    with storing("The archive could not be written"):
        with tarfile.open(archive, "w") as tar:
            for file in files:
                tar.add(file, file.name)
        return archive.open("rb")


async def stream(file: BinaryIO) -> AsyncIterator[bytes]:
    with file:
        while block := await asyncio.to_thread(file.read, BLOCK_BYTES):
            yield block
