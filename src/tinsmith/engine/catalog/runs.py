"""The records of training runs. What changes with every step is kept in memory, and written now and then."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from tinsmith.engine.catalog.history import History
from tinsmith.store import database
from tinsmith.store.database import Database, Page, Transaction
from tinsmith.store.errors import StoreError
from tinsmith.store.records import Checkpoint, Run, Session, now


@dataclass(frozen=True)
class RunInfo:
    run: Run
    last_checkpoint: Checkpoint | None
    last_sampler_checkpoint: Checkpoint | None


@dataclass(eq=False)
class Activity:
    """The changing part of a live run's record."""

    run_id: str
    history: History = field(default_factory=History)
    last_request: datetime = field(default_factory=now)
    corrupted: bool = False


class Runs:
    def __init__(self, db: Database) -> None:
        self._db = db
        self.changed: set[Activity] = set()

    async def create(self, run: Run) -> Activity:
        await self._db.run(lambda sql: sql.merge(run))
        return Activity(run.id)

    async def activity(self, run_id: str) -> Activity:
        query = sa.select(Run.history, Run.last_request).where(Run.id == run_id)
        history, last_request = await self._db.run(lambda sql: sql.execute(query).one())
        return Activity(run_id, History(**history or {}), last_request)

    async def flush(self) -> None:
        changed, self.changed = self.changed, set()
        rows = [
            {
                "id": run.run_id,
                "history": {**vars(run.history), "points": list(run.history.points)},
                "last_request": run.last_request,
                "corrupted": run.corrupted,
            }
            for run in changed
        ]
        try:
            if rows:
                await self._db.run(lambda sql: sql.execute(sa.update(Run), rows))
        except StoreError:
            self.changed |= changed
            raise

    async def get(self, owner: str, run_id: str) -> RunInfo:
        await self.flush()
        return await self._db.run(lambda sql: _describe(sql, owned_run(sql, owner, run_id)))

    async def page(self, owner: str, limit: int, offset: int, project_id: str | None = None) -> Page[RunInfo]:
        query = database.newest_first(Run, Run.owner == owner)
        if project_id is not None:
            query = query.where(in_projects([project_id]))

        def read(sql: Transaction) -> Page[RunInfo]:
            found = database.page(sql, query, limit, offset)
            return Page([_describe(sql, run) for run in found.items], found.total)

        await self.flush()
        return await self._db.run(read)

    async def history(self, owner: str, run_id: str) -> list[dict[str, Any]]:
        """Points with `step`, `time`, `tokens`, `loss`, `grad_norm` and `learning_rate`."""
        await self.flush()
        return await self._db.run(lambda sql: History(**owned_run(sql, owner, run_id).history or {}).points)


def owned_run(sql: Transaction, owner: str, run_id: str) -> Run:
    return database.owned(sql, Run, owner, run_id, "training run")


def in_projects(project_ids: list[str]) -> sa.ColumnElement[bool]:
    return Run.session_id.in_(sa.select(Session.id).where(Session.project_id.in_(project_ids)))


def _describe(sql: Transaction, run: Run) -> RunInfo:
    saved = database.newest_first(Checkpoint, Checkpoint.run_id == run.id, Checkpoint.unexpired()).limit(1)
    return RunInfo(run, *(sql.scalar(saved.where(Checkpoint.kind == kind)) for kind in ("weights", "sampler_weights")))
