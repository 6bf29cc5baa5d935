"""Micro-batches of a few fixed shapes: one packed row for each data-parallel shard.

`tinsmith.batching` cuts and packs each row. This module chooses the rows' length, and stacks them into arrays.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tinsmith.backends.jax.adapters import NO_SLOT
from tinsmith.backends.jax.layout import Layout, Traced, power_of_two
from tinsmith.batching.packed import PackedBatch, pack, round_up
from tinsmith.batching.planner import cut
from tinsmith.batching.slices import SegmentSlice, count_tokens

SHORT_BATCHES = 3
"""A remainder goes into short rows if about this many micro-batches of them hold it."""


class Batch(NamedTuple):
    """A micro-batch as the compiled passes take it. All are int32 [rows, length] unless they say otherwise.

    Each model's tokens start on a new token block. A padding token is a sequence by itself.
    """

    tokens: Traced
    starts: Traced
    """Where each token's sequence starts."""
    stops: Traced
    """Where the next sequence does."""
    targets: Traced
    """[rows, length, K]"""
    slots: Traced
    """[rows, blocks]: the slot of each token block's adapter."""
    positions: Traced
    inverse_temperatures: Traced | None = None
    """float32 [rows, length, 1]. With these, the scores end in a column of entropies."""


@dataclass(frozen=True)
class Limits:
    """For one row, the most tokens and datums; for one micro-batch, the most models."""

    tokens: int
    datums: int | None
    models: int


def plan_rows(layout: Layout, slices: Sequence[SegmentSlice], limits: Limits) -> Iterator[list[PackedBatch]]:
    """The rows of each micro-batch, which are equally long. Datums stay whole and in order."""
    waiting = [part for part in slices if len(part)]
    while waiting:
        length = _row_length(layout, waiting, limits)
        earlier: list[SegmentSlice] = []
        rows = []
        for _ in range(layout.rows):
            row = _next_row(waiting, earlier, length, layout.sizes.block, limits)
            waiting = _remainder(waiting, row)
            earlier += row
            rows.append(pack(row, rows=length, align=layout.sizes.block))
        yield rows


def empty_rows(layout: Layout, length: int) -> list[PackedBatch]:
    """A micro-batch of only padding."""
    return [pack([], rows=length)] * layout.rows


def scored_cells(rows: Sequence[PackedBatch]) -> Iterator[tuple[SegmentSlice, tuple[int, np.ndarray, list[int]]]]:
    """Each slice, and the index of its scores in an array of [rows, length, scores]."""
    for number, row in enumerate(rows):
        first = 0
        for part in row.slices:
            tokens = row.scored_rows[first : first + len(part)]
            yield part, (number, tokens[:, None], part.examples.score_columns)
            first += len(part)


def stack_rows(
    layout: Layout, rows: Sequence[PackedBatch], slots: Mapping[str, int], width: int, tempered: bool = False
) -> Batch:
    """`slots` has the slot of each model that is an adapter, and `width` is the K that targets are padded to."""
    targets = np.zeros((len(rows), len(rows[0]), width), np.int32)
    for part, (row, tokens, _) in scored_cells(rows):
        own = part.examples.targets
        targets[row, tokens, np.arange(own.shape[1])] = own
    starts, stops = zip(*(_sequence_bounds(row) for row in rows), strict=True)
    return Batch(
        tokens=np.array([row.tokens for row in rows], np.int32),
        starts=np.array(starts, np.int32),
        stops=np.array(stops, np.int32),
        targets=targets,
        slots=np.array([_block_slots(row, slots, layout.sizes.block) for row in rows], np.int32),
        positions=np.array([row.positions for row in rows], np.int32),
        inverse_temperatures=_inverse_temperatures(rows) if tempered else None,
    )


def _inverse_temperatures(rows: Sequence[PackedBatch]) -> np.ndarray:
    values = np.ones((len(rows), len(rows[0]), 1), np.float32)
    for part, (row, tokens, _) in scored_cells(rows):
        values[row, tokens] = 1 / part.examples.temperature
    return values


def _sequence_bounds(row: PackedBatch) -> tuple[np.ndarray, np.ndarray]:
    """The `starts` and `stops` of a row. A short datum leaves much padding, which must not attend to all of itself."""
    indices = np.arange(len(row))
    counts = [count for _, count in row.runs]
    is_padding = np.repeat([model_id is None for model_id, _ in row.runs], counts)
    first_keys, _ = row.key_ranges()
    starts = np.where(is_padding, indices, first_keys)
    return starts, np.searchsorted(starts, indices, side="right")


def _block_slots(row: PackedBatch, slots: Mapping[str, int], block: int) -> np.ndarray:
    """A token block has the slot of its first token."""
    run_slots = [NO_SLOT if model_id is None else slots.get(model_id, NO_SLOT) for model_id, _ in row.runs]
    counts = [count for _, count in row.runs]
    return np.repeat(run_slots, counts)[::block]


def _row_length(layout: Layout, waiting: Sequence[SegmentSlice], limits: Limits) -> int:
    """The longest that the limits allow, unless a shorter one will do or the next datum needs more."""
    lengths = np.concatenate([part.examples.lengths for part in waiting])
    longest = round_up(limits.tokens, layout.sizes.block)
    if lengths[0] > longest:
        return max(layout.sizes.block, power_of_two(lengths[0]))
    for length in layout.sizes.row_lengths:
        if length >= longest:
            break
        is_remainder = count_tokens(waiting) <= SHORT_BATCHES * layout.rows * length
        if is_remainder and lengths.max() <= length:
            return length
        if limits.datums:
            next_lengths = lengths[: limits.datums * layout.rows]
            if int(next_lengths.max()) * limits.datums <= length:
                return length
    return longest


def _next_row(
    waiting: Sequence[SegmentSlice], earlier: list[SegmentSlice], length: int, block: int, limits: Limits
) -> list[SegmentSlice]:
    """The datums that fill a row, after the `earlier` rows of its micro-batch. None do if the next one cannot join."""
    may_join = partial(_has_slot, limits.models, earlier)
    if not waiting or waiting[0].examples.lengths[0] > length or not may_join([], waiting[0]):
        return []
    return next(cut(waiting, min(length, limits.tokens), limits.datums, may_join, align=block))


def _has_slot(slots: int, earlier: list[SegmentSlice], row: list[SegmentSlice], part: SegmentSlice) -> bool:
    models = {each.model_id for each in (*earlier, *row, part)}
    return len(models) <= slots


def _remainder(waiting: list[SegmentSlice], row: Sequence[SegmentSlice]) -> list[SegmentSlice]:
    """What is left when a row has been cut from the front. Only the row's last slice can have been cut short."""
    if not row:
        return waiting
    last = waiting[len(row) - 1]
    taken = len(row[-1].examples.lengths)
    total = len(last.examples.lengths)
    if taken == total:
        return waiting[len(row) :]
    return [last.datums(taken, total), *waiting[len(row) :]]
