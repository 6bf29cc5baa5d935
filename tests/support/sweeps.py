"""Filling a database with finished runs, far faster than they could be trained."""

import asyncio
import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np

from tinsmith.store import curves
from tinsmith.store.database import Database
from tinsmith.store.records import Run, Session, now
from tinsmith.weights.parameters import ModelSpec

LONG_STEPS = 100_000
SPIKE_STEP = 54_321
SPIKE = 99.0
TOKENS_PER_STEP = 100
SECONDS_PER_STEP = 2
OTHER_MODEL = "other/model"
LONG_FIGURES = ["grad_norm", "learning_rate", "entropy", "kl", "logprob_gap", "reply_tokens", "time/step"]


def long_losses():
    losses = 1 + 3 * np.exp(-np.arange(LONG_STEPS) / 20_000) + np.random.default_rng(0).normal(0, 0.05, LONG_STEPS)
    losses[SPIKE_STEP - 1] = SPIKE
    return losses


def fill(state_dir, owner, base_model, count=1000, decoration=""):
    """Returns the ids of `count` runs, the oldest first. Run `i` ends at a loss of `1 + i / 1000` after 20 steps.

    Every tenth is of `OTHER_MODEL`. The newest, named "long", has `LONG_STEPS` steps, with one spike.
    """

    def write(sql):
        ids = []
        for index in range(count):
            created = now() - timedelta(days=3, minutes=count - index)
            model = OTHER_MODEL if index % 10 == 0 else base_model
            is_long = index == count - 1
            name = "long" if is_long else f"sweep-{index:04}"
            metadata = {
                "name": f"{name}{decoration}",
                "lr": f"{(count - index) * 1e-6:g}",
                f"note{decoration}": decoration,
            }
            common = {"owner": owner, "base_model": model, "created": created}
            session = Session(id=str(uuid.uuid4()), status="success", tags=[f"group{index % 4}{decoration}"], **common)
            run = Run(id=f"{session.id}:train:0", session_id=session.id, spec=ModelSpec(8), revision=0, **common)
            run.user_metadata = metadata
            losses = long_losses() if is_long else np.linspace(4, 1 + index / 1000, 20)
            figures = {"loss": losses, f"logged/score{decoration}": -losses}
            if is_long:
                figures |= dict.fromkeys(LONG_FIGURES, losses / 10)
            run.step = len(losses)
            run.tokens = run.step * TOKENS_PER_STEP
            run.last_step = created + timedelta(seconds=run.step * SECONDS_PER_STEP)
            curves.add_points(sql, run, {name: _points(values, created) for name, values in figures.items()})
            sql.add_all([session, run])
            ids.append(run.id)
        return ids

    return _transact(state_dir, write)


def _transact(state_dir, work):
    """In a thread, for Playwright runs an event loop in this one."""
    with contextlib.closing(Database(state_dir, None)) as database, ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, database.run(work)).result()


def _points(values, created):
    points = np.zeros(len(values), curves.POINT)
    points["step"] = np.arange(1, len(values) + 1)
    points["time"] = created.timestamp() + points["step"] * SECONDS_PER_STEP
    points["tokens"] = points["step"] * TOKENS_PER_STEP
    points["value"] = values
    return points


def expire(state_dir, session_id):
    """Record a session as the server does once its heartbeats have stopped for long."""
    _transact(state_dir, lambda sql: setattr(sql.get(Session, session_id), "status", "expired"))
