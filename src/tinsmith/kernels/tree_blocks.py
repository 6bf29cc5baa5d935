"""The tables of blocks that tell attention where the sequences lie in a batch whose prefixes are shared.

They leave out the attention to the long `prefixes` that they are given.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tinsmith.batching.forest import Forest
from tinsmith.batching.packed import positions_in
from tinsmith.kernels.attention_blocks import BLOCK, launch_order
from tinsmith.kernels.long_prefixes import LongPrefix


class KeyTables(NamedTuple):
    """For each block of keys, the stretches of consecutive rows that may attend to it."""

    blocks: np.ndarray
    """int32 [blocks, 4]: the first and the end row, then the first and the end entry in `viewers`."""
    viewers: np.ndarray
    """int32 [entries, 2]: a first and an end row."""


def row_blocks(forest: Forest, prefixes: Sequence[LongPrefix] = ()) -> tuple[np.ndarray, np.ndarray]:
    """The first and the end row of blocks of at most `BLOCK` rows. None spans two trees, and so none two tenants.

    A stem has blocks of its own. So has each of the long `prefixes`, and so have the rows after it.
    """
    bounds = np.union1d(forest.tree_offsets, _cuts(forest, prefixes))
    counts = -(-np.diff(bounds) // BLOCK)
    starts = bounds[:-1].repeat(counts) + positions_in(counts) * BLOCK
    return starts, np.append(starts[1:], bounds[-1])


def _cuts(forest: Forest, prefixes: Sequence[LongPrefix]) -> list[int]:
    return [forest.stem, *(row for prefix in prefixes for row in (prefix.last_row + 1, prefix.stop))]


def _prefix_before(rows: np.ndarray, prefixes: Sequence[LongPrefix]) -> tuple[np.ndarray, np.ndarray]:
    """The length and the last row of the long prefix that each row comes after, or else 0 and -1."""
    lengths = np.zeros_like(rows)
    last_rows = np.full_like(rows, -1)
    for prefix in prefixes:
        is_after = (prefix.start <= rows) & (rows < prefix.stop)
        lengths[is_after] = prefix.length
        last_rows[is_after] = prefix.last_row
    return lengths, last_rows


def query_table(forest: Forest, prefixes: Sequence[LongPrefix]) -> np.ndarray:
    """int32 [blocks, 4], for each block of a sequence's own tokens.

    The fields are the sequence's start in `forest.paths`, the position at which the block's run of rows ends, the
    block's first position, and the length of its long prefix.
    """
    bounds = np.union1d(forest.row_offsets, _cuts(forest, prefixes))
    bounds = bounds[bounds >= forest.stem]
    starts = bounds[:-1]
    sizes = np.diff(bounds)
    positions = forest.positions[starts]
    prefix_lengths, _ = _prefix_before(starts, prefixes)
    runs = np.stack([forest.own_tokens[starts] - positions, positions + sizes, positions, prefix_lengths], axis=1)
    counts = -(-sizes // BLOCK)
    table = runs.repeat(counts, axis=0)
    table[:, 2] += positions_in(counts) * BLOCK
    earlier_keys = table[:, 2] - table[:, 3]
    return table[launch_order(earlier_keys, sequences=table[:, 0])].astype(np.int32)


def key_tables(forest: Forest, window: int | None, prefixes: Sequence[LongPrefix]) -> KeyTables:
    """For the blocks of `row_blocks`, in the order in which they are launched."""
    starts, stops = row_blocks(forest, prefixes)
    numbers = np.arange(len(starts))
    subtree_ends = np.maximum.reduceat(forest.subtree_ends, starts)
    counts = np.searchsorted(starts, subtree_ends) - numbers
    viewed = numbers.repeat(counts)
    viewers = viewed + positions_in(counts)
    _, last_prefix_rows = _prefix_before(starts, prefixes)
    is_seen = starts[viewed] > last_prefix_rows[viewers]
    if window is not None:
        earliest = np.minimum.reduceat(forest.positions, starts)
        latest = np.maximum.reduceat(forest.positions, starts)
        is_seen &= earliest[viewers] - latest[viewed] < window
    viewers = viewers[is_seen]
    viewed = viewed[is_seen]
    begins_stretch = (viewers == viewed) | (np.diff(viewers, prepend=0) != 1)
    ends_stretch = np.roll(begins_stretch, -1)
    stretches = np.stack([starts[viewers[begins_stretch]], stops[viewers[ends_stretch]]], axis=1)
    stretches = np.maximum(stretches, forest.stem)  # Its rows have no queries.
    entries = np.searchsorted(viewed[begins_stretch], np.arange(len(starts) + 1))
    blocks = np.stack([starts, stops, entries[:-1], entries[1:]], axis=1)
    order = launch_order(np.bincount(viewed), sequences=forest.row_offsets.searchsorted(starts, "right"))
    return KeyTables(blocks[order].astype(np.int32), stretches.astype(np.int32))
