"""The running batch: the sequences that are decoding."""

from collections import Counter

import numpy as np

from tinsmith.protocol.randomness import mix
from tinsmith.samplers.builtin.cache import SequenceCache
from tinsmith.samplers.builtin.jobs import Sequence
from tinsmith.samplers.builtin.runner import LAST_DRAWN, DecodeBatch, Limits

STOP_COLUMNS = 8
"""How many of a sequence's stop tokens are checked in NumPy. With more, each of its tokens is checked in Python."""
NO_TOKEN = -1
LARGEST_INT32 = 2**31 - 1
SHARED_STEP_MASKS = 64
"""In a step with other rows, at most this many have a grammar. Finding their masks holds up the whole step."""


class RunningBatch:
    """The sequences that are decoding, each in a slot of its own.

    All that a step reads or writes of a sequence is in NumPy arrays indexed by slot, so that a step costs no Python
    for each sequence. `advance` forms a step, and `record` takes its tokens. The next step may be formed in between.
    """

    def __init__(self, limits: Limits, cache: SequenceCache) -> None:
        def column(dtype: type = np.int32) -> np.ndarray:
            return np.zeros(limits.max_sequences, dtype)

        self._cache = cache
        self._admissions = 0
        self.sequences: dict[int, Sequence] = {}
        """By slot, in the order of their admission."""
        self.by_session: Counter[str] = Counter()
        """How many slots each session has, if it has any."""
        self.admission_ids = column(np.int64)
        """Counts up with each sequence that is added, and is 0 in a free slot."""
        self.snapshot = column(np.int64)
        self.base = column(np.int64)
        """The handle of the weights that the snapshot runs on."""
        self.watched = column(np.bool_)
        """Whether each token needs a look in Python."""
        self.steered = column(np.bool_)
        self._has_grammar = column(np.bool_)
        self._steps = 0
        self._last_step = column(np.int64)
        """The number of the last step that each slot was in."""
        self._place = column()
        self._sorted_admissions = 0

        # The next step's input, and how far the reply has come.
        self._token = column()
        self._position = column()
        self._lag = column()
        """By how much the prompt's images have set the rotary position back."""
        self._end_position = column()
        self._generated = column()
        self._max_tokens = column()

        # How to draw, and when to stop.
        self._key = column(np.uint64)
        self._temperature = column(np.float32)
        self._top_p = column(np.float32)
        self._top_k = column()
        self._top_k_logprobs = column()
        self._stop_tokens = np.zeros((limits.max_sequences, STOP_COLUMNS), np.int32)

        # The replies. Slots vary fastest, so that short replies touch little of this memory.
        self._tokens = np.zeros((limits.max_tokens, limits.max_sequences), np.int32)
        self._logprobs = np.zeros((limits.max_tokens, limits.max_sequences), np.float32)

    @property
    def free_slots(self) -> int:
        return len(self.admission_ids) - len(self.sequences)

    def snapshots_in_use(self) -> list[int]:
        """The snapshot of each sequence."""
        return self.snapshot[self.admission_ids > 0].tolist()

    def newest_slot(self, session: str) -> int:
        return next(slot for slot, sequence in reversed(self.sequences.items()) if sequence.job.session == session)

    def add(self, sequence: Sequence) -> int:
        """Give a sequence a slot. The caller puts its context, but for the last token, in that slot of the cache."""
        slot = int(self.admission_ids.argmin())
        request = sequence.job.request
        generated = len(sequence.tokens)

        self._admissions += 1
        self.sequences[slot] = sequence
        self.by_session[request.session] += 1
        self.admission_ids[slot] = self._admissions
        self.snapshot[slot] = sequence.job.snapshot.handle
        self.base[slot] = sequence.job.snapshot.base
        many_stop_tokens = len(request.stop_tokens) > STOP_COLUMNS
        reports_tokens = request.stream or request.top_k_logprobs
        self.watched[slot] = bool(reports_tokens or request.stop_strings or many_stop_tokens or request.steering)
        self.steered[slot] = request.steering is not None
        self._has_grammar[slot] = sequence.job.matcher is not None

        self._token[slot] = sequence.tokens[-1] if generated else request.prompt[-1]
        self._position[slot] = len(request.prompt) + generated - 1
        self._lag[slot] = sum(image.lag for image in request.images)
        self._end_position[slot] = len(request.prompt) + request.max_tokens - 1
        self._generated[slot] = generated
        self._max_tokens[slot] = request.max_tokens

        self._key[slot] = sequence.key
        self._temperature[slot] = request.temperature
        self._top_p[slot] = request.top_p
        self._top_k[slot] = min(request.top_k, LARGEST_INT32)
        self._top_k_logprobs[slot] = request.top_k_logprobs
        padded_stop_tokens = [*request.stop_tokens] + [NO_TOKEN] * STOP_COLUMNS
        self._stop_tokens[slot] = padded_stop_tokens[:STOP_COLUMNS]

        self._tokens[:generated, slot] = sequence.tokens
        self._logprobs[:generated, slot] = sequence.logprobs
        return slot

    def remove(self, slot: int) -> Sequence:
        """Free a slot. Its sequence gets its reply so far, and what was computed for it goes to the prefix cache."""
        sequence = self.sequences.pop(slot)
        session = sequence.job.session
        self.by_session[session] -= 1
        if not self.by_session[session]:
            del self.by_session[session]
        generated = self._generated[slot]
        self.admission_ids[slot] = 0
        sequence.tokens = self._tokens[:generated, slot].copy()
        sequence.logprobs = self._logprobs[:generated, slot].copy()
        job = sequence.job
        position = int(self._position[slot])
        self._cache.release_slot(slot, job.snapshot.handle, sequence.context, position, job.request.images)
        return sequence

    def routes(self, slot: int) -> np.ndarray:
        """The `Completion.routes` of a slot's reply so far."""
        length = len(self.sequences[slot].job.request.prompt) + int(self._generated[slot]) - 1
        return self._cache.read_routes(slot, length)

    def unfinished(self) -> np.ndarray:
        """The slots with tokens left to launch."""
        return np.flatnonzero((self.admission_ids > 0) & (self._position < self._end_position))

    def with_few_grammars(self, slots: np.ndarray) -> np.ndarray:
        """The slots for one step. If too many have a grammar for the others' good, those take turns."""
        has_grammar = self._has_grammar[slots]
        if np.count_nonzero(has_grammar) <= SHARED_STEP_MASKS or has_grammar.all():
            return slots
        with_grammar = slots[has_grammar]
        longest_waiting = np.argsort(self._last_step[with_grammar], kind="stable")[:SHARED_STEP_MASKS]
        return np.concatenate([slots[~has_grammar], with_grammar[longest_waiting]])

    def make_room(self, slots: np.ndarray) -> bool:
        """Grow these sequences in the cache for their next step, if there is room for all of them."""
        return self._cache.grow(slots, self._position[slots])

    def advance(self, slots: np.ndarray) -> DecodeBatch:
        """Form the next step of these slots, and move them on by one position."""
        slots = slots[np.lexsort((self._places()[slots], self.snapshot[slots]))]
        snapshots, counts = np.unique(self.snapshot[slots], return_counts=True)
        batch = DecodeBatch(
            runs=list(zip(snapshots.tolist(), counts.tolist(), strict=True)),
            slots=slots,
            tokens=self._token[slots],
            positions=self._position[slots],
            rotary_positions=self._position[slots] - self._lag[slots],
            pages=self._cache.decode_pages(slots),
            states=self._cache.decode_states(slots),
            keys=mix(self._key[slots], self._position[slots]),
            temperature=self._temperature[slots],
            top_k=self._top_k[slots],
            top_p=self._top_p[slots],
            top_k_logprobs=int(self._top_k_logprobs[slots].max()),
        )
        self._token[slots] = LAST_DRAWN
        self._position[slots] += 1
        self._steps += 1
        self._last_step[slots] = self._steps
        return batch

    def _places(self) -> np.ndarray:
        """Each slot's place in an order that makes neighbours of sequences with a prefix in common.

        A GPU reads that prefix once for such neighbours.
        """
        if self._sorted_admissions != self._admissions:
            self._sorted_admissions = self._admissions
            self._place[sorted(self.sequences, key=self._cache.prefix_key)] = np.arange(len(self.sequences))
        return self._place

    def record(self, slots: np.ndarray, tokens: np.ndarray, logprobs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Append a token to each slot's reply.

        Returns which of them drew one of their first `STOP_COLUMNS` stop tokens, and which have reached `max_tokens`.
        """
        generated = self._generated[slots]
        self._tokens[generated, slots] = tokens
        self._logprobs[generated, slots] = logprobs
        self._generated[slots] += 1
        stopped = (self._stop_tokens[slots] == tokens[:, None]).any(axis=1)
        at_limit = generated + 1 == self._max_tokens[slots]
        return stopped, at_limit
