"""Framing for the messages between Tinsmith's own processes. Arrays travel as raw bytes beside a small pickle.

Nothing here is stored, and no client's bytes are ever unpickled.
"""

import asyncio
import pickle
import socket
import struct
from typing import Any

COUNT = struct.Struct("<I")
SMALL_BYTES = 1 << 16
"""A smaller array stays inside the pickle, which saves system calls."""


def frame(message: object) -> list[bytes | memoryview]:
    """The pieces to write: a count, that many sizes, the pickle, and its large buffers."""
    buffers: list[memoryview] = []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < SMALL_BYTES:
            return True
        buffers.append(buffer.raw())
        return False

    body = pickle.dumps(message, protocol=5, buffer_callback=keep_inside)
    sizes = [len(body), *(buffer.nbytes for buffer in buffers)]
    return [COUNT.pack(len(sizes)) + struct.pack(f"<{len(sizes)}Q", *sizes) + body, *buffers]


def send(connection: socket.socket, message: object) -> None:
    for piece in frame(message):
        connection.sendall(piece)


def receive(connection: socket.socket) -> Any:
    """The next message. Raises `EOFError` once the other side has gone."""

    def read(size: int) -> bytearray:
        content = bytearray(size)
        missing = memoryview(content)
        while missing:
            if not (count := connection.recv_into(missing)):
                raise EOFError
            missing = missing[count:]
        return content

    (count,) = COUNT.unpack(read(COUNT.size))
    body, *buffers = [read(size) for size in struct.unpack(f"<{count}Q", read(8 * count))]
    return pickle.loads(body, buffers=buffers)


async def receive_async(reader: asyncio.StreamReader) -> Any:
    """As `receive`. Large arrays come back read-only."""
    (count,) = COUNT.unpack(await reader.readexactly(COUNT.size))
    sizes = struct.unpack(f"<{count}Q", await reader.readexactly(8 * count))
    body, *buffers = [await reader.readexactly(size) for size in sizes]
    return pickle.loads(body, buffers=buffers)
