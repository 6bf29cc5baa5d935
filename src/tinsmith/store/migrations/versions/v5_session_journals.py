"""A session may have work in several journals, one for each base model that it uses."""

from alembic import op
from sqlalchemy import Column, Text

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.create_table(
        "session_journals",
        Column("session_id", Text, primary_key=True),
        Column("journal", Text, primary_key=True),
        Column("base_model", Text),
    )
    op.execute(
        "INSERT INTO session_journals (session_id, journal) "
        "SELECT id, journal FROM sessions WHERE journal != 'abandoned'"
    )
    op.execute("UPDATE sessions SET journal = NULL WHERE journal != 'abandoned'")
