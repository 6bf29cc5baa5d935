"""Named checkpoints: saving, finding, sharing, copying, expiring and downloading them."""

import asyncio
import logging
import re
import uuid
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa

from tinsmith.engine.catalog import exports
from tinsmith.engine.catalog.runs import in_projects, owned_run
from tinsmith.engine.outcomes import Saved
from tinsmith.engine.requests import SaveCheckpoint
from tinsmith.engine.sessions import model_id_of, session_of
from tinsmith.errors import NotFoundError, UserError
from tinsmith.store import database
from tinsmith.store.blobs import Blobs
from tinsmith.store.database import Database, Page, Transaction
from tinsmith.store.errors import StoreError
from tinsmith.store.folder import StateFolder, model_identity
from tinsmith.store.records import Checkpoint, Garbage, Kind, Run, Session, now
from tinsmith.weights.architecture import Architecture
from tinsmith.weights.parameters import ModelSpec

log = logging.getLogger(__name__)
NAME = re.compile(r"(?!\.+$)[^/\\?#%\x00-\x1f\x7f]{1,255}")
"""A name must survive being put, unescaped, into a URL's path."""
LONGEST_TTL = 10 * 366 * 24 * 3600


@dataclass(frozen=True)
class Source:
    """Where a checkpoint's files are."""

    path: str
    blob: str
    exported: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint.path, checkpoint.blob, checkpoint.kind == "external_weights")


def check_save(request: SaveCheckpoint) -> None:
    if not NAME.fullmatch(request.name):
        raise UserError(
            f"{request.name[:300]!r} cannot name a checkpoint; use 1 to 255 characters, not all dots, "
            "and none of / \\ ? # %."
        )
    _expiry(request.ttl_seconds)
    for key in request.recipients:
        exports.age_recipient(key)


def _expiry(ttl_seconds: int | None) -> datetime | None:
    if ttl_seconds is None:
        return None
    if not 1 <= ttl_seconds <= LONGEST_TTL:
        raise UserError(f"ttl_seconds is {ttl_seconds}, and must be from 1 second to ten years.")
    return now() + timedelta(seconds=ttl_seconds)


class Checkpoints:
    def __init__(self, db: Database, blobs: Blobs, state: StateFolder, base_model: str, arch: Architecture) -> None:
        self._db = db
        self._blobs = blobs
        self._state = state
        self._base_model = base_model
        self._arch = arch
        self._doubtful: set[str] = set()
        """Blobs whose transaction failed, and may yet have been committed."""

    async def commit(self, owner: str, run_id: str, request: SaveCheckpoint, blob: str, folder: Path) -> Saved:
        """Make a checkpoint of a folder that the worker wrote. Repeating this with the same `blob` changes nothing."""
        path = _path(run_id, request.kind, request.name)
        existing = await self._db.run(lambda sql: sql.scalar(_at(path)))
        if existing and existing.blob == blob:
            return Saved(path, request.kind, existing.size)
        if existing and request.kind != "sampler_weights" and not request.overwrite:
            advice = ", or pass overwrite=True" if request.kind == "weights" else ", or delete it first"
            raise UserError(f"The checkpoint {path} already exists; choose another name{advice}.")
        with self._state.drafting() as exported:
            if request.kind == "external_weights":
                await asyncio.to_thread(exports.export, folder, exported, self._base_model, request.recipients)
            size = await self._put(blob, exported if request.kind == "external_weights" else folder)
        details = {"expires": _expiry(request.ttl_seconds), "user_metadata": request.user_metadata}

        def record(sql: Transaction) -> None:
            _record(sql, owned_run(sql, owner, run_id), request.kind, request.name, blob, size, **details)

        try:
            await self._db.run(record)
        except StoreError:
            self._doubtful.add(blob)
            raise
        await self._collect_garbage()
        return Saved(path, request.kind, size)

    async def has(self, blob: str) -> bool:
        return await self._db.run(partial(_in_use, blob))

    async def _put(self, blob: str, folder: Path) -> int:
        try:
            return await asyncio.to_thread(self._blobs.put, blob, folder)
        except UserError:
            await asyncio.to_thread(self._blobs.remove, blob)
            raise

    async def adopt(self, owner: str, key: str, spec: ModelSpec, project_id: str | None, folder: Path) -> str:
        """Make an external checkpoint of uploaded files, in a run of its own that `key` names."""
        size = await self._put(key, folder)

        def record(sql: Transaction) -> str:
            run = _holding_run(sql, owner, model_id_of(key, 0), self._base_model, spec, project_id)
            return _record(sql, run, "external_weights", "upload", key, size)

        return await self._db.run(record)

    async def adopted(self, owner: str, key: str) -> str:
        return (await self.get(owner, _path(model_id_of(key, 0), "external_weights", "upload"))).path

    async def get(self, owner: str, path: str) -> Checkpoint:
        """The caller's own, or a published one."""
        return await self._db.run(lambda sql: _find(sql, path, _visible_to(owner)))

    async def loadable(self, owner: str, path: str, optimizer: bool = False) -> Checkpoint:
        checkpoint = await self.get(owner, path)
        if model_identity(checkpoint.base_model) != model_identity(self._base_model):
            raise UserError(f"{path} was trained on {checkpoint.base_model}, and this server runs {self._base_model}.")
        if optimizer and checkpoint.kind != "weights":
            raise UserError(f"{path} holds no optimiser state; load it without the optimiser.")
        return checkpoint

    async def fetch(self, source: Source, folder: Path) -> None:
        """Make a local copy, in the format that the worker loads."""
        with self._state.drafting() as files, self._state.drafting() as imported:
            await asyncio.to_thread(self._blobs.get, source.blob, files)
            if source.exported:
                await asyncio.to_thread(exports.import_files, files, imported, self._base_model, self._arch)
            await self._state.keep(imported if source.exported else files, folder)

    async def of_run(self, owner: str, run_id: str) -> list[Checkpoint]:
        """Of another owner's run, only the published ones."""

        def read(sql: Transaction) -> list[Checkpoint]:
            conditions = (Checkpoint.run_id == run_id, _visible_to(owner), Checkpoint.unexpired())
            if not (found := list(sql.scalars(database.newest_first(Checkpoint, *conditions)))):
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
        kind: Kind | None = None,
        user_metadata: Mapping[str, str] | None = None,
        base_models: Collection[str] | None = None,
        project_ids: Collection[str] | None = None,
        published_too: bool = False,
        owners: Collection[str] | None = None,
        limit: int = 50,
        after: tuple[datetime, str] | None = None,
    ) -> list[Checkpoint]:
        conditions = [_visible_to(owner) if published_too else Checkpoint.owner == owner, Checkpoint.unexpired()]
        if kind is not None:
            conditions.append(Checkpoint.kind == kind)
        if base_models is not None:
            conditions.append(Checkpoint.base_model.in_(base_models))
        if owners is not None:
            conditions.append(Checkpoint.owner.in_(owners))
        if project_ids is not None:
            conditions.append(Checkpoint.run_id.in_(sa.select(Run.id).where(in_projects(list(project_ids)))))
        return await self._db.run(lambda sql: database.search(sql, Checkpoint, conditions, user_metadata, limit, after))

    async def delete(self, owner: str, path: str) -> None:
        await self._db.run(lambda sql: _delete(sql, _find(sql, path, Checkpoint.owner == owner)))
        await self._collect_garbage()

    async def publish(self, owner: str, path: str, public: bool) -> None:
        await self._db.run(lambda sql: setattr(_find(sql, path, Checkpoint.owner == owner), "public", public))

    async def set_ttl(self, owner: str, path: str, ttl_seconds: int | None) -> None:
        expires = _expiry(ttl_seconds)
        await self._db.run(lambda sql: setattr(_find(sql, path, Checkpoint.owner == owner), "expires", expires))

    async def copy(
        self,
        owner: str,
        path: str,
        *,
        project_id: str | None = None,
        session_id: str | None = None,
        model_seq_id: int | None = None,
        ttl_seconds: int | None = None,
        idempotency_key: str | None = None,
    ) -> str:
        """The copy shares the files, and has a run of its own: in the given session, or else in a new one."""
        expires = _expiry(ttl_seconds)
        new = uuid.uuid5(uuid.NAMESPACE_URL, repr((owner, path, idempotency_key))) if idempotency_key else uuid.uuid4()
        run_id = model_id_of(session_id or str(new), model_seq_id or 0)

        def record(sql: Transaction) -> str:
            source = _find(sql, path, _visible_to(owner))
            if session_id:
                database.owned(sql, Session, owner, session_id, "session")
            if sql.get(Run, run_id):
                earlier = sql.scalar(_at(_path(run_id, source.kind, source.name)))
                if earlier is None or earlier is source or earlier.blob != source.blob:
                    raise UserError(f"The training run {run_id} already exists; give another model_seq_id.")
            run = _holding_run(sql, owner, run_id, source.base_model, source.spec, project_id)
            details = {"expires": expires, "user_metadata": source.user_metadata}
            return _record(sql, run, source.kind, source.name, source.blob, source.size, **details)

        return await self._db.run(record)

    async def files(self, owner: str, path: str) -> dict[str, int]:
        return await asyncio.to_thread(self._blobs.sizes, (await self._external(owner, path)).blob)

    async def _external(self, owner: str, path: str) -> Checkpoint:
        checkpoint = await self.get(owner, path)
        if checkpoint.kind != "external_weights":
            raise UserError(f"{path} has no files to download; export it with save_weights_external first.")
        return checkpoint

    async def read(self, owner: str, path: str, name: str) -> AsyncIterator[bytes]:
        blob = (await self._external(owner, path)).blob
        if name not in await asyncio.to_thread(self._blobs.sizes, blob):
            raise NotFoundError(f"{path} has no file {name}.")
        return exports.stream(await asyncio.to_thread(self._blobs.open, blob, name))

    async def archive(self, owner: str, path: str) -> AsyncIterator[bytes]:
        """A tar of the files that an export would give."""
        checkpoint = await self.get(owner, path)
        with self._state.drafting() as files, self._state.drafting() as exported:
            await asyncio.to_thread(self._blobs.get, checkpoint.blob, files)
            if not (ready := checkpoint.kind == "external_weights"):
                await asyncio.to_thread(exports.export, files, exported, checkpoint.base_model)
            return exports.stream(await asyncio.to_thread(exports.open_as_tar, files if ready else exported))

    async def sweep(self) -> None:
        for blob in list(self._doubtful):
            if not await self.has(blob):
                await asyncio.to_thread(self._blobs.remove, blob)
            self._doubtful.discard(blob)
        await self._db.run(_delete_expired)
        await self._collect_garbage()

    async def _collect_garbage(self) -> None:
        """What cannot be removed now stays listed for the next sweep."""
        try:
            for blob in await self._db.run(lambda sql: sql.scalars(sa.select(Garbage.blob)).all()):
                await asyncio.to_thread(self._blobs.remove, blob)
                await self._db.run(partial(_strike_off, blob))
        except StoreError as error:
            log.warning("%s", error)


def _path(run_id: str, kind: Kind, name: str) -> str:
    return f"tinker://{run_id}/{kind}/{name}"


def _visible_to(owner: str) -> sa.ColumnElement[bool]:
    return (Checkpoint.owner == owner) | Checkpoint.public


def _at(path: str) -> sa.Select[Any]:
    return sa.select(Checkpoint).where(Checkpoint.path == path, Checkpoint.unexpired())


def _find(sql: Transaction, path: str, allowed: sa.ColumnElement[bool]) -> Checkpoint:
    if (checkpoint := sql.scalar(_at(path).where(allowed))) is None:
        raise NotFoundError(f"The checkpoint {path} does not exist, or has expired.")
    return checkpoint


def _in_use(blob: str, sql: Transaction) -> bool:
    return sql.scalar(sa.select(Checkpoint.id).where(Checkpoint.blob == blob).limit(1)) is not None


def _delete(sql: Transaction, checkpoint: Checkpoint) -> None:
    sql.delete(checkpoint)
    if not _in_use(checkpoint.blob, sql):
        sql.merge(Garbage(blob=checkpoint.blob))


def _delete_expired(sql: Transaction) -> None:
    for checkpoint in sql.scalars(sa.select(Checkpoint).where(Checkpoint.expires <= now())).all():
        _delete(sql, checkpoint)


def _strike_off(blob: str, sql: Transaction) -> None:
    sql.execute(sa.delete(Garbage).where(Garbage.blob == blob))


def _record(sql: Transaction, run: Run, kind: Kind, name: str, blob: str, size: int, **details: object) -> str:
    """Add a checkpoint, in place of any other with its path."""
    path = _path(run.id, kind, name)
    if previous := sql.scalar(sa.select(Checkpoint).where(Checkpoint.path == path)):
        if previous.blob == blob:
            return path
        _delete(sql, previous)
    inherited = {"run_id": run.id, "owner": run.owner, "base_model": run.base_model, "spec": run.spec}
    own = {"id": str(uuid.uuid4()), "path": path, "kind": kind, "name": name, "blob": blob, "size": size}
    sql.add(Checkpoint(**inherited, **own, **details))
    return path


def _holding_run(
    sql: Transaction, owner: str, run_id: str, base_model: str, spec: ModelSpec, project_id: str | None
) -> Run:
    """A run that only holds a checkpoint, and a finished session for it unless there is one."""
    session_id, common = session_of(run_id), {"owner": owner, "base_model": base_model}
    if sql.get(Session, session_id) is None:
        sql.add(Session(id=session_id, project_id=project_id, status="success", **common))
    if (run := sql.get(Run, run_id)) is None:
        sql.add(run := Run(id=run_id, session_id=session_id, spec=spec, **common))
    return run
