"""The tables of blocks that tell attention where the sequences lie in a batch whose prefixes are shared."""

from typing import NamedTuple

import numpy as np

from tinsmith.batching.forest import Forest
from tinsmith.batching.packed import positions_in
from tinsmith.kernels.attention_blocks import BLOCK


class KeyTables(NamedTuple):
    """For each block of keys, the stretches of consecutive rows that may attend to it."""

    blocks: np.ndarray
    """int32 [blocks, 4]: the first and the end row, then the first and the end entry in `viewers`."""
    viewers: np.ndarray
    """int32 [entries, 2]: a first and an end row."""


def row_blocks(forest: Forest) -> tuple[np.ndarray, np.ndarray]:
    """The first and the end row of blocks of at most `BLOCK` rows. None spans two trees, and so none two tenants.

    A stem has blocks of its own.
    """
    bounds = np.union1d(forest.tree_offsets, [forest.stem])
    counts = -(-np.diff(bounds) // BLOCK)
    starts = bounds[:-1].repeat(counts) + positions_in(counts) * BLOCK
    return starts, np.append(starts[1:], bounds[-1])


def query_table(forest: Forest) -> np.ndarray:
    """int32 [blocks, 3], for each block of a sequence's own tokens.

    The fields are the sequence's start in `forest.paths`, its length, and the block's first position. Late blocks have
    most keys to attend to, and come first.
    """
    counts = -(-(forest.lengths - forest.known) // BLOCK)
    firsts = forest.known.repeat(counts) + positions_in(counts) * BLOCK
    table = np.stack([forest.offsets[:-1].repeat(counts), forest.lengths.repeat(counts), firsts], axis=1)
    return table[np.argsort(-firsts, kind="stable")].astype(np.int32)


def key_tables(forest: Forest, window: int | None) -> KeyTables:
    """The blocks with most viewers come first, so that the GPU does not end on its longest jobs."""
    starts, stops = row_blocks(forest)
    numbers = np.arange(len(starts))
    subtree_ends = np.maximum.reduceat(forest.subtree_ends, starts)
    counts = np.searchsorted(starts, subtree_ends) - numbers
    viewed = numbers.repeat(counts)
    viewers = viewed + positions_in(counts)
    if window is not None:
        earliest = np.minimum.reduceat(forest.positions, starts)
        latest = np.maximum.reduceat(forest.positions, starts)
        in_window = earliest[viewers] - latest[viewed] < window
        viewers = viewers[in_window]
        viewed = viewed[in_window]
    begins_stretch = (viewers == viewed) | (np.diff(viewers, prepend=0) != 1)
    ends_stretch = np.roll(begins_stretch, -1)
    stretches = np.stack([starts[viewers[begins_stretch]], stops[viewers[ends_stretch]]], axis=1)
    stretches = np.maximum(stretches, forest.stem)  # Its rows have no queries.
    entries = np.searchsorted(viewed[begins_stretch], np.arange(len(starts) + 1))
    blocks = np.stack([starts, stops, entries[:-1], entries[1:]], axis=1)
    most_viewed_first = np.argsort(-np.bincount(viewed), kind="stable")
    return KeyTables(blocks[most_viewed_first].astype(np.int32), stretches.astype(np.int32))
