"""The outline of a run that the `history` route gives, at a bounded number of points."""

import math
import time
from dataclasses import dataclass, field
from typing import Any, Self

POINTS = 1000


@dataclass
class History:
    """The loss, gradient norm and learning rate of a run's steps, thinned evenly to at most `POINTS` points.

    Once full, it keeps every second point and halves its rate. The latest step is always there.
    """

    seq: int = 0
    """The request of the latest step, so that a replay adds none twice."""
    steps: int = 0
    stride: int = 1
    points: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None) -> Self:
        if not stored:
            return cls()
        return cls(seq=stored["seq"], steps=stored["steps"], stride=stored["stride"], points=stored["points"])

    def to_json(self) -> dict[str, Any]:
        """What the database stores. These keys, and those of a point, never change."""
        return {"seq": self.seq, "steps": self.steps, "stride": self.stride, "points": list(self.points)}

    def add(
        self, seq: int, loss: float, tokens: int, grad_norm: float, learning_rate: float, ended: float | None = None
    ) -> None:
        """`loss` is the sum over the step's `tokens`, and `ended` a Unix time. What is not finite becomes `None`."""
        if seq <= self.seq:
            return
        if self.points and self.points[-1]["step"] % self.stride:
            self.points.pop()
        if len(self.points) >= POINTS:
            self.stride *= 2
            self.points = [point for point in self.points if point["step"] % self.stride == 0]
        self.seq = seq
        self.steps += 1
        point = {
            "step": self.steps,
            "time": round(ended or time.time(), 3),
            "tokens": tokens,
            "loss": _finite_or_none(loss),
            "grad_norm": _finite_or_none(grad_norm),
            "learning_rate": _finite_or_none(learning_rate),
        }
        self.points.append(point)


def _finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None
