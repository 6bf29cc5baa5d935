"""The queries on the table of sessions, and on which journals hold their work."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from tinsmith.store import database
from tinsmith.store.database import Database, Page, Transaction
from tinsmith.store.folder import model_identity
from tinsmith.store.records import BasePin, Checkpoint, Run, Session, SessionJournal

ABANDONED = "abandoned"
"""The `journal` of a session that had work in a damaged one. Its `detail` says how."""


@dataclass(frozen=True)
class SessionSummary:
    """A session's record, and what the other tables hold of it."""

    session: Session
    run_ids: list[str]
    checkpoint_sizes: list[int]


class SessionTable:
    """Reads and writes the records of sessions. Each method is one transaction."""

    def __init__(self, db: Database) -> None:
        self._db = db

    async def add(self, session: Session, journals: Collection[SessionJournal] = ()) -> None:
        await self._db.run(lambda sql: sql.add_all([session, *journals]))

    async def attach_to_journal(self, entry: SessionJournal) -> None:
        """Repeating this changes nothing."""
        await self._db.run(lambda sql: sql.merge(entry))

    async def exists(self, session_id: str) -> bool:
        return await self._db.run(lambda sql: sql.get(Session, session_id) is not None)

    async def get(self, owner: str, session_id: str) -> Session:
        return await self._db.run(lambda sql: owned_session(sql, owner, session_id))

    async def abandoned(self) -> list[Session]:
        query = sa.select(Session).where(Session.journal == ABANDONED)
        return await self._db.run(lambda sql: list(sql.scalars(query)))

    async def in_journals(self, journal_ids: Collection[str]) -> list[tuple[Session, list[SessionJournal]]]:
        """The sessions whose work one of the journals still holds, each with all its journals.

        Active sessions that have yet to use any base model are among them.
        """
        held = sa.select(SessionJournal.session_id).where(SessionJournal.journal.in_(journal_ids))
        unused = (Session.status == "active") & Session.id.not_in(sa.select(SessionJournal.session_id))
        query = sa.select(Session).where(Session.id.in_(held) | unused)
        return await self._db.run(lambda sql: [(one, _journals_of(sql, one.id)) for one in sql.scalars(query).all()])

    async def finish(self, owner: str, session_id: str, status: str, detail: str | None) -> None:
        """Only the first end counts."""

        def write(sql: Transaction) -> None:
            session = owned_session(sql, owner, session_id)
            if session.status == "active":
                session.status = status
                session.detail = detail

        await self._db.run(write)

    async def detach_from_journals(self, session_id: str, journal_ids: Collection[str], status: str) -> None:
        """The status is written again, as the disk may have been full when the session ended."""
        cleared = (SessionJournal.session_id == session_id) & SessionJournal.journal.in_(journal_ids)

        def write(sql: Transaction) -> None:
            sql.execute(sa.delete(SessionJournal).where(cleared))
            sql.execute(sa.update(Session).where(Session.id == session_id).values(status=status))

        await self._db.run(write)

    async def assign_project(self, owner: str, session_id: str, project_id: str | None) -> None:
        def write(sql: Transaction) -> None:
            owned_session(sql, owner, session_id).project_id = project_id

        await self._db.run(write)

    async def summary(self, owner: str, session_id: str) -> SessionSummary:
        return await self._db.run(lambda sql: _summarize(sql, owned_session(sql, owner, session_id)))

    async def page(self, owner: str, limit: int, offset: int) -> Page[Session]:
        query = database.newest_first(Session, Session.owner == owner)
        return await self._db.run(lambda sql: database.page(sql, query, limit, offset))

    async def search(
        self,
        owner: str,
        *,
        session_id: str | None,
        display_name: str | None,
        user_metadata: Mapping[str, str] | None,
        project_ids: Collection[str] | None,
        statuses: Collection[str] | None,
        limit: int,
        after: tuple[datetime, str] | None,
    ) -> list[SessionSummary]:
        """Given both an id and words of a name, a session may match either."""
        conditions = [Session.owner == owner]
        id_or_name = []
        if session_id is not None:
            id_or_name.append(Session.id == session_id)
        if display_name is not None:
            words = (Session.display_name.icontains(word, autoescape=True) for word in display_name.split())
            id_or_name.append(sa.and_(Session.display_name.is_not(None), *words))
        if id_or_name:
            conditions.append(sa.or_(*id_or_name))
        if project_ids is not None:
            conditions.append(Session.project_id.in_(project_ids))
        if statuses is not None:
            conditions.append(Session.status.in_(statuses))

        def read(sql: Transaction) -> list[SessionSummary]:
            sessions = database.search(sql, Session, conditions, user_metadata, limit, after)
            return [_summarize(sql, session) for session in sessions]

        return await self._db.run(read)


def owned_session(sql: Transaction, owner: str, session_id: str) -> Session:
    return database.owned(sql, Session, owner, session_id, "session")


def _journals_of(sql: Transaction, session_id: str) -> list[SessionJournal]:
    return list(sql.scalars(sa.select(SessionJournal).where(SessionJournal.session_id == session_id)))


def reattach_journal(
    sql: Transaction, base_model: str, journal_id: str, derived_id: str, session_ids: Collection[str]
) -> None:
    """File under a journal's present id all that is filed under its derived one, or with one of its sessions.

    The ids differ if the file of the id was damaged, or the secret changed before the journal had such a file.
    """
    former_ids = {journal_id, derived_id}
    for session_id in session_ids:
        entries = _journals_of(sql, session_id)
        former_ids |= {entry.journal for entry in entries if entry.base_model in (base_model, None)}
    attached = set()
    for entry in sql.scalars(sa.select(SessionJournal).where(SessionJournal.journal.in_(former_ids))).all():
        attached.add(entry.session_id)
        if entry.journal != journal_id:
            sql.delete(entry)
    for session_id in set(session_ids) - attached:  # A database that has lost commits may lack their entries.
        session = sql.get(Session, session_id)
        if session and session.status == "active":
            attached.add(session_id)
    for session_id in attached:
        sql.merge(SessionJournal(session_id=session_id, journal=journal_id, base_model=base_model))
    for former_id in former_ids - {journal_id}:
        if sql.get(BasePin, journal_id) is None:
            sql.execute(sa.update(BasePin).where(BasePin.journal == former_id).values(journal=journal_id))


def abandon_journal(sql: Transaction, journal_ids: Collection[str], cause: str) -> int:
    """End the active sessions of a journal that is lost, and mark their runs in it as corrupted. Returns how many."""
    ended = 0
    for entry in sql.scalars(sa.select(SessionJournal).where(SessionJournal.journal.in_(journal_ids))).all():
        sql.delete(entry)
        session = sql.get(Session, entry.session_id)
        if session is None:  # A database that was rebuilt after damage may lack it.
            continue
        ended_by_other_damage = session.journal == ABANDONED and session.status == "errored"
        session.journal = ABANDONED  # Also one that has ended, as its client may still be waiting for a save.
        session.detail = f"{session.detail or ''} {cause}".strip()
        if session.status == "active":
            session.status = "errored"
            ended += 1
            _mark_lost_runs(sql, session.id)
        elif ended_by_other_damage:
            _mark_lost_runs(sql, session.id)
    return ended


def _mark_lost_runs(sql: Transaction, session_id: str) -> None:
    """All but those on the base models whose journals the session still has."""
    intact = {entry.base_model for entry in _journals_of(sql, session_id)}
    for run in sql.scalars(sa.select(Run).where(Run.session_id == session_id)):
        if intact.isdisjoint([run.base_model, model_identity(run.base_model)]):
            run.corrupted = True


def _summarize(sql: Transaction, session: Session) -> SessionSummary:
    run_ids = sa.select(Run.id).where(Run.session_id == session.id)
    sizes = sa.select(Checkpoint.size).where(Checkpoint.run_id.in_(run_ids), Checkpoint.unexpired())
    return SessionSummary(session, list(sql.scalars(run_ids.order_by(Run.created))), list(sql.scalars(sizes)))
