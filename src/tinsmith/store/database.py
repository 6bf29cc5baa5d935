"""The SQL database, used from the event loop through one thread, so that transactions never overlap."""

import asyncio
import contextlib
import functools
import itertools
import logging
import sqlite3
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Generic, TypeVar

import sqlalchemy as sa
from alembic import command, config, migration, script, util
from sqlalchemy import orm
from sqlalchemy.exc import SQLAlchemyError

from tinsmith.errors import NotFoundError, UserError
from tinsmith.store.commit_mark import CommitMark, commits_of, count_commit
from tinsmith.store.errors import StoreError, newer_format, storing
from tinsmith.store.records import Owned
from tinsmith.store.reserve import Reserve, lacks_space
from tinsmith.store.row_checksum import RowChecksum, reset_checksum

T = TypeVar("T")
R = TypeVar("R", bound=Owned)
Transaction = orm.Session
DEFAULT_FILE = "tinsmith.db"
"""In the state folder."""
RESERVE_KEPT = 0.5
"""The share of the disk's reserve that only transactions which free space may use."""
MIGRATIONS = Path(__file__).with_name("migrations")


@dataclass(frozen=True)
class Page(Generic[T]):
    """Some of a listing's items, and how many it has in all."""

    items: list[T]
    total: int


class Database:
    """The database of sessions, runs and checkpoints: at `url`, or else a SQLite file in the state folder.

    Opening it migrates it to the newest revision. The server that holds the state folder's lock passes the folder's
    `reserve`. The folder's own database then stays writable on a full disk, and keeps a commit mark and a checksum, by
    which the next start notices damage.
    """

    def __init__(self, state_dir: Path, url: str | None, reserve: Reserve | None = None) -> None:
        self._reserve = None if url else reserve
        self._mark = CommitMark(state_dir / DEFAULT_FILE)
        self._checksum = RowChecksum()
        name = "of --database-url" if url else state_dir / DEFAULT_FILE
        with storing(f"The database {name} cannot be used", SQLAlchemyError, sqlite3.Error, util.CommandError):
            default = sa.URL.create("sqlite", database=str(state_dir / DEFAULT_FILE))
            self.engine = _connect(sa.make_url(url or default))
            try:
                with self.engine.begin() as connection:
                    if _migrate(connection) and not url:
                        reset_checksum(_driver_of(connection))
                if self._reserve:
                    self._start_guarding()
            except Exception:
                self.engine.dispose()
                raise
        self._transactions = orm.sessionmaker(self.engine, expire_on_commit=False)
        self._thread = ThreadPoolExecutor(1, "tinsmith-database")

    def _start_guarding(self) -> None:
        with self.engine.begin() as connection:
            driver = _driver_of(connection)
            if self._mark.read() is None:  # It is new or from the first release, or its owner has accepted a loss.
                reset_checksum(driver)
                count_commit(driver)
            commits = commits_of(driver)
            self._checksum.watch(driver)
        self._mark.write(commits)
        sa.event.listen(self.engine, "connect", lambda driver, _: self._checksum.watch(driver))

    async def run(self, work: Callable[[Transaction], T], frees_space: bool = False) -> T:
        """Do `work` in a transaction of its own. The records that it returns are detached copies."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._persist, work, frees_space)

    def run_blocking(self, work: Callable[[Transaction], T]) -> T:
        """As `run`, for a caller without an event loop."""
        return self._thread.submit(self._persist, work, False).result()

    def _persist(self, work: Callable[[Transaction], T], frees_space: bool) -> T:
        """On a full disk, try again with the log folded, and then with more and more of the reserve."""
        log_was_folded = False
        while True:
            try:
                return self._transact(work)
            except StoreError as error:
                if not self._reserve or not lacks_space(error):
                    raise
                if log_was_folded and not self._reserve.spend(keep=0 if frees_space else RESERVE_KEPT):
                    raise
            self._fold_log()
            log_was_folded = True

    def _transact(self, work: Callable[[Transaction], T]) -> T:
        with storing("The server's database failed", SQLAlchemyError, sqlite3.Error), self._transactions.begin() as sql:
            self._checksum.begin()
            result = work(sql)
            sql.flush()
            if not self._checksum.changed:
                return result
            driver = _driver_of(sql.connection())
            self._checksum.update(driver)
            commits = count_commit(driver)
        self._mark.write(commits)
        return result

    def _fold_log(self) -> None:
        """Move SQLite's write-ahead log into its main file. The log then reuses its own space."""
        with contextlib.suppress(SQLAlchemyError, sqlite3.Error), self.engine.connect() as connection:
            _driver_of(connection).execute("PRAGMA wal_checkpoint").fetchall()

    async def update(self, table: type[Owned], record_id: str, **values: object) -> None:
        await self.run(lambda sql: sql.execute(sa.update(table).where(table.id == record_id).values(values)))

    def close(self) -> None:
        self._thread.shutdown()
        self.engine.dispose()


@functools.cache
def _known_revisions() -> list[str]:
    """The newest first."""
    return [step.revision for step in script.ScriptDirectory(str(MIGRATIONS)).walk_revisions()]


def require_known_revision(revision: str) -> None:
    known = _known_revisions()
    if revision not in known:
        raise newer_format("The database", f"it has revision {revision}, and this Tinsmith reads up to {known[0]}")


def _migrate(connection: sa.Connection) -> bool:
    """Returns whether there was anything to do."""
    revisions = migration.MigrationContext.configure(connection).get_current_heads()
    for revision in revisions:
        require_known_revision(revision)
    if _known_revisions()[0] in revisions:
        return False
    logging.getLogger("alembic").setLevel(logging.WARNING)
    settings = config.Config()
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    settings.attributes["connection"] = connection
    command.upgrade(settings, "head")
    return True


def _driver_of(connection: sa.Connection) -> sqlite3.Connection:
    driver = connection.connection.driver_connection
    assert isinstance(driver, sqlite3.Connection)
    return driver


def _connect(url: sa.URL) -> sa.Engine:
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    try:
        engine = sa.create_engine(url, pool_pre_ping=True)
    except ImportError as error:
        raise UserError(
            f"--database-url needs {error.name}; for PostgreSQL, run pip install '.[postgres]' in Tinsmith's checkout."
        ) from None
    if engine.dialect.name == "sqlite":
        # Python's driver would leave schema changes outside the transaction, where a kill could halve a migration.
        sa.event.listen(engine, "connect", _prepare_sqlite)
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine


def _prepare_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;")


def owned(sql: Transaction, table: type[R], owner: str, record_id: str, what: str) -> R:
    """Another owner's record does not exist."""
    record = sql.get(table, record_id)
    if record is None or record.owner != owner:
        raise NotFoundError(f"There is no {what} {record_id}.")
    return record


def newest_first(table: type[R], *conditions: sa.ColumnElement[bool]) -> sa.Select[Any]:
    return sa.select(table).where(*conditions).order_by(table.created.desc(), table.id.desc())


def page(sql: Transaction, query: sa.Select[Any], limit: int, offset: int) -> Page[Any]:
    total = sql.scalar(sa.select(sa.func.count()).select_from(query.order_by(None).subquery()))
    return Page(list(sql.scalars(query.limit(limit).offset(offset))), total or 0)


def search(
    sql: Transaction,
    table: type[R],
    conditions: list[sa.ColumnElement[bool]],
    metadata: Mapping[str, str] | None,
    limit: int,
    after: tuple[datetime, str] | None,
) -> list[R]:
    """The newest matches that are older than `after`. Databases differ on JSON keys, so metadata is matched here."""
    query = newest_first(table, *conditions)
    if after:
        created, record_id = after
        query = query.where((table.created < created) | ((table.created == created) & (table.id < record_id)))
    wanted = (metadata or {}).items()
    with sql.scalars(query.execution_options(yield_per=256)) as records:
        matches = (record for record in records if wanted <= (record.user_metadata or {}).items())
        return list(itertools.islice(matches, limit))
