"""Cutting a pass into micro-batches of whole datums."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tinsmith.protocol.training import Segment


def micro_batches(
    segments: Sequence[Segment],
    max_tokens: int,
    max_datums: int | None = None,
    may_join: Callable[[list[Segment], Segment], bool] = lambda batch, segment: True,
) -> Iterator[list[Segment]]:
    """The same datums in the same order. One that is longer than `max_tokens` goes by itself."""
    batch: list[Segment] = []
    tokens = datums = 0
    for segment in segments:
        start, offsets = 0, segment.examples.offsets
        while start < len(segment.examples.lengths):
            stop = int(np.searchsorted(offsets, offsets[start] + max_tokens - tokens, side="right")) - 1
            if max_datums:
                stop = min(stop, start + max_datums - datums)
            if batch and (stop <= start or not may_join(batch, segment)):
                yield batch
                batch, tokens, datums = [], 0, 0
                continue
            stop = max(stop, start + 1)
            batch.append(Segment(segment.model_id, segment.examples.datums(start, stop)))
            tokens, datums, start = tokens + offsets[stop] - offsets[start], datums + stop - start, stop
    if batch:
        yield batch


def rejoin(segments: Sequence[Segment], pieces: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each segment's scores, from those of its pieces in the order of `micro_batches`."""
    remaining, joined = iter(pieces), []
    for segment in segments:
        own = [next(remaining)]
        while sum(map(len, own)) < len(segment.examples.tokens):
            own.append(next(remaining))
        joined.append(np.concatenate(own))
    return joined
