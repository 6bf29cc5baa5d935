"""A run's curves, at a bounded number of points."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

POINTS = 1000


@dataclass
class History:
    """Once full, it keeps every second point and halves its rate. The latest step is always there."""

    seq: int = 0
    """The request of the latest step, so that a replay adds none twice."""
    steps: int = 0
    stride: int = 1
    points: list[dict[str, Any]] = field(default_factory=list)

    def add(self, seq: int, loss: float, tokens: int, grad_norm: float, learning_rate: float) -> None:
        """`loss` is the sum over the step's `tokens`. What is not finite becomes `None`."""
        if seq <= self.seq:
            return
        if self.points and self.points[-1]["step"] % self.stride:
            self.points.pop()
        if len(self.points) >= POINTS:
            self.stride *= 2
            self.points = [point for point in self.points if point["step"] % self.stride == 0]
        self.seq, self.steps = seq, self.steps + 1
        values = {"loss": loss, "grad_norm": grad_norm, "learning_rate": learning_rate}
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self.points.append({"step": self.steps, "time": round(time.time(), 3), "tokens": tokens, **finite})
