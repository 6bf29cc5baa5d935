"""One life of the worker process."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import psutil

from tinsmith.protocol import channel
from tinsmith.protocol.commands import Reply

COMMAND = [sys.executable, "-m", "tinsmith.worker"]
GUARDIAN = ["/bin/sh", "-c", "read _; kill -9 0"]
"""Kills its process group when its input closes, as it does however the server ends."""
EXIT_SECONDS = 3


class WorkerProcess:
    """The worker and all its ranks, in a process group of their own."""

    def __init__(self) -> None:
        self._socket, theirs = channel.socket_pair()
        with theirs:
            command = [*COMMAND, str(theirs.fileno())]
            self._child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], process_group=0
            )
        self.pid = self._child.pid
        self.killed = False
        """Whether the server itself killed it."""
        self._guardian = subprocess.Popen(GUARDIAN, stdin=subprocess.PIPE, process_group=self.pid)

    async def connect(self) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket, limit=1 << 24)

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.writelines(channel.frame(message))

    async def receive(self) -> Reply | None:
        """`None` once the worker has gone."""
        try:
            return await channel.receive_async(self._reader)
        except (EOFError, OSError):
            return None

    @property
    def frozen(self) -> bool:
        """Whether it has exited, or been stopped by a signal. Its children may be holding the socket open."""
        try:
            return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
        except psutil.Error:
            return True

    def kill(self) -> None:
        self.killed = True
        self._kill_group()

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    async def end(self) -> int:
        """Let it exit, kill what is left of its group, and return its exit status."""
        self._writer.transport.abort()
        return await asyncio.to_thread(self._reap)

    def _reap(self) -> int:
        try:
            self._child.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.killed = True
        self._kill_group()
        self._guardian.communicate()
        return self._child.wait()
