"""Finding the prefixes that one tenant's datums share, and the runs of datums that fit a budget if those count once."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tinsmith.protocol.training import Examples

SHORTEST_SHARED = 32
"""The fewest tokens before the first fork, and between two forks. Fewer would not pay for the bookkeeping."""
LEAST_SAVING = 0.1
"""Datums are computed apart unless sharing saves this fraction of their tokens."""
SCORING_RATIO = 64
"""A shared token is still scored for each of its datums. This many of those count as one computed token."""
STRETCH = 8
"""A group with a long prompt may exceed the usual size of a pass or a micro-batch by up to this factor."""
RECOMPUTING = 1.5
"""How much longer a batch takes if it recomputes its activations, as a stretched one may have to."""


@dataclass(frozen=True)
class Budget:
    """What a pass or a micro-batch may hold."""

    tokens: int
    stretched_tokens: int = 0
    """The limit for one group whose prompt is so long that computing it again in each batch would cost more."""
    datums: int | None = None


@dataclass(frozen=True)
class PrefixTree:
    """Datums in depth-first order, so that those with a common prefix are neighbours. Such a run is a *group*."""

    lengths: np.ndarray
    shared: np.ndarray
    """How many of its first tokens each datum takes from the one before it."""

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def charges(self) -> np.ndarray:
        """What each datum counts against a budget, if the one before it is in the same batch."""
        return charged_tokens(self.lengths, self.shared)

    @property
    def first_group(self) -> int:
        """How many datums the largest group has that begins with the first."""
        _, stop = _subgroups(self.shared, 0, len(self), depth=0)[0]
        return stop

    def charge(self, start: int, stop: int) -> int:
        """What a run of datums counts as a batch of its own."""
        return int(self.lengths[start] + self.charges[start + 1 : stop].sum())

    def group_ends(self, budget: Budget) -> np.ndarray:
        """Where the largest groups end that each fit the budget. A datum is a group whatever its length."""
        if not self.shared[1:].any():
            return np.arange(1, len(self) + 1)
        ends = []
        pending = _subgroups(self.shared, 0, len(self), depth=0)
        while pending:
            start, stop = pending.pop()
            if stop - start == 1 or self._fitting(start, stop, budget)[-1]:
                ends.append(stop)
            else:
                pending += _subgroups(self.shared, start, stop, self.shared[start + 1 : stop].min())
        return np.sort(ends)

    def longest_run(self, start: int, ends: np.ndarray, budget: Budget) -> int:
        """The last of the `ends` up to which the datums from `start` on fit the budget. If none does, `start`."""
        later = ends[ends > start]
        fitting = later[self._fitting(start, len(self), budget)[later - start - 1]]
        return int(fitting.max(initial=start))

    def runs(self, budget: Budget) -> Iterator[tuple[int, int]]:
        """The first and the end datum of each batch. No group is cut that fits the budget."""
        ends = self.group_ends(budget)
        start = 0
        while start < len(self):
            stop = max(self.longest_run(start, ends, budget), start + 1)
            yield start, stop
            start = stop

    def _fitting(self, start: int, stop: int, budget: Budget) -> np.ndarray:
        """Whether the datums from `start` on fit, if the batch ends with each of those before `stop`."""
        later = slice(start + 1, stop)
        charged = np.cumsum(np.append(self.lengths[start], self.charges[later]))
        prompts = np.append(0, np.minimum.accumulate(self.shared[later]))
        # A batch of the usual size would spend so much on the prompt that recomputing activations costs no more.
        has_long_prompt = RECOMPUTING * (budget.tokens - prompts) <= budget.tokens
        pays = RECOMPUTING * charged <= np.cumsum(self.lengths[start:stop])
        fitting = (charged <= budget.tokens) | (has_long_prompt & pays & (charged <= budget.stretched_tokens))
        if budget.datums is not None:
            fitting[budget.datums :] = False
        return fitting


def charged_tokens(lengths: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """What datums count against a budget: their own tokens, but no less than a branch costs in scores and states."""
    least = np.maximum(SHORTEST_SHARED, lengths // SCORING_RATIO)
    return np.where(shared > 0, np.maximum(lengths - shared, least), lengths)


def find_prefixes(data: Sequence[Examples]) -> tuple[np.ndarray, PrefixTree]:
    """The tree of one tenant's datums, and which datum, counted through all the `data`, stands at each place in it.

    Datums keep their order as far as groups allow. If too little can be saved, nothing is shared and nothing moves.
    """
    keys = _datum_keys(data)
    lengths = np.concatenate([examples.lengths for examples in data]).astype(np.int64)
    by_key = np.array(sorted(range(len(keys)), key=lambda datum: keys[datum].tobytes()))
    common = np.array([0, *(_common_length(keys[a], keys[b]) for a, b in itertools.pairwise(by_key))])
    if common.max() >= SHORTEST_SHARED:
        order, shared = _depth_first(by_key, common)
        if shared.sum() >= LEAST_SAVING * lengths.sum():
            return order, PrefixTree(lengths[order], shared)
    return np.arange(len(keys)), PrefixTree(lengths, np.zeros_like(lengths))


def _datum_keys(data: Sequence[Examples]) -> list[np.ndarray]:
    """Each datum's tokens, with a negative number for each distinct picture in place of that picture's tokens."""
    numbers: dict[tuple[str, int, int], int] = {}
    keys = []
    for examples in data:
        tokens = examples.tokens.astype(np.int32)
        for image in examples.images:
            number = numbers.setdefault((image.sha256, image.rows, image.columns), len(numbers))
            tokens[image.start : image.stop] = -1 - number
        keys += [tokens[start:stop] for start, stop in itertools.pairwise(examples.offsets.tolist())]
    return keys


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    shorter = min(len(first), len(second))
    differs = first[:shorter] != second[:shorter]
    return int(differs.argmax()) if differs.any() else shorter


def _depth_first(by_key: np.ndarray, common: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The datums in the tree's order, and what each shares with the one before it.

    `by_key` has them sorted, and `common` has the length of each one's common prefix with the one before it there.
    """
    order = []
    shared = []
    # A group's range in `by_key`, the depth of its fork, and what its first datum shares with the one before it.
    pending = [(0, len(by_key), 0, 0)]
    while pending:
        start, stop, depth, inherited = pending.pop()
        if stop - start == 1:
            order.append(by_key[start])
            shared.append(inherited)
            continue
        prefix = int(common[start + 1 : stop].min())
        if prefix >= depth + SHORTEST_SHARED:
            depth = prefix
        # Forks that follow too closely are moved up to this one.
        groups = _subgroups(common, start, stop, depth + SHORTEST_SHARED - 1)
        first, *others = sorted(groups, key=lambda group: by_key[slice(*group)].min())
        pending += [(*group, depth, depth) for group in reversed(others)]
        pending.append((*first, depth, inherited))
    return np.array(order), np.array(shared)


def _subgroups(shared: np.ndarray, start: int, stop: int, depth: int) -> list[tuple[int, int]]:
    """A range of datums, cut wherever neighbours share no more than `depth` tokens."""
    forks = start + 1 + np.flatnonzero(shared[start + 1 : stop] <= depth)
    return list(itertools.pairwise([start, *forks.tolist(), stop]))
