"""The table of blocks that tells the Triton attention kernels where the sequences of a packed batch lie."""

import numpy as np

from tinsmith.batching.packed import positions_in

BLOCK = 128
"""Tokens for one entry of the table."""


def block_table(lengths: np.ndarray) -> np.ndarray:
    """int32 [blocks, 3]: the first row and the length of each block's sequence, and the block's index in it."""
    counts = -(-lengths // BLOCK)
    starts = np.cumsum(lengths) - lengths
    indices = positions_in(counts)
    table = np.stack([starts.repeat(counts), lengths.repeat(counts), indices], axis=1)
    return table[launch_order(indices, sequences=table[:, 0])].astype(np.int32)


def launch_order(work: np.ndarray, sequences: np.ndarray) -> np.ndarray:
    """The order in which to compute blocks, given how much `work` each is, and an id of its sequence.

    The GPU should not end on its longest jobs. A sequence's blocks stay together, as they read the same tokens, which
    are then in L2.
    """
    ids, numbers = np.unique(sequences, return_inverse=True)
    most_work = np.zeros(len(ids), work.dtype)
    np.maximum.at(most_work, numbers, work)
    return np.lexsort((-work, numbers, -most_work[numbers]))
