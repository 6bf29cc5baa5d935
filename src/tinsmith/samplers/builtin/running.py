"""The sequences that are decoding, as columns of NumPy arrays, so that a step costs no Python per sequence."""

import numpy as np

from tinsmith.protocol.randomness import mix
from tinsmith.samplers.builtin.jobs import Sequence
from tinsmith.samplers.builtin.pages import PagePool
from tinsmith.samplers.builtin.runner import DecodeBatch, Limits

STOP_COLUMNS = 8


class RunningBatch:
    def __init__(self, limits: Limits, pool: PagePool) -> None:
        self._pool = pool
        self._issued = 0
        self.samples: dict[int, Sequence] = {}
        """By seat, the longest seated first."""

        def column(dtype: type = np.int32) -> np.ndarray:
            return np.zeros(limits.max_sequences, dtype)

        self.ticket = column(np.int64)
        """Counts up with each sample seated, and is 0 for an empty seat."""
        self.snapshot, self.base = column(np.int64), column(np.int64)
        self.watched = column(np.bool_)
        """Whether each token needs a look in Python."""
        self._token, self._position, self._end = column(), column(), column()
        self._generated, self._max_tokens = column(), column()
        self._key, self._temperature, self._top_p = column(np.uint64), column(np.float32), column(np.float32)
        self._top_k, self._top_k_logprobs = column(), column()
        self._stops = np.zeros((limits.max_sequences, STOP_COLUMNS), np.int32)
        self._page_count = column()
        self._pages = np.zeros((limits.max_sequences, pool.pages_for(limits.max_tokens)), np.int32)
        # Seats vary fastest, so that short replies touch little of this memory.
        self._tokens = np.zeros((limits.max_tokens, limits.max_sequences), np.int32)
        self._logprobs = np.zeros((limits.max_tokens, limits.max_sequences), np.float32)

    @property
    def vacant(self) -> int:
        return len(self.ticket) - len(self.samples)

    def add(self, sample: Sequence, pages: list[int]) -> None:
        """Seat a sample whose context, but for its last token, is in `pages`. The seat takes over the hold on them."""
        seat, request, generated = int(self.ticket.argmin()), sample.job.request, len(sample.tokens)
        self._issued += 1
        self.samples[seat], self.ticket[seat] = sample, self._issued
        self.snapshot[seat], self.base[seat] = sample.job.snapshot.handle, sample.job.snapshot.base
        self.watched[seat] = bool(
            request.stream or request.stop_strings or request.top_k_logprobs or len(request.stop_tokens) > STOP_COLUMNS
        )
        self._token[seat] = sample.tokens[-1] if generated else request.prompt[-1]
        self._position[seat] = len(request.prompt) + generated - 1
        self._end[seat] = len(request.prompt) + request.max_tokens - 1
        self._generated[seat], self._max_tokens[seat] = generated, request.max_tokens
        self._key[seat], self._temperature[seat], self._top_p[seat] = sample.key, request.temperature, request.top_p
        self._top_k[seat], self._top_k_logprobs[seat] = min(request.top_k, 2**31 - 1), request.top_k_logprobs
        self._stops[seat] = (*request.stop_tokens, *[-1] * STOP_COLUMNS)[:STOP_COLUMNS]
        self._pages[seat, : len(pages)], self._page_count[seat] = pages, len(pages)
        self._tokens[:generated, seat], self._logprobs[:generated, seat] = sample.tokens, sample.logprobs

    def remove(self, seat: int) -> Sequence:
        """Hand a sample its tokens, and leave its pages to the prefix cache."""
        sample, generated = self.samples.pop(seat), self._generated[seat]
        self.ticket[seat] = 0
        sample.tokens, sample.logprobs = self._tokens[:generated, seat].copy(), self._logprobs[:generated, seat].copy()
        pages = self._pages[seat, : self._page_count[seat]].tolist()
        self._pool.remember(sample.job.snapshot.handle, sample.context[:-1], pages)
        self._pool.release(pages)
        return sample

    def unfinished(self) -> np.ndarray:
        """The seats with tokens left to launch."""
        return np.flatnonzero((self.ticket > 0) & (self._position < self._end))

    def out_of_room(self, seats: np.ndarray) -> np.ndarray:
        return seats[self._position[seats] == self._page_count[seats] * self._pool.page_size]

    def extend(self, seats: np.ndarray) -> None:
        self._pages[seats, self._page_count[seats]] = self._pool.take(len(seats))
        self._page_count[seats] += 1

    def advance(self, seats: np.ndarray) -> DecodeBatch:
        """The next step of these seats. A group's samples are neighbours, so a GPU's L2 serves their shared pages."""
        seats = seats[np.lexsort((self.ticket[seats], self.snapshot[seats]))]
        snapshots, counts = np.unique(self.snapshot[seats], return_counts=True)
        batch = DecodeBatch(
            runs=list(zip(snapshots.tolist(), counts.tolist(), strict=True)),
            slots=seats,
            tokens=self._token[seats],
            positions=self._position[seats],
            pages=self._pages[seats, : self._page_count[seats].max()],
            keys=mix(self._key[seats], self._position[seats]),
            temperature=self._temperature[seats],
            top_k=self._top_k[seats],
            top_p=self._top_p[seats],
            top_k_logprobs=int(self._top_k_logprobs[seats].max()),
        )
        self._token[seats] = -1
        self._position[seats] += 1
        return batch

    def record(self, seats: np.ndarray, tokens: np.ndarray, logprobs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Append a token to each seat. Returns which drew one of their first stop tokens, and which are full."""
        generated = self._generated[seats]
        self._tokens[generated, seats], self._logprobs[generated, seats] = tokens, logprobs
        self._generated[seats] += 1
        return (self._stops[seats] == tokens[:, None]).any(axis=1), generated + 1 == self._max_tokens[seats]
