"""What every route starts from: the engine, an authenticated caller, and a body that is read within limits."""

import asyncio
import ipaddress
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import orjson
from fastapi import Depends, Request, Response

from tinsmith.api.keys import Key, KeyFile, digest
from tinsmith.api.signing import UnauthorizedError, verify
from tinsmith.engine import Engine
from tinsmith.engine.errors import BusyError
from tinsmith.errors import UserError
from tinsmith.protocol.wire import limits
from tinsmith.protocol.wire.bodies import Model, TooLargeError, brief, decompress, parse

T = TypeVar("T")
PREFIX = "/api/v1"
LOGIN = "login token"
NO_KEY = Key(id=0, user="local", note="This server takes any key.", sha256="")
INLINE_BYTES = 2**14
_CODECS = ThreadPoolExecutor(2, "codec")


async def off_the_loop(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Large bodies are worked on in a thread, so that heartbeats do not wait. Small ones are spared the trip."""
    if size <= INLINE_BYTES:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_CODECS, work, *arguments)


def reply(content: object, status: int = 200) -> Response:
    return Response(orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY), status, media_type="application/json")


@dataclass(frozen=True)
class Call:
    request: Request
    engine: Engine
    key: Key

    @property
    def owner(self) -> str:
        return self.key.user

    async def body(self, limit: int = limits.SMALL_BYTES) -> bytes:
        headers, pieces, size = self.request.headers, [], 0
        if int(headers.get("content-length", 0)) > limit:
            raise TooLargeError(limit)
        async for piece in self.request.stream():
            pieces.append(piece)
            if (size := size + len(piece)) > limit:
                raise TooLargeError(limit)
        match headers.get("content-encoding", "identity").lower():
            case "identity":
                return b"".join(pieces)
            case "zstd":
                return await off_the_loop(limit, decompress, b"".join(pieces), limit)
            case other:
                raise UserError(f"The Content-Encoding {brief(other)} is not supported; use zstd or none.")

    async def read(self, model: type[Model], limit: int = limits.SMALL_BYTES) -> Model:
        body = await self.body(limit)
        return await off_the_loop(len(body), parse, model, body)

    def query(self, model: type[Model]) -> Model:
        return parse(model, dict(self.request.query_params))

    def check_base_model(self, name: str | None) -> None:
        known = os.path.normpath(self.engine.base_model), str(self.engine.folder)
        if name is not None and os.path.normpath(name) not in known:
            raise UserError(f"The base model '{brief(name)}' is not served here; use '{self.engine.base_model}'.")


async def authenticate(request: Request) -> Call:
    engine, keys = request.app.state.engine, request.app.state.keys
    if keys is None:
        _refuse_other_sites(request)
    key = NO_KEY if keys is None else _find_key(request, keys, engine.secret)
    if any("\0" in part for part in request.path_params.values()):
        raise UserError("A path cannot hold the NUL character.")
    return Call(request, engine, key)


def _find_key(request: Request, keys: KeyFile, secret: bytes) -> Key:
    credential = request.headers.get("x-api-key") or request.headers.get("authorization", "").partition(" ")[2]
    if not credential:
        raise UnauthorizedError("This server needs an API key; set TINKER_API_KEY to one from `tinsmith keys create`.")
    sha256 = verify(secret, LOGIN, credential)["key"] if credential.startswith("eyJ") else digest(credential)
    try:
        key = keys.find(sha256)
    except UserError:  # Clients retry this status, so a slip in editing the file does not end their runs.
        raise BusyError("The server cannot read its file of API keys.") from None
    if key is None:
        raise UnauthorizedError("This API key is unknown or has been revoked.")
    return key


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _refuse_other_sites(request: Request) -> None:
    """Without keys, any page in the user's browser could post to loopback, or point its own name there and read."""
    origin, host = request.headers.get("origin"), request.headers.get("host", "localhost")
    if origin is not None and origin.partition("://")[2] != host:
        raise UnauthorizedError("A server without API keys takes no requests from other web sites.")
    name = re.sub(r":\d+$", "", host).strip("[]").lower()
    if request.app.state.loopback_only and name != "0.0.0.0" and not is_loopback(name):
        raise UnauthorizedError(
            f"This server answers as localhost only, not as {brief(name)}; give it --api-keys FILE, or --allow-no-keys."
        )


Caller = Annotated[Call, Depends(authenticate)]
"""A route with a parameter of this type needs a key, where the server has keys."""
