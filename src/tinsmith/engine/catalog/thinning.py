"""From a whole curve to the few hundred points that a chart draws of it."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Thinned:
    """Some points of a curve. A value that is not finite stands for a gap."""

    x: np.ndarray
    step: np.ndarray
    value: np.ndarray
    smoothed: np.ndarray
    """The mean of the finite values in the window that ends at each point, over the whole curve."""


def thin(curve: np.ndarray, x: np.ndarray, *, start: float, stop: float, buckets: int, window: int) -> Thinned:
    """The part of a curve from `start` to `stop` along `x`, cut into buckets of equally many points.

    Each bucket keeps its lowest value, its highest value and its first gap, so no spike is lost at any length.
    """
    values = np.ascontiguousarray(curve["value"])
    order = np.argsort(x, kind="stable")  # A script may log an early step late.
    in_order = x[order]
    # One more point at each side lets the line run to the edges.
    first = max(0, int(in_order.searchsorted(start, "left")) - 1)
    end = int(in_order.searchsorted(stop, "right")) + 1
    visible = order[first:end]
    kept = visible[_extremes(values[visible], buckets)]
    return Thinned(x[kept], curve["step"][kept], values[kept], _window_means(values, kept, window))


def _extremes(values: np.ndarray, buckets: int) -> np.ndarray:
    """The indices to keep, in order. The first and the last are among them."""
    count = len(values)
    if count <= 2 * buckets:
        return np.arange(count)
    size = math.ceil(count / buckets)
    rows = np.pad(values, (0, -count % size), "edge").reshape(-1, size)
    finite = np.isfinite(rows)
    starts = np.arange(0, rows.size, size)
    lowest = starts + np.where(finite, rows, np.inf).argmin(axis=1)
    highest = starts + np.where(finite, rows, -np.inf).argmax(axis=1)
    gaps = (starts + finite.argmin(axis=1))[~finite.all(axis=1)]
    return np.unique(np.concatenate([[0, count - 1], lowest, highest, gaps]))


def _window_means(values: np.ndarray, ends: np.ndarray, window: int) -> np.ndarray:
    """Each window is summed by itself. In a running sum, one huge value would swallow all later ones."""
    if window == 1 or not len(ends):
        return values[ends]
    finite = np.isfinite(values)

    def window_sums(terms: np.ndarray) -> np.ndarray:
        padded = np.pad(terms, (window - 1, 0))
        return np.asarray(np.lib.stride_tricks.sliding_window_view(padded, window)[ends].sum(axis=1))

    with np.errstate(all="ignore"):
        return np.asarray(window_sums(np.where(finite, values, 0.0)) / window_sums(finite))
