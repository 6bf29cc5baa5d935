"""The files of checkpoints, in a local folder or behind any fsspec URL."""

import shutil
import uuid
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tinsmith.store.errors import storing
from tinsmith.weights.disk import sync

OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss", "oci"})


class Blobs:
    """The store of `--checkpoints-base`. Every call blocks.

    A blob is a flat folder that never changes. It counts as stored only once a record in the database names it.
    """

    def __init__(self, state_dir: Path, base: str | None) -> None:
        # Each file system has exceptions of its own, hence `Exception` throughout.
        with storing("The store of --checkpoints-base cannot be used", Exception):
            self._files, root = fsspec.url_to_fs(base or str(state_dir / "checkpoints"), use_listings_cache=False)
            self._root = root.rstrip("/")
            self._local = isinstance(self._files, LocalFileSystem)
            protocols = {fsspec.utils.get_protocol(url) for url in (base or "").split("::")}
            self._is_object_store = not OBJECT_STORES.isdisjoint(protocols)
            self._make_folder(self._root)
            probe = self._path(f"probe-{uuid.uuid4().hex}")
            self._files.pipe_file(probe, b"")
            self._files.rm_file(probe)

    def _path(self, *names: str) -> str:
        return "/".join([self._root, *names])

    def _make_folder(self, path: str) -> None:
        """An object store has no folders, and would take this as a request for a new bucket."""
        if not self._is_object_store:
            self._files.makedirs(path, exist_ok=True)

    def put(self, blob: str, folder: Path) -> int:
        """Store a folder's own files, in place of any earlier attempt, and return their size."""
        self.remove(blob)
        with storing("The checkpoint could not be stored", Exception):
            files = sorted(path for path in folder.iterdir() if not path.is_dir())
            if self._local:
                _link_or_copy(files, Path(self._path(blob)))
            else:
                self._make_folder(self._path(blob))
                self._files.put([str(file) for file in files], [self._path(blob, file.name) for file in files])
            return sum(file.stat().st_size for file in files)

    def get(self, blob: str, folder: Path) -> None:
        """Fill a new local folder, durably. It stays whole when the blob is removed."""
        names = list(self.sizes(blob))
        with storing("The checkpoint's files could not be fetched", Exception):
            if self._local:
                _link_or_copy([Path(self._path(blob, name)) for name in names], folder)
            else:
                folder.mkdir()
                self._files.get([self._path(blob, name) for name in names], [str(folder / name) for name in names])
                sync(*folder.iterdir(), folder)

    def sizes(self, blob: str) -> dict[str, int]:
        with storing("The checkpoint's files could not be found", Exception):
            return {Path(entry["name"]).name: entry["size"] for entry in self._files.ls(self._path(blob), detail=True)}

    def open(self, blob: str, name: str) -> BinaryIO:
        with storing("The checkpoint's file could not be read", Exception):
            return self._files.open(self._path(blob, name), "rb")

    def remove(self, blob: str) -> None:
        """Raises `StoreError` unless the files have gone."""
        folder = self._path(blob)
        with storing(f"The files in {folder} could not be deleted", Exception):
            if self._is_object_store:
                for file in self._files.find(folder):  # One by one, as s3fs hides the failures of a bulk delete.
                    self._files.rm_file(file)
            elif self._files.exists(folder):
                self._files.rm(folder, recursive=True)


def _link_or_copy(files: list[Path], folder: Path) -> None:
    folder.mkdir()
    for file in files:
        try:
            (folder / file.name).hardlink_to(file)
        except OSError:  # Another file system, or one without links.
            shutil.copyfile(file, folder / file.name)
    sync(*folder.iterdir(), folder, folder.parent)
