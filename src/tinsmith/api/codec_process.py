"""A child process that decodes large bodies and encodes large results.

The JSON and protobuf libraries hold the interpreter's lock until they are done, so a thread would stall the event loop
just as long. They also build a whole body's objects before any limit can be checked, which only a process can be
stopped from.
"""

import asyncio
import contextlib
import importlib
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tinsmith.engine.errors import BusyError
from tinsmith.errors import UserError
from tinsmith.protocol import channel

T = TypeVar("T")
MEMORY_BYTES = 3 * 2**29
"""The most that the child may take. The largest requests that make sense need about two thirds of it."""
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
"""Each thread's buffers would count toward that."""
REUSED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(8 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
"""Otherwise glibc gives a usual request's memory back to the system, and the next one waits for its pages."""


class CodecProcess:
    """Runs functions in a child process, one at a time, with users taking turns.

    The child starts on first use, or with `start_early`, and holds no state. It ends when its socket closes, as it
    does however the server ends. Functions, arguments and results must be picklable.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "codec-process")
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._child: subprocess.Popen[bytes] | None = None

    async def run(self, owner: str, work: Callable[..., T], *arguments: Any) -> T:
        async with self._turns[owner]:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._call, work, arguments)

    def start_early(self, module: str) -> None:
        """Start the child and have it import a module, which takes seconds. It does not wait for that."""
        self._thread.submit(self._call, _import, (module,))

    def close(self) -> None:
        if self._child is not None:
            self._socket.close()
            self._child.wait()
            self._child = None

    def _start(self) -> subprocess.Popen[bytes]:
        self._socket, theirs = channel.socket_pair()
        with theirs:
            return subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno()), str(MEMORY_BYTES)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | ONE_THREAD | REUSED_MEMORY,
                process_group=0,  # Ctrl-C must leave it to the server, which drains first.
            )

    def _call(self, work: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if self._child is None or self._child.poll() is not None:
            self.close()
            self._child = self._start()
        try:
            channel.send(self._socket, (work, [_uncopied(argument) for argument in arguments]))
            result, error = channel.receive(self._socket)
        except (EOFError, ConnectionError):
            status = self._child.wait()
            if status in (-signal.SIGKILL, -signal.SIGTERM):
                raise BusyError("The server was interrupted while it read this request; send it again.") from None
            result = None
            error = MemoryError()  # Rust libraries abort the process instead.
        if isinstance(error, MemoryError):
            raise UserError(f"Decoding this request takes over {MEMORY_BYTES:,} bytes of memory; send less at once.")
        if error:
            raise error
        return result


def _import(module: str) -> None:
    """It returns nothing, as a module cannot be pickled for the answer."""
    importlib.import_module(module)


def _uncopied(argument: object) -> object:
    """Bytes would be copied into the pickle, under the interpreter's lock. A buffer is sent from where it lies."""
    return pickle.PickleBuffer(argument) if isinstance(argument, bytes) else argument


def _answer_next(connection: socket.socket) -> None:
    work, arguments = channel.receive(connection)
    arguments = [bytes(argument) if isinstance(argument, memoryview) else argument for argument in arguments]
    answer: tuple[Any, Exception | None]
    try:
        answer = (work(*arguments), None)
    except Exception as error:
        answer = (None, error.with_traceback(None))
    channel.send(connection, answer)


def _serve(connection: socket.socket, memory_bytes: int) -> None:
    with contextlib.suppress(ValueError):  # A lower limit is already in force.
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _answer_next(connection)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
