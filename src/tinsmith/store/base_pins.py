"""The queries on the table that says which base model each journal's work was done on."""

import sqlalchemy as sa

from tinsmith.store.database import Database
from tinsmith.store.records import BasePin, Session, SessionJournal


class BasePinTable:
    """Reads and writes the pins. Each method is one transaction, and blocks: they are for the server's start."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def get(self, journal_id: str) -> BasePin | None:
        return self._db.run_blocking(lambda sql: sql.get(BasePin, journal_id))

    def put(self, pin: BasePin) -> None:
        """One that has not changed is not written."""
        self._db.run_blocking(lambda sql: sql.merge(pin))

    def has_active_sessions(self, journal_id: str) -> bool:
        in_journal = sa.select(SessionJournal.session_id).where(SessionJournal.journal == journal_id)
        query = sa.select(Session.id).where(Session.id.in_(in_journal), Session.status == "active").limit(1)
        return self._db.run_blocking(lambda sql: sql.scalar(query)) is not None
