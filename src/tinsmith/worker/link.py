"""Rank 0's end of the socket to the engine."""

import queue
import socket
import threading
import traceback
from typing import NoReturn

from tinsmith.protocol.channel import frame, read_message
from tinsmith.protocol.commands import Call, Reply
from tinsmith.worker.process import exit_now

BUFFER_BYTES = 1 << 20
"""Every system call hands the GIL over and back, so a burst of small messages should take only one."""
FLUSH_SECONDS = 10
"""How long a worker that is about to exit waits for its last replies to be written."""


class EngineLink:
    """Receives the engine's calls and sends it replies. The process exits when the engine closes the socket.

    Two threads move the bytes, so that computing never waits for them.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._inbox: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[list[bytes | memoryview] | None] = queue.SimpleQueue()
        """Framed replies. A `None` ends the writer."""
        self._writer = threading.Thread(target=self._write, name="writer", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="reader", daemon=True).start()

    def take(self, patience: float) -> list[Call]:
        """All calls that have come, after waiting up to `patience` seconds for the first."""
        try:
            first = self._inbox.get(timeout=max(patience, 0))
        except queue.Empty:
            return []
        others = [self._inbox.get() for _ in range(self._inbox.qsize())]
        return [first, *others]

    def send(self, *replies: Reply) -> None:
        if replies:
            self._outbox.put([buffer for reply in replies for buffer in frame(reply)])

    def abort(self, *replies: Reply) -> NoReturn:
        """Exit, once the engine has every reply so far: the first one missing tells it which call was fatal."""
        self.send(*replies)
        self._outbox.put(None)
        self._writer.join(FLUSH_SECONDS)
        exit_now(1)

    def _read(self) -> None:
        reader = self._connection.makefile("rb", BUFFER_BYTES)
        try:
            while True:
                self._inbox.put(read_message(reader.readinto))
        except (EOFError, OSError):
            exit_now(0)
        except Exception:
            traceback.print_exc()
            exit_now(1)

    def _write(self) -> None:
        writer = self._connection.makefile("wb", BUFFER_BYTES)
        try:
            for buffers in iter(self._outbox.get, None):
                writer.writelines(buffers)
                if self._outbox.empty():
                    writer.flush()
            writer.flush()
        except OSError:
            exit_now(0)
