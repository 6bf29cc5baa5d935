"""Sessions: who owns them, when they end, and finding them again.

The id of every model, sampler and request begins with its session's id and a colon.
"""

import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from operator import methodcaller

import sqlalchemy as sa

from tinsmith.engine.errors import BusyError, GoneError
from tinsmith.errors import NotFoundError, UserError
from tinsmith.store import database
from tinsmith.store.database import Database, Page, Transaction
from tinsmith.store.records import Checkpoint, Run, Session


def session_of(name: str) -> str:
    return name.partition(":")[0]


def model_id_of(session_id: str, number: int) -> str:
    """The SDK works this out for itself when it resumes."""
    return f"{session_id}:train:{number}"


@dataclass
class LiveSession:
    """A session whose work is still held, whether or not it has ended."""

    id: str
    owner: str
    status: str = "active"
    silence: float = 0.0
    """Seconds, counted by sweeps, so that none pass while the server is down. Once ended, the time since then."""


@dataclass(frozen=True)
class SessionInfo:
    session: Session
    run_ids: list[str]
    sampler_ids: list[str]
    checkpoint_count: int
    checkpoint_bytes: int


class Sessions:
    def __init__(self, db: Database, base_model: str, journal_id: str, timeout: float) -> None:
        self._db = db
        self._base_model = base_model
        self._journal_id = journal_id
        self._timeout = timeout
        self.live: dict[str, LiveSession] = {}
        self.draining = False
        self.list_samplers: Callable[[str], list[str]] = lambda _: []
        self.on_end: Callable[[str], object] = lambda _: None

    async def recover(self, with_models: set[str]) -> None:
        """`with_models` are the journal's sessions. Without their records, their files would be taken for garbage."""
        query = sa.select(Session.id, Session.owner, Session.status).where(Session.journal == self._journal_id)
        self.live = {row.id: LiveSession(*row) for row in await self._db.run(lambda sql: sql.execute(query).all())}
        for session_id in with_models - self.live.keys():
            if not await self._db.run(methodcaller("get", Session, session_id)):
                raise UserError(
                    "The state folder holds training that this database does not know; "
                    "give the --database-url that it was used with, or another --state-dir."
                )

    async def create(
        self,
        owner: str,
        *,
        tags: Sequence[str] = (),
        user_metadata: Mapping[str, str] | None = None,
        display_name: str | None = None,
        project_id: str | None = None,
        sdk_version: str = "",
    ) -> str:
        session = Session(
            id=str(uuid.uuid4()),
            owner=owner,
            base_model=self._base_model,
            tags=list(tags),
            user_metadata=user_metadata,
            display_name=display_name,
            project_id=project_id,
            sdk_version=sdk_version,
            journal=self._journal_id,
        )
        await self._db.run(lambda sql: sql.add(session))
        self.live[session.id] = LiveSession(session.id, owner)
        return session.id

    def touch(self, owner: str, name: str) -> LiveSession:
        """The session that a name belongs to. Any request is a sign of life."""
        session = self.live.get(session_of(name))
        if session is None or session.owner != owner:
            raise NotFoundError(f"{name} does not exist, or its session has ended.")
        if session.status == "active":
            session.silence = 0.0
        return session

    def admit(self, owner: str, name: str) -> LiveSession:
        """As `touch`, for new work."""
        session = self.touch(owner, name)
        if session.status != "active":
            raise NotFoundError(self.why_ended(session.id, session.status))
        self.refuse_while_draining()
        return session

    def refuse_while_draining(self) -> None:
        if self.draining:
            raise BusyError("The server is shutting down.")

    def why_ended(self, session_id: str, status: str) -> str:
        how = f"expired after {self._timeout:g} seconds without a heartbeat" if status == "expired" else "has finished"
        return f"The session {session_id} {how}; start a new client, from a saved checkpoint if there is one."

    async def heartbeat(self, owner: str, session_id: str) -> None:
        if session_id in self.live and self.live[session_id].owner == owner:
            status = self.touch(owner, session_id).status
        else:
            status = (await self._db.run(lambda sql: _owned(sql, owner, session_id))).status
        if status != "active":
            raise GoneError(self.why_ended(session_id, status))

    async def finish(self, owner: str, session_id: str, reason: str, detail: str | None = None) -> None:
        def record(sql: Transaction) -> None:
            session = _owned(sql, owner, session_id)
            if session.status == "active":
                session.status, session.detail = reason, detail

        try:
            await self._db.run(record)
        finally:  # Even with a full disk, since this is what frees space.
            if (session := self.live.get(session_id)) and (session.owner, session.status) == (owner, "active"):
                session.status, session.silence = reason, 0.0
                self.on_end(session_id)

    async def sweep(self, seconds: float) -> None:
        for session in list(self.live.values()):
            session.silence += seconds
            if session.status == "active" and session.silence > self._timeout:
                await self.finish(session.owner, session.id, "expired")

    async def release(self, session_id: str) -> None:
        await self._db.update(Session, session_id, journal=None, status=self.live[session_id].status)
        del self.live[session_id]

    async def get(self, owner: str, session_id: str) -> SessionInfo:
        return (await self._describe(lambda sql: [_owned(sql, owner, session_id)]))[0]

    async def page(self, owner: str, limit: int, offset: int) -> Page[Session]:
        query = database.newest_first(Session, Session.owner == owner)
        return await self._db.run(lambda sql: database.page(sql, query, limit, offset))

    async def search(
        self,
        owner: str,
        *,
        session_id: str | None = None,
        display_name: str | None = None,
        user_metadata: Mapping[str, str] | None = None,
        project_ids: Collection[str] | None = None,
        statuses: Collection[str] | None = None,
        limit: int = 50,
        after: tuple[datetime, str] | None = None,
    ) -> list[SessionInfo]:
        """Given both an id and words of a name, a session may match either."""
        conditions = [Session.owner == owner]
        either = [] if session_id is None else [Session.id == session_id]
        if display_name is not None:
            words = (Session.display_name.icontains(word, autoescape=True) for word in display_name.split())
            either.append(sa.and_(Session.display_name.is_not(None), *words))
        if either:
            conditions.append(sa.or_(*either))
        if project_ids is not None:
            conditions.append(Session.project_id.in_(project_ids))
        if statuses is not None:
            conditions.append(Session.status.in_(statuses))
        return await self._describe(lambda sql: database.search(sql, Session, conditions, user_metadata, limit, after))

    async def _describe(self, find: Callable[[Transaction], list[Session]]) -> list[SessionInfo]:
        def count(sql: Transaction, session: Session) -> tuple[Session, list[str], list[int]]:
            runs = sa.select(Run.id).where(Run.session_id == session.id)
            sizes = sa.select(Checkpoint.size).where(Checkpoint.run_id.in_(runs), Checkpoint.unexpired())
            return session, list(sql.scalars(runs.order_by(Run.created))), list(sql.scalars(sizes))

        return [
            SessionInfo(session, run_ids, self.list_samplers(session.id), len(sizes), sum(sizes))
            for session, run_ids, sizes in await self._db.run(lambda sql: [count(sql, found) for found in find(sql)])
        ]

    async def assign_project(self, owner: str, session_id: str, project_id: str | None) -> None:
        await self._db.run(lambda sql: _owned(sql, owner, session_id))
        await self._db.update(Session, session_id, project_id=project_id)


def _owned(sql: Transaction, owner: str, session_id: str) -> Session:
    return database.owned(sql, Session, owner, session_id, "session")
