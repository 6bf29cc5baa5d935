"""The sample rollouts that scripts log to their runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from tinsmith.store.database import Transaction
from tinsmith.store.records import Rollout

KEPT = 10_000
"""For each run. Older ones make room."""
SHOWN = 256
"""Of one step."""


@dataclass(frozen=True)
class RolloutsOfStep:
    """The rollouts of one step, as JSON texts, and all the steps that have any."""

    steps: list[int]
    step: int | None
    rollouts: list[str]


def add_rollouts(sql: Transaction, run_id: str, step: int, rollouts: Sequence[str]) -> None:
    last = sql.scalar(sa.select(sa.func.max(Rollout.number)).where(Rollout.run_id == run_id)) or 0
    for number, content in enumerate(rollouts, last + 1):
        sql.add(Rollout(run_id=run_id, number=number, step=step, content=content))
    sql.execute(sa.delete(Rollout).where(Rollout.run_id == run_id, Rollout.number <= last + len(rollouts) - KEPT))


def read_rollouts(sql: Transaction, run_id: str, step: int | None) -> RolloutsOfStep:
    """Without a `step`, those of the latest one."""
    steps = list(sql.scalars(sa.select(Rollout.step).where(Rollout.run_id == run_id).distinct().order_by(Rollout.step)))
    if step is None and steps:
        step = steps[-1]
    query = sa.select(Rollout.content).where(Rollout.run_id == run_id, Rollout.step == step)
    newest_first = list(sql.scalars(query.order_by(Rollout.number.desc()).limit(SHOWN)))
    return RolloutsOfStep(steps, step, newest_first[::-1])
