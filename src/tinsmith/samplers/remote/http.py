"""The HTTP that inference servers have in common: sessions, requests in JSON, and streams of server-sent events."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from typing import Any

import aiohttp
import numpy as np
import orjson

from tinsmith.errors import UserError
from tinsmith.samplers.builtin.scheduler import NOT_FINITE
from tinsmith.samplers.remote.client import HungError, UnavailableError

KEEPALIVE_SECONDS = 2
"""Uvicorn, on which these servers run, hangs up after 5 idle seconds."""
CONNECT_SECONDS = 30
ANSWER_SECONDS = 120
"""For the questions that a server answers at once, however busy its model is."""
DONE = b"[DONE]"
"""The last event of a stream that did not break off."""


def open_session(address: str, api_key: str | None) -> tuple[aiohttp.ClientSession, str]:
    """A session with no limit on its connections, and the URL that routes are appended to.

    `address` is a URL, or the path of a Unix socket.
    """
    connector: aiohttp.BaseConnector
    if address.startswith("/"):
        connector = aiohttp.UnixConnector(address, limit=0, keepalive_timeout=KEEPALIVE_SECONDS)
        root = "http://localhost"
    else:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS)
        root = address
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS)
    return aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout), root


@contextlib.asynccontextmanager
async def open_request(
    session: aiohttp.ClientSession, url: str, body: dict[str, Any] | None, key: str | None = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    """The response to a POST of `body`, or without one to a GET. `key` takes the place of the session's.

    A connection that fails, also while the response is read, raises `UnavailableError`.
    """
    method = "GET"
    data = None
    if body is not None:
        method = "POST"
        data = orjson.dumps(body)
    headers = {}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    try:
        async with session.request(method, url, data=data, headers=headers, allow_redirects=False) as response:
            yield response
    except (aiohttp.ClientError, OSError) as error:
        raise UnavailableError(str(error) or type(error).__name__) from None


async def answer_within(question: Awaitable[Any], seconds: float) -> Any:
    """The answer, or `HungError` if it takes longer."""
    try:
        return await asyncio.wait_for(question, seconds)
    except TimeoutError:
        raise HungError(f"no answer for {seconds} s") from None


async def read_json(response: aiohttp.ClientResponse) -> Any:
    """`None` for a response of another type."""
    content = await response.read()
    if response.content_type != "application/json":
        return None
    return orjson.loads(content)


async def read_stream(response: aiohttp.ClientResponse) -> AsyncGenerator[dict[str, Any], None]:
    """The JSON of each event. Raises `UnavailableError` if the stream ends without saying that it is done."""
    done = False
    async with contextlib.aclosing(_read_events(response)) as events:
        async for event in events:
            done = event == DONE
            if not done:
                yield orjson.loads(event)
    if not done:
        raise UnavailableError("a reply broke off")


def require_finite(logprobs: list[Any]) -> np.ndarray:
    """Reported logprobs as an array. NaN arrives as null."""
    array = np.array(logprobs, np.float32)
    if not np.isfinite(array).all():
        raise UserError(NOT_FINITE)
    return array


async def _read_events(response: aiohttp.ClientResponse) -> AsyncGenerator[bytearray, None]:
    """The content of each `data:` line. aiohttp's own line reader refuses lines as long as a whole reply's."""
    unread = bytearray()
    async for received in response.content.iter_any():
        unread += received
        if b"\n" not in received:
            continue
        *lines, unread = unread.split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield line.removeprefix(b"data:").strip()
