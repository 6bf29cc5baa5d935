"""Expiring JSON web tokens, signed by the server. They stand in for keys, and authorise download and upload links."""

import base64
import hmac
import time
from typing import Any

import orjson

from tinsmith.errors import UserError


class UnauthorizedError(UserError):
    """The credential is missing, wrong, revoked or expired."""


def _encode(content: bytes) -> bytes:
    return base64.urlsafe_b64encode(content).rstrip(b"=")


HEADER = _encode(b'{"alg":"HS256","typ":"JWT"}')


def _signature(secret: bytes, purpose: str, signed: bytes) -> bytes:
    """Each purpose has its own key, so that no token can be used as another kind."""
    return _encode(hmac.digest(hmac.digest(secret, purpose.encode(), "sha256"), signed, "sha256"))


def sign(secret: bytes, purpose: str, lifetime: float, **claims: Any) -> str:
    now = int(time.time())
    payload = orjson.dumps({**claims, "iat": now, "exp": now + int(lifetime)})
    signed = HEADER + b"." + _encode(payload)
    return (signed + b"." + _signature(secret, purpose, signed)).decode()


def verify(secret: bytes, purpose: str, token: str) -> dict[str, Any]:
    """The claims of a token. Nothing in it is read before its signature is found right."""
    signed, _, signature = token.encode(errors="replace").rpartition(b".")
    if not hmac.compare_digest(signature, _signature(secret, purpose, signed)):
        raise UnauthorizedError(f"This {purpose} is not valid.")
    _, _, payload = signed.partition(b".")
    claims: dict[str, Any] = orjson.loads(base64.urlsafe_b64decode(payload + b"=="))
    if claims["exp"] <= time.time():
        raise UnauthorizedError(f"This {purpose} has expired; ask for a new one.")
    return claims
