"""PEFT adapters on their way in, to become external checkpoints."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from math import prod
from pathlib import Path

from tinsmith.engine.catalog.checkpoints import Checkpoints
from tinsmith.errors import NotFoundError, UserError
from tinsmith.families.config import read_json
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.store.checksums import checksum_of
from tinsmith.store.errors import StoreError, storing
from tinsmith.store.folder import StateFolder
from tinsmith.store.journal import Damaged, Journal
from tinsmith.store.records import now
from tinsmith.weights.disk import sync
from tinsmith.weights.parameters import ModelSpec, base_shapes, trainable_shapes
from tinsmith.weights.peft import ADAPTER_FILES
from tinsmith.weights.peft_config import CONFIG, training_notes
from tinsmith.weights.peft_experts import count_fused_weights

log = logging.getLogger(__name__)
UPLOAD = "upload"
"""The kind of their journal entries, and the name that all of them are beneath."""
LIFETIME = timedelta(hours=2)
SLACK_BYTES = 4 << 20
CHECKSUMS = "checksums"
"""The folder, within an upload's, that has the checksum of each file under that file's name."""


@dataclass(frozen=True)
class Upload:
    """An adapter that a user has announced, and whose files may arrive until the deadline."""

    id: str
    owner: str
    spec: ModelSpec
    project_id: str | None
    deadline: float
    files: tuple[str, ...] = ADAPTER_FILES

    @property
    def expires(self) -> datetime:
        return datetime.fromtimestamp(self.deadline, UTC)


class Uploads:
    """The open uploads. One is started, receives each of its files, and is checked and stored when it is finished."""

    def __init__(
        self,
        settings: WorkerSettings,
        arch: ModelDescription,
        state: StateFolder,
        journal: Journal,
        checkpoints: Checkpoints,
    ) -> None:
        self._settings = settings
        self._arch = arch
        self._state = state
        self._journal = journal
        self._checkpoints = checkpoints
        self._open: dict[str, Upload] = {}
        self._damaged: dict[str, str] = {}
        """Why the journal's entries of these uploads could not be read."""
        self._finishing = asyncio.Lock()

    async def recover(self) -> None:
        for upload_id in self._state.uploads_set_aside():
            self._damaged[upload_id] = f"The upload {upload_id} was lost, as the journal was damaged; start it again."
        for name, upload in (await self._journal.read([UPLOAD], UPLOAD)).items():
            if isinstance(upload, Damaged):
                self._damaged[name.removeprefix(f"{UPLOAD}:")] = upload.message
            else:
                self._open[upload.id] = upload
        self._state.discard_all_but(self._state.uploads, {*self._open, *self._damaged})

    def __contains__(self, upload_id: str) -> bool:
        return upload_id in self._open or upload_id in self._damaged

    async def start(self, owner: str, spec: ModelSpec, project_id: str | None = None) -> Upload:
        self._require_rank(spec.rank)
        upload = Upload(str(uuid.uuid4()), owner, spec, project_id, (now() + LIFETIME).timestamp())
        await self._journal.write({(f"{UPLOAD}:{upload.id}", UPLOAD): upload})
        self._open[upload.id] = upload
        return upload

    def _require_rank(self, rank: int) -> None:
        most = self._settings.config.max_lora_rank
        if not 1 <= rank <= most:
            raise UserError(f"An upload must be a LoRA adapter with a rank from 1 to {most}, not {rank}.")

    def _find(self, owner: str, upload_id: str) -> Upload:
        if upload_id in self._damaged:
            raise StoreError(self._damaged[upload_id])
        upload = self._open.get(upload_id)
        if upload is None or upload.owner != owner:
            raise NotFoundError(f"The upload {upload_id} does not exist, or has ended.")
        return upload

    async def receive(self, owner: str, upload_id: str, name: str, chunks: AsyncIterator[bytes]) -> None:
        upload = self._find(owner, upload_id)
        if name not in upload.files:
            raise NotFoundError(f"An upload has no file {name}.")
        received = 0
        limit = self._size_limit(upload.spec) if name.endswith(".safetensors") else SLACK_BYTES
        with self._state.drafting() as draft, storing("The upload could not be written"):
            draft.mkdir()
            with (draft / name).open("wb") as file:
                async for chunk in chunks:
                    received += len(chunk)
                    if received > limit:
                        raise UserError(f"{name} is over {limit} bytes, more than an adapter of this shape can need.")
                    await asyncio.to_thread(file.write, chunk)
            await asyncio.to_thread(sync, draft / name)
            checksum = await asyncio.to_thread(_checksum, draft / name)
            folder = self._state.uploads / self._find(owner, upload_id).id
            (folder / CHECKSUMS).mkdir(parents=True, exist_ok=True)
            (folder / name).unlink(missing_ok=True)  # So that a kill leaves no file beside another one's checksum.
            (folder / CHECKSUMS / name).write_text(checksum)
            (draft / name).replace(folder / name)

    def _size_limit(self, spec: ModelSpec) -> int:
        """PEFT may save the embedding and the output layer beside an adapter. A pattern may raise any rank."""
        spec = replace(spec, rank=self._settings.config.max_lora_rank)
        largest_base_tensor = max(map(prod, base_shapes(self._arch).values()))
        adapter_weights = sum(map(prod, trainable_shapes(self._arch, spec).values()))
        adapter_weights *= 2  # Adapters that are joined into one are padded with zeros.
        adapter_weights += count_fused_weights(self._arch, spec)
        return 4 * (adapter_weights + 2 * largest_base_tensor) + SLACK_BYTES

    async def finish(self, owner: str, upload_id: str) -> str:
        async with self._finishing:
            with contextlib.suppress(NotFoundError):  # After a kill, one that has finished may still seem open.
                return await self._checkpoints.adopted(owner, upload_id)
            upload = self._find(owner, upload_id)
            folder = self._state.uploads / upload_id
            for name in upload.files:
                if not (folder / name).exists():
                    raise UserError(f"The upload lacks {name}; put it to its URL first.")
            await asyncio.to_thread(_require_as_received, folder, upload.files)
            spec = await self._checkpoints.check_upload(folder)
            self._require_rank(spec.rank)
            config = await asyncio.to_thread(read_json, folder / CONFIG)
            _require_as_announced(spec, upload.spec, ranks_may_differ=bool(config.get("rank_pattern")))
            path = await self._checkpoints.adopt(owner, upload.id, spec, upload.project_id, folder)
            self._close(upload)
            for note in training_notes(config):  # The SDK has no way to show a mere warning.
                log.warning("%s: %s", path, note)
            return path

    def _close(self, upload: Upload) -> None:
        self._open.pop(upload.id, None)
        self._journal.write_later({(f"{UPLOAD}:{upload.id}", UPLOAD): None})
        self._state.discard(self._state.uploads / upload.id)

    def sweep(self) -> None:
        for upload in [upload for upload in self._open.values() if upload.expires < now()]:
            self._close(upload)


def _checksum(file: Path) -> str:
    return checksum_of(file.open("rb"))


def _require_as_received(folder: Path, names: tuple[str, ...]) -> None:
    """Files that the first release received have no checksum."""
    with storing("The upload could not be read"):
        for name in names:
            recorded = folder / CHECKSUMS / name
            if recorded.exists() and recorded.read_bytes() != _checksum(folder / name).encode():
                raise UserError(f"{name} was damaged on the server's disk; put it to its URL again.")


def _require_as_announced(found: ModelSpec, announced: ModelSpec, ranks_may_differ: bool) -> None:
    """An upload's `lora_config` says nothing of the seed, alpha, head or modules."""
    expected = replace(announced, seed=found.seed, alpha=found.alpha, head=found.head, modules=found.modules)
    if ranks_may_differ:
        expected = replace(expected, rank=found.rank)
    for key, value in vars(expected).items():
        if getattr(found, key) != value:
            raise UserError(f"The adapter has {key} {getattr(found, key)}, but lora_config said {value}.")
