"""Reading a server's checkpoints from another process, whether or not the server is running."""

import asyncio
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from tinsmith.errors import NotFoundError, UserError
from tinsmith.store.blobs import Blobs
from tinsmith.store.database import Database
from tinsmith.store.errors import storing
from tinsmith.store.records import Checkpoint


@contextlib.contextmanager
def fetched_checkpoint(path: str, state_dir: Path, database_url: str | None, base: str | None) -> Iterator[Path]:
    """The files of a tinker:// path in a temporary folder, which lies in `state_dir` so that they can be links."""
    if not (database_url and base) and not (state_dir / "version").exists():
        raise UserError(f"{state_dir} is not a server's state folder; give --state-dir.")
    query = sa.select(Checkpoint.blob).where(Checkpoint.path == path, Checkpoint.unexpired())
    with contextlib.closing(Database(state_dir, database_url)) as database:
        blob = asyncio.run(database.run(lambda sql: sql.scalar(query)))
    if blob is None:
        raise NotFoundError(f"There is no checkpoint {path}; `tinker checkpoint list` shows those that exist.")
    with storing(f"The state folder {state_dir} cannot be used"):
        scratch = tempfile.TemporaryDirectory(prefix="fetched-", dir=state_dir if state_dir.is_dir() else None)
    with scratch:
        Blobs(state_dir, base).get(blob, folder := Path(scratch.name, "checkpoint"))
        yield folder
