"""The queries on the table of training runs."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

import numpy as np
import sqlalchemy as sa

from tinsmith.errors import UserError
from tinsmith.store import curves, database, rollouts, run_overviews
from tinsmith.store.curves import Point
from tinsmith.store.database import Database, Page, Transaction
from tinsmith.store.records import Checkpoint, Run, Session
from tinsmith.store.rollouts import RolloutsOfStep
from tinsmith.store.run_overviews import CheckpointListing, Family, RunOverview

LOGGED = "logged/"
"""Begins the name of each curve that a script logs, so that none can be taken for one of the server's."""
LOGGED_METRICS = 256
"""How many such curves one run may have."""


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
    step: int
    tokens: int
    last_step: datetime | None
    loss_fn: str | None
    failure: str | None


class RunTable:
    """Reads and writes the records of training runs. Each method is one transaction."""

    def __init__(self, db: Database) -> None:
        self._db = db

    async def put(self, run: Run) -> None:
        await self._db.run(lambda sql: sql.merge(run))

    async def progress(self, run_id: str) -> RunProgress:
        query = sa.select(*(getattr(Run, column.name) for column in fields(RunProgress))).where(Run.id == run_id)
        return await self._db.run(lambda sql: RunProgress(*sql.execute(query).one()))

    async def update(self, progress: list[RunProgress], points: Mapping[str, Mapping[str, list[Point]]]) -> None:
        """`points` are the new ones, by run and curve."""

        def write(sql: Transaction) -> None:
            sql.execute(sa.update(Run), [vars(run) for run in progress])
            for run in sql.scalars(sa.select(Run).where(Run.id.in_(points))).all():
                curves.add_points(sql, run, points[run.id])

        await self._db.run(write)

    async def resume(self, owner: str, run_id: str, path: str) -> tuple[int, int] | None:
        """Have a run go on from a checkpoint's. Returns its step and tokens, unless the checkpoint is gone."""

        def write(sql: Transaction) -> tuple[int, int] | None:
            checkpoint = sql.scalar(sa.select(Checkpoint).where(Checkpoint.path == path))
            if checkpoint is None or checkpoint.run_id == run_id:
                return None
            run = owned_run(sql, owner, run_id)
            run.resumed_from = path
            run.step = checkpoint.step or 0
            run.tokens = 0
            run.parent_id = None
            if checkpoint.owner == owner:  # Publishing a checkpoint tells nothing of its run.
                _inherit(sql, run, checkpoint.run_id)
            return run.step, run.tokens

        return await self._db.run(write)

    async def edit(
        self, owner: str, run_id: str, name: str | None, tags: Sequence[str] | None, hidden: bool | None
    ) -> None:
        def write(sql: Transaction) -> None:
            run = owned_run(sql, owner, run_id)
            if name is not None:
                run.name = name.strip() or None
            if tags is not None:
                run.tags = list(dict.fromkeys(tags))
            if hidden is not None:
                run.hidden = hidden

        await self._db.run(write)

    async def log(
        self, owner: str, run_id: str, step: int | None, metrics: Mapping[str, float | None], texts: Sequence[str]
    ) -> int:
        """Add a script's metrics and rollouts. Returns their step, which by default is the run's latest."""

        def write(sql: Transaction) -> int:
            run = owned_run(sql, owner, run_id)
            at_step = run.step if step is None else step
            points = {}
            for name, value in metrics.items():
                points[LOGGED + name] = [(at_step, time.time(), run.tokens, math.nan if value is None else value)]
            count = sum(name.startswith(LOGGED) for name in {*points, *(run.latest or {})})
            if count > LOGGED_METRICS:
                raise UserError(f"A run may have {LOGGED_METRICS} metrics of its own, and these would make {count}.")
            curves.add_points(sql, run, points)
            rollouts.add_rollouts(sql, run_id, at_step, texts)
            return at_step

        return await self._db.run(write)

    async def curve(self, owner: str, run_id: str, name: str) -> tuple[datetime, np.ndarray]:
        """When the run was created, and the points of one of its curves."""

        def read(sql: Transaction) -> tuple[datetime, np.ndarray]:
            return owned_run(sql, owner, run_id).created, curves.read_curve(sql, run_id, name)

        return await self._db.run(read)

    async def rollouts(self, owner: str, run_id: str, step: int | None) -> RolloutsOfStep:
        return await self._db.run(lambda sql: rollouts.read_rollouts(sql, owned_run(sql, owner, run_id).id, step))

    async def overviews(self, owner: str) -> list[RunOverview]:
        return await self._db.run(lambda sql: run_overviews.overviews(sql, owner))

    async def family(self, owner: str, run_id: str) -> Family:
        return await self._db.run(lambda sql: run_overviews.family(sql, owner, run_id))

    async def checkpoints(
        self, owner: str, run_id: str | None, words: Sequence[str], until: datetime | None, limit: int, offset: int
    ) -> CheckpointListing:
        return await self._db.run(
            lambda sql: run_overviews.checkpoint_listing(sql, owner, run_id, words, until, limit, offset)
        )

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


def _inherit(sql: Transaction, run: Run, parent_id: str) -> None:
    """A run keeps its parent's name, unless its script has given it a new one."""
    run.parent_id = parent_id
    parent = run_overviews.overview(sql, run.owner, parent_id)
    given_name = run_overviews.overview(sql, run.owner, run.id).given_name
    parent_is_named = parent.name != run_overviews.short_id(parent_id)
    if run.name is None and parent_is_named and given_name in (None, parent.given_name):
        run.name = parent.name
    run.tokens = curves.tokens_at(sql, parent_id, run.step)


def _describe(sql: Transaction, run: Run) -> RunInfo:
    newest = database.newest_first(Checkpoint, Checkpoint.run_id == run.id, Checkpoint.unexpired()).limit(1)
    return RunInfo(
        run,
        last_checkpoint=sql.scalar(newest.where(Checkpoint.kind == "weights")),
        last_sampler_checkpoint=sql.scalar(newest.where(Checkpoint.kind == "sampler_weights")),
    )
