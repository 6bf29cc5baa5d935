"""The queries on the table of checkpoints, and on the list of blobs that no checkpoint uses any more."""

import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from tinsmith.errors import NotFoundError, UserError
from tinsmith.store import database
from tinsmith.store.database import Database, Page, Transaction
from tinsmith.store.records import Checkpoint, Deletion, Garbage, Kind, Run, Session, now
from tinsmith.store.runs import in_projects, owned_run
from tinsmith.store.sessions import owned_session
from tinsmith.weights.identity import BaseIdentity
from tinsmith.weights.parameters import ModelSpec

DELETIONS_KEPT = timedelta(days=1)


@dataclass(frozen=True)
class NewCheckpoint:
    """What a checkpoint's record does not take from its run."""

    kind: Kind
    name: str
    blob: str
    size: int
    expires: datetime | None = None
    user_metadata: dict[str, str] | None = None
    base_identity: BaseIdentity | None = None
    checksums: dict[str, str] | None = None
    step: int | None = None


@dataclass(frozen=True)
class HoldingRun:
    """A run that never trains, and only gives an uploaded or copied checkpoint its path."""

    owner: str
    session_id: str
    run_id: str
    project_id: str | None


def checkpoint_path(run_id: str, kind: Kind, name: str) -> str:
    return f"tinker://{run_id}/{kind}/{name}"


class CheckpointTable:
    """Reads and writes the records of checkpoints. Each method is one transaction.

    An expired checkpoint is never returned, even before it has been deleted.
    """

    def __init__(self, db: Database) -> None:
        self._db = db

    async def at(self, path: str) -> Checkpoint | None:
        """Whoever owns it."""
        return await self._db.run(lambda sql: sql.scalar(_at(path)))

    async def get(self, owner: str, path: str) -> Checkpoint:
        """The owner's, or a published one."""
        return await self._db.run(lambda sql: _find(sql, path, _visible_to(owner)))

    async def add(self, owner: str, run_id: str, new: NewCheckpoint) -> None:
        await self._db.run(lambda sql: _add(sql, owned_run(sql, owner, run_id), new))

    async def add_upload(self, holder: HoldingRun, base_model: str, spec: ModelSpec, new: NewCheckpoint) -> str:
        """Returns its path."""

        def write(sql: Transaction) -> str:
            return _add(sql, _holding_run(sql, holder, base_model, spec, new.base_identity), new)

        return await self._db.run(write)

    async def copy(self, path: str, holder: HoldingRun, expires: datetime | None, *, existing_session: bool) -> str:
        """Returns the path of the copy, which shares the blob. Repeating this changes nothing."""

        def write(sql: Transaction) -> str:
            source = _find(sql, path, _visible_to(holder.owner))
            if existing_session:
                owned_session(sql, holder.owner, holder.session_id)
            if sql.get(Run, holder.run_id):
                earlier = sql.scalar(_at(checkpoint_path(holder.run_id, source.kind, source.name)))
                is_repeat = earlier is not None and earlier is not source and earlier.blob == source.blob
                if not is_repeat:
                    raise UserError(f"The training run {holder.run_id} already exists; give another model_seq_id.")
            run = _holding_run(sql, holder, source.base_model, source.spec, source.base_identity)
            copy = NewCheckpoint(
                source.kind,
                source.name,
                source.blob,
                source.size,
                expires,
                source.user_metadata,
                source.base_identity,
                source.checksums,
                source.step,
            )
            return _add(sql, run, copy)

        return await self._db.run(write)

    async def of_run(self, owner: str, run_id: str) -> list[Checkpoint]:
        """Of another owner's run, only the published ones."""
        conditions = (Checkpoint.run_id == run_id, _visible_to(owner), Checkpoint.unexpired())

        def read(sql: Transaction) -> list[Checkpoint]:
            found = list(sql.scalars(database.newest_first(Checkpoint, *conditions)))
            if not found:
                owned_run(sql, owner, run_id)
            return found

        return await self._db.run(read)

    async def page(self, owner: str, limit: int, offset: int) -> Page[Checkpoint]:
        query = database.newest_first(Checkpoint, Checkpoint.owner == owner, Checkpoint.unexpired())
        return await self._db.run(lambda sql: database.page(sql, query, limit, offset))

    async def search(
        self,
        owner: str,
        *,
        kind: Kind | None,
        user_metadata: Mapping[str, str] | None,
        base_models: Collection[str] | None,
        project_ids: Collection[str] | None,
        published_too: bool,
        owners: Collection[str] | None,
        limit: int,
        after: tuple[datetime, str] | None,
    ) -> list[Checkpoint]:
        conditions = [Checkpoint.unexpired()]
        if published_too:
            conditions.append(_visible_to(owner))
        else:
            conditions.append(Checkpoint.owner == owner)
        if kind is not None:
            conditions.append(Checkpoint.kind == kind)
        if base_models is not None:
            conditions.append(Checkpoint.base_model.in_(base_models))
        if owners is not None:
            conditions.append(Checkpoint.owner.in_(owners))
        if project_ids is not None:
            conditions.append(Checkpoint.run_id.in_(sa.select(Run.id).where(in_projects(list(project_ids)))))
        return await self._db.run(lambda sql: database.search(sql, Checkpoint, conditions, user_metadata, limit, after))

    async def set_public(self, owner: str, path: str, public: bool) -> None:
        def write(sql: Transaction) -> None:
            _find(sql, path, Checkpoint.owner == owner).public = public

        await self._db.run(write)

    async def set_expiry(self, owner: str, path: str, expires: datetime | None) -> None:
        def write(sql: Transaction) -> None:
            _find(sql, path, Checkpoint.owner == owner).expires = expires

        await self._db.run(write, frees_space=True)

    async def delete(self, owner: str, path: str) -> None:
        """Repeating this changes nothing. A client whose answer was lost cannot say that it is a repeat."""

        def write(sql: Transaction) -> None:
            earlier = sql.get(Deletion, path)
            if earlier and earlier.owner == owner and sql.scalar(_at(path)) is None:
                return
            _delete(sql, _find(sql, path, Checkpoint.owner == owner))
            sql.merge(Deletion(path=path, owner=owner, time=now()))

        await self._db.run(write, frees_space=True)

    async def delete_expired(self) -> None:
        def write(sql: Transaction) -> None:
            for checkpoint in sql.scalars(sa.select(Checkpoint).where(Checkpoint.expires <= now())).all():
                _delete(sql, checkpoint)
            sql.execute(sa.delete(Deletion).where(Deletion.time < now() - DELETIONS_KEPT))

        await self._db.run(write, frees_space=True)

    async def uses_blob(self, blob: str) -> bool:
        return await self._db.run(lambda sql: _uses_blob(sql, blob))

    async def checksums(self, blob: str) -> dict[str, str] | None:
        query = sa.select(Checkpoint.checksums).where(Checkpoint.blob == blob).limit(1)
        return await self._db.run(lambda sql: sql.scalar(query))

    async def garbage(self) -> list[str]:
        """The blobs whose last checkpoint has been deleted, and whose files may still be there."""
        return await self._db.run(lambda sql: list(sql.scalars(sa.select(Garbage.blob))))

    async def forget_garbage(self, blob: str) -> None:
        await self._db.run(lambda sql: sql.execute(sa.delete(Garbage).where(Garbage.blob == blob)), frees_space=True)


def _visible_to(owner: str) -> sa.ColumnElement[bool]:
    return (Checkpoint.owner == owner) | Checkpoint.public


def _at(path: str) -> sa.Select[Any]:
    return sa.select(Checkpoint).where(Checkpoint.path == path, Checkpoint.unexpired())


def _find(sql: Transaction, path: str, allowed: sa.ColumnElement[bool]) -> Checkpoint:
    checkpoint = sql.scalar(_at(path).where(allowed))
    if checkpoint is None:
        raise NotFoundError(f"The checkpoint {path} does not exist, or has expired.")
    return checkpoint


def _uses_blob(sql: Transaction, blob: str) -> bool:
    return sql.scalar(sa.select(Checkpoint.id).where(Checkpoint.blob == blob).limit(1)) is not None


def _delete(sql: Transaction, checkpoint: Checkpoint) -> None:
    sql.delete(checkpoint)
    if not _uses_blob(sql, checkpoint.blob):
        sql.merge(Garbage(blob=checkpoint.blob))


def _add(sql: Transaction, run: Run, new: NewCheckpoint) -> str:
    """Add a checkpoint in place of any other with its path, and return the path."""
    path = checkpoint_path(run.id, new.kind, new.name)
    previous = sql.scalar(sa.select(Checkpoint).where(Checkpoint.path == path))
    if previous and previous.blob == new.blob:
        return path
    if previous:
        _delete(sql, previous)
    checkpoint = Checkpoint(
        id=str(uuid.uuid4()),
        path=path,
        run_id=run.id,
        owner=run.owner,
        base_model=run.base_model,
        spec=run.spec,
        kind=new.kind,
        name=new.name,
        blob=new.blob,
        size=new.size,
        expires=new.expires,
        user_metadata=new.user_metadata,
        step=new.step,
        base_identity=new.base_identity,
        checksums=new.checksums,
    )
    sql.add(checkpoint)
    return path


def _holding_run(
    sql: Transaction, holder: HoldingRun, base_model: str, spec: ModelSpec, base_identity: BaseIdentity | None
) -> Run:
    """Find or add the run, and a finished session for it unless there is one."""
    if sql.get(Session, holder.session_id) is None:
        session = Session(
            id=holder.session_id,
            owner=holder.owner,
            base_model=base_model,
            project_id=holder.project_id,
            status="success",
        )
        sql.add(session)
    run = sql.get(Run, holder.run_id)
    if run is None:
        run = Run(
            id=holder.run_id,
            owner=holder.owner,
            base_model=base_model,
            session_id=holder.session_id,
            spec=spec,
            base_identity=base_identity,
        )
        sql.add(run)
    return run
