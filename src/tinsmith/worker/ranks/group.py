"""Rank 0's hold on the other ranks: it starts or admits them, and ends the group when one is lost."""

import dataclasses
import os
import select
import socket
import sys
import threading
from pathlib import Path

from tinsmith.backends.base import Ranks
from tinsmith.errors import UserError
from tinsmith.protocol.channel import frame, receive, send
from tinsmith.protocol.commands import Failed, OutOfMemory, Ready
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.worker.link import EngineLink
from tinsmith.worker.process import start_rank
from tinsmith.worker.ranks.follower import Assignment
from tinsmith.worker.ranks.joining import Follower, admit_followers, resolve, this_machine

MAX_LOCAL_RANKS = 32
SILENCE_SECONDS = 60
"""A running rank reports every second, from a thread of its own."""


def count_ranks(settings: WorkerSettings) -> int:
    """A JAX process drives all the devices of its host, and a torch process one device."""
    config = settings.config
    if settings.backend == "jax":
        return config.num_processes or 1
    replicas = config.data_parallel_size * config.fully_sharded_data_parallel_size
    size = replicas * config.tensor_parallel_size * config.pipeline_parallel_size * config.context_parallel_size
    if config.num_processes not in (None, size):
        raise UserError(f"num_processes is {config.num_processes}, but the parallel sizes multiply to {size}.")
    return size


class RankGroup:
    def __init__(self, settings: WorkerSettings, link: EngineLink) -> None:
        size, address = count_ranks(settings), settings.config.coordinator_address
        self._link = link
        self._ready = threading.Semaphore(0)
        self._running = False
        self._members = admit_followers(address, size) if address else _start_members(size)
        rendezvous = _free_address(address or "127.0.0.1:0") if size > 1 else ""
        self.ranks = Ranks(0, size, 0, rendezvous)
        if (folder := Path(settings.base_model).expanduser()).is_dir():
            settings = dataclasses.replace(settings, base_model=str(folder.absolute()))
        machines = [this_machine()]
        for rank, member in enumerate(self._members, 1):
            ranks = Ranks(rank, size, machines.count(member.machine), rendezvous)
            machines.append(member.machine)
            send(member.connection, Assignment(settings, ranks))
            threading.Thread(target=self._watch, args=[rank, member.connection], daemon=True).start()

    def wait_until_ready(self) -> None:
        for _ in self._members:
            self._ready.acquire()
        self._running = True

    def broadcast(self, message: object) -> None:
        pieces = frame(message)
        for rank, member in enumerate(self._members, 1):
            try:
                for piece in pieces:
                    member.connection.sendall(piece)
            except OSError:
                self._lose(rank)

    def _watch(self, rank: int, connection: socket.socket) -> None:
        try:
            while select.select([connection], [], [], SILENCE_SECONDS)[0] or not self._running:
                match receive(connection):
                    case Ready():
                        self._ready.release()
                    case OutOfMemory() as report:
                        self._link.abort(report)
                    case Failed(_, message, by_user):
                        self._link.abort(Failed(0, f"Rank {rank}: {message}", by_user))
        except (EOFError, OSError):
            pass
        self._lose(rank)

    def _lose(self, rank: int) -> None:
        if not self._running:
            self._link.abort(Failed(0, f"Rank {rank} was lost while the worker started.", by_user=False))
        print(f"Rank {rank} was lost, so all the ranks stop.", file=sys.stderr)
        self._link.abort()


def _start_members(size: int) -> list[Follower]:
    if size > MAX_LOCAL_RANKS:
        raise UserError(f"The layout has {size} ranks; more than {MAX_LOCAL_RANKS} need a coordinator_address.")
    if size > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // size)))
    members = []
    for _ in range(size - 1):
        ours, theirs = socket.socketpair()
        start_rank(theirs)
        members.append(Follower(ours, this_machine()))
    return members


def _free_address(beside: str) -> str:
    family, (host, _) = resolve(beside)
    with socket.create_server((host, 0), family=family) as probe:
        port = probe.getsockname()[1]
    return f"[{host}]:{port}" if family == socket.AF_INET6 else f"{host}:{port}"
