"""Finding out whether a state folder is damaged or from a newer Tinsmith, before anything in it is changed.

Opening a SQLite file in the usual way folds a killed server's write-ahead log into it, so these checks do not. They
take no SQLite lock either: the caller must hold the state folder's lock.
"""

import contextlib
import sqlite3
from collections.abc import Collection, Iterator
from pathlib import Path

from tinsmith.store.codec import Codec
from tinsmith.store.commit_mark import CommitMark
from tinsmith.store.database import DEFAULT_FILE, require_known_revision
from tinsmith.store.errors import DamagedError, UnknownFormatError, newer_format, storing
from tinsmith.store.row_checksum import checksum_matches

DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
"""The last stands for a table or a column that is not there. SQLite's other codes are no fault of the file's."""


def check_journal(path: Path, codec: Codec, kinds: Collection[str]) -> None:
    """Refuse a journal with any entry of a newer version, or with an unknown kind, tag or field.

    Raises `DamagedError` if it cannot be trusted as a whole. A single damaged entry fails only its own work, later.
    """
    if _is_new("journal", path):
        return
    with _inspected("journal", path) as connection:
        _require_all_commits("journal", path, connection)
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
    """Refuse a state folder's own database if it is damaged or its revision is unknown.

    Any other database is checked when it is opened, for its revision only.
    """
    path = state_dir / DEFAULT_FILE
    try:
        _check_database(path)
    except DamagedError as error:
        raise DamagedError(
            f"{error} Nothing was changed. Restore the state folder from a backup, or see "
            '"When the database is damaged" in docs/reliability.md for how to go on with what is left.'
        ) from None


def _check_database(path: Path) -> None:
    if _is_new("database", path):
        return
    with _inspected("database", path) as connection:
        if _has_table(connection, "alembic_version"):
            for (revision,) in connection.execute("SELECT version_num FROM alembic_version"):
                require_known_revision(revision)
        _require_all_commits("database", path, connection)
        has_checksum = CommitMark(path).read() is not None
        if has_checksum and not checksum_matches(connection):
            raise _damaged("database", path, "its rows do not match their checksum")


def _is_new(what: str, path: Path) -> bool:
    """Whether nothing has been stored yet. SQLite must not open an empty file, as it would delete the log beside it."""
    if _size_of(path):
        return False
    with storing(f"The {what} {path} cannot be opened"):
        was_used = CommitMark(path).read() is not None or _size_of(_log_of(path))
    if was_used:
        raise _damaged(what, path, "the file is missing or empty")
    return True


@contextlib.contextmanager
def _inspected(what: str, path: Path) -> Iterator[sqlite3.Connection]:
    """A connection to a file whose structure is sound. What SQLite finds wrong in it becomes a `DamagedError`."""
    with storing(f"The {what} {path} cannot be opened", sqlite3.Error):
        try:
            with _untouched(path) as connection:
                (finding,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
                if finding != "ok":
                    raise _damaged(what, path, finding.splitlines()[-1])
                yield connection
        except UnicodeDecodeError:
            raise _damaged(what, path, "the definition of a table is not text") from None
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)  # Text that is not UTF-8 has none.
            if code & 0xFF not in DAMAGE_CODES:
                raise
            raise _damaged(what, path, str(error).partition(" with text ")[0]) from None


def _require_all_commits(what: str, path: Path, connection: sqlite3.Connection) -> None:
    lost = CommitMark(path).lost_commits(connection)
    if lost:
        cause = f"its last {lost} commits are lost, as when {_log_of(path).name} is corrupt, cut short or removed"
        raise _damaged(what, path, cause)


def _damaged(what: str, path: Path, cause: str) -> DamagedError:
    return DamagedError(f"The {what} {path} is damaged: {cause}.")


@contextlib.contextmanager
def _untouched(path: Path) -> Iterator[sqlite3.Connection]:
    """A connection that sees every commit, and leaves every file as it was."""
    options = "immutable=1"
    if _size_of(_log_of(path)):
        options = "mode=ro&vfs=unix-none"
    uri = f"{path.absolute().as_uri()}?{options}"
    with _kept(_log_of(path)), contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # The log's index then stays in memory.
        yield connection


@contextlib.contextmanager
def _kept(log: Path) -> Iterator[None]:
    """Even a reader removes a log in which it finds no whole commit. A second link brings that back."""
    link = log.with_suffix(".kept")
    with contextlib.suppress(OSError):  # There is no log, or the file system has no links.
        link.unlink(missing_ok=True)
        link.hardlink_to(log)
    try:
        yield
    finally:
        if link.exists() and not log.exists():
            link.rename(log)
        link.unlink(missing_ok=True)


def _log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _has_table(connection: sqlite3.Connection, table: str) -> bool:
    """A server may have been killed between making the file and making its tables."""
    return connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchone() is not None
