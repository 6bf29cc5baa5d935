"""Writing checkpoints in the background, with a bound on the copies that wait in host memory."""

import queue
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tinsmith.errors import UserError
from tinsmith.protocol.commands import Done, Failed, Reply
from tinsmith.weights.checkpoint import Manifest
from tinsmith.weights.parameters import Part

Entry = tuple[Part, str, np.ndarray]
"""One tensor of a checkpoint, with its part and its name."""
_Copies = queue.SimpleQueue[Entry | UserError | None]
"""The tensors of one save on their way to the writer. They end in `None`, or in the error that stopped the reading."""
WAITING_BYTES = 2 << 30
"""A model within this is copied at once, and training goes on. A larger one is copied as fast as the disk takes it."""


class Saver:
    """Writes checkpoints on a thread of its own, one after another, and answers each `Save` once it is on disk."""

    def __init__(self, send: Callable[[Reply], None]) -> None:
        self._send = send
        self._writer = ThreadPoolExecutor(1, "saver")
        self._room = threading.Condition()
        self._waiting_bytes = 0

    def save(self, call_id: int, entries: Iterable[Entry], write: Callable[[Iterable[Entry]], Manifest]) -> None:
        """Run `entries` to its end on this thread, for `write` to consume on the other, which answers the call."""
        copies: _Copies = queue.SimpleQueue()
        self._writer.submit(self._write, call_id, self._take_copies(copies), write)
        try:
            for part, name, tensor in entries:
                self._reserve(tensor.nbytes)
                copies.put((part, name, tensor))
        except UserError as error:
            copies.put(error)
        else:
            copies.put(None)

    def _reserve(self, size: int) -> None:
        with self._room:
            self._room.wait_for(lambda: self._waiting_bytes < WAITING_BYTES)
            self._waiting_bytes += size

    def _release(self, size: int) -> None:
        with self._room:
            self._waiting_bytes -= size
            self._room.notify()

    def _take_copies(self, copies: _Copies) -> Iterator[Entry]:
        for entry in iter(copies.get, None):
            if isinstance(entry, UserError):
                raise entry
            _, _, tensor = entry
            self._release(tensor.nbytes)
            yield entry

    def _write(self, call_id: int, entries: Iterator[Entry], write: Callable[[Iterable[Entry]], Manifest]) -> None:
        try:
            self._send(Done(call_id, write(entries)))
        except Exception as error:
            if not isinstance(error, UserError):
                traceback.print_exc()
            self._send(Failed(call_id, str(error), by_user=False))
            for _ in entries:  # The computing thread may be waiting for room.
                pass
