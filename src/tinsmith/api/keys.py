"""The file of API keys. It holds only their hashes, and a running server notices when it changes."""

import fcntl
import hashlib
import json
import logging
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path

import orjson

from tinsmith.errors import UserError
from tinsmith.weights.disk import sync

log = logging.getLogger(__name__)
VERSION = 1


@dataclass
class Key:
    """One API key as the file stores it: by its hash, never by the secret itself."""

    id: int
    user: str
    note: str
    sha256: str
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    revoked: bool = False

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            if type(value) is not declared.type:
                raise ValueError(f"the {declared.name} of a key cannot be {json.dumps(value)}")


def digest(secret: str) -> str:
    """A fast hash is enough, as a key is 256 random bits."""
    return hashlib.sha256(secret.encode()).hexdigest()


class KeyFile:
    """The JSON file of API keys, which `tinsmith keys` edits and a server looks callers up in.

    A look-up reads the file again whenever it has changed, so a new or revoked key needs no restart.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self._stamp: tuple[int, ...] | None = None
        """The inode, time and size of the file when `_valid` was read from it."""
        self._valid: dict[str, Key] = {}
        self._logged_error = ""

    def read(self) -> list[Key]:
        try:
            content = orjson.loads(self.path.read_text(encoding="utf-8-sig"))
            if content["version"] != VERSION:
                raise ValueError(f"its format is version {content['version']!r}, and this Tinsmith reads {VERSION}")
            return [Key(**entry) for entry in content["keys"]]
        except FileNotFoundError:
            raise UserError(f"{self.path} does not exist; run `tinsmith keys create NAME --api-keys FILE`.") from None
        except KeyError as key:
            raise UserError(f"{self.path} cannot be read as a file of keys: it lacks {key}.") from None
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{self.path} cannot be read as a file of keys: {error}.") from None

    def find(self, sha256: str) -> Key | None:
        """The unrevoked key with this hash. Without the file, no key is valid."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        if stamp != self._stamp:
            try:
                self._valid = {key.sha256: key for key in self.read() if not key.revoked}
            except UserError as error:
                if self._logged_error != str(error):
                    log.warning("%s Clients wait until it is mended.", error)
                self._logged_error = str(error)
                raise
            self._stamp = stamp
            self._logged_error = ""
        return self._valid.get(sha256)

    def create(self, user: str, note: str = "") -> str:
        """Add a key, and return the secret that is not stored."""
        if not re.fullmatch(r"[\w.@+-]{1,100}", user):
            raise UserError("A user's name has up to 100 letters, digits and the characters . @ + - _")
        secret = f"tml-{secrets.token_urlsafe(32)}"
        with self._editing() as keys:
            last_id = max((key.id for key in keys), default=0)
            keys.append(Key(last_id + 1, user, note, digest(secret)))
        return secret

    def revoke(self, key_id: int) -> Key:
        with self._editing() as keys:
            for key in keys:
                if key.id == key_id:
                    key.revoked = True
                    return key
            raise UserError(f"{self.path} has no key with the id {key_id}; `tinsmith keys list` shows them.")

    @contextmanager
    def _editing(self) -> Iterator[list[Key]]:
        """Yield the keys under a lock, and store them as the block leaves them."""
        try:
            real = self.path.resolve()  # Replacing a link would leave the file that a server reads as it was.
            real.parent.mkdir(parents=True, exist_ok=True)
            with Path(f"{real}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                keys = []
                if real.exists() and real.stat().st_size:
                    keys = self.read()
                yield keys
                _replace_file(real, orjson.dumps({"version": VERSION, "keys": keys}, option=orjson.OPT_INDENT_2))
        except OSError as error:
            raise UserError(f"{self.path} cannot be written: {error.strerror}.") from None


def _replace_file(path: Path, content: bytes) -> None:
    """Replace a file durably and in one step, so that a reader sees the old content or the new."""
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(content)
        draft.flush()
        with suppress(FileNotFoundError, PermissionError):  # The server may run as another user.
            status = path.stat()
            os.fchmod(draft.fileno(), status.st_mode & 0o777)
            os.fchown(draft.fileno(), status.st_uid, status.st_gid)
        os.fsync(draft.fileno())
    Path(draft.name).replace(path)
    sync(path.parent)
