"""The chunks in which a micro-batch goes through the output layer.

Each scored token has a line in a chunk. Tokens have the same line if they ask the same of the same row, as those of
a shared prompt do. So a prompt's logits are computed once too.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tinsmith.protocol.training import Examples


@dataclass(frozen=True)
class Overlap:
    """The `tokens` of one segment that lie in a chunk, and their `lines` in it."""

    segment: int
    tokens: slice
    lines: np.ndarray


@dataclass(frozen=True)
class Chunk:
    """The lines whose logits exist at one time."""

    rows: np.ndarray
    """[lines]: the row of the batch that each is computed from."""
    segments: np.ndarray
    """[lines]: a segment that has a token on each."""
    targets: np.ndarray
    """int64 [lines, K]. Narrower segments are padded with zeros."""
    overlaps: list[Overlap]

    def with_first(self, is_first: np.ndarray) -> "Chunk":
        """The same lines, with some of them moved to the front."""
        order = np.argsort(~is_first, kind="stable")
        places = np.argsort(order, kind="stable")
        overlaps = [replace(overlap, lines=places[overlap.lines]) for overlap in self.overlaps]
        return Chunk(self.rows[order], self.segments[order], self.targets[order], overlaps)

    def halves(self) -> list["Chunk"]:
        """Of a chunk whose lines are in the order in which it was cut."""
        middle = len(self.rows) // 2
        return [self._part(0, middle), self._part(middle, len(self.rows))] if middle else [self]

    def _part(self, start: int, stop: int) -> "Chunk":
        overlaps = []
        for overlap in self.overlaps:
            first, end = overlap.lines.searchsorted([start, stop]).tolist()
            if first < end:
                tokens = slice(overlap.tokens.start + first, overlap.tokens.start + end)
                overlaps.append(Overlap(overlap.segment, tokens, overlap.lines[first:end] - start))
        return Chunk(self.rows[start:stop], self.segments[start:stop], self.targets[start:stop], overlaps)


def rows_by_segment(data: Sequence[Examples], rows: np.ndarray) -> list[np.ndarray]:
    """Split the rows of all the tokens of the `data`."""
    return np.split(rows, np.cumsum([len(examples.tokens) for examples in data])[:-1])


def cut_chunks(data: Sequence[Examples], rows: np.ndarray, max_lines: int) -> Iterator[Chunk]:
    """As few chunks as `max_lines` allows, of about equal size. `rows` has the row of each token of the `data`."""
    lines, line_rows = _assign_lines(data, rows_by_segment(data, rows))
    total = len(line_rows)
    size = math.ceil(total / math.ceil(total / max_lines))
    starts = np.arange(0, total, size)
    bounds = np.stack([np.searchsorted(own, np.append(starts, total)) for own in lines], axis=1)
    for start, firsts, ends in zip(starts, bounds[:-1], bounds[1:], strict=True):
        overlaps = []
        for segment in np.flatnonzero(firsts < ends).tolist():
            tokens = slice(int(firsts[segment]), int(ends[segment]))
            overlaps.append(Overlap(segment, tokens, lines[segment][tokens] - start))
        yield _chunk(data, line_rows[start : start + size], overlaps)


def _assign_lines(data: Sequence[Examples], rows: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    """The line of each segment's tokens, and the row of each line.

    Lines are sorted by row, so that each segment's tokens within a chunk are consecutive.
    """
    lines: list[np.ndarray] = []
    new_rows = []
    count = 0
    for index, examples in enumerate(data):
        own = np.full(len(examples.tokens), -1)
        if index > 0 and rows[index][0] == rows[index - 1][0]:
            alike = _scored_alike(data[index - 1], examples, rows[index - 1], rows[index])
            own[alike] = lines[-1][alike]
        new = np.flatnonzero(own < 0)
        own[new] = count + np.arange(len(new))
        count += len(new)
        lines.append(own)
        new_rows.append(rows[index][new])
    line_rows = np.concatenate(new_rows)
    order = np.argsort(line_rows, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(count)
    return [places[own] for own in lines], line_rows[order]


def _scored_alike(first: Examples, second: Examples, first_rows: np.ndarray, second_rows: np.ndarray) -> np.ndarray:
    """The positions at which two datums have the same row, and get the same scores from it."""
    if first.temperature != second.temperature or first.score_columns != second.score_columns:
        return np.empty(0, np.int64)
    both = slice(min(len(first_rows), len(second_rows)))
    same_targets = (first.targets[both] == second.targets[both]).all(axis=1)
    return np.flatnonzero(same_targets & (first_rows[both] == second_rows[both]))


def _chunk(data: Sequence[Examples], rows: np.ndarray, overlaps: list[Overlap]) -> Chunk:
    width = max(data[overlap.segment].targets.shape[1] for overlap in overlaps)
    targets = np.zeros((len(rows), width), np.int64)
    segments = np.empty(len(rows), np.int64)
    for overlap in overlaps:
        own = data[overlap.segment].targets[overlap.tokens]
        targets[overlap.lines, : own.shape[1]] = own
        segments[overlap.lines] = overlap.segment
    return Chunk(rows, segments, targets, overlaps)
