"""A micro-batch as the decoder sees it: sequences laid end to end, one row for each token."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tinsmith.batching.slices import SegmentSlice
from tinsmith.protocol.images import Image, images_within, moved, rotary_positions

ModelRun = tuple[str | None, int]
"""A model's id, or `None` for padding, and its count of consecutive rows."""


@dataclass(frozen=True)
class PackedBatch:
    """The rows that are computed, what each of them attends to, and which of them are scored for whom.

    The decoder reads `tokens`, `positions`, `lengths`, `runs` and `images`. The output layer reads `slices` and
    `scored_rows`. Neither assumes that a computed row is a scored one.
    """

    tokens: np.ndarray
    """int32 [rows]. Padding is token 0."""
    positions: np.ndarray
    """int32 [rows], for the rotary embeddings. With images it is [rows, 3]: time, row and column."""
    lengths: np.ndarray
    """int32 [sequences]. No row attends beyond its own sequence. Each stretch of padding is a sequence."""
    runs: tuple[ModelRun, ...]
    """Whose adapter applies to which rows."""
    slices: tuple[SegmentSlice, ...]
    """The datums, with their targets and losses."""
    scored_rows: np.ndarray
    """int64: for each token of the `slices` in turn, the row whose output predicts its targets."""
    images: tuple[Image, ...] = ()
    """Those among the rows."""

    def __len__(self) -> int:
        return len(self.tokens)

    def key_ranges(self, window: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the first and the end row of the keys that it attends to."""
        stops = np.arange(1, len(self) + 1)
        seen = positions_in(self.lengths) + 1
        if window is not None:
            seen = np.minimum(seen, window)
        return stops - seen, stops

    def runs_within(self, rows: slice) -> list[ModelRun]:
        """The runs of a range of rows, such as those of one context-parallel rank."""
        runs = []
        first = 0
        for model_id, count in self.runs:
            overlap = min(first + count, rows.stop) - max(first, rows.start)
            if overlap > 0:
                runs.append((model_id, overlap))
            first += count
        return runs

    def scored_within(self, rows: slice) -> tuple[list[SegmentSlice], np.ndarray]:
        """The `slices` and `scored_rows` of a range of rows, which are counted from its start. Datums may be cut."""
        start, stop = np.searchsorted(self.scored_rows, [rows.start, rows.stop]).tolist()
        slices = []
        first = 0
        for part in self.slices:
            low = max(start - first, 0)
            high = min(stop - first, len(part))
            if low < high:
                slices.append(part.tokens(low, high))
            first += len(part)
        return slices, self.scored_rows[start:stop] - rows.start


def pack(slices: Sequence[SegmentSlice], *, rows: int = 0, align: int = 1) -> PackedBatch:
    """Lay slices out in order, and pad them to at least `rows`. Each model's rows start at a multiple of `align`."""
    lengths: list[np.ndarray] = []
    runs: list[ModelRun] = []
    starts: list[int] = []
    end = 0

    def pad_to(row: int) -> int:
        if row > end:
            lengths.append(np.array([row - end]))
            runs.append((None, row - end))
        return max(row, end)

    for part in slices:
        if runs and runs[-1][0] == part.model_id:
            runs[-1] = (part.model_id, runs[-1][1] + len(part))
        else:
            end = pad_to(round_up(end, align))
            runs.append((part.model_id, len(part)))
        lengths.append(part.examples.lengths)
        starts.append(end)
        end += len(part)
    end = pad_to(rows)

    tokens = np.zeros(end, np.int32)
    is_scored = np.zeros(end, np.bool_)
    images: list[Image] = []
    for part, start in zip(slices, starts, strict=True):
        tokens[start : start + len(part)] = part.examples.tokens
        is_scored[start : start + len(part)] = True
        images += moved(part.examples.images, start)
    all_lengths = np.concatenate(lengths).astype(np.int32)
    positions = _positions_with_images(all_lengths, images) if images else positions_in(all_lengths)
    scored_rows = np.flatnonzero(is_scored)
    return PackedBatch(
        tokens, positions.astype(np.int32), all_lengths, tuple(runs), tuple(slices), scored_rows, tuple(images)
    )


def _positions_with_images(lengths: np.ndarray, images: Sequence[Image]) -> np.ndarray:
    positions = []
    start = 0
    for length in lengths.tolist():
        positions.append(rotary_positions(images_within(images, start, start + length), 0, length))
        start += length
    return np.concatenate(positions)


def positions_in(lengths: np.ndarray) -> np.ndarray:
    """Each token's position in its own sequence."""
    starts = np.cumsum(lengths) - lengths
    return np.arange(lengths.sum()) - starts.repeat(lengths)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
