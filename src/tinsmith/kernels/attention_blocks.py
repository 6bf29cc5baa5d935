"""The table of blocks that tells the Triton attention kernels where the sequences of a packed batch lie."""

import numpy as np

from tinsmith.batching.packed import positions_in

BLOCK = 128
"""Tokens for one entry of the table."""


def block_table(lengths: np.ndarray) -> np.ndarray:
    """int32 [blocks, 3]: the first row and the length of each block's sequence, and the block's index in it.

    Late blocks have most keys to attend to. They come first, so that the GPU does not end on its longest jobs.
    """
    counts = -(-lengths // BLOCK)
    starts = np.cumsum(lengths) - lengths
    indices = positions_in(counts)
    table = np.stack([starts.repeat(counts), lengths.repeat(counts), indices], axis=1)
    return table[np.argsort(-indices, kind="stable")].astype(np.int32)
