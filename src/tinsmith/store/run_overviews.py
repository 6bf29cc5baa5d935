"""Runs as people see them: each with its name, and with what its session says of it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import orjson
import sqlalchemy as sa

from tinsmith.errors import NotFoundError
from tinsmith.store import database
from tinsmith.store.database import Transaction
from tinsmith.store.records import Checkpoint, Identity, Run, Session, Spec


@dataclass(frozen=True)
class RunOverview:
    """All that is known of a run besides its curves, rollouts and checkpoints. `records.Run` explains the fields."""

    id: str
    name: str
    given_name: str | None
    """What its script called it."""
    base_model: str
    lora_rank: int
    created: datetime
    metadata: dict[str, str]
    """Its session's, and over that its own."""
    tags: list[str]
    hidden: bool
    status: str
    """Of its session."""
    detail: str | None
    corrupted: bool
    failure: str | None
    step: int
    tokens: int
    last_step: datetime | None
    last_request: datetime
    loss_fn: str | None
    latest: dict[str, float | None]
    revision: int
    parent_id: str | None
    resumed_from: str | None


@dataclass(frozen=True)
class Family:
    """A run, the one that it was resumed from, and those that were resumed from it."""

    run: RunOverview
    parent: RunOverview | None
    children: list[RunOverview]


@dataclass(frozen=True)
class CheckpointListing:
    """A page of the checkpoints that were saved up to `until`, and the names of their runs."""

    checkpoints: list[Checkpoint]
    run_names: dict[str, str]
    total: int
    newer: int
    """How many more have been saved since."""
    until: datetime | None


def _as_text(column: sa.ColumnExpressionArgument[Any], name: str) -> sa.Label[str]:
    """A JSON column, left for orjson to read. SQLAlchemy's own reading would take most of a large table's time."""
    return sa.func.coalesce(sa.cast(column, sa.Text), "null").label(name)


_QUERY = sa.select(
    *(column for column in Run.__table__.columns if not isinstance(column.type, sa.JSON | Spec | Identity)),
    _as_text(Run.spec, "spec"),
    _as_text(Run.user_metadata, "user_metadata"),
    _as_text(Run.tags, "tags"),
    _as_text(Run.latest, "latest"),
    Session.status,
    Session.detail,
    Session.display_name,
    _as_text(Session.tags, "session_tags"),
    _as_text(Session.user_metadata, "session_metadata"),
).join(Session, Session.id == Run.session_id)


def overviews(sql: Transaction, owner: str, *conditions: sa.ColumnElement[bool]) -> list[RunOverview]:
    """The owner's runs, the newest first."""
    query = _QUERY.where(Run.owner == owner, *conditions).order_by(Run.created.desc(), Run.id.desc())
    result = sql.execute(query)
    names = list(result.keys())
    return [_overview(dict(zip(names, row, strict=True))) for row in result.all()]


def overview(sql: Transaction, owner: str, run_id: str) -> RunOverview:
    found = overviews(sql, owner, Run.id == run_id)
    if not found:
        raise NotFoundError(f"There is no training run {run_id}.")
    return found[0]


def family(sql: Transaction, owner: str, run_id: str) -> Family:
    run = overview(sql, owner, run_id)
    parent = None
    if run.parent_id:
        parent = overview(sql, owner, run.parent_id)
    return Family(run, parent, overviews(sql, owner, Run.parent_id == run_id))


def checkpoint_listing(
    sql: Transaction,
    owner: str,
    run_id: str | None,
    words: Sequence[str],
    until: datetime | None,
    limit: int,
    offset: int,
) -> CheckpointListing:
    """Each word must be in a checkpoint's name, its base model or its run's name."""
    conditions = [Checkpoint.owner == owner, Checkpoint.unexpired()]
    if until is None:
        until = sql.scalar(sa.select(sa.func.max(Checkpoint.created)).where(*conditions))
    if run_id:
        conditions.append(Checkpoint.run_id == run_id)
    runs = overviews(sql, owner) if words else []
    for word in words:
        named = [run.id for run in runs if word.casefold() in run.name.casefold()]
        in_name = Checkpoint.name.icontains(word, autoescape=True)
        in_base_model = Checkpoint.base_model.icontains(word, autoescape=True)
        conditions.append(in_name | in_base_model | Checkpoint.run_id.in_(named))
    everything = sql.scalar(sa.select(sa.func.count()).select_from(Checkpoint).where(*conditions)) or 0
    if until:
        conditions.append(Checkpoint.created <= until)
    page = database.page(sql, database.newest_first(Checkpoint, *conditions), limit, offset)
    of_page = overviews(sql, owner, Run.id.in_({checkpoint.run_id for checkpoint in page.items}))
    names = {run.id: run.name for run in of_page}
    return CheckpointListing(page.items, names, page.total, everything - page.total, until)


def short_id(run_id: str) -> str:
    """Enough of a run's id to tell it from others: the start of its session's id, and its number there."""
    return f"{run_id[:8]}:{run_id.rpartition(':')[2]}"


def _overview(row: Mapping[str, Any]) -> RunOverview:
    own_metadata = orjson.loads(row["user_metadata"]) or {}
    metadata = (orjson.loads(row["session_metadata"]) or {}) | own_metadata
    tags = orjson.loads(row["tags"])
    if tags is None:
        tags = orjson.loads(row["session_tags"])
    latest = orjson.loads(row["latest"]) or {}
    given_name = own_metadata.get("name") or row["display_name"] or metadata.get("name") or metadata.get("recipe_name")
    return RunOverview(
        id=row["id"],
        name=row["name"] or given_name or short_id(row["id"]),
        given_name=given_name,
        base_model=row["base_model"],
        lora_rank=json.loads(row["spec"])["rank"],  # orjson would refuse an uploaded alpha that is not finite.
        created=row["created"],
        metadata=metadata,
        tags=tags,
        hidden=row["hidden"],
        status=row["status"],
        detail=row["detail"],
        corrupted=row["corrupted"],
        failure=row["failure"],
        step=row["step"],
        tokens=row["tokens"],
        last_step=row["last_step"],
        last_request=row["last_request"],
        loss_fn=row["loss_fn"],
        latest={name: value for name, (_, value) in latest.items()},
        revision=row["revision"],
        parent_id=row["parent_id"],
        resumed_from=row["resumed_from"],
    )
