"""Laying datums into micro-batches of a few fixed shapes."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinsmith.backends.jax.adapters import NO_SLOT
from tinsmith.backends.jax.layout import Layout, Traced, power_of_two
from tinsmith.batching.packed import round_up
from tinsmith.protocol.training import Segment

SHORT_BATCHES = 3
"""A remainder goes into short rows if about this many micro-batches of them hold it."""


class Batch(NamedTuple):
    """All are int32 [rows, length], but for `targets` [rows, length, K] and `slots` [rows, blocks].

    A model's tokens start on a new block. A padding token is a sequence by itself.
    """

    tokens: Traced
    starts: Traced
    stops: Traced
    targets: Traced
    slots: Traced


@dataclass(frozen=True)
class Limits:
    """For one row, the most tokens and datums; for one micro-batch, the most models."""

    tokens: int
    datums: int | None
    models: int


@dataclass
class Piece:
    """The datums `first` to `stop` of a segment, which lie in one row from `start` to `end`."""

    segment: int
    first: int
    stop: int
    row: int
    start: int
    end: int

    @property
    def cells(self) -> tuple[int, slice]:
        return self.row, slice(self.start, self.end)

    def cut_from(self, segments: Sequence[Segment]) -> Segment:
        whole = segments[self.segment]
        return Segment(whole.model_id, whole.examples.datums(self.first, self.stop))

    def tokens_in(self, segments: Sequence[Segment]) -> slice:
        """Which of its segment's tokens it has."""
        offsets = segments[self.segment].examples.offsets
        return slice(offsets[self.first], offsets[self.stop])


class _Datum(NamedTuple):
    model_id: str
    segment: int
    number: int
    length: int


def plan(layout: Layout, segments: Sequence[Segment], limits: Limits) -> Iterator[tuple[int, list[Piece]]]:
    """The row length and the pieces of each micro-batch. Datums stay whole and in order."""
    waiting = deque(
        _Datum(segment.model_id, index, number, length)
        for index, segment in enumerate(segments)
        for number, length in enumerate(segment.examples.lengths.tolist())
    )
    left = sum(datum.length for datum in waiting)
    while waiting:
        length = _row_length(layout, waiting, left, limits)
        models: set[str] = set()
        pieces = [piece for row in range(layout.rows) for piece in _fill(layout, waiting, row, length, models, limits)]
        left -= sum(piece.end - piece.start for piece in pieces)
        yield length, pieces


def assemble(
    layout: Layout,
    parts: Sequence[Segment],
    pieces: Sequence[Piece],
    slots: Mapping[str, int],
    length: int,
    width: int,
) -> Batch:
    """`parts` has the datums of each piece."""
    block, shape = layout.sizes.block, (layout.rows, length)
    places = np.broadcast_to(np.arange(length, dtype=np.int32), shape)
    no_slots = np.full((layout.rows, length // block), NO_SLOT, np.int32)
    batch = Batch(np.zeros(shape, np.int32), places.copy(), places + 1, np.zeros((*shape, width), np.int32), no_slots)
    for part, piece in zip(parts, pieces, strict=True):
        examples = part.examples
        batch.tokens[piece.cells] = examples.tokens
        batch.starts[piece.cells] = piece.start + examples.offsets[:-1].repeat(examples.lengths)
        batch.stops[piece.cells] = piece.start + examples.offsets[1:].repeat(examples.lengths)
        batch.targets[piece.cells][:, : examples.targets.shape[1]] = examples.targets
        batch.slots[piece.row, piece.start // block : -(-piece.end // block)] = slots.get(part.model_id, NO_SLOT)
    return batch


def _row_length(layout: Layout, waiting: deque[_Datum], left: int, limits: Limits) -> int:
    longest = round_up(limits.tokens, layout.sizes.block)
    if waiting[0].length > longest:
        return max(layout.sizes.block, power_of_two(waiting[0].length))
    for length in (length for length in layout.sizes.row_lengths if length < longest):
        if left <= SHORT_BATCHES * layout.rows * length and all(datum.length <= length for datum in waiting):
            return length
        if limits.datums:
            count = min(len(waiting), limits.datums * layout.rows)
            if max(waiting[index].length for index in range(count)) * limits.datums <= length:
                return length
    return longest


def _fill(
    layout: Layout, waiting: deque[_Datum], row: int, length: int, models: set[str], limits: Limits
) -> list[Piece]:
    """Take datums for one row, and add their models to `models`. A datum over the limit of tokens goes by itself."""
    pieces: list[Piece] = []
    end, count, model_id = 0, 0, None
    while waiting and count != limits.datums:
        datum = waiting[0]
        start = end if datum.model_id == model_id else round_up(end, layout.sizes.block)
        end, count, model_id = start + datum.length, count + 1, datum.model_id
        if end > length or (pieces and end > limits.tokens) or len(models | {model_id}) > limits.models:
            break
        models.add(waiting.popleft().model_id)
        if pieces and pieces[-1].segment == datum.segment:
            pieces[-1].stop, pieces[-1].end = datum.number + 1, end
        else:
            pieces.append(Piece(datum.segment, datum.number, datum.number + 1, row, start, end))
    return pieces
