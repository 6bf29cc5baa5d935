"""The identity of the base model, and the checksums of external weights. Earlier records have neither."""

from alembic import op
from sqlalchemy import JSON, Column, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("runs", Column("base_identity", JSON))
    op.add_column("checkpoints", Column("base_identity", JSON))
    op.add_column("checkpoints", Column("checksums", JSON))
    op.create_table(
        "base_pins",
        Column("journal", Text, primary_key=True),
        Column("base_identity", JSON, nullable=False),
        Column("revision", Text),
    )
