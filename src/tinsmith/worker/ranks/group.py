"""Rank 0's hold on the other ranks: it starts or admits them, and ends the group when one is lost."""

import contextlib
import dataclasses
import os
import select
import socket
import sys
import threading
from pathlib import Path

from tinsmith.backends import ONE_PROCESS_PER_HOST
from tinsmith.backends.base import Ranks
from tinsmith.errors import UserError
from tinsmith.protocol.channel import frame, receive, send
from tinsmith.protocol.commands import Failed, OutOfMemory, RankLost, Ready
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.worker.link import EngineLink
from tinsmith.worker.process import start_rank
from tinsmith.worker.ranks.follower import START, Assignment, Fetched
from tinsmith.worker.ranks.joining import Follower, admit_followers, limit_unacknowledged, resolve, this_machine

MAX_LOCAL_RANKS = 32
SAME_MACHINE = ""
PROGRESS_SECONDS = 30
SILENCE_SECONDS = 60
"""After this long without a message a rank counts as lost. Each sends a heartbeat every second, from its own thread."""


def count_ranks(settings: WorkerSettings) -> int:
    """How many processes the layout has."""
    config = settings.config
    if settings.backend in ONE_PROCESS_PER_HOST:
        return config.num_processes or 1
    replicas = config.data_parallel_size * config.fully_sharded_data_parallel_size * config.expert_parallel_size
    size = replicas * config.tensor_parallel_size * config.pipeline_parallel_size * config.context_parallel_size
    if config.num_processes not in (None, size):
        raise UserError(f"num_processes is {config.num_processes}, but the parallel sizes multiply to {size}.")
    return size


class RankGroup:
    """The other ranks, as rank 0 holds them. Making one starts or admits them, and sends each its assignment.

    A thread watches each rank. When one fails or is lost, the whole worker exits, since the others may be waiting for
    it in a collective.
    """

    def __init__(self, settings: WorkerSettings, link: EngineLink) -> None:
        self._link = link
        self._ready_followers = threading.Semaphore(0)
        self._running = False
        self._fetched: set[int] = set()
        self._has_fetched = threading.Condition()

        size = count_ranks(settings)
        coordinator_address = settings.config.coordinator_address
        self._has_joined_ranks = bool(coordinator_address)
        if coordinator_address:
            self._followers = admit_followers(coordinator_address, size)
        else:
            self._followers = _start_followers(size)
        rendezvous = ""
        if size > 1:
            rendezvous = _free_address(coordinator_address or "127.0.0.1:0")
        self.ranks = Ranks(rank=0, size=size, local_rank=0, rendezvous=rendezvous)
        self._assign(_with_absolute_folder(settings))

    def start_together(self) -> None:
        """Return once every follower has the base model's files, and has been told to build its backend.

        A download may take longer than any rank would wait in the backend's rendezvous.
        """
        others = set(range(1, self.ranks.size))
        with self._has_fetched:
            while not self._has_fetched.wait_for(lambda: self._fetched == others, PROGRESS_SECONDS):
                missing = ", ".join(map(str, sorted(others - self._fetched)))
                print(f"These ranks are still fetching the base model: {missing}.", file=sys.stderr, flush=True)
        self.broadcast(START)

    def wait_until_ready(self) -> None:
        """Return once every follower has built its backend."""
        for _ in self._followers:
            self._ready_followers.acquire()
        self._running = True
        if self._has_joined_ranks:  # Heartbeats count from now on, and a busy rank may leave its calls unread for long.
            for follower in self._followers:
                limit_unacknowledged(follower.connection, milliseconds=0)

    def broadcast(self, message: object) -> None:
        buffers = frame(message)
        for rank, follower in enumerate(self._followers, 1):
            try:
                for buffer in buffers:
                    follower.connection.sendall(buffer)
            except OSError:
                self._lose(rank)

    def _assign(self, settings: WorkerSettings) -> None:
        machines = [this_machine() if settings.config.coordinator_address else SAME_MACHINE]
        for rank, follower in enumerate(self._followers, 1):
            ranks = dataclasses.replace(self.ranks, rank=rank, local_rank=machines.count(follower.machine))
            machines.append(follower.machine)
            try:
                send(follower.connection, Assignment(settings, ranks))
            except OSError:
                self._lose(rank)
            threading.Thread(target=self._watch, args=[rank, follower.connection], daemon=True).start()

    def _watch(self, rank: int, connection: socket.socket) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                readable, _, _ = select.select([connection], [], [], SILENCE_SECONDS)
                if self._running and not readable:
                    break
                match receive(connection):
                    case Fetched():
                        with self._has_fetched:
                            self._fetched.add(rank)
                            self._has_fetched.notify()
                    case Ready():
                        self._ready_followers.release()
                    case OutOfMemory() as report:
                        self._link.abort(report)
                    case Failed(_, message, by_user):
                        self._link.abort(Failed(0, f"Rank {rank}: {message}", by_user))
        self._lose(rank)

    def _lose(self, rank: int) -> None:
        report = [RankLost()] if self._has_joined_ranks else []
        if not self._running:
            self._link.abort(*report, Failed(0, f"Rank {rank} was lost while the worker started.", by_user=False))
        print(f"Rank {rank} was lost, so all the ranks stop.", file=sys.stderr)
        self._link.abort(*report)


def _start_followers(size: int) -> list[Follower]:
    """Start ranks 1 to `size` - 1 on this machine."""
    if size > MAX_LOCAL_RANKS:
        raise UserError(f"The layout has {size} ranks; more than {MAX_LOCAL_RANKS} need a coordinator_address.")
    if size > 1:
        threads_per_rank = max(1, (os.cpu_count() or 1) // size)
        os.environ.setdefault("OMP_NUM_THREADS", str(threads_per_rank))
    followers = []
    for _ in range(size - 1):
        ours, theirs = socket.socketpair()
        start_rank(theirs)
        followers.append(Follower(ours, SAME_MACHINE))
    return followers


def _with_absolute_folder(settings: WorkerSettings) -> WorkerSettings:
    """A rank that was started by hand may have another current folder."""
    folder = Path(settings.base_model).expanduser()
    if not folder.is_dir():
        return settings
    return dataclasses.replace(settings, base_model=str(folder.absolute()))


def _free_address(beside: str) -> str:
    """HOST:PORT of a free port on the host of `beside`."""
    family, (host, _) = resolve(beside)
    with socket.create_server((host, 0), family=family) as probe:
        port = probe.getsockname()[1]
    if family == socket.AF_INET6:
        return f"[{host}]:{port}"
    return f"{host}:{port}"
