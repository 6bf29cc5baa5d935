"""The checkpoints that were lately deleted."""

from alembic import op
from sqlalchemy import Column, DateTime, Text

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.create_table(
        "deletions",
        Column("path", Text, primary_key=True),
        Column("owner", Text, nullable=False),
        Column("time", DateTime, nullable=False),
    )
