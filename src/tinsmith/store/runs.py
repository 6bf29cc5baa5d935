"""The queries on the table of training runs."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from tinsmith.store import database
from tinsmith.store.database import Database, Page, Transaction
from tinsmith.store.records import Checkpoint, Run, Session


@dataclass(frozen=True)
class RunInfo:
    """A run's record, and its newest checkpoints."""

    run: Run
    last_checkpoint: Checkpoint | None
    last_sampler_checkpoint: Checkpoint | None


@dataclass(frozen=True)
class RunProgress:
    """The columns of a run that change while it trains."""

    id: str
    history: dict[str, Any] | None
    last_request: datetime
    corrupted: bool


class RunTable:
    """Reads and writes the records of training runs. Each method is one transaction."""

    def __init__(self, db: Database) -> None:
        self._db = db

    async def put(self, run: Run) -> None:
        await self._db.run(lambda sql: sql.merge(run))

    async def progress(self, run_id: str) -> RunProgress:
        query = sa.select(Run.id, Run.history, Run.last_request, Run.corrupted).where(Run.id == run_id)
        return await self._db.run(lambda sql: RunProgress(*sql.execute(query).one()))

    async def update(self, progress: list[RunProgress]) -> None:
        rows = [vars(run) for run in progress]
        await self._db.run(lambda sql: sql.execute(sa.update(Run), rows))

    async def get(self, owner: str, run_id: str) -> RunInfo:
        return await self._db.run(lambda sql: _describe(sql, owned_run(sql, owner, run_id)))

    async def history(self, owner: str, run_id: str) -> dict[str, Any] | None:
        return await self._db.run(lambda sql: owned_run(sql, owner, run_id).history)

    async def page(self, owner: str, limit: int, offset: int, project_id: str | None) -> Page[RunInfo]:
        query = database.newest_first(Run, Run.owner == owner)
        if project_id is not None:
            query = query.where(in_projects([project_id]))

        def read(sql: Transaction) -> Page[RunInfo]:
            found = database.page(sql, query, limit, offset)
            return Page([_describe(sql, run) for run in found.items], found.total)

        return await self._db.run(read)


def owned_run(sql: Transaction, owner: str, run_id: str) -> Run:
    return database.owned(sql, Run, owner, run_id, "training run")


def in_projects(project_ids: list[str]) -> sa.ColumnElement[bool]:
    return Run.session_id.in_(sa.select(Session.id).where(Session.project_id.in_(project_ids)))


def _describe(sql: Transaction, run: Run) -> RunInfo:
    newest = database.newest_first(Checkpoint, Checkpoint.run_id == run.id, Checkpoint.unexpired()).limit(1)
    return RunInfo(
        run,
        last_checkpoint=sql.scalar(newest.where(Checkpoint.kind == "weights")),
        last_sampler_checkpoint=sql.scalar(newest.where(Checkpoint.kind == "sampler_weights")),
    )
