"""How ranks that were started by hand, with `tinsmith worker`, find rank 0 at the coordinator address."""

import contextlib
import hashlib
import ipaddress
import math
import os
import select
import shutil
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import tinsmith
from tinsmith.errors import UserError
from tinsmith.protocol.channel import receive, send
from tinsmith.worker.process import start_rank
from tinsmith.worker.ranks.handshake import authenticate_follower, authenticate_leader, read_secret

HANDSHAKE_SECONDS = 10
RETRY_SECONDS = 0.5
TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 10}
UNACKNOWLEDGED_MILLISECONDS = 60_000
"""A follower ends when rank 0's machine has not taken its heartbeats for this long. So does a starting rank 0."""
ID_TAKEN = "Another process has already joined with the id {}."
ID_TAKEN_SECONDS = 90
"""How long a rank waits for its id. Rank 0 takes up to a minute to notice that the last holder's machine has gone."""
LIST_GPUS = ("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader")
LAUNCHERS = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS"))
"""The variables in which torchrun and Slurm give a task's index and the number of tasks."""


class IdTakenError(UserError):
    """Rank 0 holds a connection for this rank already, which may be that of a machine that has since restarted."""


@dataclass(frozen=True)
class Follower:
    """A rank other than 0, as rank 0 sees it."""

    connection: socket.socket
    machine: str


@dataclass(frozen=True)
class Hello:
    """What a joining rank says of itself, after the handshake."""

    rank: int
    size: int
    machine: str
    source: str
    """A hash of its Tinsmith's source files."""


def this_machine() -> str:
    """Equal for the processes that choose among the same GPUs.

    Slurm and containers can give each task a GPU of its own, which every task then knows as number 0. So the GPUs
    that the driver shows to this process count too.
    """
    shown = ""
    if shutil.which("nvidia-smi"):
        shown = subprocess.run(LIST_GPUS, capture_output=True, text=True, check=False).stdout
    return f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')} {shown.split()}"


def resolve(address: str) -> tuple[socket.AddressFamily, tuple[str, int]]:
    """The family, IP address and port of HOST:PORT. IPv4 is preferred."""
    host, port = _split(address)
    family, _, _, _, socket_address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    return family, (str(socket_address[0]), port)


def place_in_group(rank: int | None, size: int | None, env: Mapping[str, str]) -> tuple[int, int]:
    """This process's rank and the group's size, from torchrun's or Slurm's variables where they are not given.

    A launcher that starts fewer tasks than the group has ranks starts the last ones.
    """
    for index_variable, count_variable in LAUNCHERS:
        if index_variable in env and count_variable in env:
            size = size or int(env[count_variable])
            if rank is None:
                first_launched_rank = size - int(env[count_variable])
                rank = first_launched_rank + int(env[index_variable])
            break
    if rank is None or size is None:
        raise UserError("Give --process-id and --num-processes, or start this command with torchrun or srun.")
    if not 0 <= rank < size:
        raise UserError(f"The process id is {rank}, but {size} processes have the ids 0 to {size - 1}.")
    return rank, size


def admit_followers(address: str, size: int) -> list[Follower]:
    """Rank 0's side: listen until ranks 1 to `size` - 1 are all connected, and return them in that order."""
    followers: dict[int, Follower] = {}
    with _listen(address) as listener:
        while len(followers) < size - 1:
            missing = [str(rank) for rank in range(1, size) if rank not in followers]
            _say(f"Waiting at {address} for `tinsmith worker` with the process ids {', '.join(missing)}.")
            _wait_for_change(listener, size, followers)
    return [followers[rank] for rank in range(1, size)]


def join_forever(address: str, rank: int, size: int) -> NoReturn:
    """A follower's side: be one rank of each group that forms at the address, in a fresh process each time."""
    # torch.distributed would otherwise meet at torchrun's store, which rank 0 knows nothing of.
    env = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
    while True:
        _say(f"Rank {rank} of {size} is waiting for the server at {address}.")
        connection = _join(address, Hello(rank, size, this_machine(), _hash_source()))
        _say(f"Rank {rank} of {size} has joined.")
        process = start_rank(connection, env)
        try:
            process.wait()
        finally:
            process.kill()


def limit_unacknowledged(connection: socket.socket, milliseconds: int) -> None:
    """Break the connection when what was sent has not been taken for this long. 0 leaves that to the kernel.

    Keepalive probes do not find a lost machine while anything is unacknowledged.
    """
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def _listen(address: str) -> socket.socket:
    try:
        family, (host, port) = resolve(address)
        if ipaddress.ip_address(host).is_unspecified:
            raise UserError(f"coordinator_address must be where the other machines reach this one, unlike {address}.")
        read_secret(host)  # Refuses a missing secret before anyone can connect.
        name, _ = _split(address)
        if ipaddress.ip_address(host).is_loopback and name not in (host, "localhost"):
            _say(
                f"On this machine {name} stands for {host}, which no other machine can reach. "
                "If ranks are to join from elsewhere, give this machine's IP address as the coordinator_address."
            )
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(f"The coordinator cannot listen at {address}: {error.strerror}.") from None


def _wait_for_change(listener: socket.socket, size: int, followers: dict[int, Follower]) -> None:
    """Return once a rank has been added to `followers`, or one that had joined has left."""
    count = len(followers)
    while len(followers) == count:
        connections = [follower.connection for follower in followers.values()]
        readable, _, _ = select.select([listener, *connections], [], [])
        # A follower sends nothing before its assignment, so a readable socket is one that has closed.
        gone = [rank for rank, follower in followers.items() if follower.connection in readable]
        for rank in gone:
            followers.pop(rank).connection.close()
        if not gone:
            connection, _ = listener.accept()
            _admit(connection, size, followers)


def _admit(connection: socket.socket, size: int, followers: dict[int, Follower]) -> None:
    """Add the other side to `followers` if it knows the secret and fits the group, and hang up if not."""
    with contextlib.suppress(OSError, EOFError):
        _set_options(connection)
        own_host = connection.getsockname()[0]
        if authenticate_follower(connection, read_secret(own_host)):
            hello = receive(connection)
            objection = _objection(hello, size, followers)
            send(connection, objection)
            if not objection:
                connection.settimeout(None)
                # Closing then resets the connection, which the rank notices even behind messages that it has not read.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                followers[hello.rank] = Follower(connection, hello.machine)
                return
    connection.close()


def _objection(hello: Hello, size: int, followers: dict[int, Follower]) -> str | None:
    if hello.source != _hash_source():
        return "The server runs another version of Tinsmith; install the same on every machine."
    if hello.size != size:
        return f"The server's layout has {size} processes, but this one was told {hello.size}."
    if hello.rank in followers:
        return ID_TAKEN.format(hello.rank)
    return None


def _join(address: str, hello: Hello) -> socket.socket:
    """A connection on which the assignment is waiting. Tries again while rank 0 is not there, or goes away."""
    reasons_given = set()
    id_deadline = math.inf
    while True:
        try:
            return _try_to_join(address, hello)
        except IdTakenError as error:
            id_deadline = min(id_deadline, time.monotonic() + ID_TAKEN_SECONDS)
            if time.monotonic() > id_deadline:
                raise
            reason = f"{error} Its machine may have been lost"
        except (OSError, EOFError) as error:
            id_deadline = math.inf
            reason = f"{address} does not answer: {str(error) or 'it hung up'}"
        if reason not in reasons_given:
            reasons_given.add(reason)
            _say(f"{reason}. Rank {hello.rank} keeps trying.")
        time.sleep(RETRY_SECONDS)


def _try_to_join(address: str, hello: Hello) -> socket.socket:
    family, (host, port) = resolve(address)
    secret = read_secret(host)
    with socket.socket(family) as connection:
        _set_options(connection)
        connection.connect((host, port))
        authenticate_leader(connection, secret, address)
        send(connection, hello)
        objection = receive(connection)
        if objection == ID_TAKEN.format(hello.rank):
            raise IdTakenError(objection)
        if objection:
            raise UserError(objection)
        connection.settimeout(None)
        # The assignment comes once all ranks have joined. It stays unread, for the rank's own process.
        if not connection.recv(1, socket.MSG_PEEK):
            raise EOFError
        return connection.dup()


def _set_options(connection: socket.socket) -> None:
    connection.settimeout(HANDSHAKE_SECONDS)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    limit_unacknowledged(connection, UNACKNOWLEDGED_MILLISECONDS)
    for name, value in TCP_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise UserError(f"The coordinator address must have the form HOST:PORT, unlike {address}.")
    return host.strip("[]"), int(port)


def _hash_source() -> str:
    """Stands in for a version number, which installs from different commits would share."""
    digest = hashlib.sha256()
    for file in sorted(Path(tinsmith.__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
