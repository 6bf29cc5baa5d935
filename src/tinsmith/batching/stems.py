"""The fastest way through a micro-batch whose activations do not fit: recomputing some layers, or parts on a stem.

The *stem* is the prefix of all its datums. It is computed once, and its activations stay while each part is computed.
Times are estimated in tokens: one token's forward and backward pass is the unit.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tinsmith.batching.planner import MicroBatch, charge_for, cut, tree_of
from tinsmith.batching.prefixes import RECOMPUTING, SHORTEST_SHARED

PART_SIZES = (1, 1.25, 1.5, 2, 3)
"""The limits that are tried for a part, in multiples of what fits without recomputing."""
SCORING = 0.1
"""The time for scoring a token of the stem, which each part does again."""


@dataclass(frozen=True)
class Room:
    """What a device offers one model's micro-batch."""

    kept_tokens: int
    """How many tokens' activations fit."""
    gain: float
    """How many times as many fit if every layer is recomputed."""
    stem_cost: float = 1.0
    """How many times the usual memory a token of a stem takes."""
    launch_tokens: int = 0
    """A smaller batch takes as long as one of this size, as the device then waits for its launches."""

    def recomputed_share(self, tokens: int, stem: int = 0) -> float:
        """The share of the layers that this many tokens must recompute, beside a stem of this length."""
        kept = self.beside(stem)
        if tokens <= kept:
            return 0.0
        if tokens >= kept * self.gain:
            return 1.0
        return (1 - kept / tokens) / (1 - 1 / self.gain)

    def beside(self, stem: int) -> int:
        """How many tokens' activations fit beside a stem of this length."""
        return self.kept_tokens - math.ceil(stem * self.stem_cost)

    def time_for(self, tokens: int, stem: int = 0) -> float:
        slowdown = 1 + (RECOMPUTING - 1) * self.recomputed_share(tokens, stem)
        return max(tokens, self.launch_tokens) * slowdown + SCORING * stem


class StemCut(NamedTuple):
    """A stem's length, and the parts. Each is a micro-batch of whole datums, which begin with that stem."""

    length: int
    parts: list[MicroBatch]


def cut_at_stem(batch: MicroBatch, room: Room) -> StemCut | None:
    """The cut that should be fastest, or `None` if the batch is better left whole."""
    tree = tree_of(batch)
    if len(tree) == 1:
        return None
    stem = int(min(tree.shared[1:].min(), tree.lengths.min() - 1))  # So every part has a row of its own.
    if stem < SHORTEST_SHARED:
        return None

    def time_for(parts: list[MicroBatch]) -> float:
        return room.time_for(stem) + sum(room.time_for(charge_for(part) - stem, stem) for part in parts)

    limits = {stem + int(room.beside(stem) * min(size, room.gain)) for size in PART_SIZES}
    cuts = [list(cut(batch, limit)) for limit in sorted(limits) if limit >= tree.lengths.max()]
    fastest = min(cuts, key=time_for, default=None)
    if fastest is None or time_for(fastest) >= room.time_for(charge_for(batch)):
        return None
    return StemCut(stem, fastest)
