"""Rank 0's end of the socket to the engine. Two threads move the bytes, so that computing never waits for them."""

import queue
import socket
import threading
import traceback
from types import SimpleNamespace
from typing import NoReturn, cast

from tinsmith.protocol.channel import frame, receive
from tinsmith.protocol.commands import Call, Reply
from tinsmith.worker.process import exit_now

BUFFER_BYTES = 1 << 20
"""Every system call hands the GIL over and back, so a burst of small messages should take only one."""
FLUSH_SECONDS = 10


class EngineLink:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._inbox: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[list[bytes | memoryview] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="writer", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="reader", daemon=True).start()

    def take(self, patience: float) -> list[Call]:
        """All calls that have come, after waiting up to `patience` seconds for the first."""
        try:
            first = self._inbox.get(timeout=max(patience, 0))
        except queue.Empty:
            return []
        return [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]

    def send(self, *replies: Reply) -> None:
        if replies:
            self._outbox.put([piece for reply in replies for piece in frame(reply)])

    def abort(self, *replies: Reply) -> NoReturn:
        """Exit, once the engine has every reply so far: the first one missing tells it which call was fatal."""
        self.send(*replies)
        self._outbox.put(None)
        self._writer.join(FLUSH_SECONDS)
        exit_now(1)

    def _read(self) -> None:
        buffered = SimpleNamespace(recv_into=self._connection.makefile("rb", BUFFER_BYTES).readinto)
        try:
            while True:
                self._inbox.put(receive(cast(socket.socket, buffered)))
        except (EOFError, OSError):
            exit_now(0)
        except Exception:
            traceback.print_exc()
            exit_now(1)

    def _write(self) -> None:
        buffered = self._connection.makefile("wb", BUFFER_BYTES)
        try:
            while (pieces := self._outbox.get()) is not None:
                buffered.writelines(pieces)
                if self._outbox.empty():
                    buffered.flush()
            buffered.flush()
        except OSError:
            exit_now(0)
