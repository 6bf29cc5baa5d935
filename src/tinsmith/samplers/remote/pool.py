"""The servers of one remote sampler: keeping in touch with each, choosing one for a job, and trying again."""

import asyncio
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from tinsmith.errors import UserError
from tinsmith.protocol.sampling import SampleJob
from tinsmith.samplers.remote.checks import Probe
from tinsmith.samplers.remote.client import HungError, InferenceClient, UnavailableError
from tinsmith.samplers.remote.connection import Connection, Result
from tinsmith.samplers.remote.snapshots import Snapshot, SnapshotStore

OUTAGE_SECONDS = 900
"""How long a job waits while no server is up."""
ATTEMPTS = 4
"""A job that has been in this many crashes may be their cause."""
RECONNECT_SECONDS = 1.0


@dataclass(eq=False)
class Server:
    """One inference server of a pool, whether it is up or not."""

    name: str
    """What messages call it."""
    address: str
    restart: Callable[[], None] | None = None
    """Ends a server that hangs, if the worker started it."""
    connection: Connection | None = None
    problem: str = ""
    """Why it is out of use."""
    key: str | None = field(default=None, repr=False)
    """What its routes ask for, if the worker started it."""


class ServerPool(ABC):
    """Routes jobs to the servers that are up, retries a job whose server is lost, and reconnects to that server.

    A subclass for each kind of server gives its name and its client. Each server gets at most `sequences` requests
    at once.
    """

    name: str
    """The kind of server, for messages and the names of gauges."""

    def __init__(self, servers: Sequence[Server], store: SnapshotStore, probe: Probe, sequences: int) -> None:
        self._servers = servers
        self._store = store
        self._probe = probe
        self._sequences = sequences
        self._server_connected = asyncio.Condition()
        self.retries = 0

    @abstractmethod
    def open_client(self, server: Server, sequences: int) -> InferenceClient: ...

    @property
    def connections(self) -> list[Connection]:
        """Those of the servers that are up."""
        connections = [server.connection for server in self._servers]
        return [connection for connection in connections if connection and not connection.is_lost]

    async def connect(self) -> int:
        """Reach and test every server. Returns the longest prompt plus reply that all of them can hold."""
        for server in self._servers:
            try:
                await self._connect(server)
            except UnavailableError as error:
                raise UserError(f"{server.name} cannot be reached: {error}") from None
            except UserError as error:
                raise UserError(f"{server.name} cannot be used. {error}") from None
        return min(server.connection.max_tokens for server in self._servers if server.connection)

    async def keep(self) -> None:
        """Bring back each server that is lost, until cancelled."""
        await asyncio.gather(*(self._keep_connected(server) for server in self._servers))

    async def close(self) -> None:
        for server in self._servers:
            if server.connection:
                await server.connection.client.close()

    async def run(
        self, job: SampleJob, snapshot: Snapshot, work: Callable[[InferenceClient, str], Awaitable[Result]]
    ) -> Result:
        """Equal prompts go to the same server, whose prefix cache then serves a whole group."""
        prompt_hash = zlib.crc32(job.prompt.tobytes())
        for _ in range(ATTEMPTS):
            connections = await self._wait_for_connections()
            connection = connections[prompt_hash % len(connections)]
            connection.abilities.require(job, full_weights=snapshot.weights is not None)
            try:
                return await connection.run(snapshot, work)
            except UnavailableError as error:
                self.retries += 1
                last_error = error
        raise UserError(
            f"{self.name} was lost {ATTEMPTS} times while it ran this request, the last time with: {last_error}"
        )

    async def _wait_for_connections(self) -> list[Connection]:
        try:
            async with asyncio.timeout(OUTAGE_SECONDS), self._server_connected:
                return await self._server_connected.wait_for(lambda: self.connections)
        except TimeoutError:
            server = self._servers[0]
            raise UserError(f"{server.name} has been down for {OUTAGE_SECONDS} s: {server.problem}") from None

    async def _connect(self, server: Server) -> None:
        connection = Connection(self.open_client(server, self._sequences), self._store)
        try:
            await connection.open(self._probe)
        except BaseException:
            await connection.client.close()
            raise
        server.connection = connection
        server.problem = ""
        async with self._server_connected:
            self._server_connected.notify_all()

    async def _keep_connected(self, server: Server) -> NoReturn:
        while True:
            if server.connection:
                reason = await server.connection.watch()
                self._handle_problem(server, reason)
                await server.connection.client.close()
                server.connection = None
            await asyncio.sleep(RECONNECT_SECONDS)
            try:
                await self._connect(server)
                print(f"{server.name} is back.", file=sys.stderr)
            except (UnavailableError, UserError) as error:
                self._handle_problem(server, error)

    def _handle_problem(self, server: Server, error: Exception) -> None:
        if str(error) != server.problem:
            print(f"{server.name} is out of use: {error}", file=sys.stderr)
        server.problem = str(error)
        if isinstance(error, HungError) and server.restart:
            server.restart()
