"""Reading a server's checkpoints from another process, whether or not the server is running."""

import asyncio
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tinsmith.errors import NotFoundError, UserError
from tinsmith.store.blobs import Blobs
from tinsmith.store.checkpoints import CheckpointTable
from tinsmith.store.checksums import require_intact
from tinsmith.store.database import Database
from tinsmith.store.errors import storing
from tinsmith.store.folder import require_known_version


@contextlib.contextmanager
def fetched_checkpoint(path: str, state_dir: Path, database_url: str | None, base: str | None) -> Iterator[Path]:
    """The files of a tinker:// path in a temporary folder, which lies in `state_dir` so that they can be links."""
    needs_state_dir = not (database_url and base)
    if needs_state_dir and not (state_dir / "version").exists():
        raise UserError(f"{state_dir} is not a server's state folder; give --state-dir.")
    if needs_state_dir:
        with storing(f"The state folder {state_dir} cannot be used"):
            require_known_version(state_dir)
    with contextlib.closing(Database(state_dir, database_url)) as database:
        checkpoint = asyncio.run(CheckpointTable(database).at(path))
    if checkpoint is None:
        raise NotFoundError(f"There is no checkpoint {path}; `tinker checkpoint list` shows those that exist.")
    parent = state_dir if state_dir.is_dir() else None
    with storing(f"The state folder {state_dir} cannot be used"):
        scratch = tempfile.TemporaryDirectory(prefix="fetched-", dir=parent)
    with scratch:
        folder = Path(scratch.name, "checkpoint")
        Blobs(state_dir, base).get(checkpoint.blob, folder)
        require_intact(folder, checkpoint.checksums)
        yield folder
