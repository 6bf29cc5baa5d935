"""The SQL database, used from the event loop through one thread, so that transactions never overlap."""

import asyncio
import functools
import itertools
import logging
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
from tinsmith.store.errors import newer_format, storing
from tinsmith.store.records import Owned

T = TypeVar("T")
R = TypeVar("R", bound=Owned)
Transaction = orm.Session
DEFAULT_FILE = "tinsmith.db"
"""In the state folder."""
MIGRATIONS = Path(__file__).with_name("migrations")


@dataclass(frozen=True)
class Page(Generic[T]):
    """Some of a listing's items, and how many it has in all."""

    items: list[T]
    total: int


class Database:
    """The database of sessions, runs and checkpoints: at `url`, or else a SQLite file in the state folder.

    Opening it migrates it to the newest revision.
    """

    def __init__(self, state_dir: Path, url: str | None) -> None:
        with storing("The database of --database-url cannot be used", SQLAlchemyError, util.CommandError):
            default = sa.URL.create("sqlite", database=str(state_dir / DEFAULT_FILE))
            self.engine = _connect(sa.make_url(url or default))
            try:
                _migrate(self.engine)
            except Exception:
                self.engine.dispose()
                raise
        self._transactions = orm.sessionmaker(self.engine, expire_on_commit=False)
        self._thread = ThreadPoolExecutor(1, "tinsmith-database")

    async def run(self, work: Callable[[Transaction], T]) -> T:
        """Do `work` in a transaction of its own. The records that it returns are detached copies."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._transact, work)

    def run_blocking(self, work: Callable[[Transaction], T]) -> T:
        """As `run`, for a caller without an event loop."""
        return self._thread.submit(self._transact, work).result()

    def _transact(self, work: Callable[[Transaction], T]) -> T:
        with storing("The server's database failed", SQLAlchemyError), self._transactions.begin() as sql:
            return work(sql)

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


def _migrate(engine: sa.Engine) -> None:
    logging.getLogger("alembic").setLevel(logging.WARNING)
    settings = config.Config()
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    with engine.begin() as connection:
        for revision in migration.MigrationContext.configure(connection).get_current_heads():
            require_known_revision(revision)
        settings.attributes["connection"] = connection
        command.upgrade(settings, "head")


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
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")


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
