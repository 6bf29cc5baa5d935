"""Who holds which page of the KV cache, and which prefixes the pages remember."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tinsmith.protocol.images import Image

Key = tuple[int, bytes]
"""A snapshot, and a digest of all the tokens and images of a prefix."""
IMAGE_MARK = np.int32(-1).tobytes()
"""Precedes an image's hash in a digest. No token is negative, so no text can pass for an image."""


class PagePool:
    """The allocator of the KV cache's pages, which counts each page's holders and finds pages by their tokens.

    A page is *held* by one or more sequences, *idle* or *free*. An idle page has no holder, but is still in the prefix
    cache. Idle pages are evicted when no page is free, the one that has been idle longest first.
    """

    def __init__(self, count: int, page_size: int) -> None:
        self.count = count
        self.page_size = page_size
        self._holders = [0] * count
        # A stack, so that memory which is committed on first use gets reused before more is touched.
        self._free = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}
        self._partial: set[int] = set()
        """The cached pages whose prefix ends within them. Their holder may fill them further."""

    @property
    def available(self) -> int:
        """How many pages `take` could give."""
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

    def find(self, snapshot: int, tokens: np.ndarray, images: Sequence[Image] = ()) -> list[int]:
        """The cached pages with which `tokens` begin. The caller must hold them before it takes others."""
        pages = []
        for key in self._keys(snapshot, tokens, images):
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def find_each(self, snapshot: int, tokens: np.ndarray, images: Sequence[Image] = ()) -> list[int | None]:
        """For each page that `tokens` fill, the cached page, or `None`. Unlike `find`, it goes on after a gap."""
        return [self._page_of.get(key) for key in self._keys(snapshot, tokens, images)]

    def find_partial(
        self, snapshot: int, tokens: np.ndarray, start: int, images: Sequence[Image] = ()
    ) -> tuple[int, int | None]:
        """The length of the longest cached prefix that ends within the page from `start` on, and its last page.

        If there is none, they are `start` and `None`.
        """
        lengths = range(start + 1, min(len(tokens) + 1, start + self.page_size))
        found: tuple[int, int | None] = start, None
        for length, key in zip(lengths, prefix_keys(snapshot, tokens, lengths, images), strict=True):
            if key in self._page_of:
                found = length, self._page_of[key]
        return found

    def count_idle(self, pages: Sequence[int]) -> int:
        """By how much holding these pages would lower `available`."""
        return sum(page in self._idle for page in pages)

    def remember(
        self, snapshot: int, tokens: np.ndarray, pages: Sequence[int], first_held: int = 0, images: Sequence[Image] = ()
    ) -> None:
        """Cache those of a sequence's `pages` that `tokens` fill. The caller holds those from index `first_held` on."""
        filled = min(len(pages), len(tokens) // self.page_size)
        # Most of a later turn's pages are cached already, and a key for each would take longer than a decode step.
        new = [index for index in range(first_held, filled) if not self._is_cached_full(pages[index])]
        lengths = [(index + 1) * self.page_size for index in new]
        for index, key in zip(new, prefix_keys(snapshot, tokens, lengths, images), strict=True):
            self.cache(key, pages[index])

    def look_up(self, key: Key) -> int | None:
        return self._page_of.get(key)

    def cache(self, key: Key, page: int, is_partial: bool = False) -> None:
        """Let `look_up` find a held page, unless it has one for this key already. A partial page loses its old key."""
        if key in self._page_of:
            return
        if page in self._partial:
            self._uncache(page)
        self._page_of[key] = page
        self._key_of[page] = key
        if is_partial:
            self._partial.add(page)

    def forget(self, snapshot: int | None = None) -> None:
        """Empty the prefix cache of one snapshot, or of all."""
        if snapshot is None:  # A pass waits for this, so it takes no Python for each page.
            self._free += self._idle
            for table in self._idle, self._page_of, self._key_of, self._partial:
                table.clear()
        for page in [page for page, (owner, _) in self._key_of.items() if owner == snapshot]:
            self._uncache(page)

    def _is_cached_full(self, page: int) -> bool:
        return page in self._key_of and page not in self._partial

    def _uncache(self, page: int) -> None:
        del self._page_of[self._key_of.pop(page)]
        self._partial.discard(page)
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)

    def _keys(self, snapshot: int, tokens: np.ndarray, images: Sequence[Image]) -> Iterator[Key]:
        """The key of each page that `tokens` fill."""
        return prefix_keys(snapshot, tokens, range(self.page_size, len(tokens) + 1, self.page_size), images)


def prefix_keys(snapshot: int, tokens: np.ndarray, lengths: Iterable[int], images: Sequence[Image]) -> Iterator[Key]:
    """The key of the prefix of each of these lengths, which ascend. An image counts from its first token on."""
    # A cryptographic digest, as a collision would hand one user another's context.
    digest = hashlib.sha256()
    content = tokens.astype(np.int32, copy=False).tobytes()
    later_images = list(reversed(images))
    start = 0
    for length in lengths:
        while later_images and later_images[-1].start < length:
            image = later_images.pop()
            digest.update(content[4 * start : 4 * image.start])
            digest.update(IMAGE_MARK + bytes.fromhex(image.sha256))
            start = image.start
        digest.update(content[4 * start : 4 * length])
        start = length
        yield snapshot, digest.digest()
