"""A rank other than 0. It repeats rank 0's calls, and ends with rank 0 or with the process that started it."""

import contextlib
import os
import select
import socket
import sys
import threading
import traceback
from dataclasses import dataclass
from typing import NoReturn

from tinsmith.backends.base import Ranks
from tinsmith.protocol.channel import receive, send
from tinsmith.protocol.commands import Alive, Ready, Reply
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.worker.process import PassTooLargeError, build_backend, exit_now, explain_start, fetch_base_model
from tinsmith.worker.ranks.relay import repeat

HEARTBEAT_MILLISECONDS = 1000
START = "start"
"""Rank 0's second message, once all ranks have the base model's files."""


@dataclass(frozen=True)
class Assignment:
    """Rank 0's first message to a follower: what to build, and its place in the group."""

    settings: WorkerSettings
    ranks: Ranks


@dataclass(frozen=True)
class Fetched:
    """A follower's report that it has the base model's files."""


def follow(connection: socket.socket, assignment: Assignment) -> NoReturn:
    """The whole life of a follower: build the backend, and repeat rank 0's calls on it."""
    settings = assignment.settings
    leader = _LeaderLink(connection)
    try:
        folder = fetch_base_model(settings)
        leader.send(Fetched())
        leader.receive()  # `START`
        backend = build_backend(settings, folder, assignment.ranks)
    except Exception as error:
        leader.fail(explain_start(error, settings))
    leader.send(Ready(backend.capabilities))
    try:
        repeat(backend, leader.receive)
    except PassTooLargeError as error:
        print(f"Rank {assignment.ranks.rank}: {error.__cause__}", file=sys.stderr)
        leader.fail(error.report)
    except BaseException:
        traceback.print_exc()
        exit_now(1)


class _LeaderLink:
    """A follower's socket to rank 0. A thread sends heartbeats on it, and ends the process when rank 0 hangs up."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._parent = os.getppid()
        self._watcher = threading.Thread(target=self._watch, name="watcher", daemon=True)
        self._watcher.start()

    def send(self, reply: Reply | Fetched) -> None:
        with self._sending, contextlib.suppress(OSError):
            send(self._connection, reply)

    def receive(self) -> object:
        try:
            return receive(self._connection)
        except (EOFError, OSError):
            exit_now(0)

    def fail(self, report: Reply) -> NoReturn:
        """Say why this rank cannot go on, and wait for rank 0 to end the group.

        Leaving at once would break rank 0's collectives, and it would report that instead.
        """
        self.send(report)
        self._watcher.join()
        exit_now(1)

    def _watch(self) -> None:
        hang_up = select.poll()
        hang_up.register(self._connection, getattr(select, "POLLRDHUP", select.POLLHUP))
        while not hang_up.poll(HEARTBEAT_MILLISECONDS) and os.getppid() == self._parent:
            self.send(Alive())
        exit_now(0)
