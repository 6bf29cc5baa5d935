"""A bound on the host memory that the adapters in training can come to take."""

import math
from collections.abc import Iterable
from dataclasses import replace

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.weights.parameters import ModelSpec, trainable_shapes

BYTES_PER_WEIGHT = 24
"""At most four each: the weight, its gradient, Adam's two moments, the copy that passes read, and a snapshot."""


class AdapterMemory:
    """Refuses a new adapter that would not fit beside the others, since the device offloads idle ones to the host.

    Without this, creating models would in the end get the worker killed, with everyone's work. Models that train all
    their weights are refused by the backend, which knows the devices.
    """

    def __init__(self, arch: ModelDescription, budget: float) -> None:
        self._arch = arch
        self._budget = budget
        self._sizes: dict[ModelSpec, int] = {}

    def require_room(self, new: ModelSpec, others: Iterable[ModelSpec]) -> None:
        """The first adapter is always let in."""
        needed = self._size_of(new)
        used = sum(self._size_of(spec) for spec in others)
        if needed and used and used + needed > self._budget:
            raise UserError(
                f"An adapter of rank {new.rank} takes {needed / 1e9:.3g} GB, and others take {used / 1e9:.3g} of the "
                f"server's {self._budget / 1e9:.3g} GB; unload a model, lower the rank, or raise --adapter-memory-gb."
            )

    def _size_of(self, spec: ModelSpec) -> int:
        if not spec.is_lora:
            return 0
        shape = replace(spec, seed=0)
        if shape not in self._sizes:
            weights = sum(map(math.prod, trainable_shapes(self._arch, shape).values()))
            self._sizes[shape] = BYTES_PER_WEIGHT * weights
        return self._sizes[shape]
