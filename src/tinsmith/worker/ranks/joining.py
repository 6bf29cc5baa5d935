"""How ranks that were started by hand find rank 0, and how both sides prove that they know the shared secret.

The messages between ranks are pickles, which can run code: none is read before the proof.
"""

import contextlib
import hashlib
import hmac
import ipaddress
import os
import secrets
import select
import socket
import struct
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tinsmith.errors import UserError
from tinsmith.protocol.channel import receive, send
from tinsmith.worker.process import start_rank

SECRET = "TINSMITH_CLUSTER_SECRET"
SHORTEST_SECRET = 16
GREETING = b"tinsmith ranks 2"
"""Ends in the version of this exchange."""
TOKEN_BYTES = 32
HANDSHAKE_SECONDS = 10
RETRY_SECONDS = 0.5
TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 10}
LAUNCHERS = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS"))


@dataclass(frozen=True)
class Follower:
    connection: socket.socket
    machine: str


@dataclass(frozen=True)
class Hello:
    rank: int
    size: int
    machine: str
    source: str


def this_machine() -> str:
    """Equal for the processes that choose among the same GPUs."""
    return f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')}"


def resolve(address: str) -> tuple[socket.AddressFamily, tuple[str, int]]:
    host, port = _split(address)
    family, *_, found = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    return family, (str(found[0]), port)


def place_in_group(rank: int | None, size: int | None, env: Mapping[str, str]) -> tuple[int, int]:
    """This process's rank and the group's size, from torchrun's or Slurm's variables where they are not given.

    A launcher that starts fewer tasks than the group has ranks starts the last ones.
    """
    for index, count in LAUNCHERS:
        if index in env and count in env:
            size = size or int(env[count])
            rank = size - int(env[count]) + int(env[index]) if rank is None else rank
            break
    if rank is None or size is None:
        raise UserError("Give --process-id and --num-processes, or start this command with torchrun or srun.")
    if not 0 <= rank < size:
        raise UserError(f"The process id is {rank}, but {size} processes have the ids 0 to {size - 1}.")
    return rank, size


def admit_followers(address: str, size: int) -> list[Follower]:
    """Listen until ranks 1 to `size` - 1 are all connected."""
    members: dict[int, Follower] = {}
    with _listen(address) as listener:
        while missing := [str(rank) for rank in range(1, size) if rank not in members]:
            _say(f"Waiting at {address} for `tinsmith worker` with the process ids {', '.join(missing)}.")
            while len(members) == size - 1 - len(missing):
                readable, _, _ = select.select([listener, *(each.connection for each in members.values())], [], [])
                gone = [rank for rank, member in members.items() if member.connection in readable]
                for rank in gone:
                    members.pop(rank).connection.close()
                if not gone:
                    _admit(listener.accept()[0], size, members)
    return [members[rank] for rank in range(1, size)]


def join_forever(address: str, rank: int, size: int) -> NoReturn:
    """Be one rank of each group that forms at the address, in a fresh process each time."""
    # torch.distributed would otherwise meet at torchrun's store, which rank 0 knows nothing of.
    env = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
    while True:
        _say(f"Rank {rank} of {size} is waiting for the server at {address}.")
        hello = Hello(rank, size, this_machine(), _hash_source())
        while not (connection := _try_to_join(address, hello)):
            time.sleep(RETRY_SECONDS)
        _say(f"Rank {rank} of {size} has joined.")
        process = start_rank(connection, env)
        try:
            process.wait()
        finally:
            process.kill()


def _say(news: str) -> None:
    print(news, file=sys.stderr, flush=True)


def _hash_source() -> str:
    """Stands in for a version number, which installs from different commits would share."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[2].rglob("*.py"))))).hexdigest()


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise UserError(f"The coordinator address must have the form HOST:PORT, unlike {address}.")
    return host.strip("[]"), int(port)


def read_secret(host: str) -> bytes:
    secret = os.environ.get(SECRET, "")
    if len(secret) < SHORTEST_SECRET and not ipaddress.ip_address(host).is_loopback:
        raise UserError(f"Set {SECRET} to the same {SHORTEST_SECRET} or more random characters on every machine.")
    return secret.encode()


def _listen(address: str) -> socket.socket:
    try:
        family, (host, port) = resolve(address)
        if ipaddress.ip_address(host).is_unspecified:
            raise UserError(f"coordinator_address must be where the other machines reach this one, unlike {address}.")
        read_secret(host)
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(f"The coordinator cannot listen at {address}: {error.strerror}.") from None


def _admit(connection: socket.socket, size: int, members: dict[int, Follower]) -> None:
    with contextlib.suppress(OSError, EOFError):
        _tune(connection)
        secret, challenge = read_secret(connection.getsockname()[0]), secrets.token_bytes(TOKEN_BYTES)
        connection.sendall(GREETING + challenge)
        challenges = challenge + _read(connection, TOKEN_BYTES)
        proven = hmac.compare_digest(_read(connection, TOKEN_BYTES), _proof(secret, b"member", challenges))
        connection.sendall(_proof(secret, b"leader", challenges) if proven else bytes(TOKEN_BYTES))
        if proven:
            hello = receive(connection)
            send(connection, objection := _objection(hello, size, members))
            if not objection:
                connection.settimeout(None)
                # Closing then resets the connection, which the rank notices even behind messages that it has not read.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                members[hello.rank] = Follower(connection, hello.machine)
                return
    connection.close()


def _objection(hello: Hello, size: int, members: dict[int, Follower]) -> str | None:
    if hello.source != _hash_source():
        return "The server runs another version of Tinsmith; install the same on every machine."
    if hello.size != size:
        return f"The server's layout has {size} processes, but this one was told {hello.size}."
    if hello.rank in members:
        return f"Another process has already joined with the id {hello.rank}."
    return None


def _try_to_join(address: str, hello: Hello) -> socket.socket | None:
    """A connection on which the assignment is waiting, or `None` if rank 0 is not there or went away."""
    with contextlib.suppress(OSError, EOFError):
        family, (host, port) = resolve(address)
        secret, challenge = read_secret(host), secrets.token_bytes(TOKEN_BYTES)
        with socket.socket(family) as connection:
            _tune(connection)
            connection.connect((host, port))
            if _read(connection, len(GREETING)) != GREETING:
                raise UserError(f"What listens at {address} is not the coordinator of this version of Tinsmith.")
            challenges = _read(connection, TOKEN_BYTES) + challenge
            connection.sendall(challenge + _proof(secret, b"member", challenges))
            if not hmac.compare_digest(_read(connection, TOKEN_BYTES), _proof(secret, b"leader", challenges)):
                raise UserError(f"{SECRET} is not the same here and at {address}.")
            send(connection, hello)
            if objection := receive(connection):
                raise UserError(objection)
            connection.settimeout(None)
            if hasattr(socket, "TCP_USER_TIMEOUT"):  # Heartbeats that rank 0's machine does not take end this rank.
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 60_000)
            if connection.recv(1, socket.MSG_PEEK):
                return connection.dup()
    return None


def _tune(connection: socket.socket) -> None:
    connection.settimeout(HANDSHAKE_SECONDS)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in TCP_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _proof(secret: bytes, role: bytes, challenges: bytes) -> bytes:
    return hmac.digest(secret, role + challenges, "sha256")


def _read(connection: socket.socket, size: int) -> bytes:
    content = b""
    while len(content) < size:
        if not (piece := connection.recv(size - len(content))):
            raise EOFError
        content += piece
    return content
