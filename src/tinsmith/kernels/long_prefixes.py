"""Finding the long prefixes that many rows of a batch share.

Each of those rows sees each of the prefix's keys. So that part of their attention needs no mask and no table, and
cuDNN computes it fastest. It compiles a kernel for each new shape, so both sides are rounded down to a few sizes.
"""

from typing import NamedTuple

import numpy as np

from tinsmith.batching.forest import Forest

SHORTEST = 1024
"""A shorter prefix gains too little."""
LONGEST = 32768
"""A prefix is copied, with its gradients, into memory that no plan counts: up to 0.7 GB for 8 heads of 128."""
LENGTH_STEP = 256
LENGTHS_PER_DOUBLING = 8
ROW_STEP = 2048
MOST_ROWS = 16384
"""One call takes a *chunk* of the rows after a prefix: a multiple of `ROW_STEP`, up to this many."""


class LongPrefix(NamedTuple):
    """The first `length` tokens of some sequences, and the rows from `start` to `stop` that come after them."""

    length: int
    last_row: int
    """The row of its last token."""
    start: int
    stop: int

    @property
    def pairs(self) -> int:
        """How many pairs of a query and a key it stands for."""
        return self.length * (self.stop - self.start)

    def chunks(self) -> list[slice]:
        """Its rows, in the fewest calls."""
        return [slice(start, min(start + MOST_ROWS, self.stop)) for start in range(self.start, self.stop, MOST_ROWS)]


def find_long_prefixes(forest: Forest) -> list[LongPrefix]:
    """Those that cover the most pairs, with no row after two of them. They are in the order of their rows."""
    chosen: list[LongPrefix] = []
    for length in reversed(_lengths_up_to(min(forest.known.max(), LONGEST))):
        for prefix in _prefixes_of_length(forest, length):
            subtree = range(prefix.last_row, forest.subtree_ends[prefix.last_row])
            longer = [other for other in chosen if other.last_row in subtree]
            if prefix.pairs > sum(other.pairs for other in longer):
                chosen = [other for other in chosen if other not in longer] + [prefix]
    return sorted(chosen, key=lambda prefix: prefix.start)


def _lengths_up_to(longest: int) -> list[int]:
    lengths = []
    length = SHORTEST
    step = LENGTH_STEP
    while length <= longest:
        lengths.append(length)
        if length == 2 * LENGTHS_PER_DOUBLING * step:
            step *= 2
        length += step
    return lengths


def _prefixes_of_length(forest: Forest, length: int) -> list[LongPrefix]:
    """Each has all the rows after it that fill a chunk, which may be none."""
    sharers = forest.offsets[:-1][forest.known >= length]
    last_rows = np.unique(forest.paths[sharers + length - 1])
    starts = np.maximum(last_rows + 1, forest.stem)
    counts = (forest.subtree_ends[last_rows] - starts) // ROW_STEP * ROW_STEP
    table = np.stack([last_rows, starts, starts + counts], axis=1)
    return [LongPrefix(length, *rows) for rows in table.tolist()]
