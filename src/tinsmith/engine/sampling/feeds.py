"""Telling a client which of its sample requests have ended, so that it needs one long poll for all of them."""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tinsmith.engine.futures import Futures


class Client(NamedTuple):
    """One copy of a sampling client."""

    sampler_id: str
    clone: int


class _Ended(NamedTuple):
    cursor: int
    succeeded: bool


@dataclass
class _Feed:
    ended: dict[str, _Ended] = field(default_factory=dict)
    """The requests whose outcomes the client has not fetched, in the order that they ended."""
    grew: asyncio.Event = field(default_factory=asyncio.Event)
    polls: int = 0

    def has_news(self, cursor: int) -> bool:
        return bool(self.ended) and next(reversed(self.ended.values())).cursor > cursor


class Feeds:
    """For each client, the sample requests that have ended and whose outcomes it has not fetched.

    A cursor counts the ends. It starts at the time of day, so that one from before a restart is recognised.
    """

    def __init__(self, futures: Futures) -> None:
        self._futures = futures
        self._feeds: defaultdict[Client, _Feed] = defaultdict(_Feed)
        self._first_cursor = time.time_ns()
        self._cursor = self._first_cursor

    def add(self, client: Client, request_id: str, succeeded: bool) -> None:
        self._cursor += 1
        feed = self._feeds[client]
        feed.ended[request_id] = _Ended(self._cursor, succeeded)
        feed.grew.set()

    def remove(self, client: Client, request_id: str) -> None:
        self._feeds[client].ended.pop(request_id, None)
        self._drop_if_unused(client)

    async def poll(self, client: Client, cursor: int, seconds: float) -> tuple[list[tuple[str, bool]], int]:
        """The requests that ended after the cursor, with their success, and the next cursor."""
        if not self._first_cursor <= cursor <= self._cursor:  # From before a restart.
            cursor = 0
        feed = self._feeds[client]
        feed.polls += 1
        try:
            if not feed.has_news(cursor):
                feed.grew.clear()
                await self._futures.long_poll(feed.grew, seconds)
        finally:
            feed.polls -= 1
            self._drop_if_unused(client)
        news = [(request_id, ended.succeeded) for request_id, ended in feed.ended.items() if ended.cursor > cursor]
        return news, self._cursor

    def _drop_if_unused(self, client: Client) -> None:
        feed = self._feeds[client]
        if not feed.ended and not feed.polls:
            del self._feeds[client]
