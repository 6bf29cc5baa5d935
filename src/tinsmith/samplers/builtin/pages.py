"""Who holds which page of the KV cache, and which prefixes the pages remember."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import numpy as np

Key = tuple[int, bytes]
"""A snapshot, and a digest of all tokens up to the end of a page."""


class PagePool:
    """Reference-counted pages. A full page that nobody holds stays cached until its room is needed."""

    def __init__(self, count: int, page_size: int) -> None:
        self.count, self.page_size = count, page_size
        self._holders = [0] * count
        # A stack, so that memory which is committed on first use gets reused before more is touched.
        self._free = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def take(self, count: int) -> list[int]:
        """Pages for one holder to fill. The caller has checked `available`."""
        while len(self._free) < count:
            self._uncache(next(iter(self._idle)))
        pages = [self._free.pop() for _ in range(count)]
        self.hold(pages)
        return pages

    def hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        # Backwards, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def find(self, snapshot: int, tokens: np.ndarray) -> list[int]:
        """The cached pages with which `tokens` begin. The caller must hold them before it takes others."""
        pages = []
        for key in self._keys(snapshot, tokens):
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def count_idle(self, pages: Sequence[int]) -> int:
        """By how much holding these pages would lower `available`."""
        return sum(page in self._idle for page in pages)

    def remember(self, snapshot: int, tokens: np.ndarray, pages: Sequence[int]) -> None:
        """Cache those of the held `pages` that `tokens` fill."""
        for key, page in zip(self._keys(snapshot, tokens), pages, strict=False):
            if key not in self._page_of:
                self._page_of[key], self._key_of[page] = page, key

    def forget(self, snapshot: int | None = None) -> None:
        """Empty the prefix cache of one snapshot, or of all."""
        for page in [page for page, key in self._key_of.items() if snapshot in (None, key[0])]:
            self._uncache(page)

    def _uncache(self, page: int) -> None:
        del self._page_of[self._key_of.pop(page)]
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)

    def _keys(self, snapshot: int, tokens: np.ndarray) -> Iterator[Key]:
        # A cryptographic digest, as a collision would hand one user another's context.
        digest = hashlib.sha256()
        content, size = tokens.astype(np.int32, copy=False).tobytes(), 4 * self.page_size
        for end in range(size, len(content) + 1, size):
            digest.update(content[end - size : end])
            yield snapshot, digest.digest()
