"""Acknowledged work, kept in a SQLite file of its own."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tinsmith.store.codec import Codec
from tinsmith.store.commit_mark import CommitMark, commits_of, count_commit
from tinsmith.store.errors import StoreError, UnknownFormatError, newer_format, storing
from tinsmith.store.reserve import Reserve, lacks_space

log = logging.getLogger(__name__)
T = TypeVar("T")
Changes = Mapping[tuple[str, str], object]
"""The new value for each name and kind, where `None` deletes. They are stored all or none."""

SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = OFF;
PRAGMA journal_size_limit = 67108864;
CREATE TABLE IF NOT EXISTS entries (name TEXT, kind TEXT, value BLOB NOT NULL, PRIMARY KEY (name, kind));
"""
VALUE = "CAST(value AS BLOB)"
"""One flipped bit can make SQLite take a value for text."""
RESERVE_KEPT = 0.25
"""The share of the disk's reserve that the journal leaves to the database."""
MOST_BOUND_BYTES = 16 << 20
"""sqlite3 copies a parameter under the interpreter's lock, so a larger value is written as a blob."""
BENEATH = "(name = :name OR name > :name || ':' AND name < :name || ';')"


@dataclass(frozen=True)
class Damaged:
    """Stands in for an entry that cannot be read."""

    message: str


@dataclass(frozen=True)
class _Batch:
    """The changes of one `write` or `write_later`. Only a `write` has `stored`, the future that it returned."""

    changes: Changes
    forget: str | None = None
    stored: asyncio.Future[None] | None = None
    insist: bool = False


class Journal:
    """A durable map from a name and a kind to a value. Changes take effect in the order made.

    Names nest at colons: `a:b` is beneath `a`. One thread does all reading and writing, and the writes that wait for it
    are committed together, so that they share one fsync.
    """

    def __init__(self, path: Path, codec: Codec, reserve: Reserve | None = None) -> None:
        self._codec = codec
        self._reserve = reserve
        self._mark = CommitMark(path)
        self._thread = ThreadPoolExecutor(1, "tinsmith-journal")
        self._batches: list[_Batch] = []
        self._committing = False
        self._unwritten: dict[tuple[str, str], object] = {}
        """What was insisted on and could not be written. Only the writing thread touches it."""
        self.seconds = 0.0
        """Spent on writing, so far."""
        self.failure: StoreError | None = None
        """Why the latest commit failed, if it did."""
        with storing(f"The journal {path} cannot be opened", sqlite3.Error):
            self._connection = sqlite3.connect(path, check_same_thread=False)
            self._connection.executescript(SCHEMA)
            # Not zero, so that a file that has lost everything falls short of it.
            self._mark.write(commits_of(self._connection) or count_commit(self._connection))

    def write(self, changes: Changes, *, forget: str | None = None, insist: bool = False) -> asyncio.Future[None]:
        """Done once the changes, and all before them, are on disk. `forget` first deletes all beneath a name.

        With `insist`, if the changes fail, no later change is stored without them.
        """
        stored = asyncio.get_running_loop().create_future()
        self._batches.append(_Batch(changes, forget, stored, insist))
        self.flush()
        return stored

    def write_later(self, changes: Changes) -> None:
        """It goes with the next `write` or `flush`, and insists: a crash may lose it, but only with all after it."""
        self._batches.append(_Batch(changes, insist=True))

    def flush(self) -> None:
        if self._batches and not self._committing:
            batches = self._batches
            self._batches = []
            self._committing = True
            self._run(lambda: self._commit(batches)).add_done_callback(lambda done: self._report(batches, done))

    def _report(self, batches: list[_Batch], done: asyncio.Future[list[Exception | None]]) -> None:
        for batch, error in zip(batches, done.result(), strict=True):
            if batch.stored is None or batch.stored.done():
                continue
            if error:
                batch.stored.set_exception(error)
            else:
                batch.stored.set_result(None)
        self._committing = False
        if any(batch.stored for batch in self._batches):
            self.flush()

    def _commit(self, batches: list[_Batch]) -> list[Exception | None]:
        """Write the batches in one transaction, on the journal's thread. Returns the error of each, if any."""
        started = time.perf_counter()
        try:
            self._transact_or_make_room(batches)
            self._unwritten = {}
            self.failure = None
            return [None] * len(batches)
        except Exception as error:
            failure = error
        finally:
            self.seconds += time.perf_counter() - started
        if len(batches) > 1:  # One that does not fit must not fail the others.
            return [self._commit_alone(batch, failure) for batch in batches]
        if batches and batches[0].insist and isinstance(failure, StoreError):
            self._unwritten.update(batches[0].changes)
        if isinstance(failure, StoreError):
            self.failure = failure
            log.warning("%s", failure)
        else:
            log.warning("%s", failure, exc_info=failure)
        return [failure]

    def _transact_or_make_room(self, batches: list[_Batch]) -> None:
        """Forgetting a name frees space in the end, so on a full disk it may draw on the reserve."""
        while True:
            try:
                return self._transact(batches)
            except StoreError as error:
                if not lacks_space(error):
                    raise
                with contextlib.suppress(sqlite3.Error):  # After this, the write-ahead log reuses its own space.
                    self._connection.execute("PRAGMA wal_checkpoint")
                frees_space = all(batch.forget for batch in batches) and bool(batches)
                if not (frees_space and self._reserve and self._reserve.spend(keep=RESERVE_KEPT)):
                    raise

    def _transact(self, batches: list[_Batch]) -> None:
        changes_before = self._connection.total_changes
        with storing("The server's journal could not be written", sqlite3.Error), self._connection:
            for batch in (_Batch(self._unwritten), *batches):
                self._apply(batch)
            if self._connection.total_changes == changes_before:
                return
            commits = count_commit(self._connection)
        self._mark.write(commits)

    def _commit_alone(self, batch: _Batch, shared_failure: Exception) -> Exception | None:
        if batch.stored or not isinstance(shared_failure, StoreError):
            return self._commit([batch])[0]
        self._unwritten.update(
            batch.changes
        )  # Nobody waits for it, and each attempt would write all that is unwritten.
        return None

    def _apply(self, batch: _Batch) -> None:
        execute = self._connection.execute
        if batch.forget:
            execute(f"DELETE FROM entries WHERE {BENEATH}", {"name": batch.forget})
        for key, value in batch.changes.items():
            if value is None:
                execute("DELETE FROM entries WHERE name = ? AND kind = ?", key)
            else:
                self._replace(key, self._codec.encode(value))

    def _replace(self, key: tuple[str, str], content: bytearray) -> None:
        if len(content) <= MOST_BOUND_BYTES:
            self._connection.execute("REPLACE INTO entries VALUES (?, ?, ?)", (*key, content))
            return
        row = self._connection.execute("REPLACE INTO entries VALUES (?, ?, zeroblob(?))", (*key, len(content)))
        assert row.lastrowid is not None
        with self._connection.blobopen("entries", "value", row.lastrowid) as blob:
            blob.write(content)

    async def read(self, names: Iterable[str], kind: str) -> dict[str, Any]:
        """The stored entries of a kind at or beneath the names, oldest first for each name."""

        def read_all() -> dict[str, Any]:
            return {name: self._decode(name, kind, value) for name, value in self._select(names, kind, VALUE)}

        return await self._run(read_all)

    def _decode(self, name: str, kind: str, content: bytes) -> Any:
        try:
            return self._codec.decode(content)
        except UnknownFormatError as error:  # Never `Damaged`, for which callers give up the entry's work.
            raise newer_format(f"The journal's {kind} of {name}", str(error)) from None
        except ValueError as error:
            message = f"The journal's {kind} of {name} is corrupt: {error}."
            log.error(message)
            return Damaged(message)

    async def sizes(self, names: Iterable[str], kind: str) -> dict[str, int]:
        return await self._run(lambda: dict(self._select(names, kind, "length(value)")))

    async def roots(self, kind: str) -> set[str]:
        """The outermost names that have entries of a kind beneath them."""
        rows = await self._run(lambda: self._query("SELECT name FROM entries WHERE kind = :kind", kind=kind))
        return {name.partition(":")[0] for (name,) in rows}

    def holds_blocking(self, kind: str) -> bool:
        """Whether there is any entry of a kind. It is for the server's start."""
        query = "SELECT 1 FROM entries WHERE kind = :kind LIMIT 1"
        return bool(self._thread.submit(self._query, query, kind=kind).result())

    def all_roots_blocking(self) -> set[str]:
        """As `roots`, of every kind, for a caller without an event loop."""
        rows = self._thread.submit(self._query, "SELECT DISTINCT name FROM entries").result()
        return {name.partition(":")[0] for (name,) in rows}

    def _select(self, names: Iterable[str], kind: str, column: str) -> list[tuple[str, Any]]:
        query = f"SELECT name, {column} FROM entries WHERE {BENEATH} AND kind = :kind ORDER BY +rowid"
        return [row for name in names for row in self._query(query, name=name, kind=kind)]

    def _query(self, query: str, **parameters: str) -> list[Any]:
        with storing("The server's journal could not be read", sqlite3.Error):
            return self._connection.execute(query, parameters).fetchall()

    def _run(self, function: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, function)

    def close(self) -> None:
        self._thread.shutdown()
        self._commit(self._batches)
        self._batches = []
        self._connection.close()
