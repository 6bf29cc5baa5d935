"""A rank other than 0. It repeats rank 0's calls, and ends with rank 0 or with the process that started it."""

import contextlib
import os
import select
import socket
import sys
import threading
import traceback
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from tinsmith.backends.base import Ranks
from tinsmith.protocol.channel import receive, send
from tinsmith.protocol.commands import Alive, Ready, Reply
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.weights.base_model import fetch_model
from tinsmith.worker.process import PassTooLargeError, build_backend, exit_now, explain_start
from tinsmith.worker.ranks.relay import repeat

HEARTBEAT_MILLISECONDS = 1000


@dataclass(frozen=True)
class Assignment:
    settings: WorkerSettings
    ranks: Ranks


def follow(connection: socket.socket, assignment: Assignment) -> NoReturn:
    settings, sending = assignment.settings, threading.Lock()

    def report(reply: Reply) -> None:
        with sending, contextlib.suppress(OSError):
            send(connection, reply)

    def watch(parent: int) -> None:
        hang_up = select.poll()
        hang_up.register(connection, getattr(select, "POLLRDHUP", select.POLLHUP))
        while not hang_up.poll(HEARTBEAT_MILLISECONDS) and os.getppid() == parent:
            report(Alive())
        exit_now(0)

    watcher = threading.Thread(target=watch, args=[os.getppid()], name="watcher", daemon=True)
    watcher.start()
    try:
        backend = build_backend(settings, fetch_model(settings.base_model), assignment.ranks)
    except Exception as error:
        report(explain_start(error, settings))
        watcher.join()  # Leaving now would break rank 0's collectives, and it would report that instead.
        exit_now(1)
    report(Ready(backend.capabilities))
    try:
        repeat(backend, partial(_receive_or_exit, connection))
    except PassTooLargeError as error:
        print(f"Rank {assignment.ranks.rank}: {error.__cause__}", file=sys.stderr)
        report(error.report)
        watcher.join()  # As above.
        exit_now(1)
    except BaseException:
        traceback.print_exc()
        exit_now(1)


def _receive_or_exit(connection: socket.socket) -> object:
    try:
        return receive(connection)
    except (EOFError, OSError):
        exit_now(0)
