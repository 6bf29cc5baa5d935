"""What the scheduler asks of the code that holds the model and the KV cache."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tinsmith.protocol.sampling import PromptScores, PromptScoring, TokenScores
from tinsmith.weights.parameters import ModelSpec

BASE = 0
"""The handle of the base model. Each published snapshot gets a handle that is never used again."""


@dataclass(frozen=True)
class Limits:
    pages: int
    """Pages are numbered from 0. Position p of a sequence lies in its page p // page_size, at p % page_size."""
    page_size: int
    seats: int
    """How many sequences decode at once."""
    snapshots: int
    """How many snapshots, besides the base model, may be in use at once."""
    prefill_tokens: int
    context_length: int
    overlap: bool = False
    """Launch each decode step before reading the one before, which pays when the device runs on its own."""

    @property
    def max_tokens(self) -> int:
        """The longest prompt plus reply. One page is spare, for a sample to branch off its group's prompt."""
        return min(self.context_length, (self.pages - 1) * self.page_size)


@dataclass(frozen=True)
class Scoring:
    """What to report about the last `len(next_tokens)` rows of a piece. Each row scores the token after it."""

    next_tokens: np.ndarray
    wanted: PromptScoring
    """Its `targets` have been cut to these rows."""
    temperature: float
    keys: np.ndarray
    """uint64 [rows, wanted.alternatives]: the randomness of each alternative."""


@dataclass(frozen=True)
class Piece:
    """Consecutive tokens of one sequence, to be put in the cache."""

    snapshot: int
    tokens: np.ndarray
    start: int
    """The position of the first token."""
    pages: np.ndarray
    """int32: the sequence's pages, from position 0 through the last of these tokens."""
    scoring: Scoring | None = None


@dataclass(frozen=True)
class Batch:
    """One token to cache and one to draw for each row. Every array has an entry per row."""

    runs: list[tuple[int, int]]
    """(snapshot, number of rows), in the order of the rows. No snapshot comes twice."""
    seats: np.ndarray
    tokens: np.ndarray
    """The input, where -1 stands for the token that was last drawn for the row's seat."""
    positions: np.ndarray
    pages: np.ndarray
    """int32 [rows, width]. Past a row's position, pages and their contents are stale and may hold NaN."""
    keys: np.ndarray
    """uint64: all the randomness of the row's draw."""
    temperature: np.ndarray
    top_k: np.ndarray
    top_p: np.ndarray
    top_k_logprobs: int
    """The most that any row wants."""


@dataclass(frozen=True)
class Drawn:
    """A row whose logits are not finite gets a token within the vocabulary, and a logprob that is not finite."""

    tokens: np.ndarray
    logprobs: np.ndarray
    top_k: TokenScores | None = None


class Runner(Protocol):
    """Calls take effect in order. The snapshots of one call share their base weights."""

    limits: Limits

    def publish(self, snapshot: int, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> int:
        """Keep a copy of the weights. Returns whose base weights they run on: `BASE`, or `snapshot` itself."""

    def drop(self, snapshot: int) -> None: ...

    def prefill(self, pieces: Sequence[Piece]) -> list[PromptScores | None]:
        """Cache the pieces, of which those of one snapshot are adjacent, and score those that ask for it.

        A piece may read pages that another one fills, so each layer must store all its keys and values first.
        """

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None: ...

    def decode(self, batch: Batch) -> Callable[[], Drawn]:
        """Launch a step, and return a function that waits for it. At most two steps are unread at any time."""

    def sleep(self) -> None:
        """Free the cache. The next call that needs one makes it anew."""
