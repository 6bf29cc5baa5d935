"""Checksums of external weights. They are kept apart from the files, which other tools must read as they are."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import BinaryIO

import xxhash

from tinsmith.errors import UserError
from tinsmith.store.errors import storing

Checksums = Mapping[str, str]
"""By file name."""
BLOCK_BYTES = 1 << 22


def checksum_of(file: BinaryIO) -> str:
    """Read an open file to its end, and close it."""
    checksum = xxhash.xxh3_128()
    with storing("The checkpoint's file could not be read", Exception), file:
        while block := file.read(BLOCK_BYTES):
            checksum.update(block)
    return checksum.hexdigest()


def checksums_in(folder: Path) -> dict[str, str]:
    with storing("The checkpoint's files could not be read"):
        return {path.name: checksum_of(path.open("rb")) for path in sorted(folder.iterdir()) if path.is_file()}


def require_all_files(names: Collection[str], expected: Checksums) -> None:
    for name in expected:
        if name not in names:
            raise UserError(f"The checkpoint is corrupt: its file {name} is missing.")


def require_match(name: str, found: str, expected: Checksums) -> None:
    if found != expected.get(name):
        raise UserError(f"The checkpoint file {name} is corrupt: its checksum does not match.")


def require_intact(folder: Path, expected: Checksums | None) -> None:
    """Without checksums there is nothing to check: the first release stored none, and a manifest has its own."""
    if expected is None:
        return
    found = checksums_in(folder)
    require_all_files(found, expected)
    for name in expected:
        require_match(name, found[name], expected)
