"""The trainer's side of the processes in which the user's tools and environments run."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from tinsmith.errors import UserError


class EpisodeError(Exception):
    """The user's code raised, hung or crashed. It ends one episode."""


class Host:
    """Runs `host.py`, which calls `load` and keeps the result. It ends with this object, or with this process.

    `description` is that of what it loaded.
    """

    def __init__(self, load: Callable[[], object], file: str) -> None:
        self._file = file
        self._control, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-u", "-m", "tinsmith.rl.episodes.host", str(theirs.fileno())]
            process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, start_new_session=True
            )
        self.close = weakref.finalize(self, _stop_host, self._control, process)
        with Connection(os.dup(self._control.fileno())) as setup:
            try:
                setup.send(load)
                refusal, self.description = setup.recv()
            except (EOFError, ConnectionError):
                refusal = f"The process that loads {file} ended before it had done so."
        if refusal:
            self.close()
            raise UserError(refusal)

    def fork(self) -> Connection:
        """The connection to a new copy of the host."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [b"e"], [theirs.fileno()])
            except ConnectionError:
                raise UserError(f"The process that holds {self._file} has ended, so no episode can start.") from None
        return Connection(ours.detach())


def _stop_host(control: socket.socket, process: subprocess.Popen[bytes]) -> None:
    control.close()
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class EpisodeProcess:
    """One episode's copy of the host. It starts with the first call."""

    def __init__(self, host: Host, seed: int, timeout: float) -> None:
        self._host = host
        self._seed = seed
        self._timeout = timeout
        self._connection: Connection | None = None
        self._process: psutil.Process | None = None
        self.is_idle = False
        """Whether it has started and has answered every call."""

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of what the host loaded."""
        self.is_idle = False
        try:
            if self._connection is None:
                self._connection = self._host.fork()
                self._connection.send(self._seed)
                self._process = psutil.Process(await _receive(self._connection))
            self._connection.send((method, arguments))
            async with asyncio.timeout(self._timeout):
                error, result = await _receive(self._connection)
        except TimeoutError:
            raise EpisodeError(f"No answer came within {self._timeout:g} s.") from None
        except (EOFError, ConnectionError, psutil.NoSuchProcess):
            raise EpisodeError("Its process ended without an answer.") from None
        self.is_idle = True
        if error:
            raise EpisodeError(error)
        return result

    def stop(self) -> None:
        """End the process, and those that it has started."""
        if self._process:
            with suppress(psutil.NoSuchProcess):
                for process in [self._process, *self._process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        if self._connection:
            self._connection.close()


async def _receive(connection: Connection) -> Any:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(connection.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(connection.fileno())
    return connection.recv()
