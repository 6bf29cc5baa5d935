"""Sorting a packed batch's sequences into rectangular groups, for the plain-torch kernels."""

import numpy as np


def group_by_length(lengths: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Sequences of like length as [sequences, width] row numbers, and where each row then lies among all of those.

    A shorter sequence is padded with its own last row, which causality hides and which is never another tenant's.
    """
    starts = np.cumsum(lengths) - lengths
    buckets = np.ceil(2 * np.log2(lengths))
    groups = []
    order = np.empty(lengths.sum(), np.int64)
    offset = 0
    for bucket in np.unique(buckets):
        group_starts = starts[buckets == bucket, None]
        group_lengths = lengths[buckets == bucket, None]
        positions = np.arange(group_lengths.max())
        rows = group_starts + np.minimum(positions, group_lengths - 1)
        is_real = positions < group_lengths
        order[rows[is_real]] = offset + np.flatnonzero(is_real)
        groups.append(rows)
        offset += rows.size
    return groups, order
