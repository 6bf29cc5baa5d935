"""The state folder: its lock, its layout, and moving whole folders in and out of it."""

import asyncio
import contextlib
import copy
import fcntl
import hashlib
import logging
import re
import secrets
import shutil
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from tinsmith.errors import UserError
from tinsmith.store.errors import StoreError, newer_format, storing
from tinsmith.store.reserve import Reserve
from tinsmith.weights.disk import sync

log = logging.getLogger(__name__)
VERSION = 1
"""Of the folder's layout, and of the journal's table."""
HEX_KEY = re.compile(r"(?:[0-9a-fA-F]{2}){16,}")
"""What the files `secret` and `id` hold."""


def digest(text: str) -> str:
    """A file name for any text, so that no name of a client's reaches the file system."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def model_identity(base_model: str) -> str:
    """The same for every way to spell the path of one folder."""
    folder = Path(base_model).expanduser()
    if folder.is_dir():
        return str(folder.resolve())
    return base_model


def require_known_version(root: Path) -> None:
    """A folder without a version is a new one."""
    file = root / "version"
    if not file.exists():
        return
    version = file.read_text(errors="replace").strip()
    if not version.isdecimal():
        raise StoreError(f"{file} is damaged, as it holds no number; remove it, and it will be written again.")
    if version != str(VERSION):
        reason = f"it has format version {version}, and this Tinsmith reads {VERSION}"
        raise newer_format(f"The state folder {root}", reason)


def _write(path: Path, text: str) -> None:
    draft = path.with_suffix(".new")
    draft.touch(mode=0o600)
    draft.write_text(text)
    sync(draft)
    draft.rename(path)


def _read_or_replace(path: Path, new_key: str) -> str:
    """The key in a file. If it has none, it gets the new one."""
    if path.exists():
        key = path.read_text(errors="replace").strip()
        if HEX_KEY.fullmatch(key):
            return key
        log.warning("%s does not hold 32 or more hexadecimal digits, so it is written anew.", path)
    _write(path, new_key)
    return new_key


def _move_unless_there(draft: Path, folder: Path) -> None:
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        draft.rename(folder)


class StateFolder:
    """The folder of `--state-dir`, locked for this server, with the paths within it.

    Work in progress is kept apart for each base model, so that serving another one leaves it alone. A caller that must
    first look at the folder as it is passes `prepare=False`, and calls `prepare` itself.
    """

    def __init__(self, root: Path, base_model: str, prepare: bool = True) -> None:
        self.root = root.expanduser().resolve()
        self._use(model_identity(base_model))
        self.reserve = Reserve(self.root / "reserve")
        self._staging = self.root / "staging"
        self._remover = ThreadPoolExecutor(1, "tinsmith-remove")
        with storing(f"The state folder {self.root} cannot be used"):
            require_known_version(self.root)
            self._lock()
        if prepare:
            self.prepare()

    def _use(self, base_model: str) -> None:
        self.base_model = base_model
        """What the journal and the files beside it are filed under."""
        self._live = self.root / "live" / digest(base_model)
        self.journal = self._live / "journal.db"
        self.models = self._live / "models"
        self.snapshots = self._live / "snapshots"
        self.uploads = self._live / "uploads"

    def of_base_model(self, base_model: str) -> Self:
        """The same folder under the same lock, with the paths of the work that is filed under exactly this name."""
        view = copy.copy(self)
        view._use(base_model)
        return view

    def prepare(self) -> None:
        """Make what is missing, read the secret, and remove the drafts of the last server."""
        with storing(f"The state folder {self.root} cannot be used"):
            shutil.rmtree(self._staging, ignore_errors=True)
            for folder in (self.models, self.snapshots, self.uploads, self._staging):
                folder.mkdir(parents=True, exist_ok=True)
            if not (self.root / "version").exists():
                _write(self.root / "version", str(VERSION))
            self.secret = bytes.fromhex(_read_or_replace(self.root / "secret", secrets.token_hex(32)))
            # The first release kept no id, and derived it like this at every start.
            self.derived_journal_id = digest(self.secret.hex() + self._live.name)
            self.journal_id = _read_or_replace(self._live / "id", self.derived_journal_id)

    def set_work_aside(self) -> Path:
        """Move the journal and all that belongs to it out of the way, delete none of it, and return where it is."""
        with storing(f"The state folder {self.root} cannot be used"):
            folder = self.root / "damaged" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
            folder.parent.mkdir(exist_ok=True)
            self._live.rename(folder)
            sync(folder.parent, self._live.parent)
        self.prepare()
        return folder

    def uploads_set_aside(self) -> list[str]:
        return [folder.name for folder in self.root.glob("damaged/*/uploads/*")]

    def _lock(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        self._lock_file = (self.root / "lock").open("a")
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock_file.close()
            raise UserError(f"Another server is using {self.root}; stop it, or give another --state-dir.") from None

    def draft(self) -> Path:
        """An unused path, whose content the next start removes."""
        return self._staging / uuid.uuid4().hex

    @contextlib.contextmanager
    def drafting(self) -> Iterator[Path]:
        """A draft that is discarded afterwards, unless it has been kept."""
        folder = self.draft()
        try:
            yield folder
        finally:
            self.discard(folder)

    async def keep(self, draft: Path, folder: Path) -> None:
        """Move a finished draft into place, durably. If an earlier attempt got there first, that one stays."""
        with storing("The server's state folder could not be written"):
            _move_unless_there(draft, folder)
            await asyncio.to_thread(sync, folder, folder.parent, folder.parent.parent)

    def discard(self, folder: Path) -> None:
        """Free the name now, and the space in the background."""
        try:
            folder = folder.rename(self.draft())
        except FileNotFoundError:
            return
        except OSError:  # Even a rename can need space.
            pass
        self._remover.submit(shutil.rmtree, folder, ignore_errors=True)

    def discard_all_but(self, parent: Path, names: set[str]) -> None:
        for folder in parent.glob("*"):
            if folder.name not in names:
                self.discard(folder)

    def close(self) -> None:
        self._remover.shutdown()
        self._lock_file.close()
