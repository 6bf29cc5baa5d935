"""Dealing a pass to data-parallel ranks, and cutting it into micro-batches. Datums stay whole and in order.

After `share_prefixes`, a shared prefix counts once, and the datums that share it stay together as far as they fit.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tinsmith.batching.packed import round_up
from tinsmith.batching.prefixes import Budget, PrefixTree, find_prefixes
from tinsmith.batching.slices import SegmentSlice, count_tokens

MicroBatch = list[SegmentSlice]
"""What goes through the model at one time."""
MayJoin = Callable[[MicroBatch, SegmentSlice], bool]
"""Whether a slice's model can be computed together with those of a micro-batch."""


def share_prefixes(slices: Sequence[SegmentSlice]) -> list[SegmentSlice]:
    """The same datums, with each model's in the order of its prefix tree. Models never share with each other.

    A model that has something worth sharing gets a slice for each datum. If none has, nothing changes.
    """
    by_model: dict[str, list[SegmentSlice]] = {}
    for part in slices:
        by_model.setdefault(part.model_id, []).append(part)
    result = []
    for own in by_model.values():
        order, tree = find_prefixes([part.examples for part in own])
        if not tree.shared.any():
            result += own
            continue
        datums = [(part, index) for part in own for index in range(len(part.examples.lengths))]
        for datum, shared in zip(order.tolist(), tree.shared.tolist(), strict=True):
            part, index = datums[datum]
            result.append(replace(part.datums(index, index + 1), shared=shared))
    return result if _has_shared(result) else list(slices)


def apart(slices: Sequence[SegmentSlice]) -> list[SegmentSlice]:
    """The same slices, with every token computed for each datum that has it."""
    return [replace(part, shared=0) if part.shared else part for part in slices]


def charge_for(slices: Sequence[SegmentSlice]) -> int:
    """How many tokens they count as, against a budget of memory."""
    return int(tree_of(slices).charges.sum())


def tree_of(slices: Sequence[SegmentSlice]) -> PrefixTree:
    """The lengths of their datums, and what each shares with the one before it."""
    lengths = [part.examples.lengths for part in slices]
    shared = np.repeat([part.shared for part in slices], [len(own) for own in lengths])
    return PrefixTree(np.concatenate(lengths), shared)


def deal(slices: Sequence[SegmentSlice], ranks: int) -> list[list[SegmentSlice]]:
    """Each rank's share: consecutive datums, with about equally many tokens. A share may be empty.

    The tokens are divided into equal ranges, and a datum goes to the rank in whose range its middle lies.
    """
    if _has_shared(slices):
        return _deal_groups(slices, ranks)
    shares: list[list[SegmentSlice]] = [[] for _ in range(ranks)]
    total = count_tokens(slices)
    before = 0
    for part in slices:
        offsets = before + part.examples.offsets
        takers = (offsets[:-1] + offsets[1:]) * ranks // (2 * total)
        bounds = np.searchsorted(takers, np.arange(ranks + 1)).tolist()
        for share, start, stop in zip(shares, bounds[:-1], bounds[1:], strict=True):
            if start < stop:
                share.append(part.datums(start, stop))
        before += len(part)
    return shares


def cut(
    slices: Sequence[SegmentSlice],
    max_tokens: int,
    max_datums: int | None = None,
    may_join: MayJoin | None = None,
    align: int = 1,
    stretched_tokens: int = 0,
) -> Iterator[MicroBatch]:
    """Micro-batches, each as full as its limits allow. A datum that is longer than `max_tokens` goes by itself.

    With `align`, the padding that `pack` puts between two models counts towards `max_tokens`.
    A group with a long prompt may go by itself with up to `stretched_tokens`.
    """
    batch: MicroBatch = []
    rows = 0
    datums = 0
    for group in _groups(slices, Budget(max_tokens, stretched_tokens, max_datums)):
        while group:
            if batch and batch[-1].model_id != group[0].model_id:
                rows = round_up(rows, align)
            spare_datums = max_datums - datums if max_datums else None
            taken, rest, fits = _take(group, max_tokens - rows, spare_datums)
            if batch and (not fits or (may_join and not may_join(batch, group[0]))):
                yield batch
                batch = []
                rows = 0
                datums = 0
                continue
            batch += taken
            rows += charge_for(taken)
            datums += _count_datums(taken)
            group = rest
    if batch:
        yield batch


def halve(batch: MicroBatch) -> list[MicroBatch]:
    """Micro-batches of at most half the tokens, after a lack of memory. One datum comes back as it is."""
    if _has_shared(batch):  # Each half needs the prompt, and may then have more than half the rows.
        middle = len(batch) // 2
        return [batch[:middle], _standalone(batch[middle:])]
    return list(cut(batch, count_tokens(batch) // 2))


def even_size(slices: Sequence[SegmentSlice], count: int) -> int:
    """The `max_tokens` that cuts some slices into about `count` micro-batches, as a pipeline needs them."""
    datums = _count_datums(slices)
    tokens = charge_for(slices)
    # With half a datum to spare, the last few datums do not make a micro-batch of their own.
    return int(tokens / count + tokens / datums / 2) + 1


def _groups(slices: Sequence[SegmentSlice], budget: Budget) -> Iterator[list[SegmentSlice]]:
    """Each slice that shares nothing by itself, and the others in runs that fit the budget."""
    roots = [index for index, part in enumerate(slices) if not part.shared]
    for first, end in itertools.pairwise([*roots, len(slices)]):
        group = slices[first:end]
        if len(group) == 1 or (count_tokens(group) <= budget.tokens and budget.datums is None):
            yield list(group)
        else:
            yield from (_standalone(group[start:stop]) for start, stop in tree_of(group).runs(budget))


def _take(group: MicroBatch, tokens: int, datums: int | None) -> tuple[MicroBatch, MicroBatch, bool]:
    """What goes into a batch with this much room, what is left, and whether the first part really fits.

    That part is all of a group that shares a prefix, or else at least one datum.
    """
    if len(group) > 1:
        return group, [], charge_for(group) <= tokens and (datums is None or len(group) <= datums)
    (part,) = group
    total = len(part.examples.lengths)
    count = int(np.searchsorted(part.examples.offsets, tokens, side="right")) - 1
    if datums is not None:
        count = min(count, datums)
    stop = max(count, 1)
    rest = [part.datums(stop, total)] if stop < total else []
    return [part.datums(0, stop)], rest, count > 0


def _deal_groups(slices: Sequence[SegmentSlice], ranks: int) -> list[list[SegmentSlice]]:
    """The shares with the least load on the busiest rank. A group is split only if that lowers this load."""
    tree = tree_of(slices)

    def suffices(load: int) -> bool:
        return len(list(itertools.islice(tree.runs(Budget(load)), ranks + 1))) <= ranks

    total = tree.charge(0, len(tree))
    load = bisect.bisect_left(range(total), True, lo=int(tree.lengths.max()), key=suffices)
    shares = [_datums_of(slices, start, stop) for start, stop in tree.runs(Budget(load))]
    return shares + [[] for _ in range(ranks - len(shares))]


def _datums_of(slices: Sequence[SegmentSlice], start: int, stop: int) -> list[SegmentSlice]:
    """A range of datums, counted through all the slices."""
    parts = []
    first = 0
    for part in slices:
        count = len(part.examples.lengths)
        low = max(start - first, 0)
        high = min(stop - first, count)
        if low < high:
            parts.append(part if high - low == count else part.datums(low, high))
        first += count
    return _standalone(parts)


def _standalone(slices: Sequence[SegmentSlice]) -> list[SegmentSlice]:
    """Slices that have been cut off from the one before them."""
    return [*apart(slices[:1]), *slices[1:]]


def _has_shared(slices: Sequence[SegmentSlice]) -> bool:
    return any(part.shared for part in slices)


def _count_datums(slices: Sequence[SegmentSlice]) -> int:
    return sum(len(part.examples.lengths) for part in slices)
