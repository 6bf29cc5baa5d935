"""The vLLM servers of one sampler: keeping in touch with each, choosing one for a job, and trying again."""

import asyncio
import sys
import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from tinsmith.errors import UserError
from tinsmith.protocol.sampling import SampleJob
from tinsmith.samplers.remote.checks import Probe
from tinsmith.samplers.remote.connection import Connection, Result
from tinsmith.samplers.remote.snapshots import Snapshot, SnapshotStore
from tinsmith.samplers.vllm.dialect import Client, HungError, UnavailableError

OUTAGE_SECONDS = 900
"""How long a job waits while no server is up."""
ATTEMPTS = 4
"""A job that has been in this many crashes may be their cause."""
RECONNECT_SECONDS = 1.0


@dataclass(eq=False)
class Server:
    name: str
    address: str
    restart: Callable[[], None] | None = None
    connection: Connection | None = None
    problem: str = ""


class ServerPool:
    def __init__(self, servers: Sequence[Server], store: SnapshotStore, probe: Probe, sequences: int) -> None:
        self._servers, self._store, self._probe, self._sequences = servers, store, probe, sequences
        self._returned = asyncio.Condition()
        self.retries = 0

    @property
    def connections(self) -> list[Connection]:
        return [each.connection for each in self._servers if each.connection and not each.connection.is_lost]

    async def connect(self) -> int:
        """Returns the longest prompt plus reply that all servers can hold."""
        for server in self._servers:
            try:
                await self._connect(server)
            except UnavailableError as error:
                raise UserError(f"{server.name} cannot be reached: {error}") from None
            except UserError as error:
                raise UserError(f"{server.name} cannot be used. {error}") from None
        return min(each.connection.abilities.models.max_tokens for each in self._servers if each.connection)

    async def keep(self) -> None:
        """Bring back each server that is lost, until cancelled."""
        await asyncio.gather(*map(self._keep, self._servers))

    async def close(self) -> None:
        for server in self._servers:
            if server.connection:
                await server.connection.client.close()

    async def run(self, job: SampleJob, snapshot: Snapshot, work: Callable[[Client, str], Awaitable[Result]]) -> Result:
        """Equal prompts go to the same server, whose prefix cache then serves a whole group."""
        for _ in range(ATTEMPTS):
            live = await self._wait_for_any()
            connection = live[zlib.crc32(job.prompt.tobytes()) % len(live)]
            connection.abilities.require(job, full_weights=snapshot.weights is not None)
            try:
                return await connection.run(snapshot, work)
            except UnavailableError as error:
                self.retries, last = self.retries + 1, error
        raise UserError(f"vLLM was lost {ATTEMPTS} times while it ran this request, the last time with: {last}")

    async def _wait_for_any(self) -> list[Connection]:
        try:
            async with asyncio.timeout(OUTAGE_SECONDS), self._returned:
                return await self._returned.wait_for(lambda: self.connections)
        except TimeoutError:
            server = self._servers[0]
            raise UserError(f"{server.name} has been down for {OUTAGE_SECONDS} s: {server.problem}") from None

    async def _connect(self, server: Server) -> None:
        connection = Connection(Client(server.address, self._sequences), self._store)
        try:
            await connection.open(self._probe)
        except BaseException:
            await connection.client.close()
            raise
        server.connection, server.problem = connection, ""
        async with self._returned:
            self._returned.notify_all()

    async def _keep(self, server: Server) -> NoReturn:
        while True:
            if server.connection:
                self._note(server, await server.connection.watch())
                await server.connection.client.close()
                server.connection = None
            await asyncio.sleep(RECONNECT_SECONDS)
            try:
                await self._connect(server)
                print(f"{server.name} is back.", file=sys.stderr)
            except (UnavailableError, UserError) as error:
                self._note(server, error)

    def _note(self, server: Server, error: Exception) -> None:
        if str(error) != server.problem:
            print(f"{server.name} is out of use: {error}", file=sys.stderr)
        server.problem = str(error)
        if isinstance(error, HungError) and server.restart:
            server.restart()
