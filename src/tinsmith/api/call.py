"""What every route starts from: the engine, an authenticated caller, and a body that is read within limits."""

import asyncio
import contextlib
import ipaddress
import re
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, TypeVar

import orjson
from fastapi import Depends, Request, Response

from tinsmith.api import traffic
from tinsmith.api.keys import Key, KeyFile, digest
from tinsmith.api.signing import UnauthorizedError, verify
from tinsmith.engine import Engine
from tinsmith.engine.errors import BusyError
from tinsmith.engine.requests import Rejected
from tinsmith.engine.runtime import Runtime
from tinsmith.errors import UserError
from tinsmith.protocol.wire import limits
from tinsmith.protocol.wire.bodies import Model, TooLargeError, brief, decompress, inflated_size, parse
from tinsmith.protocol.wire.images import NamedImage, require_decodable

T = TypeVar("T")
PREFIX = "/api/v1"
LOGIN = "login token"
NO_KEY = Key(id=0, user="local", note="This server takes any key.", sha256="")
INLINE_BYTES = 2**14
THREAD_JSON_BYTES = 2**18
THREAD_PROTOBUF_BYTES = 2**20
"""A library reads the worst body of these sizes in about a tenth of a second. Larger ones go to the codec process."""
_CODECS = ThreadPoolExecutor(2, "codec")


async def off_the_loop(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Run `work` on a body of `size` bytes: in a thread if the body is large, so that heartbeats do not wait."""
    if size <= INLINE_BYTES:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_CODECS, work, *arguments)


def reply(content: object, status: int = 200) -> Response:
    return Response(orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY), status, media_type="application/json")


@dataclass(frozen=True)
class Call:
    """One authenticated HTTP request, with the engine that serves it and the key of its caller."""

    request: Request
    engine: Engine
    key: Key

    @property
    def owner(self) -> str:
        return self.key.user

    @contextlib.asynccontextmanager
    async def receive(self, limit: int) -> AsyncIterator[bytes]:
        """The decompressed body, which counts toward its user's budget until the block ends.

        The limit holds before and after decompression.
        """
        with self.request.app.state.body_budget.account(self.owner) as grown_to:
            body = await self._receive_raw(limit, grown_to)
            match self.request.headers.get("content-encoding", "identity").lower():
                case "identity":
                    pass
                case "zstd":
                    grown_to(inflated_size(body, limit))
                    body = await off_the_loop(limit, decompress, body, limit)
                case other:
                    raise UserError(f"The Content-Encoding {brief(other)} is not supported; use zstd or none.")
            yield body

    async def _receive_raw(self, limit: int, grown_to: Callable[[int], None]) -> bytes:
        if int(self.request.headers.get("content-length", 0)) > limit:
            raise TooLargeError(limit)
        chunks = []
        size = 0
        async for chunk in traffic.arriving_chunks(self.request, traffic.BODY_SECONDS):
            chunks.append(chunk)
            size += len(chunk)
            if size > limit:
                raise TooLargeError(limit)
            grown_to(size)
        if size <= limits.SMALL_BYTES:
            return b"".join(chunks)
        return await off_the_loop(size, b"".join, chunks)

    async def body(self, limit: int = limits.SMALL_BYTES) -> bytes:
        """As `receive`, for a body that is too small to matter once it has arrived."""
        async with self.receive(limit) as body:
            return body

    async def decode(self, work: Callable[..., T], body: bytes, *arguments: Any, protobuf: bool = False) -> T:
        """Run `work(body, *arguments)` where a body of this size holds up nobody. All of it must be picklable."""
        thread_bytes = THREAD_PROTOBUF_BYTES if protobuf else THREAD_JSON_BYTES
        if len(body) > thread_bytes:
            return await self.request.app.state.codec_process.run(self.owner, work, body, *arguments)
        return await off_the_loop(len(body), work, body, *arguments)

    async def reject_undecodable(self, images: Sequence[NamedImage]) -> Rejected | None:
        """Try to decode a request's pictures. That has a process of its own, so that no text waits for it."""
        if not images:
            return None
        try:
            await self.request.app.state.image_process.run(self.owner, require_decodable, images)
        except BusyError:
            raise
        except UserError as error:
            return Rejected(str(error))
        return None

    async def read(self, model: type[Model], limit: int = limits.SMALL_BYTES) -> Model:
        async with self.receive(limit) as body:
            return await self.decode(partial(parse, model), body)

    def query(self, model: type[Model]) -> Model:
        return parse(model, dict(self.request.query_params))

    def check_base_model(self, name: str | None) -> None:
        if name is not None:
            self.engine.bases.named(name)

    async def base_of(self, read_id: Callable[[bytes], str], body: bytes, protobuf: bool = False) -> Runtime:
        """The base model of the model or sampler that a body is about, which says how to check the rest of it."""
        bases = self.engine.bases
        if not bases.several:  # This spares reading the body twice.
            return bases.first
        return bases.holding(await self.decode(read_id, body, protobuf=protobuf))


async def authenticate(request: Request) -> Call:
    engine = request.app.state.engine
    keys = request.app.state.keys
    if keys is None:
        _refuse_other_sites(request)
        key = NO_KEY
    else:
        key = _find_key(request, keys, engine.secret)
    if any("\0" in part for part in request.path_params.values()):
        raise UserError("A path cannot hold the NUL character.")
    return Call(request, engine, key)


def _find_key(request: Request, keys: KeyFile, secret: bytes) -> Key:
    _, _, bearer_token = request.headers.get("authorization", "").partition(" ")
    credential = request.headers.get("x-api-key") or bearer_token
    if not credential:
        raise UnauthorizedError("This server needs an API key; set TINKER_API_KEY to one from `tinsmith keys create`.")
    sha256 = _key_hash(credential, secret)
    try:
        key = keys.find(sha256)
    except UserError:  # Clients retry this status, so a slip in editing the file does not end their runs.
        raise BusyError("The server cannot read its file of API keys.") from None
    if key is None:
        raise UnauthorizedError("This API key is unknown or has been revoked.")
    return key


def _key_hash(credential: str, secret: bytes) -> str:
    """A credential is an API key, or a login token that was signed for one."""
    if credential.startswith("eyJ"):  # Every JSON web token begins so.
        return verify(secret, LOGIN, credential)["key"]
    return digest(credential)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _refuse_other_sites(request: Request) -> None:
    """Without keys, any page in the user's browser could post to loopback, or point its own name there and read."""
    origin = request.headers.get("origin")
    host = request.headers.get("host", "localhost")
    if origin is not None and origin.partition("://")[2] != host:
        raise UnauthorizedError("A server without API keys takes no requests from other web sites.")
    name = re.sub(r":\d+$", "", host).strip("[]").lower()
    if request.app.state.loopback_only and name != "0.0.0.0" and not is_loopback(name):
        raise UnauthorizedError(
            f"This server answers as localhost only, not as {brief(name)}; give it --api-keys FILE, or --allow-no-keys."
        )


Caller = Annotated[Call, Depends(authenticate)]
"""A route with a parameter of this type needs a key, where the server has keys."""
