"""Finding out whether a newer Tinsmith wrote a state folder, before anything in it is changed.

Opening a SQLite file in the usual way folds a killed server's write-ahead log into it, so these checks do not. They
take no SQLite lock either: the caller must hold the state folder's lock.
"""

import contextlib
import sqlite3
from collections.abc import Collection, Iterator
from pathlib import Path

from tinsmith.store.codec import Codec
from tinsmith.store.database import DEFAULT_FILE, require_known_revision
from tinsmith.store.errors import UnknownFormatError, newer_format, storing


def check_journal(path: Path, codec: Codec, kinds: Collection[str]) -> None:
    """Refuse a journal with any entry of a newer version, or with an unknown kind, tag or field."""
    if not path.exists():
        return
    with storing(f"The journal {path} cannot be opened", sqlite3.Error), _untouched(path) as connection:
        if not _has_table(connection, "entries"):
            return
        for row, name, kind in connection.execute("SELECT rowid, name, kind FROM entries"):
            try:
                _check_entry(connection, row, codec)
                if kind not in kinds:
                    raise UnknownFormatError(f"it has the unknown kind {kind!r}")
            except UnknownFormatError as error:
                raise newer_format(f"The {kind} of {name} in the journal {path}", str(error)) from None


def _check_entry(connection: sqlite3.Connection, row: int, codec: Codec) -> None:
    with connection.blobopen("entries", "value", row, readonly=True) as entry:
        if codec.is_current(entry, len(entry)):
            return
        entry.seek(0)
        content = entry.read()
    try:
        codec.decode(content)
    except UnknownFormatError:
        raise
    except ValueError:  # It is damaged. That fails only the work it belongs to, when it is read.
        pass


def check_default_database(state_dir: Path) -> None:
    """Refuse a state folder's own database if its revision is unknown. Any other is checked when it is opened."""
    path = state_dir / DEFAULT_FILE
    if not path.exists():
        return
    with storing(f"The database {path} cannot be used", sqlite3.Error), _untouched(path) as connection:
        if _has_table(connection, "alembic_version"):
            for (revision,) in connection.execute("SELECT version_num FROM alembic_version"):
                require_known_revision(revision)


@contextlib.contextmanager
def _untouched(path: Path) -> Iterator[sqlite3.Connection]:
    """A connection that sees every commit, and neither writes nor makes nor removes a file."""
    options = "immutable=1"
    write_ahead_log = path.with_name(f"{path.name}-wal")
    if write_ahead_log.exists() and write_ahead_log.stat().st_size:
        options = "mode=ro&vfs=unix-none"
    with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True)) as connection:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # The log's index then stays in memory.
        yield connection


def _has_table(connection: sqlite3.Connection, table: str) -> bool:
    """A server may have been killed between making the file and making its tables."""
    return connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchone() is not None
