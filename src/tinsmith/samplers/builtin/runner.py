"""What the scheduler asks of the code that holds the model and the KV cache."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from tinsmith.families.description import ModelDescription
from tinsmith.protocol.images import Image
from tinsmith.protocol.sampling import PromptScores, PromptScoring, TokenScores
from tinsmith.weights.parameters import ModelSpec

BASE = 0
"""The handle of the base model. Each published snapshot gets a handle that is never used again."""
LAST_DRAWN = -1
"""As a step's input: the token that the step before drew, which the runner still has on its device."""
EDITED_ROWS = 32
"""The most rows in one `LogitEdits`, which bounds the memory that applying it takes."""
FORBIDDEN_LOGIT = -1e30
"""For a token that must not be drawn. It is finite, as the search for top-k's threshold needs."""


@dataclass(frozen=True)
class Limits:
    """The sizes that a runner was built for. The scheduler never asks it for more."""

    pages: int
    """Pages are numbered from 0. Position p of a sequence lies in its page p // page_size, at p % page_size."""
    page_size: int
    max_sequences: int
    """How many sequences decode at once: the number of slots in the running batch."""
    snapshots: int
    """How many snapshots, besides the base model, may be in use at once."""
    prefill_tokens: int
    """The most tokens in all the chunks of one call of `Runner.prefill`."""
    context_length: int
    overlap: bool = False
    """Launch each decode step before reading the one before, which pays when the device runs on its own."""
    window: int | None = None
    """A promise that no layer reads further back: position p attends to nothing before p - window + 1.

    The scheduler then gives a sequence's earlier pages to others. Their entries stay in its page list, so positions
    are looked up as before, but those pages may hold anything, NaN included. `None` keeps every page.
    """
    states: int = 0
    """How many recurrent states there is room for, numbered from 0. It is 0 unless the model has delta nets."""
    routes: bool = False
    """Whether it is a `RouteRunner` that keeps routes. With a `window`, those of early tokens would be lost."""

    @property
    def max_tokens(self) -> int:
        """The longest prompt plus reply. One page is spare, for a sequence to fork from its group's prompt."""
        return min(self.context_length, (self.pages - 1) * self.page_size)


def common_window(arch: ModelDescription) -> int | None:
    """A model's `Limits.window`: its largest window, if every layer has one. A page holds the keys of all layers."""
    windows = []
    for attention in arch.attentions:
        if attention.window is None:
            return None
        windows.append(attention.window)
    return max(windows)


@dataclass(frozen=True)
class Scoring:
    """What to report about the last `len(next_tokens)` rows of a prefill chunk. Each row scores the token after it."""

    next_tokens: np.ndarray
    wanted: PromptScoring
    """Its `targets` have been cut to these rows."""
    temperature: float
    keys: np.ndarray
    """uint64 [rows, wanted.alternatives]: the randomness of each alternative."""


@dataclass(frozen=True)
class PrefillChunk:
    """Consecutive tokens of one sequence, to be put in the cache."""

    snapshot: int
    tokens: np.ndarray
    start: int
    """The position of the first token."""
    pages: np.ndarray
    """int32: the sequence's pages, from position 0 through the last of these tokens."""
    scoring: Scoring | None = None
    source_state: int = 0
    """The recurrent state before these tokens. At position 0 that is zero, whatever this one holds."""
    target_state: int = 0
    """Where to leave the recurrent state after them."""
    images: tuple[Image, ...] = ()
    """All those of the sequence. The chunk may begin or end within one."""


@dataclass(frozen=True)
class DecodeBatch:
    """The input of a decode step: one token to cache and one to draw for each row. Every array has an entry per row."""

    runs: list[tuple[int, int]]
    """(snapshot, number of rows), in the order of the rows. No snapshot comes twice."""
    slots: np.ndarray
    """Each row's slot in the running batch, below `Limits.max_sequences`. A sequence keeps it from step to step."""
    tokens: np.ndarray
    """The input, where `LAST_DRAWN` stands for the token that was last drawn for the row's slot."""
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
    states: np.ndarray | None = None
    """Each row's recurrent state, if the model has any, to be updated in place. At position 0 it counts as zero."""
    rotary_positions: np.ndarray | None = None
    """What RoPE takes in place of `positions`, which index the cache. After an image, it is less."""


@dataclass(frozen=True)
class LogitEdits:
    """How the logits of some of a step's rows change before their draw: single logits, then `allowed`, then `min_p`."""

    rows: np.ndarray
    """int32: which rows of the step."""
    min_p: np.ndarray
    """float32, for each of them."""
    allowed: np.ndarray | None
    """int32 [rows, words]: token t may be drawn if bit t % 32 of word t // 32 is set."""

    # One entry for each logit that changes.
    owners: np.ndarray
    """int32: an index into `rows`."""
    tokens: np.ndarray
    bias: np.ndarray
    """Added first."""
    divisor: np.ndarray
    """Then divides a positive logit, and multiplies a negative one."""
    penalty: np.ndarray
    """Subtracted last."""


@dataclass(frozen=True)
class DecodeOutput:
    """What a decode step drew for each row.

    A row whose logits are not finite gets a token within the vocabulary, and a logprob that is not finite.
    """

    tokens: np.ndarray
    logprobs: np.ndarray
    top_k: TokenScores | None = None


class Runner(Protocol):
    """Holds the weights and the memory of the KV cache, and runs the model on the batches that the scheduler forms.

    Calls take effect in order. The snapshots of one call share their base weights.
    """

    limits: Limits

    def publish(self, snapshot: int, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> int:
        """Keep a copy of the weights. Returns whose base weights they run on: `BASE`, or `snapshot` itself."""

    def drop(self, snapshot: int) -> None:
        """Forget a snapshot that no sequence uses any more."""

    def prefill(self, pieces: Sequence[PrefillChunk]) -> list[PromptScores | None]:
        """Cache the chunks, of which those of one snapshot are adjacent, and score those that ask for it.

        A chunk may read pages that another one fills, so each layer must store all its keys and values first.
        No chunk's target state is another's source.
        """

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy the contents of each source page to its target page, in every layer."""

    def copy_states(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """The same for recurrent states. Every source is read before any target is written."""

    def decode(self, batch: DecodeBatch) -> Callable[[], DecodeOutput]:
        """Launch a step, and return a function that waits for it. At most two steps are unread at any time."""

    def sleep(self) -> None:
        """Free the cache. The next call that needs one makes it anew."""


FinishLaunch = Callable[[Sequence[LogitEdits]], Callable[[], DecodeOutput]]


@runtime_checkable
class SteerableRunner(Protocol):
    """A `Runner` that can also run jobs with `Steering`."""

    def decode_steered(self, batch: DecodeBatch) -> FinishLaunch:
        """Launch a step up to its logits. The returned function takes the edits, and goes on as `decode` does.

        In between, the scheduler reads the step before, on whose tokens the edits depend. It may `drop` a snapshot.
        Logprobs are those of the logits before the edits.
        """


class RouteRunner(Protocol):
    """A `Runner` that keeps, beside each token's keys and values, the experts that were chosen for it."""

    def read_routes(self, pages: np.ndarray, length: int) -> np.ndarray:
        """`Completion.routes` of the first `length` tokens in a sequence's pages."""


@runtime_checkable
class VisionRunner(Protocol):
    """A `Runner` that heeds a chunk's `images` and a step's `rotary_positions`."""

    def prepare_images(self, images: Sequence[Image]) -> None:
        """Get ready for a job's images, or raise `UserError`. All ranks make the first call together."""
