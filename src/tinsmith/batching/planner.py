"""Dealing a pass to data-parallel ranks, and cutting it into micro-batches. Datums stay whole and in order."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tinsmith.batching.packed import round_up
from tinsmith.batching.slices import SegmentSlice, count_tokens

MicroBatch = list[SegmentSlice]
"""What goes through the model at one time."""
MayJoin = Callable[[MicroBatch, SegmentSlice], bool]
"""Whether a slice's model can be computed together with those of a micro-batch."""


def deal(slices: Sequence[SegmentSlice], ranks: int) -> list[list[SegmentSlice]]:
    """Each rank's share: consecutive datums, with about equally many tokens. A share may be empty.

    The tokens are divided into equal ranges, and a datum goes to the rank in whose range its middle lies.
    """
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
) -> Iterator[MicroBatch]:
    """Micro-batches, each as full as its limits allow. A datum that is longer than `max_tokens` goes by itself.

    With `align`, the padding that `pack` puts between two models counts towards `max_tokens`.
    """
    batch: MicroBatch = []
    rows = 0
    datums = 0
    for part in slices:
        offsets = part.examples.offsets
        start = 0
        while start < len(part.examples.lengths):
            if batch and batch[-1].model_id != part.model_id:
                rows = round_up(rows, align)
            stop = int(np.searchsorted(offsets, offsets[start] + max_tokens - rows, side="right")) - 1
            if max_datums:
                stop = min(stop, start + max_datums - datums)
            is_full = stop <= start
            if batch and (is_full or (may_join and not may_join(batch, part))):
                yield batch
                batch = []
                rows = 0
                datums = 0
                continue
            stop = max(stop, start + 1)
            batch.append(part.datums(start, stop))
            rows += len(batch[-1])
            datums += stop - start
            start = stop
    if batch:
        yield batch


def halve(batch: MicroBatch) -> list[MicroBatch]:
    """Micro-batches of at most half the tokens, after a lack of memory. One datum comes back as it is."""
    return list(cut(batch, count_tokens(batch) // 2))


def even_size(slices: Sequence[SegmentSlice], count: int) -> int:
    """The `max_tokens` that cuts some slices into about `count` micro-batches, as a pipeline needs them."""
    datums = sum(len(part.examples.lengths) for part in slices)
    tokens = count_tokens(slices)
    # With half a datum to spare, the last few datums do not make a micro-batch of their own.
    return int(tokens / count + tokens / datums / 2) + 1
