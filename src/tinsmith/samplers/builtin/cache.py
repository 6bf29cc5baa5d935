"""What each sequence has in the KV cache. This is the only part of the scheduler that reckons in pages."""

from dataclasses import dataclass, field
from typing import cast

import numpy as np

from tinsmith.protocol.images import Image
from tinsmith.samplers.builtin.pages import Key, PagePool, prefix_keys
from tinsmith.samplers.builtin.runner import PrefillChunk, RouteRunner, Runner

UNREAD_PAGE = 0
"""Fills the entries of a page list that lie before the window. Any valid page number would do."""


@dataclass(frozen=True)
class Prefix:
    """The start of a context that need not be computed again. It is valid until the cache next changes."""

    snapshot: int
    length: int
    """In tokens."""
    pages: list[int]
    """Its last full pages: those that the tokens after it will read."""
    partial_page: int | None = field(default=None, kw_only=True)
    """The page in which it ends, if it does not fill that."""
    images: tuple[Image, ...] = field(kw_only=True)
    """Those of the whole context."""


@dataclass(eq=False)
class Reservation:
    """Room for one context while it is prefilled. Only `SequenceCache` looks inside."""

    snapshot: int
    length: int
    """In tokens."""
    pages: list[int]
    """From position 0 to the end of the context."""
    first_held: int
    """The pages before this index have left the window, and are no longer held."""
    images: tuple[Image, ...]
    partial_key: Key | None = None
    """That of the whole context, if it ends within a page that its prefill computes."""


class SequenceCache:
    """Gives sequences their room in the runner's cache, shares it between them, and keeps prefixes for reuse.

    A context starts as a `Reservation` (`match_prefix`, then `reserve`), which prefill fills. Its sequences then each
    get a slot of the running batch (`fork`, and `move` for the last), where they `grow` until they are released.
    Callers speak of tokens and slots, so that they need not know what the model's layers remember.

    If the runner has a window, a sequence holds only the page that it is filling, and those before it that the first
    token of that page can see. So it can always be taken up again from its last full page.
    """

    def __init__(self, runner: Runner) -> None:
        limits = runner.limits
        self._runner = runner
        self._page_size = limits.page_size
        self._pool = PagePool(limits.pages, limits.page_size)
        self._window_pages: int | None = None
        """How many pages the first token of a page looks back over."""
        if limits.window is not None:
            self._window_pages = max(1, self._pool.pages_for(limits.window - 1))
        self._copy_sources: list[int] = []
        self._copy_targets: list[int] = []

        # The page lists of the running batch, by slot. They are arrays, so that a step costs no Python per sequence.
        self._pages = np.zeros((limits.max_sequences, self._pool.pages_for(limits.max_tokens)), np.int32)
        self._page_counts = np.zeros(limits.max_sequences, np.int32)
        self._first_held = np.zeros(limits.max_sequences, np.int32)

    @property
    def used_fraction(self) -> float:
        """What sequences hold. Prefixes that are merely kept for reuse do not count."""
        return 1 - self._pool.available / self._pool.count

    def match_prefix(self, snapshot: int, tokens: np.ndarray, images: tuple[Image, ...]) -> Prefix:
        """The longest start of `tokens` from which computing can go on."""
        if self._window_pages is None:
            pages = self._pool.find(snapshot, tokens, images)
            full_pages = len(pages)
        else:
            full_pages, pages = self._match_window(snapshot, tokens, images)
        length, partial_page = self._pool.find_partial(snapshot, tokens, full_pages * self._page_size, images)
        return Prefix(snapshot, length, pages, partial_page=partial_page, images=images)

    def _match_window(self, snapshot: int, tokens: np.ndarray, images: tuple[Image, ...]) -> tuple[int, list[int]]:
        """How many full pages a prefix has, and those in its window. It is good even if its start has been evicted."""
        found = self._pool.find_each(snapshot, tokens, images)
        best_end = 0
        last_gap = -1
        for index, page in enumerate(found):
            if page is None:
                last_gap = index
            elif last_gap < self._first_needed(index + 1):
                best_end = index + 1
        in_window = found[self._first_needed(best_end) : best_end]
        return best_end, [page for page in in_window if page is not None]

    def reserve(self, prefix: Prefix, length: int, headroom: int) -> Reservation | None:
        """Room for a context of `length` tokens that starts with `prefix`.

        Returns `None` unless that leaves room for `headroom` sequences to grow.
        """
        prefix_pages = prefix.length // self._page_size
        missing = self._pool.pages_for(length) - prefix_pages
        if missing + self._pool.count_idle(prefix.pages) + headroom > self._pool.available:
            return None
        self._pool.hold(prefix.pages)
        first_held = prefix_pages - len(prefix.pages)
        pages = [UNREAD_PAGE] * first_held + prefix.pages + self._pool.take(missing)
        if prefix.partial_page is not None:
            self._runner.copy_pages([prefix.partial_page], [pages[prefix_pages]])
        return Reservation(prefix.snapshot, length, pages, first_held, prefix.images)

    def plan_chunk(self, reservation: Reservation, tokens: np.ndarray, start: int, end: int) -> PrefillChunk | None:
        """The chunk of a context's `tokens` from `start` to at most `end`, which the next prefill must compute.

        `None` means that the context has to wait for the prefill after that one.
        """
        images = reservation.images
        # Cached before it is computed, so that equal prompts which arrive together are computed once.
        self._pool.remember(reservation.snapshot, tokens[:end], reservation.pages, reservation.first_held, images)
        if end == reservation.length:
            reservation.partial_key = self._partial_key(reservation.snapshot, tokens, images)
        pages = np.array(reservation.pages[: self._pool.pages_for(end)], np.int32)
        return PrefillChunk(reservation.snapshot, tokens[start:end], start, pages, images=images)

    def finish_prefill(self) -> None:
        """The planned chunks have been launched."""

    def slide_window(self, reservation: Reservation, position: int) -> None:
        """Release what no token from `position` on will read.

        The prefill of the tokens before it must have been launched. Otherwise another chunk of the same call could be
        given a page that is still to be written or read.
        """
        first_needed = self._first_needed(position // self._page_size)
        self._pool.release(reservation.pages[reservation.first_held : first_needed])
        reservation.first_held = first_needed

    def can_fork(self, headroom: int) -> bool:
        """Whether a fork would leave room for `headroom` sequences to grow."""
        return self._pool.available > headroom

    def fork(self, reservation: Reservation, slot: int) -> None:
        """Start a slot from a filled reservation. It shares the full pages, and gets a copy of a partial one.

        Call `finish_forks` before the next step.
        """
        full_pages = reservation.length // self._page_size
        self._pool.hold(reservation.pages[reservation.first_held : full_pages])
        [own_page] = self._pool.take(1)
        if len(reservation.pages) > full_pages:
            self._copy_sources.append(reservation.pages[full_pages])
            self._copy_targets.append(own_page)
        self._assign(slot, [*reservation.pages[:full_pages], own_page], reservation.first_held)

    def move(self, reservation: Reservation, slot: int) -> None:
        """Hand a filled reservation itself to a slot. That is the end of the reservation."""
        if reservation.partial_key is not None:
            # Not earlier: another context could copy the page before the prefill has written it.
            self._pool.cache(reservation.partial_key, reservation.pages[-1], is_partial=True)
        self._assign(slot, reservation.pages, reservation.first_held)

    def finish_forks(self) -> None:
        """Make the copies that forks need, all in one call of the runner."""
        if self._copy_sources:
            self._runner.copy_pages(self._copy_sources, self._copy_targets)
            self._copy_sources = []
            self._copy_targets = []

    def grow(self, slots: np.ndarray, positions: np.ndarray) -> bool:
        """Make room for a token at each slot's position. Returns `False`, and adds to none, if there is too little."""
        full = slots[positions == self._page_counts[slots] * self._page_size]
        if self._window_pages is not None:
            # A step in flight may still read these pages. That is safe, as the runner's calls take effect in order.
            sliding = full[self._page_counts[full] - self._first_held[full] > self._window_pages]
            self._pool.release(self._pages[sliding, self._first_held[sliding]].tolist())
            self._first_held[sliding] += 1
        if len(full) > self._pool.available:
            return False
        self._pages[full, self._page_counts[full]] = self._pool.take(len(full))
        self._page_counts[full] += 1
        return True

    def prefix_key(self, slot: int) -> bytes:
        """Slots that share the start of their context have keys that start alike."""
        return self._pages[slot, : self._page_counts[slot]].tobytes()

    def decode_pages(self, slots: np.ndarray) -> np.ndarray:
        """The `DecodeBatch.pages` of a step of these slots."""
        return self._pages[slots, : self._page_counts[slots].max()]

    def decode_states(self, slots: np.ndarray) -> np.ndarray | None:
        """The `DecodeBatch.states` of a step of these slots."""
        return None

    def read_routes(self, slot: int, length: int) -> np.ndarray:
        """The experts that were chosen for a slot's first `length` tokens, if the runner keeps them."""
        return cast(RouteRunner, self._runner).read_routes(self._pages[slot, : self._page_counts[slot]], length)

    def release(self, reservation: Reservation) -> None:
        self._pool.release(reservation.pages[reservation.first_held :])

    def release_slot(
        self, slot: int, snapshot: int, context: np.ndarray, position: int, images: tuple[Image, ...]
    ) -> None:
        """Give up a slot's room. `match_prefix` finds what was computed in it, until that room is reused.

        `context` is its prompt and the reply so far. Steps have been launched for all the positions before `position`.
        """
        pages = self._pages[slot, : self._page_counts[slot]].tolist()
        first_held = int(self._first_held[slot])
        self._pool.remember(snapshot, context[:-1], pages, first_held, images)
        if key := self._partial_key(snapshot, context[:-1], images):
            self._pool.cache(key, pages[(len(context) - 1) // self._page_size], is_partial=True)
        self._pool.release(pages[first_held:])

    def forget(self, snapshot: int | None = None) -> None:
        """Empty the prefix cache of one snapshot, or of all."""
        self._pool.forget(snapshot)

    def _partial_key(self, snapshot: int, tokens: np.ndarray, images: tuple[Image, ...]) -> Key | None:
        """The key for the last page of some tokens, if they do not fill it."""
        if len(tokens) % self._page_size == 0:
            return None
        [key] = prefix_keys(snapshot, tokens, [len(tokens)], images)
        return key

    def _first_needed(self, page_index: int) -> int:
        """The index of the earliest page that a token in this page of a sequence may read."""
        if self._window_pages is None:
            return 0
        return max(0, page_index - self._window_pages)

    def _assign(self, slot: int, pages: list[int], first_held: int) -> None:
        self._pages[slot, : len(pages)] = pages
        self._page_counts[slot] = len(pages)
        self._first_held[slot] = first_held
