"""The sequence cache of a model with delta nets, where a sequence has a recurrent state beside its KV pages."""

from dataclasses import dataclass, replace

import numpy as np

from tinsmith.protocol.images import Image
from tinsmith.samplers.builtin.cache import Prefix, Reservation, SequenceCache
from tinsmith.samplers.builtin.pages import PagePool, prefix_keys
from tinsmith.samplers.builtin.runner import PrefillChunk, Runner

FEWEST_STATES = 4
"""A context's own, the saved one that it starts from, one that it saves, and one to fork into."""
REWRITTEN_TOKENS = 3
"""A chat template ends a prompt with tokens that later turns leave out, such as `<think>`. A context has up to 3."""


@dataclass(frozen=True)
class HybridPrefix(Prefix):
    """A prefix that ends where a state was saved, which need not be the end of a page."""

    state: int | None = None
    """`None` for the empty prefix."""
    known_length: int = 0
    """How many tokens an earlier context had in common with this one, as far as the pages tell."""


@dataclass(eq=False)
class ContextStates:
    """The states that a reservation holds."""

    own: int
    saved: int | None
    """The saved state that its prefill has come to. With `None`, that is in its own."""
    save_points: list[int]
    """The positions before which its state is worth saving, in order."""

    @property
    def latest(self) -> int:
        return self.own if self.saved is None else self.saved


class HybridCache(SequenceCache):
    """A `SequenceCache` in which each reservation and each slot also holds a recurrent state.

    A state sums up all the tokens before it, and cannot be wound back. So a prefix can be reused only up to a position
    whose state was *saved*. A saved state is never written again, and is evicted like an idle page. One is saved:

    - at the last page's end of a prompt, for the same prompt in another request and for the chat's next turn;
    - where a prompt parts from an earlier one, for further prompts with that start;
    - where a sequence ends or is preempted, for whatever goes on from there.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        limits = runner.limits
        if limits.window is not None or limits.states < FEWEST_STATES:
            raise ValueError(f"Recurrent states need room for {FEWEST_STATES}, and pages that no window releases.")
        self._states = PagePool(limits.states, page_size=1)
        """Each state is one page of this pool."""
        self._saved_lengths: dict[int, int] = {}
        """The length of the prefix that each state was last saved for."""
        self._unwritten: set[int] = set()
        """The saved states that the next prefill writes. Only a later one can read them."""
        self._unread: list[int] = []
        """Those that it reads. They are held until it is launched, so that no other chunk of it writes there."""
        self._contexts: dict[Reservation, ContextStates] = {}
        self._slot_states = np.zeros(limits.max_sequences, np.int32)
        self._state_sources: list[int] = []
        self._state_targets: list[int] = []

    @property
    def used_fraction(self) -> float:
        return max(super().used_fraction, 1 - self._states.available / self._states.count)

    def match_prefix(self, snapshot: int, tokens: np.ndarray, images: tuple[Image, ...]) -> Prefix:
        pages = self._pool.find(snapshot, tokens, images)
        known_length = len(pages) * self._page_size
        longest = min(len(tokens), known_length + self._page_size - 1)
        lengths = sorted({length for length in self._saved_lengths.values() if length <= longest})
        candidates = zip(lengths, prefix_keys(snapshot, tokens, lengths, images), strict=True)
        for length, key in reversed(list(candidates)):
            full_pages, rest = divmod(length, self._page_size)
            state = self._states.look_up(key)
            partial_page = self._pool.look_up(key) if rest else None
            if state is not None and (partial_page is not None or not rest):
                own_pages = pages[:full_pages]
                prefix = HybridPrefix(snapshot, length, own_pages, state, known_length, images=images)
                return replace(prefix, partial_page=partial_page)
        return HybridPrefix(snapshot, 0, [], known_length=known_length, images=images)

    def reserve(self, prefix: Prefix, length: int, headroom: int) -> Reservation | None:
        assert isinstance(prefix, HybridPrefix)
        saved = [] if prefix.state is None else [prefix.state]
        # Reservations always leave one state, so that some group can fork.
        if self._states.count_idle(saved) + 2 > self._states.available:
            return None
        reservation = super().reserve(prefix, length, headroom)
        if reservation is None:
            return None
        self._states.hold(saved)
        [own] = self._states.take(1)
        self._contexts[reservation] = ContextStates(own, prefix.state, self._save_points(prefix, length))
        return reservation

    def plan_chunk(self, reservation: Reservation, tokens: np.ndarray, start: int, end: int) -> PrefillChunk | None:
        """A chunk ends early where its state is to be saved, since a prefill gives only a chunk's last state."""
        context = self._contexts[reservation]
        if context.saved in self._unwritten:
            return None
        source = context.latest
        if context.saved is not None:
            self._unread.append(context.saved)
            context.saved = None
        while context.saved is None and context.save_points and context.save_points[0] <= end:
            point = context.save_points.pop(0)
            context.saved = self._state_to_save(reservation, tokens[:point])
            if context.saved is not None:
                end = point
        chunk = super().plan_chunk(reservation, tokens, start, end)
        assert chunk is not None
        return replace(chunk, source_state=source, target_state=context.latest)

    def finish_prefill(self) -> None:
        self._unwritten.clear()
        self._states.release(self._unread)
        self._unread = []

    def can_fork(self, headroom: int) -> bool:
        return self._states.available > 0 and super().can_fork(headroom)

    def fork(self, reservation: Reservation, slot: int) -> None:
        super().fork(reservation, slot)
        [state] = self._states.take(1)
        self._slot_states[slot] = state
        self._copy_state(self._contexts[reservation].latest, state)

    def move(self, reservation: Reservation, slot: int) -> None:
        super().move(reservation, slot)
        context = self._contexts.pop(reservation)
        self._slot_states[slot] = context.own
        if context.saved is not None:
            self._copy_state(context.saved, context.own)
            self._states.release([context.saved])

    def finish_forks(self) -> None:
        super().finish_forks()
        if self._state_sources:
            self._runner.copy_states(self._state_sources, self._state_targets)
            self._state_sources = []
            self._state_targets = []

    def decode_states(self, slots: np.ndarray) -> np.ndarray:
        return self._slot_states[slots]

    def release(self, reservation: Reservation) -> None:
        super().release(reservation)
        context = self._contexts.pop(reservation)
        self._states.release([context.own] if context.saved is None else [context.own, context.saved])

    def release_slot(
        self, slot: int, snapshot: int, context: np.ndarray, position: int, images: tuple[Image, ...]
    ) -> None:
        state = int(self._slot_states[slot])
        if 0 < position <= len(context):  # Otherwise a step in flight has taken in a token that was never read.
            [key] = prefix_keys(snapshot, context, [position], images)
            self._states.cache(key, state)
            self._saved_lengths[state] = position
            # The page in which the state stands. If it is full, this is the key that it has anyway.
            self._pool.cache(key, int(self._pages[slot, (position - 1) // self._page_size]))
        self._states.release([state])
        super().release_slot(slot, snapshot, context, position, images)

    def forget(self, snapshot: int | None = None) -> None:
        super().forget(snapshot)
        self._states.forget(snapshot)

    def _partial_key(self, snapshot: int, tokens: np.ndarray, images: tuple[Image, ...]) -> None:
        """A partial page is of use only with a state, which `release_slot` caches it with."""

    def _save_points(self, prefix: HybridPrefix, length: int) -> list[int]:
        last = (length - REWRITTEN_TOKENS) // self._page_size * self._page_size
        points = sorted({min(prefix.known_length, last), last})
        return [point for point in points if point > prefix.length]

    def _state_to_save(self, reservation: Reservation, tokens: np.ndarray) -> int | None:
        """A held state in which the next prefill is to save this prefix, unless it is saved or there is no room."""
        [key] = prefix_keys(reservation.snapshot, tokens, [len(tokens)], reservation.images)
        if self._states.look_up(key) is not None or self._states.available < 2:
            return None
        [state] = self._states.take(1)
        self._states.cache(key, state)
        self._saved_lengths[state] = len(tokens)
        self._unwritten.add(state)
        return state

    def _copy_state(self, source: int, target: int) -> None:
        self._state_sources.append(source)
        self._state_targets.append(target)
