"""How rank 0 and a joining rank prove to each other that they know the shared secret.

The messages between ranks are pickles, which can run code, so none is read before this exchange:

    rank 0:    GREETING, a random challenge
    follower:  a random challenge, its HMAC of both challenges
    rank 0:    its own HMAC of both, or zeros if the follower's was wrong
"""

import hmac
import ipaddress
import os
import secrets
import socket

from tinsmith.errors import UserError

SECRET = "TINSMITH_CLUSTER_SECRET"
SHORTEST_SECRET = 16
GREETING = b"tinsmith ranks 2"
"""Ends in the version of this exchange, and of the `Hello` that follows it."""
TOKEN_BYTES = 32
"""The size of a challenge, and of a proof."""


def read_secret(host: str) -> bytes:
    """The secret for a coordinator at this IP address. Only on loopback may it be short or missing."""
    secret = os.environ.get(SECRET, "")
    if len(secret) < SHORTEST_SECRET and not ipaddress.ip_address(host).is_loopback:
        raise UserError(f"Set {SECRET} to the same {SHORTEST_SECRET} or more random characters on every machine.")
    return secret.encode()


def authenticate_follower(connection: socket.socket, secret: bytes) -> bool:
    """Rank 0's side. Returns whether the other side knows the secret."""
    own_challenge = secrets.token_bytes(TOKEN_BYTES)
    connection.sendall(GREETING + own_challenge)
    challenges = own_challenge + _read_exactly(connection, TOKEN_BYTES)
    their_proof = _read_exactly(connection, TOKEN_BYTES)
    if not hmac.compare_digest(their_proof, _proof(secret, b"member", challenges)):
        connection.sendall(bytes(TOKEN_BYTES))
        return False
    connection.sendall(_proof(secret, b"leader", challenges))
    return True


def authenticate_leader(connection: socket.socket, secret: bytes, address: str) -> None:
    """A follower's side. Raises `UserError` unless the other side is a rank 0 that knows the secret."""
    if _read_exactly(connection, len(GREETING)) != GREETING:
        raise UserError(f"What listens at {address} is not the coordinator of this version of Tinsmith.")
    own_challenge = secrets.token_bytes(TOKEN_BYTES)
    challenges = _read_exactly(connection, TOKEN_BYTES) + own_challenge
    connection.sendall(own_challenge + _proof(secret, b"member", challenges))
    their_proof = _read_exactly(connection, TOKEN_BYTES)
    if not hmac.compare_digest(their_proof, _proof(secret, b"leader", challenges)):
        raise UserError(f"{SECRET} is not the same here and at {address}.")


def _proof(secret: bytes, role: bytes, challenges: bytes) -> bytes:
    """The role is signed too, so that one side's proof cannot be sent back as the other's."""
    return hmac.digest(secret, role + challenges, "sha256")


def _read_exactly(connection: socket.socket, size: int) -> bytes:
    content = b""
    while len(content) < size:
        received = connection.recv(size - len(content))
        if not received:
            raise EOFError
        content += received
    return content
