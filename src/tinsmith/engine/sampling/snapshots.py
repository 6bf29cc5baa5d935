"""The weights that samplers use: which are in the worker's memory, which on disk, and which go when space runs out."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path

from tinsmith.engine.catalog.checkpoints import Checkpoints, Source
from tinsmith.engine.errors import WorkerError
from tinsmith.engine.supervisor.isolation import CrashRecord
from tinsmith.engine.supervisor.worker import Worker, WorkerLostError
from tinsmith.engine.tasks import Tasks
from tinsmith.errors import UserError
from tinsmith.protocol.commands import DropSnapshot, LoadSnapshot, Publish
from tinsmith.store.folder import StateFolder

SPARE_ADAPTERS = 4
"""How many idle snapshots of adapters stay in the worker, besides the newest of each model."""
SPARE_FULL = 1
"""The same for snapshots of all the weights."""
LARGE_ADAPTER_BYTES = 1 << 30
"""On disk. The worker would take too long to move so large a snapshot to host memory, so it is dropped instead."""
FULL_KEPT = 3
"""How many snapshots of all the weights one model may have."""
KEEP_THEM = "name weights that must last, with save_weights_for_sampler(name)"


@dataclass(eq=False)
class Snapshot:
    """One immutable set of weights for sampling, and where it is: in the worker, on disk, in both or in neither."""

    id: str
    full: bool
    model_id: str | None = None
    """The model that published it, if it has no name."""
    source: Source | None = None
    """The checkpoint that it is a copy of, if it has one."""
    holders: set[str] = field(default_factory=set)
    """The samplers on it."""
    users: int = 0
    """The samples on it."""
    promised: bool = False
    """Whether a journalled request has yet to publish it or to save it."""
    size: int = 0
    """On disk."""
    worker_life: int = -1
    """The `restarts` of the worker that was given it."""
    loss: str = "could not be written to the server's disk"
    """What became of its files, as the end of a sentence."""
    loading: asyncio.Task[Exception | None] | None = None
    crash_record: CrashRecord = field(default_factory=CrashRecord)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    held_back: int = 0
    """Those of its `users` that wait for other weights to make room. It need not be in the worker for them."""


class Snapshots:
    """The cache of samplers' weights, in two tiers: the worker's memory, and the state folder.

    A snapshot that a sample uses, or that a request has promised, is never dropped. `trim` drops idle ones.
    """

    def __init__(
        self, worker: Worker, state: StateFolder, checkpoints: Checkpoints, tasks: Tasks, budget: float
    ) -> None:
        self._worker = worker
        self._state = state
        self._checkpoints = checkpoints
        self._tasks = tasks
        self._budget = budget
        self._newest: dict[str, Snapshot] = {}
        self.all: OrderedDict[str, Snapshot] = OrderedDict()
        """The least recently used first."""

    def add(self, snapshot: Snapshot) -> Snapshot:
        """Returns the one already known under its id, if any."""
        return self.all.setdefault(snapshot.id, snapshot)

    def recover(self, keep_unknown: bool = False) -> None:
        """Match the snapshots that have been added with what is on disk. Other folders go, unless `keep_unknown`."""
        if not keep_unknown:
            self._state.discard_all_but(self._state.snapshots, set(self.all))
        for snapshot in self.all.values():
            snapshot.size = _size_of(self._folder(snapshot))
            snapshot.loss = "were evicted or lost before the server's restart"
            if snapshot.model_id:
                self._newest[snapshot.model_id] = snapshot

    def _folder(self, snapshot: Snapshot) -> Path:
        return self._state.snapshots / snapshot.id

    def is_resident(self, snapshot: Snapshot) -> bool:
        return snapshot.worker_life == self._worker.restarts

    async def publish(self, snapshot: Snapshot, suspicion: CrashRecord) -> None:
        """Give the sampler its model's present weights, unless a replay finds that they are there."""
        assert snapshot.model_id
        if not self.is_resident(snapshot) and not snapshot.size:
            self._unload_large(snapshot.model_id)
            life = self._worker.restarts
            await self._worker.call(Publish(snapshot.id, snapshot.model_id), suspicion).value()
            snapshot.worker_life = life
        self._newest[snapshot.model_id] = snapshot
        snapshot.changed.set()

    def _unload_large(self, model_id: str) -> None:
        """Make room in the worker for a model's next large snapshot. Those on disk can be loaded again."""
        for other in self._idle():
            is_large = other.full or other.size >= LARGE_ADAPTER_BYTES
            if other.model_id == model_id and other.size and is_large:
                self._unload(other)

    async def keep(self, snapshot: Snapshot, draft: Path) -> None:
        await self._state.keep(draft, self._folder(snapshot))
        snapshot.size = _size_of(self._folder(snapshot))

    def promise(self, snapshot: Snapshot, finished: asyncio.Event) -> None:
        """Have samples wait for it, until the request that makes it has finished, one way or the other."""

        async def settle() -> None:
            await finished.wait()
            snapshot.promised = False
            snapshot.changed.set()
            self.trim()

        snapshot.promised = True
        self._tasks.spawn(settle())

    async def wait_until_settled(self, snapshot: Snapshot) -> None:
        """Until no request has yet to publish it or to save it."""
        while snapshot.promised:
            snapshot.changed.clear()
            await snapshot.changed.wait()

    def acquire(self, snapshot: Snapshot) -> None:
        snapshot.users += 1
        self.all.move_to_end(snapshot.id)

    def release(self, snapshot: Snapshot) -> None:
        snapshot.users -= 1
        if not snapshot.users:
            self.trim()

    async def make_resident(self, snapshot: Snapshot) -> None:
        """For one that has been acquired. It stays resident until the next `await`."""
        while not self.is_resident(snapshot):
            if snapshot.size or snapshot.source:
                error = await asyncio.shield(self.load(snapshot))
                if error:
                    raise error.with_traceback(None)
            elif snapshot.promised:
                snapshot.changed.clear()
                await snapshot.changed.wait()
            else:
                raise UserError(f"This sampler's weights, from {snapshot.model_id}, {snapshot.loss}; {KEEP_THEM}.")

    def prefetch(self, snapshot: Snapshot) -> None:
        """Start to copy and load a checkpoint that nobody has sampled yet, as far as there is room."""
        disk_bytes = sum(other.size for other in self.all.values())
        if snapshot.loading is None and not self.is_resident(snapshot) and disk_bytes <= self._budget:
            loads = sum(other.loading is not None for other in self.all.values())
            self.acquire(snapshot)
            snapshot.loading = self._tasks.spawn(self._load(snapshot, into_worker=loads < SPARE_ADAPTERS))

    def load(self, snapshot: Snapshot) -> asyncio.Task[Exception | None]:
        """Start to bring it into the worker, once for all who wait."""
        if snapshot.loading is None:
            self.acquire(snapshot)
            snapshot.loading = self._tasks.spawn(self._load(snapshot))
        return snapshot.loading

    async def _load(self, snapshot: Snapshot, into_worker: bool = True) -> Exception | None:
        try:
            if snapshot.source and not snapshot.size:
                await self._checkpoints.fetch(snapshot.source, self._folder(snapshot))
                snapshot.size = _size_of(self._folder(snapshot))
            if not into_worker:
                return None
            life = self._worker.restarts
            await self._worker.call(LoadSnapshot(snapshot.id, self._folder(snapshot)), snapshot.crash_record).value()
            snapshot.worker_life = life
            snapshot.crash_record = CrashRecord()
        except WorkerLostError:
            pass
        except (UserError, WorkerError) as error:
            if not snapshot.source:
                return type(error)(f"This sampler's weights, from {snapshot.model_id}, cannot be loaded. {error}")
            self._evict(snapshot, "")
            return type(error)(f"{snapshot.source.path} cannot be loaded. {error}")
        finally:
            snapshot.loading = None
            self.release(snapshot)
        return None

    def _idle(self) -> list[Snapshot]:
        return [snapshot for snapshot in self.all.values() if not snapshot.users and not snapshot.promised]

    def trim(self) -> None:
        """Drop idle snapshots from the disk and the worker as the limits demand, and forget those of no further use."""
        newest = set(self._newest.values())
        older = [snapshot for snapshot in self._idle() if snapshot not in newest]
        self._trim_disk(older)
        held_back = [
            snapshot
            for snapshot in self.all.values()
            if snapshot.size and 0 < snapshot.users == snapshot.held_back and snapshot not in newest
        ]
        resident = [snapshot for snapshot in older + held_back if self.is_resident(snapshot)]
        adapters = [snapshot for snapshot in resident if not snapshot.full]
        full_models = [snapshot for snapshot in resident if snapshot.full]
        for snapshot in adapters[:-SPARE_ADAPTERS] + full_models[:-SPARE_FULL]:
            self._unload(snapshot)
        for snapshot in self._idle():
            may_be_asked_for_by_path = snapshot.source and self.is_resident(snapshot)
            if snapshot.holders or may_be_asked_for_by_path:
                continue
            self._evict(snapshot, "")
            del self.all[snapshot.id]
            if snapshot in newest:
                del self._newest[snapshot.model_id or ""]

    def _trim_disk(self, candidates: list[Snapshot]) -> None:
        used = sum(snapshot.size for snapshot in self.all.values())
        for snapshot in candidates:
            if not snapshot.size:
                continue
            if used > self._budget:
                loss = "were evicted to keep within --snapshot-budget-gb"
            elif snapshot.full and snapshot.model_id and self._count_on_disk(snapshot.model_id) > FULL_KEPT:
                loss = f"were evicted, as a model keeps only {FULL_KEPT} snapshots of all its weights"
            else:
                continue
            used -= snapshot.size
            self._evict(snapshot, loss)

    def _count_on_disk(self, model_id: str) -> int:
        return sum(snapshot.model_id == model_id and snapshot.size > 0 for snapshot in self.all.values())

    def _unload(self, snapshot: Snapshot) -> None:
        if self.is_resident(snapshot):
            self._worker.call(DropSnapshot(snapshot.id))
            snapshot.worker_life = -1

    def _evict(self, snapshot: Snapshot, loss: str) -> None:
        self._worker.call(DropSnapshot(snapshot.id))  # Even if not resident: an abandoned `publish` may be under way.
        self._state.discard(self._folder(snapshot))
        snapshot.worker_life = -1
        snapshot.size = 0
        snapshot.loss = loss


def _size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*"))
