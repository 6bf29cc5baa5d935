"""The curves of runs: every value of every figure, stored in blocks so that a long curve is few rows."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import sqlalchemy as sa

from tinsmith.store.database import Transaction
from tinsmith.store.records import CurveBlock, Run

POINT = np.dtype([("step", "<i8"), ("time", "<f8"), ("tokens", "<i8"), ("value", "<f8")])
"""One value of a figure, with its Unix time and the tokens trained on until then. Stored blocks have this layout."""
BLOCK_STEPS = 256
Point = tuple[int, float, int, float]


def add_points(sql: Transaction, run: Run, curves: Mapping[str, Sequence[Point]]) -> None:
    """Add points to the named curves. A point replaces any other of its curve at the same step."""
    new_blocks = {}
    for name, given in curves.items():
        points = np.array(given, POINT)
        numbers = points["step"] // BLOCK_STEPS
        for number in np.unique(numbers).tolist():
            new_blocks[name, number] = points[numbers == number]
    query = sa.select(CurveBlock).where(
        CurveBlock.run_id == run.id,
        CurveBlock.name.in_(curves),
        CurveBlock.number.in_({number for _, number in new_blocks}),
    )
    stored = {(block.name, block.number): block for block in sql.scalars(query)}
    latest = dict(run.latest or {})
    for (name, number), points in new_blocks.items():
        block = stored.get((name, number))
        if block is None:
            block = CurveBlock(run_id=run.id, name=name, number=number, points=b"")
            sql.add(block)
        merged = _last_of_each_step(np.concatenate([np.frombuffer(block.points, POINT), points]))
        block.points = merged.tobytes()
        step, _, _, value = merged[-1].tolist()
        if name not in latest or step >= latest[name][0]:
            latest[name] = [step, value if math.isfinite(value) else None]
    run.latest = latest
    run.revision += 1


def _last_of_each_step(points: np.ndarray) -> np.ndarray:
    """In the order of their steps."""
    newest_first = points[::-1]
    _, indices = np.unique(newest_first["step"], return_index=True)
    return newest_first[indices]


def read_curve(sql: Transaction, run_id: str, name: str) -> np.ndarray:
    """All its points, in the order of their steps."""
    query = sa.select(CurveBlock.points).where(CurveBlock.run_id == run_id, CurveBlock.name == name)
    return np.frombuffer(b"".join(sql.scalars(query.order_by(CurveBlock.number))), POINT)


def tokens_at(sql: Transaction, run_id: str, step: int) -> int:
    """How many tokens a run had trained on by a step."""
    points = read_curve(sql, run_id, "learning_rate")  # Every step has one.
    return int(points["tokens"][points["step"] <= step].max(initial=0))
