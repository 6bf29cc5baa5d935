"""The rows of a packed batch whose sequences share prefixes: which row holds which token, and which rows see it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Nodes(NamedTuple):
    """The runs of rows without a fork inside, in order."""

    lengths: np.ndarray
    parents: np.ndarray
    """The node that each goes on from, or -1 for a root."""
    depths: np.ndarray


@dataclass(frozen=True)
class Forest:
    """Sequences in depth-first order. Each has rows only for the tokens that it does not take from the one before it.

    A row's descendants, which attend to it, are therefore the rows right after it.
    """

    lengths: np.ndarray
    """[sequences], with the shared tokens."""
    shared: np.ndarray
    """[sequences]. Where it is 0, a new tree begins."""
    stem: int = 0
    """How many first rows, which all sequences share, have been computed before. The batch has only those after."""

    @cached_property
    def known(self) -> np.ndarray:
        """[sequences]: how many first tokens of each the batch does not compute for it."""
        return np.maximum(self.shared, self.stem)

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each sequence starts in `paths`. One more entry is the end."""
        return np.append(0, np.cumsum(self.lengths))

    @cached_property
    def row_offsets(self) -> np.ndarray:
        """Where each sequence's own rows start. One more entry is the count of rows."""
        return np.append(0, np.cumsum(self.lengths - self.shared))

    @cached_property
    def tree_offsets(self) -> np.ndarray:
        """The first row of each tree. One more entry is the count of rows."""
        return np.append(self.row_offsets[:-1][self.shared == 0], self.row_offsets[-1])

    @cached_property
    def own_tokens(self) -> np.ndarray:
        """[rows]: each row's place in `paths`, within the first sequence that has it."""
        skipped = np.cumsum(self.shared).repeat(self.lengths - self.shared)
        return np.arange(len(skipped)) + skipped

    @cached_property
    def positions(self) -> np.ndarray:
        """[rows]: how many tokens come before each row's."""
        return self.own_tokens - self.offsets[:-1].repeat(self.lengths - self.shared)

    @cached_property
    def paths(self) -> np.ndarray:
        """For each token of each sequence in turn, its row."""
        paths = np.empty(self.offsets[-1], np.int64)
        paths[self.own_tokens] = np.arange(len(self.own_tokens))
        for sequence in np.flatnonzero(self.shared):
            count = self.shared[sequence]
            paths[self.offsets[sequence] :][:count] = paths[self.offsets[sequence - 1] :][:count]
        return paths

    @cached_property
    def subtree_ends(self) -> np.ndarray:
        """[rows]: the row after each row's last descendant."""
        ends = np.zeros(self.row_offsets[-1], np.int64)
        np.maximum.at(ends, self.paths, self.row_offsets[1:].repeat(self.lengths))
        return ends

    def ancestors(self, distance: int) -> np.ndarray:
        """[rows]: the row of the token that lies `distance` before each row's, or -1 if there is none."""
        earlier = self.paths[np.maximum(self.own_tokens - distance, 0)]
        return np.where(self.positions >= distance, earlier, -1)

    def nodes(self) -> Nodes:
        """A stem is a node of its own."""
        parent_rows = self.ancestors(1)
        branch_starts = np.append(self.row_offsets[:-1][self.lengths > self.shared], self.stem)
        starts = np.union1d(branch_starts, parent_rows[branch_starts] + 1)
        parents = np.searchsorted(starts, parent_rows[starts], side="right") - 1
        depths = np.zeros(len(starts), np.int64)
        for node in np.flatnonzero(parents >= 0):
            depths[node] = depths[parents[node]] + 1
        return Nodes(np.diff(starts, append=len(parent_rows)), parents, depths)
