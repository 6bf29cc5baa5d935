"""What one inference server holds, from the time it is reached until it is lost."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tinsmith.errors import UserError
from tinsmith.samplers.remote.checks import Probe, examine
from tinsmith.samplers.remote.client import InferenceClient, JobLimits, ServerInfo, UnavailableError
from tinsmith.samplers.remote.snapshots import Snapshot, SnapshotStore

PREFIX = "tinsmith-"
"""Begins the name of every adapter that Tinsmith loads."""
WATCH_SECONDS = 5.0
"""The time between health checks."""
Result = TypeVar("Result")


@dataclass(eq=False)
class WeightsGroup:
    """The jobs that share one set of full weights. A server holds one set at a time, so groups run in turn."""

    weights: Path | None
    """`None` is the base model, with or without an adapter."""
    jobs: int = 0
    started: asyncio.Event = field(default_factory=asyncio.Event)


def _take_note_of_error(load: asyncio.Future[str]) -> None:
    """Keeps asyncio from logging the error of a load whose job has gone, as when the server was lost meanwhile."""
    if not load.cancelled():
        load.exception()


class Connection:
    """Tracks which weights and adapters one server holds, and loads those that a job needs before it runs.

    Once the server is lost, so is all knowledge of what it holds. A new `Connection` is made when it returns.
    """

    abilities: JobLimits
    max_tokens: int
    """The longest prompt plus reply. This and `abilities` are found by `open`."""

    def __init__(self, client: InferenceClient, store: SnapshotStore) -> None:
        self.client = client
        self._store = store
        self._lost: asyncio.Future[UnavailableError] = asyncio.Future()
        self._loading = asyncio.Lock()
        """Held while weights or adapters are loaded or unloaded."""
        self._max_rank: int | None = None
        self._loaded_weights: Path | None = None
        self._adapter_names: dict[Snapshot, str] = {}
        """Each load has a new name. It is part of the prefix cache's key, so no stale page can match."""
        self._groups: list[WeightsGroup] = []
        """The first is running, and the others wait."""

    async def open(self, probe: Probe) -> None:
        """Clear away what an earlier Tinsmith left in the server, and test it."""
        info = await self.client.models()
        await self._unload_strays(info)
        self._max_rank = await self.client.prepare(info)
        try:
            base = await self._load(self._store.base)
            noise = await self._load(self._store.noise)
        except UserError as error:
            needs = self.client.advice.cannot_load_adapters
            raise UserError(f"It needs {needs}, and to see {self._store.base.adapter}. {error}") from None
        self.abilities = await examine(self.client, base, noise, probe, info)
        self.max_tokens = info.max_tokens
        await self.unload(self._store.noise)

    @property
    def is_lost(self) -> bool:
        return self._lost.done()

    async def watch(self) -> UnavailableError:
        """Check the server's health until it is lost, and return the reason."""
        while True:
            await asyncio.wait([self._lost], timeout=WATCH_SECONDS)
            if self.is_lost:
                return self._lost.result()
            with contextlib.suppress(UnavailableError):
                await self._until_lost(self._require_same_server())

    async def run(self, snapshot: Snapshot, work: Callable[[InferenceClient, str], Awaitable[Result]]) -> Result:
        """`work` is given the snapshot's name in the server, which keeps those weights until it returns."""
        group = self._join_group(snapshot.weights)

        async def work_in_turn() -> Result:
            await group.started.wait()
            # A job that is cancelled must not leave a load half done.
            loading = asyncio.ensure_future(self._load(snapshot))
            loading.add_done_callback(_take_note_of_error)
            name = await asyncio.shield(loading)
            return await work(self.client, name)

        try:
            return await self._until_lost(work_in_turn())
        finally:
            self._leave_group(group)

    async def preload(self, snapshot: Snapshot) -> None:
        """Load an adapter ahead of its first job, which will meet any refusal again."""
        with contextlib.suppress(UnavailableError, UserError):
            await self._until_lost(self._load(snapshot, may_swap=False))

    async def unload(self, snapshot: Snapshot) -> None:
        """Unload an adapter. Full weights stay until others replace them."""

        async def unload_adapter() -> None:
            async with self._loading:
                if not snapshot.weights and snapshot in self._adapter_names:
                    await self.client.unload_adapter(self._adapter_names.pop(snapshot))

        with contextlib.suppress(UnavailableError, UserError):
            await self._until_lost(unload_adapter())

    def _join_group(self, weights: Path | None) -> WeightsGroup:
        """The running group takes no new jobs while others wait, or those might never get their turn."""
        waiting = self._groups[1:]
        open_groups = waiting or self._groups
        group = next((group for group in open_groups if group.weights == weights), None)
        if group is None:
            group = WeightsGroup(weights)
            self._groups.append(group)
        group.jobs += 1
        self._groups[0].started.set()
        return group

    def _leave_group(self, group: WeightsGroup) -> None:
        group.jobs -= 1
        if not group.jobs:
            self._groups.remove(group)
        if self._groups:
            self._groups[0].started.set()

    async def _until_lost(self, work: Awaitable[Result]) -> Result:
        """Await `work`, but cancel it and raise `UnavailableError` as soon as anyone finds the server lost."""
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self._lost]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise UnavailableError(str(self._lost.result()))
            return task.result()
        except UnavailableError as error:
            self._mark_lost(error)
            raise
        finally:
            if not task.done():
                task.cancel()
                await asyncio.wait([task])

    def _mark_lost(self, error: UnavailableError) -> None:
        if not self.is_lost:
            self._lost.set_result(error)

    async def _require_same_server(self) -> ServerInfo:
        """One that has restarted must be examined anew. It shows by its lack of adapters."""
        loaded_before = set(self._adapter_names.values())
        try:
            info = await self.client.models()
        except UserError as error:
            raise UnavailableError(str(error)) from None
        # Adapters may have been loaded or unloaded while the answer was on its way.
        loaded_throughout = loaded_before.intersection(self._adapter_names.values())
        if not loaded_throughout <= info.adapters:
            raise UnavailableError("it has lost its adapters")
        return info

    async def _unload_strays(self, info: ServerInfo) -> None:
        """Unload Tinsmith's adapters that this connection does not know. No load may be under way.

        An earlier Tinsmith left them, or an abandoned request arrived late and made the server load its adapter again.
        """
        for name in info.adapters.difference(self._adapter_names.values()):
            if name.startswith(PREFIX):
                await self.client.unload_adapter(name)

    async def _load(self, snapshot: Snapshot, may_swap: bool = True) -> str:
        """The snapshot's name in the server, or "" if it needs other full weights and `may_swap` is false."""
        async with self._loading:
            if snapshot in self._adapter_names:
                return self._adapter_names[snapshot]
            needs_swap = snapshot.weights != self._loaded_weights
            if needs_swap and not may_swap:
                return ""
            info = await self._require_same_server()
            await self._unload_strays(info)
            if needs_swap:
                await self._swap_weights(snapshot)
            if snapshot not in self._adapter_names:
                await self._load_adapter(snapshot)
            return self._adapter_names[snapshot]

    async def _load_adapter(self, snapshot: Snapshot) -> None:
        if self._max_rank and snapshot.rank > self._max_rank:
            server = self.client.name
            raise UserError(f"{server} cannot honour rank {snapshot.rank} with a --max-lora-rank of {self._max_rank}.")
        name = PREFIX + uuid.uuid4().hex
        await self.client.load_adapter(name, snapshot.adapter)
        self._adapter_names[snapshot] = name

    async def _swap_weights(self, snapshot: Snapshot) -> None:
        """Leaves an adapter of zeros in the server, by which a restart shows."""
        if snapshot.weights is None:
            await asyncio.to_thread(self._store.check_base)
        try:
            while self._adapter_names:
                _, name = self._adapter_names.popitem()
                await self.client.unload_adapter(name)
            await self.client.load_weights(snapshot.weights)
            self._loaded_weights = snapshot.weights
            await self._load_adapter(snapshot if snapshot.weights else self._store.base)
        except (UserError, UnavailableError) as error:
            self._mark_lost(UnavailableError(str(error)))  # Nobody knows what it holds now.
            raise
