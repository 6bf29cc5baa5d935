"""Bounds on the bodies that are on their way in and out, so that slow or stalled clients cannot fill the memory."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from tinsmith.engine.errors import BusyError
from tinsmith.errors import UserError

STALL_SECONDS = 60
"""How long a client may send none of its body, or read none of a large reply."""
BODY_SECONDS = 600
"""How long a body that is held in memory may take in all."""
USER_BYTES = 256 * 2**20
SERVER_BYTES = 512 * 2**20
FREE_BYTES = 2**14
"""A body up to this size is never refused, so that heartbeats and polls always get through."""
PIECE_BYTES = 2**20


class StalledError(UserError):
    """A request's body stopped arriving."""


async def arriving_chunks(request: Request, seconds: float = float("inf")) -> AsyncIterator[bytes]:
    """The body as it arrives. Raises `StalledError` if it pauses too long, or takes more than `seconds` in all."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    chunks = request.stream()
    while True:
        try:
            async with asyncio.timeout_at(min(deadline, loop.time() + STALL_SECONDS)):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise StalledError(
                f"The request's body paused for {STALL_SECONDS} seconds, or came too slowly; send it again."
            ) from None
        if chunk is None:
            return
        yield chunk


class BodyBudget:
    """Counts the bytes of the request bodies that are in memory, for each user, and refuses those beyond the limits."""

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()

    @contextlib.contextmanager
    def account(self, owner: str) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with one body's size whenever it has grown. That raises `BusyError` if it must."""
        counted = 0

        def grown_to(size: int) -> None:
            nonlocal counted
            if size <= max(counted, FREE_BYTES):
                return
            self._held[owner] += size - counted
            counted = size
            if self._held[owner] > USER_BYTES or self._held.total() > SERVER_BYTES:
                raise BusyError(
                    f"The server holds at most {USER_BYTES:,} bytes of one user's request bodies at once, and "
                    f"{SERVER_BYTES:,} in all; send this one again."
                )

        try:
            yield grown_to
        finally:
            self._held[owner] -= counted


class LargeResponse(Response):
    """A response that is made only once it has its `turn`, and is sent in pieces. A client that stalls is cut off."""

    def __init__(
        self,
        make: Callable[[], Awaitable[memoryview]],
        turn: contextlib.AbstractAsyncContextManager[object],
        media_type: str,
    ) -> None:
        super().__init__(media_type=media_type)
        self._make = make
        self._turn = turn

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._turn:
            content = await self._make()
            self.headers["Content-Length"] = str(len(content))
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            with contextlib.suppress(TimeoutError):
                for start in range(0, len(content), PIECE_BYTES):
                    piece = bytes(content[start : start + PIECE_BYTES])
                    async with asyncio.timeout(STALL_SECONDS):
                        await send({"type": "http.response.body", "body": piece, "more_body": True})
                    await asyncio.sleep(0)  # A fast reader never makes `send` wait.
                await send({"type": "http.response.body"})
