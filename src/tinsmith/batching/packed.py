"""A micro-batch as the decoder sees it: sequences laid end to end, one row for each token that is computed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tinsmith.batching.forest import Forest
from tinsmith.batching.slices import SegmentSlice
from tinsmith.protocol.images import Image, images_within, moved, rotary_positions

ModelRun = tuple[str | None, int]
"""A model's id, or `None` for padding, and its count of consecutive rows."""


@dataclass(frozen=True)
class PackedBatch:
    """The rows that are computed, what each of them attends to, and which of them are scored for whom.

    The decoder reads `tokens`, `positions`, `lengths`, `runs`, `images` and `forest`. The output layer reads `slices`
    and `scored_rows`. Neither assumes that a computed row is a scored one.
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
    forest: Forest | None = None
    """Where the sequences lie, if any share a prefix. `lengths` then adds up to more than the rows."""

    def __len__(self) -> int:
        return len(self.tokens)

    def key_ranges(self, window: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the first and the end row of the keys that it attends to. No prefix may be shared."""
        assert self.forest is None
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

    def stem(self, length: int) -> "PackedBatch":
        """The first rows, which all the sequences share, as a batch of their own. None of them is scored."""
        forest = Forest(np.array([length], np.int32), np.array([0]))
        return replace(self._rows(0, length), lengths=forest.lengths, forest=forest)

    def after_stem(self, length: int) -> "PackedBatch":
        """The other rows, likewise. Their `lengths` and `forest` still count the stem."""
        forest = self.forest or Forest(self.lengths, np.zeros_like(self.lengths))
        return replace(self._rows(length, len(self)), forest=replace(forest, stem=length))

    def _rows(self, start: int, stop: int) -> "PackedBatch":
        rows = slice(start, stop)
        runs = tuple(self.runs_within(rows))
        images = images_within(self.images, start, stop)
        return PackedBatch(self.tokens[rows], self.positions[rows], self.lengths, runs, (), np.empty(0, int), images)

    def scored_within(self, rows: slice) -> tuple[list[SegmentSlice], np.ndarray]:
        """The `slices` and `scored_rows` of a range of rows, which are counted from its start. Datums may be cut."""
        slices = []
        scored_rows = [np.empty(0, np.int64)]
        first = 0
        for part in self.slices:
            own_rows = self.scored_rows[first : first + len(part)]
            low, high = np.searchsorted(own_rows, [rows.start, rows.stop]).tolist()
            if low < high:
                slices.append(part.tokens(low, high))
                scored_rows.append(own_rows[low:high] - rows.start)
            first += len(part)
        return slices, np.concatenate(scored_rows)


def pack(slices: Sequence[SegmentSlice], *, rows: int = 0, align: int = 1) -> PackedBatch:
    """Lay slices out in order, and pad them to at least `rows`. Each model's rows start at a multiple of `align`."""
    lengths: list[np.ndarray] = []
    shared: list[np.ndarray] = []
    runs: list[ModelRun] = []
    starts: list[int] = []
    end = 0

    def pad_to(row: int) -> int:
        if row > end:
            lengths.append(np.array([row - end]))
            shared.append(np.array([0]))
            runs.append((None, row - end))
        return max(row, end)

    for part in slices:
        own_rows = len(part) - part.shared
        if runs and runs[-1][0] == part.model_id:
            runs[-1] = (part.model_id, runs[-1][1] + own_rows)
        else:
            assert not part.shared, "A model's first datum has no other to share with."
            end = pad_to(round_up(end, align))
            runs.append((part.model_id, own_rows))
        lengths.append(part.examples.lengths)
        shared.append(np.full(len(part.examples.lengths), part.shared))
        starts.append(end)
        end += own_rows
    end = pad_to(rows)

    tokens = np.zeros(end, np.int32)
    is_scored = np.zeros(end, np.bool_)
    images: list[Image] = []
    for part, start in zip(slices, starts, strict=True):
        own_tokens = part.examples.tokens[part.shared :]
        tokens[start : start + len(own_tokens)] = own_tokens
        is_scored[start : start + len(own_tokens)] = True
        images += moved(images_within(part.examples.images, part.shared, len(part)), start)

    forest = Forest(np.concatenate(lengths).astype(np.int32), np.concatenate(shared))
    positions = forest.positions
    if images:
        positions = np.repeat(positions[:, None], 3, axis=1)
        for part, start in zip(slices, starts, strict=True):
            own_positions = _positions_with_images(part.examples.lengths, part.examples.images)[part.shared :]
            positions[start : start + len(own_positions)] = own_positions
    return PackedBatch(
        tokens,
        positions.astype(np.int32),
        forest.lengths,
        tuple(runs),
        tuple(slices),
        forest.paths[is_scored[forest.paths]],
        tuple(images),
        forest if forest.shared.any() else None,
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
