"""What every rank does to start and to end."""

import contextlib
import gc
import importlib
import os
import socket
import subprocess
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

import psutil

from tinsmith.backends.base import Backend, Ranks
from tinsmith.errors import UserError
from tinsmith.imports import lasting_imports
from tinsmith.protocol.commands import Failed, OutOfMemory
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.protocol.training import Segment
from tinsmith.weights.base_model import fetch_served_model

OUT_OF_MEMORY = ("MemoryError", "out of memory", "RESOURCE_EXHAUSTED", "can't allocate memory")
"""How Python, torch and JAX say it."""


class PassTooLargeError(Exception):
    """A rank ran out of memory in a pass. It ends the worker, and `report` tells the engine the pass's size."""

    def __init__(self, report: OutOfMemory) -> None:
        self.report = report


@contextlib.contextmanager
def in_pass(segments: Sequence[Segment]) -> Iterator[None]:
    """Tell a lack of memory that the backend could not get round from other crashes, as smaller passes may fit."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not _is_out_of_memory(repr(error)):
            raise
        raise PassTooLargeError(OutOfMemory.of(segments)) from error


def _is_out_of_memory(message: str) -> bool:
    return any(sign in message for sign in OUT_OF_MEMORY)


def start_rank(connection: socket.socket, env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
    """Start a rank in a new process, and hand the connection over to it."""
    with connection:
        command = [sys.executable, "-m", "tinsmith.worker", str(connection.fileno())]
        return subprocess.Popen(command, pass_fds=[connection.fileno()], env=env)


def hide_other_devices(settings: WorkerSettings) -> None:
    """Leave this process, and all that it starts, only the GPUs that it was given. This comes before CUDA starts."""
    if not settings.devices:
        return
    chosen = [str(device) for device in settings.devices]
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        visible = os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
        if max(settings.devices) >= len(visible):
            raise UserError(f"There is no device {max(settings.devices)}: CUDA_VISIBLE_DEVICES lists {len(visible)}.")
        chosen = [visible[device] for device in settings.devices]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)


def fetch_base_model(settings: WorkerSettings) -> Path:
    """This rank's folder of the very model that the server started with."""
    identity = settings.base_identity
    commit = identity.commit if identity else None
    folder = fetch_served_model(settings.base_model, commit, settings.random_weights, settings.tiny_layers)
    if identity:
        identity.require_in(folder)
    return folder


def build_backend(settings: WorkerSettings, folder: Path, ranks: Ranks) -> Backend:
    """Import the backend that the settings name, and build this rank's part of it."""
    package = f"tinsmith.backends.{settings.backend}"
    try:
        with lasting_imports():
            build = importlib.import_module(package).build
        if settings.remote_sampler:
            # Its HTTP client is slow to import.
            from tinsmith.worker.remote_sampler import build_with_remote_sampler

            build = partial(build_with_remote_sampler, build)
        backend: Backend = build(settings, folder, ranks)
    except ModuleNotFoundError as error:
        if error.name == package:
            raise UserError(f"There is no backend named {settings.backend}.") from None
        extra = "" if settings.backend == "fsdp" else f"[{settings.backend}]"
        remedy = f"run pip install '.{extra}' in Tinsmith's checkout"
        raise UserError(f"The {settings.backend} backend needs the package {error.name}; {remedy}.") from None
    if settings.base_identity:  # Loading takes a while, in which the files may have been replaced.
        settings.base_identity.require_in(folder)
    # Otherwise each full collection would walk the libraries' million objects, in the middle of some step.
    gc.collect()
    gc.freeze()
    return backend


def explain_start(error: Exception, settings: WorkerSettings) -> Failed:
    """One sentence on why a rank could not start. Only what nobody foresaw also gets a traceback."""
    if isinstance(error, UserError):
        return Failed(0, str(error), by_user=True)
    summary = f"{type(error).__name__}: {error}".partition("\n")[0]
    if _is_out_of_memory(summary):
        advice = "free some, choose a smaller model, or spread it over more devices with --backend-config"
        return Failed(0, f"There is too little memory for {settings.base_model}: {advice}.", by_user=True)
    traceback.print_exception(error)
    return Failed(0, f"The {settings.backend} backend could not start: {summary}", by_user=False)


def exit_now(status: int) -> NoReturn:
    """End this process and its descendants, from any thread, without waiting for a computation or a collective."""
    try:
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
        sys.stderr.flush()
    finally:
        os._exit(status)
