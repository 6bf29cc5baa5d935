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
    id: int
    user: str
    note: str
    sha256: str
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    revoked: bool = False

    def __post_init__(self) -> None:
        for declared in fields(self):
            if type(value := getattr(self, declared.name)) is not declared.type:
                raise ValueError(f"the {declared.name} of a key cannot be {json.dumps(value)}")


def digest(secret: str) -> str:
    """A fast hash is enough, as a key is 256 random bits."""
    return hashlib.sha256(secret.encode()).hexdigest()


class KeyFile:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self._stamp: tuple[int, ...] | None = None
        self._valid: dict[str, Key] = {}
        self._fault = ""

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
        if (stamp := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._stamp:
            try:
                self._valid = {key.sha256: key for key in self.read() if not key.revoked}
            except UserError as error:
                if self._fault != str(error):
                    log.warning("%s Clients wait until it is mended.", error)
                self._fault = str(error)
                raise
            self._stamp, self._fault = stamp, ""
        return self._valid.get(sha256)

    def create(self, user: str, note: str = "") -> str:
        """Add a key, and return the secret that is not stored."""
        if not re.fullmatch(r"[\w.@+-]{1,100}", user):
            raise UserError("A user's name has up to 100 letters, digits and the characters . @ + - _")
        secret = f"tml-{secrets.token_urlsafe(32)}"
        with self._editing() as keys:
            keys.append(Key(max((key.id for key in keys), default=0) + 1, user, note, digest(secret)))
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
        """One editor at a time, and a reader sees the old file or the new."""
        try:
            real = self.path.resolve()  # Replacing a link would leave the file that a server reads as it was.
            real.parent.mkdir(parents=True, exist_ok=True)
            with Path(f"{real}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                keys = self.read() if real.exists() and real.stat().st_size else []
                yield keys
                with tempfile.NamedTemporaryFile(dir=real.parent, delete=False) as draft:
                    draft.write(orjson.dumps({"version": VERSION, "keys": keys}, option=orjson.OPT_INDENT_2))
                    draft.flush()
                    with suppress(FileNotFoundError, PermissionError):  # The server may run as another user.
                        status = real.stat()
                        os.fchmod(draft.fileno(), status.st_mode & 0o777)
                        os.fchown(draft.fileno(), status.st_uid, status.st_gid)
                    os.fsync(draft.fileno())
                Path(draft.name).replace(real)
                sync(real.parent)
        except OSError as error:
            raise UserError(f"{self.path} cannot be written: {error.strerror}.") from None
