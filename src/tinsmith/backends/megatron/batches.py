"""Dealing a pass out to the data-parallel replicas, and a micro-batch's tokens to the context-parallel ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tinsmith.backends.micro_batches import micro_batches
from tinsmith.protocol.training import Segment


@dataclass(frozen=True)
class Piece:
    """Consecutive tokens of one segment, and the array that their scores go into."""

    segment: Segment
    scores: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)


MicroBatch = list[Piece]


def deal(
    pieces: Sequence[Piece],
    replicas: int,
    depth: int,
    max_tokens: int,
    max_datums: int | None,
    may_join: Callable[[list[Segment], Segment], bool],
) -> list[list[MicroBatch]]:
    """Each replica's micro-batches of whole datums. A small pass is cut finer, so that each gets about `depth`."""
    segments = [piece.segment for piece in pieces]
    lengths = np.concatenate([segment.examples.lengths for segment in segments])
    # With a little room to spare, the last few datums do not make a micro-batch of their own.
    even = int(lengths.sum() / (replicas * depth) + lengths.mean() / 2) + 1
    remaining = [piece.scores for piece in reversed(pieces)]
    batches = [
        [Piece(segment, _take(remaining, len(segment.examples.tokens))) for segment in batch]
        for batch in micro_batches(segments, min(max_tokens, even), max_datums, may_join)
    ]
    hands: list[list[MicroBatch]] = [[] for _ in range(replicas)]
    loads = np.zeros(replicas, np.int64)
    for batch in sorted(batches, key=count_tokens, reverse=True):
        hands[idlest := loads.argmin()].append(batch)
        loads[idlest] += count_tokens(batch)
    return hands


def count_tokens(batch: MicroBatch) -> int:
    return sum(map(len, batch))


def within(batch: MicroBatch, rows: slice) -> MicroBatch:
    """The parts of the pieces that lie in some of the micro-batch's rows. Those need not be whole datums."""
    parts, first = [], 0
    for piece in batch:
        own = slice(max(rows.start - first, 0), min(rows.stop - first, len(piece)))
        first += len(piece)
        if own.start < own.stop:
            whole = piece.segment.examples
            examples = replace(
                whole,
                lengths=np.diff(np.unique(whole.offsets.clip(own.start, own.stop))),
                tokens=whole.tokens[own],
                targets=whole.targets[own],
                inputs={name: values[own] for name, values in whole.inputs.items()},
            )
            parts.append(Piece(replace(piece.segment, examples=examples), piece.scores[own]))
    return parts


def _take(stack: list[np.ndarray], count: int) -> np.ndarray:
    """The next rows of the array on top."""
    rows = stack.pop()
    if len(rows) > count:
        stack.append(rows[count:])
    return rows[:count]
