"""The counter-based generator behind every draw: a number depends on its key and counter, and on nothing before."""

import numpy as np


def mix(keys: np.ndarray, counters: np.ndarray | int) -> np.ndarray:
    """Output number `counters` of the SplitMix64 generators seeded with `keys`, as uint64. The two broadcast."""
    steps = np.atleast_1d(counters).astype(np.uint64) + np.uint64(1)
    bits = keys + steps * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
