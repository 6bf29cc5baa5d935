"""Disk space that is held back, because even deleting a checkpoint must write to the database first."""

import contextlib
import os
import shutil
import sqlite3
import threading
from pathlib import Path

RESERVE_BYTES = 8 << 20
STEP_BYTES = 256 << 10
"""The reserve is given up in small steps, since any other writer may take what has been freed."""
FULL_BYTES = 1 << 20
"""A disk with less free space than this counts as full."""
NO_SPACE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


class Reserve:
    """A file that only takes up space, and that shrinks when the database or the journal needs room on a full disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()

    @property
    def disk_is_full(self) -> bool:
        return self._free_bytes() < FULL_BYTES

    def spend(self, keep: float = 0.0) -> bool:
        """Free one step, unless only the share `keep` of the whole reserve is left. Returns whether it did."""
        with self._lock:
            size = self._size()
            if size <= keep * RESERVE_BYTES:
                return False
            try:
                os.truncate(self._path, max(0, size - STEP_BYTES))
            except OSError:
                return False
            return True

    def refill(self) -> None:
        """Take back what is missing, once the disk has plenty of room."""
        with self._lock, contextlib.suppress(OSError):
            missing = RESERVE_BYTES - self._size()
            if missing > 0 and self._free_bytes() > 2 * (missing + FULL_BYTES):
                with self._path.open("ab") as file:
                    file.write(os.urandom(missing))  # Zeros take no space on a file system that compresses.

    def _size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._path.parent).free


def lacks_space(error: BaseException) -> bool:
    """Whether a `StoreError` comes from SQLite finding no room to write."""
    cause = getattr(error.__cause__, "orig", error.__cause__)  # SQLAlchemy wraps the driver's error.
    return getattr(cause, "sqlite_errorcode", None) in NO_SPACE
