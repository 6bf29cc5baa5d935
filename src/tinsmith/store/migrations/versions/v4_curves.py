"""Whole curves and rollouts; the names, tags, step counts and parents of runs; the steps of checkpoints."""

import itertools
import math
import struct
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, DateTime, LargeBinary, Text

revision = "4"
down_revision = "3"

_POINT = struct.Struct("<qdqd")
_BLOCK_STEPS = 256
_CURVES = {"loss": "old_loss_sum", "grad_norm": "grad_norm", "learning_rate": "learning_rate"}
"""The curve that each key of a history's points becomes. A history does not say which tokens carried weight, nor
whether its loss was the SDK's stand-in for a custom one, so that loss gets a curve of its own."""


def upgrade() -> None:
    for name in ("name", "parent_id", "resumed_from", "loss_fn", "failure"):
        op.add_column("runs", Column(name, Text))
    for name in ("tags", "latest"):
        op.add_column("runs", Column(name, JSON))
    for name in ("step", "tokens", "revision"):
        op.add_column("runs", Column(name, BigInteger, nullable=False, server_default="0"))
    op.add_column("runs", Column("hidden", Boolean, nullable=False, server_default=sa.false()))
    op.add_column("runs", Column("last_step", DateTime))
    op.add_column("checkpoints", Column("step", BigInteger))
    op.create_table(
        "rollouts",
        Column("run_id", Text, primary_key=True),
        Column("number", BigInteger, primary_key=True),
        Column("step", BigInteger, nullable=False),
        Column("content", Text, nullable=False),
    )
    op.create_index("ix_rollouts_step", "rollouts", ["run_id", "step"])
    blocks = op.create_table(
        "curve_blocks",
        Column("run_id", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("number", BigInteger, primary_key=True),
        Column("points", LargeBinary, nullable=False),
    )
    _copy_histories(blocks)


def _copy_histories(blocks: sa.Table) -> None:
    connection = op.get_bind()
    runs = sa.Table("runs", sa.MetaData(), autoload_with=connection)
    for run_id in connection.scalars(sa.select(runs.c.id)).all():
        history = connection.scalar(sa.select(runs.c.history).where(runs.c.id == run_id))
        if not history or not history["points"]:
            continue
        points = _with_total_tokens(history["points"])
        for key, name in _CURVES.items():
            rows = []
            for number, in_block in itertools.groupby(points, lambda point: point["step"] // _BLOCK_STEPS):
                content = b"".join(_packed(point, key) for point in in_block)
                rows.append({"run_id": run_id, "name": name, "number": number, "points": content})
            connection.execute(sa.insert(blocks), rows)
        last = points[-1]
        progress = {
            "step": last["step"],
            "tokens": last["total_tokens"],
            "last_step": datetime.fromtimestamp(last["time"], UTC).replace(tzinfo=None),
            "latest": {name: [last["step"], last[key]] for key, name in _CURVES.items()},
        }
        connection.execute(sa.update(runs).where(runs.c.id == run_id).values(progress))


def _with_total_tokens(points: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A step that was thinned away counts as many tokens as the next one that was kept."""
    total = 0
    previous_step = 0
    for point in points:
        total += point["tokens"] * (point["step"] - previous_step)
        previous_step = point["step"]
        point["total_tokens"] = total
    return points


def _packed(point: dict[str, Any], key: str) -> bytes:
    value = math.nan if point[key] is None else point[key]
    return _POINT.pack(point["step"], point["time"], point["total_tokens"], value)
