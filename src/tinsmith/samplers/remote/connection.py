"""What one vLLM server holds, from the time it is reached until it is lost."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tinsmith.errors import UserError
from tinsmith.samplers.remote.checks import Abilities, Probe, examine
from tinsmith.samplers.remote.snapshots import Snapshot, SnapshotStore
from tinsmith.samplers.vllm.dialect import Client, UnavailableError

PREFIX = "tinsmith-"
WATCH_SECONDS = 5.0
Result = TypeVar("Result")


@dataclass(eq=False)
class WeightsGroup:
    """The jobs that share one set of full weights. A server holds one set at a time."""

    weights: Path | None
    jobs: int = 0
    started: asyncio.Event = field(default_factory=asyncio.Event)


class Connection:
    abilities: Abilities

    def __init__(self, client: Client, store: SnapshotStore) -> None:
        self.client, self._store = client, store
        self._lost: asyncio.Future[UnavailableError] = asyncio.Future()
        self._changing = asyncio.Lock()
        self._max_rank: int | None = None
        self._weights: Path | None = None
        self._names: dict[Snapshot, str] = {}
        """Each load has a new name. It is part of the prefix cache's key, so no stale page can match."""
        self._turns: list[WeightsGroup] = []

    async def open(self, probe: Probe) -> None:
        store, models = self._store, await self.client.models()
        for name in models.adapters:
            if name.startswith(PREFIX):
                await self.client.unload_adapter(name)
        if models.extended:
            self._max_rank = await self.client.prepare_extension()
        try:
            base, noise = await self._load(store.base), await self._load(store.noise)
        except UserError as error:
            raise UserError(
                f"It needs --enable-lora, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and to see {store.base.adapter}. {error}"
            ) from None
        self.abilities = await examine(self.client, base, noise, probe, models)
        await self.unload(store.noise)

    @property
    def is_lost(self) -> bool:
        return self._lost.done()

    async def watch(self) -> UnavailableError:
        """Returns once the server is lost, with the reason."""
        while not (await asyncio.wait([self._lost], timeout=WATCH_SECONDS))[0]:
            with contextlib.suppress(UnavailableError):
                await self._until_lost(self._require_same_server())
        return self._lost.result()

    async def run(self, snapshot: Snapshot, work: Callable[[Client, str], Awaitable[Result]]) -> Result:
        """`work` is given the snapshot's name in the server, which keeps those weights until it returns."""
        turn = next((turn for turn in self._turns[1:] or self._turns if turn.weights == snapshot.weights), None)
        if turn is None:
            self._turns.append(turn := WeightsGroup(snapshot.weights))
        turn.jobs += 1
        self._turns[0].started.set()

        async def in_turn() -> Result:
            await turn.started.wait()
            return await work(self.client, await asyncio.shield(self._load(snapshot)))

        try:
            return await self._until_lost(in_turn())
        finally:
            turn.jobs -= 1
            if not turn.jobs:
                self._turns.remove(turn)
            if self._turns:
                self._turns[0].started.set()

    async def preload(self, snapshot: Snapshot) -> None:
        """Load an adapter ahead of its first job, which will meet any refusal again."""
        with contextlib.suppress(UnavailableError, UserError):
            await self._until_lost(self._load(snapshot, may_swap=False))

    async def unload(self, snapshot: Snapshot) -> None:
        async def forget() -> None:
            async with self._changing:
                if not snapshot.weights and (name := self._names.pop(snapshot, None)):
                    await self.client.unload_adapter(name)

        with contextlib.suppress(UnavailableError, UserError):
            await self._until_lost(forget())

    async def _until_lost(self, work: Awaitable[Result]) -> Result:
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self._lost]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise UnavailableError(str(self._lost.result()))
            return task.result()
        except UnavailableError as error:
            self._lose(error)
            raise
        finally:
            if task.cancel():
                await asyncio.wait([task])

    def _lose(self, error: UnavailableError) -> None:
        if not self.is_lost:
            self._lost.set_result(error)

    async def _require_same_server(self) -> None:
        """One that has restarted must be examined anew. It shows by its lack of adapters."""
        before = set(self._names.values())
        try:
            present = (await self.client.models()).adapters
        except UserError as error:
            raise UnavailableError(str(error)) from None
        if before.intersection(self._names.values()) - present:
            raise UnavailableError("it has lost its adapters")

    async def _load(self, snapshot: Snapshot, may_swap: bool = True) -> str:
        async with self._changing:
            if snapshot not in self._names and (may_swap or snapshot.weights == self._weights):
                await self._require_same_server()
                if snapshot.weights != self._weights:
                    await self._swap(snapshot)
                if snapshot not in self._names:
                    await self._add(snapshot)
            return self._names.get(snapshot, "")

    async def _add(self, snapshot: Snapshot) -> None:
        if self._max_rank and snapshot.rank > self._max_rank:
            raise UserError(f"vLLM cannot honour rank {snapshot.rank} with a --max-lora-rank of {self._max_rank}.")
        name = PREFIX + uuid.uuid4().hex
        await self.client.load_adapter(name, snapshot.adapter)
        self._names[snapshot] = name

    async def _swap(self, snapshot: Snapshot) -> None:
        """Leaves an adapter of zeros in the server, by which a restart shows."""
        try:
            while self._names:
                await self.client.unload_adapter(self._names.popitem()[1])
            await self.client.load_weights(snapshot.weights)
            self._weights = snapshot.weights
            await self._add(snapshot if snapshot.weights else self._store.base)
        except (UserError, UnavailableError) as error:
            self._lose(UnavailableError(str(error)))  # Nobody knows what it holds now.
            raise
