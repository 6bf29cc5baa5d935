"""The SQL tables. A change here needs a migration in `migrations/versions`."""

from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

from sqlalchemy import JSON, BigInteger, ColumnElement, DateTime, Dialect, Index, LargeBinary, Text, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from tinsmith.store.formats import MODEL_SPEC
from tinsmith.weights.identity import BaseIdentity
from tinsmith.weights.parameters import ModelSpec

Kind = Literal["weights", "sampler_weights", "external_weights"]


def now() -> datetime:
    return datetime.now(UTC)


class Moment(TypeDecorator[datetime]):
    """Stored in UTC without a zone, which is all that SQLite can do."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None:
            return None
        return value.replace(tzinfo=UTC)


class Spec(TypeDecorator[ModelSpec]):
    """Stored as a JSON object, under the field names of its record format."""

    impl = JSON
    cache_ok = True

    def process_bind_param(self, value: ModelSpec | None, dialect: Dialect) -> Any:
        if value is None:
            return None
        return MODEL_SPEC.to_fields(value)

    def process_result_value(self, value: Any, dialect: Dialect) -> ModelSpec | None:
        if value is None:
            return None
        return MODEL_SPEC.from_fields(value)


class Identity(TypeDecorator[BaseIdentity]):
    """Stored as a JSON object."""

    impl = JSON
    cache_ok = True

    def process_bind_param(self, value: BaseIdentity | None, dialect: Dialect) -> Any:
        if value is None:
            return None
        return value.to_json()

    def process_result_value(self, value: Any, dialect: Dialect) -> BaseIdentity | None:
        if value is None:
            return None
        return BaseIdentity.from_json(value)


class Record(DeclarativeBase):
    type_annotation_map: ClassVar = {str: Text, int: BigInteger, datetime: Moment, ModelSpec: Spec}


class Owned:
    """The columns of everything that belongs to a user."""

    id: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(index=True)
    base_model: Mapped[str]
    created: Mapped[datetime] = mapped_column(default=now)
    user_metadata: Mapped[dict[str, str] | None] = mapped_column(JSON)


class Session(Owned, Record):
    """One client program, from its first request until it finishes or falls silent."""

    __tablename__ = "sessions"

    tags: Mapped[list[str]] = mapped_column(JSON, default=list)
    display_name: Mapped[str | None]
    project_id: Mapped[str | None]
    sdk_version: Mapped[str] = mapped_column(default="")
    status: Mapped[str] = mapped_column(default="active")
    """Or how it ended: success, errored, interrupted or expired."""
    detail: Mapped[str | None]
    journal: Mapped[str | None] = mapped_column(index=True)
    """`ABANDONED` if one of its journals was found damaged. `SessionJournal` says which ones hold its work."""


class SessionJournal(Record):
    """Says that a base model's journal holds work of a session, until that has been cleared away."""

    __tablename__ = "session_journals"

    session_id: Mapped[str] = mapped_column(primary_key=True)
    journal: Mapped[str] = mapped_column(primary_key=True)
    base_model: Mapped[str | None]
    """What the state folder files the journal under. A migrated row has none until its journal is next opened."""


class Run(Owned, Record):
    """One model's training. The record outlasts the model."""

    __tablename__ = "runs"

    session_id: Mapped[str] = mapped_column(index=True)
    spec: Mapped[ModelSpec]
    base_identity: Mapped[BaseIdentity | None] = mapped_column(Identity)
    """What it began on. The first release did not record that."""
    last_request: Mapped[datetime] = mapped_column(default=now)
    corrupted: Mapped[bool] = mapped_column(default=False)
    history: Mapped[dict[str, Any] | None] = mapped_column(JSON, deferred=True)
    """What the `history` route answers. The dashboard draws the `CurveBlock`s."""
    name: Mapped[str | None]
    """Given by its user or kept from its parent, in place of the one that its script gave."""
    tags: Mapped[list[str] | None] = mapped_column(JSON)
    """Until they are edited, it has its session's."""
    hidden: Mapped[bool] = mapped_column(default=False)
    resumed_from: Mapped[str | None]
    """The path of the checkpoint that it loaded before its first step."""
    parent_id: Mapped[str | None]
    """The run of that checkpoint, if it has the same owner."""
    step: Mapped[int] = mapped_column(default=0)
    """Optimiser steps so far. This and `tokens` include those that led to `resumed_from`."""
    tokens: Mapped[int] = mapped_column(default=0)
    last_step: Mapped[datetime | None]
    loss_fn: Mapped[str | None]
    """Of its last step that had one."""
    failure: Mapped[str | None]
    """Why its last failed request failed."""
    latest: Mapped[dict[str, list[Any]] | None] = mapped_column(JSON)
    """The last step and value of each of its curves."""
    revision: Mapped[int] = mapped_column(default=0)
    """Goes up whenever its curves or rollouts change."""


class CurveBlock(Record):
    """The points of one figure of a run, over a range of steps. `curves.py` has their layout."""

    __tablename__ = "curve_blocks"

    run_id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    points: Mapped[bytes] = mapped_column(LargeBinary)


class Rollout(Record):
    """A sample of what a run's model said, as its script logged it."""

    __tablename__ = "rollouts"
    __table_args__ = (Index("ix_rollouts_step", "run_id", "step"),)

    run_id: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    step: Mapped[int]
    content: Mapped[str]
    """A JSON object."""


class Checkpoint(Owned, Record):
    """A named checkpoint, which a tinker:// path leads to."""

    __tablename__ = "checkpoints"

    path: Mapped[str] = mapped_column(unique=True)
    run_id: Mapped[str] = mapped_column(index=True)
    kind: Mapped[Kind] = mapped_column(Text)
    name: Mapped[str]
    spec: Mapped[ModelSpec]
    blob: Mapped[str] = mapped_column(index=True)
    """The folder of its files, which never change. Copies share one."""
    size: Mapped[int]
    base_identity: Mapped[BaseIdentity | None] = mapped_column(Identity)
    checksums: Mapped[dict[str, str] | None] = mapped_column(JSON)
    """Of the files of external weights. The first release recorded neither these nor `base_identity`."""
    public: Mapped[bool] = mapped_column(default=False)
    expires: Mapped[datetime | None] = mapped_column(index=True)
    step: Mapped[int | None]
    """Its run's step when it was saved. Unknown for uploads, and for those from before steps were recorded."""

    @classmethod
    def unexpired(cls) -> ColumnElement[bool]:
        return cls.expires.is_(None) | (cls.expires > now())


class BasePin(Record):
    """The base model that a journal's server last ran."""

    __tablename__ = "base_pins"

    journal: Mapped[str] = mapped_column(primary_key=True)
    base_identity: Mapped[BaseIdentity] = mapped_column(Identity)
    revision: Mapped[str | None]
    """What `--revision` said."""


class Deletion(Record):
    """A checkpoint that its owner has lately deleted, so that the same request succeeds when it is sent again."""

    __tablename__ = "deletions"

    path: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str]
    time: Mapped[datetime]


class Garbage(Record):
    """A folder of files to remove, as no checkpoint has it any more."""

    __tablename__ = "garbage"

    blob: Mapped[str] = mapped_column(primary_key=True)
