"""Sessions, runs, checkpoints and garbage."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, DateTime, Text

revision = "1"
down_revision = None


def _required(name: str, kind: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, nullable=False, **options)


def _create_owned(table: str, *columns: Column[Any]) -> None:
    op.create_table(
        table,
        Column("id", Text, primary_key=True),
        _required("owner", Text, index=True),
        _required("base_model", Text),
        _required("created", DateTime),
        Column("user_metadata", JSON),
        *columns,
    )


def upgrade() -> None:
    _create_owned(
        "sessions",
        _required("tags", JSON),
        Column("display_name", Text),
        Column("project_id", Text),
        _required("sdk_version", Text),
        _required("status", Text),
        Column("detail", Text),
        Column("journal", Text, index=True),
    )
    _create_owned(
        "runs",
        _required("session_id", Text, index=True),
        _required("spec", JSON),
        _required("last_request", DateTime),
        _required("corrupted", Boolean),
        Column("history", JSON),
    )
    _create_owned(
        "checkpoints",
        _required("path", Text, unique=True),
        _required("run_id", Text, index=True),
        _required("kind", Text),
        _required("name", Text),
        _required("spec", JSON),
        _required("blob", Text, index=True),
        _required("size", BigInteger),
        _required("public", Boolean),
        Column("expires", DateTime, index=True),
    )
    op.create_table("garbage", Column("blob", Text, primary_key=True))
