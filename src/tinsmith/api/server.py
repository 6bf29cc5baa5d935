"""The life of the server process: take the port, serve while the model loads, drain on a signal."""

import asyncio
import contextlib
import errno
import gc
import os
import resource
import signal
import socket
from collections.abc import Callable, Iterator

import uvicorn
import uvloop
from fastapi import FastAPI

from tinsmith.api.routes import training
from tinsmith.engine import Engine
from tinsmith.errors import UserError
from tinsmith.protocol.commands import Capabilities

KEEP_ALIVE_SECONDS = 600
"""Longer than any client keeps an idle connection, since one closed under it costs a retry and a second's pause."""
BACKLOG = 4096
OPEN_FILES = 2**16
LOADING_CORES = 2
"""With no more cores than these, other work would slow the loading of a model."""


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"Port {port} on {host} is taken; choose another with --port.") from None
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    if ":" in host:
        return f"http://[{host}]:{port}"
    return f"http://{host}:{port}"


class _Server(uvicorn.Server):
    """uvicorn's server without its signal handlers."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are handled in `_serve`, so that clients can still fetch results while the engine drains."""
        yield


def run(app: FastAPI, listener: socket.socket, on_ready: Callable[[Capabilities], None]) -> None:
    """Serve until SIGINT or SIGTERM. Raises `UserError` if a base model cannot be loaded."""
    _allow_many_connections()
    gc.freeze()  # A full collection would otherwise walk every imported module while requests wait.
    uvloop.run(_serve(app, listener, on_ready))


def _allow_many_connections() -> None:
    """Each waiting sample holds a connection, and the usual soft limit is 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES
    if hard > 0:  # "Unlimited" is -1.
        wanted = min(wanted, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


async def _serve(app: FastAPI, listener: socket.socket, on_ready: Callable[[Capabilities], None]) -> None:
    engine: Engine = app.state.engine
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=5,
    )
    http = _Server(config)
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    try:
        await engine.start()
        if (os.cpu_count() or 1) > LOADING_CORES:
            app.state.codec_process.start_early(training.__name__)
        serving = asyncio.create_task(http.serve([listener]))
        serving.add_done_callback(lambda _: stop.set())
        try:
            await _until_stopped(engine, stop, on_ready)
        finally:
            await engine.drain()
            http.should_exit = True
            await serving
    finally:
        await engine.close()


async def _until_stopped(engine: Engine, stop: asyncio.Event, on_ready: Callable[[Capabilities], None]) -> None:
    loading = asyncio.create_task(engine.wait_until_ready())
    stopping = asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([loading, stopping], return_when=asyncio.FIRST_COMPLETED)
        if loading.done():
            on_ready(loading.result())
            await stopping
    finally:
        loading.cancel()
        stopping.cancel()
