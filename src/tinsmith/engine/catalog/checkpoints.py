"""Named checkpoints: saving, finding, sharing, copying, expiring and downloading them."""

import asyncio
import logging
import re
import uuid
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Self

from tinsmith.engine.catalog import exports
from tinsmith.engine.outcomes import Saved
from tinsmith.engine.requests import SaveCheckpoint
from tinsmith.engine.sessions import model_id_of
from tinsmith.errors import NotFoundError, UserError
from tinsmith.families.description import ModelDescription
from tinsmith.store.blobs import Blobs
from tinsmith.store.checkpoints import CheckpointTable, HoldingRun, NewCheckpoint, checkpoint_path
from tinsmith.store.checksums import checksum_of, checksums_in, require_all_files, require_intact, require_match
from tinsmith.store.database import Database, Page
from tinsmith.store.errors import StoreError
from tinsmith.store.folder import StateFolder, model_identity
from tinsmith.store.records import Checkpoint, Kind, now
from tinsmith.weights.identity import BaseIdentity, require_same_base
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
    """The catalog of named checkpoints: each is a record in the database and a blob of files in the store.

    Files are stored before their record is committed, and removed after it is deleted, so no record lacks its files.
    Each base model has an object of this class. All see the same catalog, and each saves and loads for its own model,
    whose source is `base_model`. Clients know it by `name`, if that is given.
    """

    def __init__(
        self,
        db: Database,
        blobs: Blobs,
        state: StateFolder,
        base_model: str,
        arch: ModelDescription,
        base_identity: BaseIdentity | None = None,
        allow_other_base: bool = False,
        name: str | None = None,
    ) -> None:
        self._name = name or base_model
        self._table = CheckpointTable(db)
        self._blobs = blobs
        self._state = state
        self._base_model = base_model
        self._arch = arch
        self._base_identity = base_identity
        self._allow_other_base = allow_other_base
        self._doubtful: set[str] = set()
        """Blobs whose transaction failed, and may yet have been committed, or of which a failed save left a part."""
        self._undeletable: set[str] = set()
        """Blobs whose failed removal has been logged."""

    async def commit(
        self, owner: str, run_id: str, request: SaveCheckpoint, blob: str, folder: Path, step: int | None = None
    ) -> Saved:
        """Make a checkpoint of a folder that the worker wrote. Repeating this with the same `blob` changes nothing."""
        path = checkpoint_path(run_id, request.kind, request.name)
        existing = await self._table.at(path)
        if existing and existing.blob == blob:
            return Saved(path, request.kind, existing.size)
        if existing and request.kind != "sampler_weights" and not request.overwrite:
            advice = ", or pass overwrite=True" if request.kind == "weights" else ", or delete it first"
            raise UserError(f"The checkpoint {path} already exists; choose another name{advice}.")
        checksums = None
        if request.kind == "external_weights":
            with self._state.drafting() as exported:
                await asyncio.to_thread(exports.export, folder, exported, self._base_model, request.recipients)
                checksums = await asyncio.to_thread(checksums_in, exported)
                size = await self._put(blob, exported)
        else:
            size = await self._put(blob, folder)
        expires = _expiry(request.ttl_seconds)
        new = NewCheckpoint(
            request.kind, request.name, blob, size, expires, request.user_metadata, self._base_identity, checksums, step
        )
        try:
            await self._table.add(owner, run_id, new)
        except StoreError:
            self._doubtful.add(blob)
            raise
        await self._collect_garbage()
        return Saved(path, request.kind, size)

    async def has(self, blob: str) -> bool:
        return await self._table.uses_blob(blob)

    async def _put(self, blob: str, folder: Path) -> int:
        self._doubtful.discard(blob)  # The sweep must not remove what a second attempt is storing.
        try:
            return await asyncio.to_thread(self._blobs.put, blob, folder)
        except UserError:
            if not await self._try_to_remove(blob):
                self._doubtful.add(blob)
            raise

    async def _try_to_remove(self, blob: str) -> bool:
        try:
            await asyncio.to_thread(self._blobs.remove, blob)
        except StoreError as error:
            if blob not in self._undeletable:
                log.warning("%s The server keeps trying.", error)
            self._undeletable.add(blob)
            return False
        self._undeletable.discard(blob)
        return True

    async def adopt(self, owner: str, key: str, spec: ModelSpec, project_id: str | None, folder: Path) -> str:
        """Make an external checkpoint of uploaded files, in a run of its own that `key` names."""
        checksums = await asyncio.to_thread(checksums_in, folder)
        size = await self._put(key, folder)
        holder = HoldingRun(owner, session_id=key, run_id=model_id_of(key, 0), project_id=project_id)
        new = NewCheckpoint(
            "external_weights", "upload", blob=key, size=size, base_identity=self._base_identity, checksums=checksums
        )
        return await self._table.add_upload(holder, self._name, spec, new)

    async def adopted(self, owner: str, key: str) -> str:
        """The path of what `adopt` made. Raises `NotFoundError` if it has not."""
        checkpoint = await self.get(owner, checkpoint_path(model_id_of(key, 0), "external_weights", "upload"))
        return checkpoint.path

    async def get(self, owner: str, path: str) -> Checkpoint:
        """The caller's own, or a published one."""
        return await self._table.get(owner, path)

    async def loadable(self, owner: str, path: str, optimizer: bool = False) -> Checkpoint:
        checkpoint = await self.get(owner, path)
        if not self._allow_other_base:
            self._require_own_base(checkpoint)
        if optimizer and checkpoint.kind != "weights":
            raise UserError(f"{path} holds no optimiser state; load it without the optimiser.")
        return checkpoint

    def has_weights_of(self, checkpoint: Checkpoint) -> bool:
        """Whether a checkpoint records the very weights of this base model."""
        trained_on = checkpoint.base_identity
        if trained_on is None or self._base_identity is None:
            return False
        return trained_on.fingerprint == self._base_identity.fingerprint

    def is_own(self, checkpoint: Checkpoint) -> bool:
        """Whether a checkpoint was trained on this base model."""
        try:
            self._require_own_base(checkpoint)
        except UserError:
            return False
        return True

    def _require_own_base(self, checkpoint: Checkpoint) -> None:
        """A checkpoint that records no identity goes by the name. So may a whole model, which replaces every weight."""
        trained_on = checkpoint.base_identity
        same_name = model_identity(checkpoint.base_model) in map(model_identity, [self._name, self._base_model])
        is_random = trained_on is not None and trained_on.is_random
        if same_name and not checkpoint.spec.is_lora and not is_random:
            return
        if trained_on and self._base_identity:
            require_same_base(checkpoint.path, trained_on, self._base_identity)
        elif not same_name:
            raise UserError(
                f"{checkpoint.path} was trained on {checkpoint.base_model}, and this server runs {self._name}. "
                "Start the server with that --base-model, or with --allow-other-base to use it on this one."
            )
        elif self._base_identity and self._base_identity.quantize:  # The first release had no such flag.
            raise UserError(
                f"{checkpoint.path} was trained on weights that were not rounded to {self._base_identity.quantize}. "
                "Start the server without --quantize, or with --allow-other-base to use it on these."
            )

    async def check_upload(self, folder: Path) -> ModelSpec:
        """Refuse an adapter that this server could not load."""
        required_base = None if self._allow_other_base else self._base_identity
        with self._state.drafting() as trial:
            return await asyncio.to_thread(self._import, folder, trial, required_base)

    def _import(self, files: Path, folder: Path, required_base: BaseIdentity | None = None) -> ModelSpec:
        commit = self._base_identity.commit if self._base_identity else None
        return exports.import_files(files, folder, self._base_model, self._arch, commit, required_base)

    async def fetch(self, source: Source, folder: Path) -> None:
        """Make a local copy, in the format that the worker loads."""
        with self._state.drafting() as files, self._state.drafting() as imported:
            await asyncio.to_thread(self._blobs.get, source.blob, files)
            if source.exported:
                await asyncio.to_thread(require_intact, files, await self._table.checksums(source.blob))
                await asyncio.to_thread(self._import, files, imported)
                await self._state.keep(imported, folder)
            else:
                await self._state.keep(files, folder)

    async def of_run(self, owner: str, run_id: str) -> list[Checkpoint]:
        """Of another owner's run, only the published ones."""
        return await self._table.of_run(owner, run_id)

    async def page(self, owner: str, limit: int, offset: int) -> Page[Checkpoint]:
        return await self._table.page(owner, limit, offset)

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
        return await self._table.search(
            owner,
            kind=kind,
            user_metadata=user_metadata,
            base_models=base_models,
            project_ids=project_ids,
            published_too=published_too,
            owners=owners,
            limit=limit,
            after=after,
        )

    async def delete(self, owner: str, path: str) -> None:
        await self._table.delete(owner, path)
        await self._collect_garbage()

    async def publish(self, owner: str, path: str, public: bool) -> None:
        await self._table.set_public(owner, path, public)

    async def set_ttl(self, owner: str, path: str, ttl_seconds: int | None) -> None:
        await self._table.set_expiry(owner, path, _expiry(ttl_seconds))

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
        if session_id:
            holding_session = session_id
        elif idempotency_key:  # A repeated request finds the session of the first one.
            holding_session = str(uuid.uuid5(uuid.NAMESPACE_URL, repr((owner, path, idempotency_key))))
        else:
            holding_session = str(uuid.uuid4())
        holder = HoldingRun(owner, holding_session, model_id_of(holding_session, model_seq_id or 0), project_id)
        return await self._table.copy(path, holder, expires, existing_session=bool(session_id))

    async def files(self, owner: str, path: str) -> dict[str, int]:
        """The names and sizes of the files of external weights."""
        checkpoint = await self._external(owner, path)
        sizes = await asyncio.to_thread(self._blobs.sizes, checkpoint.blob)
        require_all_files(sizes, checkpoint.checksums or {})
        return sizes

    async def _external(self, owner: str, path: str) -> Checkpoint:
        checkpoint = await self.get(owner, path)
        if checkpoint.kind != "external_weights":
            raise UserError(f"{path} has no files to download; export it with save_weights_external first.")
        return checkpoint

    async def read(self, owner: str, path: str, name: str) -> AsyncIterator[bytes]:
        """The file is checked first, as a download that has begun can no longer say what is wrong."""
        checkpoint = await self._external(owner, path)
        blob = checkpoint.blob
        if name not in await self.files(owner, path):
            raise NotFoundError(f"{path} has no file {name}.")
        if checkpoint.checksums is not None:
            found = await asyncio.to_thread(lambda: checksum_of(self._blobs.open(blob, name)))
            require_match(name, found, checkpoint.checksums)
        return exports.stream(await asyncio.to_thread(self._blobs.open, blob, name))

    async def archive(self, owner: str, path: str) -> AsyncIterator[bytes]:
        """A tar of the files that an export would give."""
        checkpoint = await self.get(owner, path)
        with self._state.drafting() as files, self._state.drafting() as exported:
            await asyncio.to_thread(self._blobs.get, checkpoint.blob, files)
            await asyncio.to_thread(require_intact, files, checkpoint.checksums)
            folder = files
            if checkpoint.kind != "external_weights":
                base_model = None if checkpoint.base_identity else checkpoint.base_model  # An identity finds its own.
                await asyncio.to_thread(exports.export, files, exported, base_model)
                folder = exported
            return exports.stream(await asyncio.to_thread(exports.open_as_tar, folder))

    async def sweep(self) -> None:
        """Delete expired checkpoints, and the files that no record names."""
        for blob in list(self._doubtful):
            if await self.has(blob) or await self._try_to_remove(blob):
                self._doubtful.discard(blob)
        await self._table.delete_expired()
        await self._collect_garbage()

    async def _collect_garbage(self) -> None:
        """What cannot be removed now stays listed for the next sweep."""
        try:
            for blob in await self._table.garbage():
                if await self._try_to_remove(blob):
                    await self._table.forget_garbage(blob)
        except StoreError as error:
            log.warning("%s", error)
