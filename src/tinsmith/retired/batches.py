"""Cutting and dealing in terms of segments. `tinsmith.batching` does the work."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tinsmith.batching import planner
from tinsmith.batching.packed import pack
from tinsmith.batching.slices import SegmentSlice, whole_slices
from tinsmith.protocol.training import Segment

MayJoin = Callable[[list[Segment], Segment], bool]


@dataclass(frozen=True)
class Piece:
    """Consecutive tokens of one segment, and the array that their scores go into."""

    segment: Segment
    scores: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)


MicroBatch = list[Piece]


def micro_batches(
    segments: Sequence[Segment], max_tokens: int, max_datums: int | None = None, may_join: MayJoin | None = None
) -> Iterator[list[Segment]]:
    """The same datums in the same order. One that is longer than `max_tokens` goes by itself."""
    for batch in planner.cut(whole_slices(segments), max_tokens, max_datums, _for_slices(may_join)):
        yield [_segment(part) for part in batch]


def rejoin(segments: Sequence[Segment], pieces: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each segment's scores, from those of its pieces in the order of `micro_batches`."""
    remaining = iter(pieces)
    joined = []
    for segment in segments:
        own = [next(remaining)]
        while sum(map(len, own)) < len(segment.examples.tokens):
            own.append(next(remaining))
        joined.append(np.concatenate(own))
    return joined


def share(segments: Sequence[Segment], rank: int, size: int) -> Iterator[tuple[int, int]]:
    """The first and the end datum of each segment that a rank takes."""
    datums = np.zeros((len(segments), size), np.int64)
    for taker, slices in enumerate(planner.deal(whole_slices(segments), size)):
        for part in slices:
            datums[part.segment, taker] = len(part.examples.lengths)
    return ((int(row[:rank].sum()), int(row[: rank + 1].sum())) for row in datums)


def deal(
    pieces: Sequence[Piece], replicas: int, depth: int, max_tokens: int, max_datums: int | None, may_join: MayJoin
) -> list[list[MicroBatch]]:
    """Each replica's micro-batches of whole datums. A small pass is cut finer, so that each gets about `depth`."""
    slices = whole_slices(piece.segment for piece in pieces)
    size = min(max_tokens, planner.even_size(slices, replicas * depth))
    return [
        [_pieces(batch, pieces) for batch in planner.cut(own, size, max_datums, _for_slices(may_join))]
        for own in planner.deal(slices, replicas)
    ]


def count_tokens(batch: MicroBatch) -> int:
    return sum(map(len, batch))


def within(batch: MicroBatch, rows: slice) -> MicroBatch:
    """The parts of the pieces that lie in some of the micro-batch's rows. Those need not be whole datums."""
    if not batch:
        return []
    slices, _ = pack(whole_slices(piece.segment for piece in batch)).scored_within(rows)
    return _pieces(slices, batch)


def _segment(part: SegmentSlice) -> Segment:
    return Segment(part.model_id, part.examples)


def _pieces(slices: Sequence[SegmentSlice], wholes: Sequence[Piece]) -> MicroBatch:
    return [Piece(_segment(part), wholes[part.segment].scores[part.start :][: len(part)]) for part in slices]


def _for_slices(may_join: MayJoin | None) -> planner.MayJoin | None:
    if may_join is None:
        return None
    return lambda batch, part: may_join([_segment(each) for each in batch], _segment(part))
