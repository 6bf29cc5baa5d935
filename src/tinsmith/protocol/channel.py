"""Framing for the messages between Tinsmith's own processes. Arrays travel as raw bytes beside a small pickle.

Nothing here is stored, and no client's bytes are ever unpickled.
"""

import asyncio
import contextlib
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

COUNT = struct.Struct("<I")
_SIZE_BYTES = 8
SMALL_BYTES = 1 << 16
"""A smaller array stays inside the pickle, which saves system calls."""
_UNZEROED_BYTES = 1 << 22
"""Zeroing a larger buffer would hold up the process's other threads."""
_SEND_BYTES = 1 << 22
"""With a smaller socket buffer, sender and receiver take turns many times for one pass."""


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """The two ends of a channel between a process and its child."""
    pair = socket.socketpair()
    for end in pair:
        with contextlib.suppress(OSError):  # Past their limit, the BSDs refuse and Linux grants less.
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BYTES)
    return pair


def frame(message: object) -> list[bytes | memoryview]:
    """The buffers to write: a count, that many sizes, the pickle, and its large buffers."""
    buffers: list[memoryview] = []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < SMALL_BYTES:
            return True
        buffers.append(buffer.raw())
        return False

    body = pickle.dumps(message, protocol=5, buffer_callback=keep_inside)
    sizes = [len(body), *(buffer.nbytes for buffer in buffers)]
    header = COUNT.pack(len(sizes)) + struct.pack(f"<{len(sizes)}Q", *sizes)
    return [header + body, *buffers]


def send(connection: socket.socket, message: object) -> None:
    for buffer in frame(message):
        connection.sendall(buffer)


def receive(connection: socket.socket) -> Any:
    """The next message. Raises `EOFError` once the other side has gone."""
    return read_message(connection.recv_into)


def read_message(read_into: Callable[[memoryview], int | None]) -> Any:
    """As `receive`, from anything that fills a buffer and returns how many bytes it wrote, or 0 at the end."""

    def read(size: int) -> Any:
        content: Any = bytearray(size) if size < _UNZEROED_BYTES else np.empty(size, np.uint8)
        missing = memoryview(content)
        while missing:
            received = read_into(missing)
            if not received:
                raise EOFError
            missing = missing[received:]
        return content

    (count,) = COUNT.unpack(read(COUNT.size))
    sizes = struct.unpack(f"<{count}Q", read(_SIZE_BYTES * count))
    body, *buffers = [read(size) for size in sizes]
    return pickle.loads(body, buffers=buffers)


async def receive_async(reader: asyncio.StreamReader) -> Any:
    """As `receive`. Large arrays come back read-only."""
    (count,) = COUNT.unpack(await reader.readexactly(COUNT.size))
    sizes = struct.unpack(f"<{count}Q", await reader.readexactly(_SIZE_BYTES * count))
    body, *buffers = [await reader.readexactly(size) for size in sizes]
    return pickle.loads(body, buffers=buffers)
