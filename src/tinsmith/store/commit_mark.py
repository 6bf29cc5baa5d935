"""Noticing that a SQLite file has lost commits.

SQLite takes a damaged write-ahead log for one that a crash cut short, and drops the rest of it without a word.
"""

import contextlib
import os
import sqlite3
import struct
from pathlib import Path

import xxhash

MARK = struct.Struct("<II")
"""The count, and the XXH32 of its decimal digits."""
MODULUS = 1 << 31
"""The count starts again here, as SQLite keeps it in a signed 32-bit number."""


class CommitMark:
    """A small file beside a SQLite file, which says how many commits that one must have.

    Each transaction counts itself in the SQLite file's `user_version`. The count is copied here after the commit, and
    before anyone is told of it. The copy needs no fsync: it outlasts a kill, and after a power failure it can only be
    too low, which accuses nobody.
    """

    def __init__(self, database: Path) -> None:
        self.path = database.with_name(f"{database.name}-commits")

    def read(self) -> int | None:
        """`None` if the mark is missing or is itself damaged."""
        if not self.path.exists():
            return None
        content = self.path.read_bytes()
        if len(content) != MARK.size:
            return None
        count, checksum = MARK.unpack(content)
        if checksum != _checksum(count):
            return None
        return count

    def write(self, count: int) -> None:
        """If this fails the commit still stands, and the mark is only too low."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o644)  # In place, which needs no free space.
            try:
                os.write(descriptor, MARK.pack(count, _checksum(count)))
            finally:
                os.close(descriptor)

    def lost_commits(self, connection: sqlite3.Connection) -> int:
        marked = self.read()
        if marked is None:
            return 0
        missing = (marked - commits_of(connection)) % MODULUS
        mark_is_behind = missing >= MODULUS // 2
        return 0 if mark_is_behind else missing


def commits_of(connection: sqlite3.Connection) -> int:
    return connection.execute("PRAGMA user_version").fetchone()[0] % MODULUS


def count_commit(connection: sqlite3.Connection) -> int:
    """Count the open transaction, as part of it. Returns what to write to the mark once it is committed."""
    count = (commits_of(connection) + 1) % MODULUS
    connection.execute(f"PRAGMA user_version = {count}")
    return count


def _checksum(count: int) -> int:
    return xxhash.xxh32_intdigest(str(count).encode())
