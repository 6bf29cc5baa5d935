"""The HTTP that inference servers have in common: a session for JSON, and a stream of server-sent events."""

from collections.abc import AsyncGenerator

import aiohttp

KEEPALIVE_SECONDS = 2
"""Uvicorn, on which these servers run, hangs up after 5 idle seconds."""
CONNECT_SECONDS = 30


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


async def read_events(response: aiohttp.ClientResponse) -> AsyncGenerator[bytearray, None]:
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
