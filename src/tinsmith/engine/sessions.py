"""Sessions: who owns them, when they end, and finding them again.

The id of every model, sampler and request begins with its session's id and a colon.
"""

import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from tinsmith.engine.errors import BusyError, GoneError
from tinsmith.errors import NotFoundError, UserError
from tinsmith.store.database import Database, Page
from tinsmith.store.errors import StoreError
from tinsmith.store.records import Session
from tinsmith.store.sessions import ABANDONED, SessionSummary, SessionTable


def session_of(name: str) -> str:
    return name.partition(":")[0]


def model_id_of(session_id: str, number: int) -> str:
    """The SDK works this out for itself when it resumes."""
    return f"{session_id}:train:{number}"


def _why_abandoned(record: Session) -> str:
    return f"The session {record.id} could not be recovered. {record.detail} Start a new client from a checkpoint."


@dataclass
class LiveSession:
    """A session whose work is still held, whether or not it has ended."""

    id: str
    owner: str
    status: str = "active"
    silence: float = 0.0
    """Seconds, counted by sweeps, so that none pass while the server is down. Once ended, the time since then."""
    freed: bool = False
    """Whether it has ended, and its models and samplers have gone."""


@dataclass(frozen=True)
class SessionInfo:
    session: Session
    run_ids: list[str]
    sampler_ids: list[str]
    checkpoint_count: int
    checkpoint_bytes: int


class Sessions:
    """The sessions of clients: their records, and in `live` those whose work the server still holds.

    `list_samplers` names a session's samplers, and `on_end` is called once when a session ends. Both take its id.
    """

    def __init__(
        self,
        db: Database,
        base_model: str,
        journal_id: str,
        timeout: float,
        list_samplers: Callable[[str], list[str]] = lambda _: [],
        on_end: Callable[[str], object] = lambda _: None,
    ) -> None:
        self._table = SessionTable(db)
        self._base_model = base_model
        self._journal_id = journal_id
        self._timeout = timeout
        self.live: dict[str, LiveSession] = {}
        self._abandoned: dict[str, Session] = {}
        """Those whose journal was found damaged."""
        self.draining = False
        self._list_samplers = list_samplers
        self._on_end = on_end

    async def recover(self, with_models: set[str]) -> None:
        """`with_models` are the journal's sessions. Without their records, their files would be taken for garbage."""
        self._abandoned = {record.id: record for record in await self._table.in_journal(ABANDONED)}
        for record in await self._table.in_journal(self._journal_id):
            self.live[record.id] = LiveSession(record.id, record.owner, record.status)
        for session_id in with_models - self.live.keys():
            if not await self._table.exists(session_id):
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
        await self._table.add(session)
        self.live[session.id] = LiveSession(session.id, owner)
        return session.id

    def touch(self, owner: str, name: str) -> LiveSession:
        """The session that a name belongs to. Any request is a sign of life."""
        session = self.live.get(session_of(name))
        if session is None or session.owner != owner:
            self._raise_if_abandoned(owner, session_of(name))
            raise NotFoundError(f"{name} does not exist, or its session has ended.")
        if session.status == "active":
            session.silence = 0.0
        return session

    def _raise_if_abandoned(self, owner: str, session_id: str) -> None:
        record = self._abandoned.get(session_id)
        if record and record.owner == owner:
            raise StoreError(_why_abandoned(record))

    def touch_active(self, owner: str, name: str) -> LiveSession:
        """As `touch`, but an ended session is refused."""
        session = self.touch(owner, name)
        if session.status != "active":
            raise NotFoundError(self.why_ended(session.id, session.status))
        return session

    def admit(self, owner: str, name: str) -> LiveSession:
        """As `touch_active`, for new work, which a server that is shutting down refuses."""
        session = self.touch_active(owner, name)
        self.refuse_while_draining()
        return session

    def refuse_while_draining(self) -> None:
        if self.draining:
            raise BusyError("The server is shutting down.")

    def why_ended(self, session_id: str, status: str) -> str:
        if session_id in self._abandoned:
            return _why_abandoned(self._abandoned[session_id])
        how = "has finished"
        if status == "expired":
            how = f"expired after {self._timeout:g} seconds without a heartbeat"
        return f"The session {session_id} {how}; start a new client, from a saved checkpoint if there is one."

    async def heartbeat(self, owner: str, session_id: str) -> None:
        if session_id in self.live and self.live[session_id].owner == owner:
            status = self.touch(owner, session_id).status
        else:
            status = (await self._table.get(owner, session_id)).status
        if status != "active":
            raise GoneError(self.why_ended(session_id, status))

    async def finish(self, owner: str, session_id: str, reason: str, detail: str | None = None) -> None:
        try:
            await self._table.finish(owner, session_id, reason, detail)
        finally:  # Even with a full disk, since this is what frees space.
            session = self.live.get(session_id)
            if session and session.owner == owner and session.status == "active":
                session.status = reason
                session.silence = 0.0
                self._on_end(session_id)

    async def sweep(self, seconds: float) -> None:
        for session in list(self.live.values()):
            session.silence += seconds
            if session.status == "active" and session.silence > self._timeout:
                await self.finish(session.owner, session.id, "expired")

    async def release(self, session_id: str) -> None:
        await self._table.detach_from_journal(session_id, self.live[session_id].status)
        del self.live[session_id]

    async def get(self, owner: str, session_id: str) -> SessionInfo:
        return self._describe(await self._table.summary(owner, session_id))

    async def page(self, owner: str, limit: int, offset: int) -> Page[Session]:
        return await self._table.page(owner, limit, offset)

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
        found = await self._table.search(
            owner,
            session_id=session_id,
            display_name=display_name,
            user_metadata=user_metadata,
            project_ids=project_ids,
            statuses=statuses,
            limit=limit,
            after=after,
        )
        return [self._describe(summary) for summary in found]

    def _describe(self, summary: SessionSummary) -> SessionInfo:
        return SessionInfo(
            session=summary.session,
            run_ids=summary.run_ids,
            sampler_ids=self._list_samplers(summary.session.id),
            checkpoint_count=len(summary.checkpoint_sizes),
            checkpoint_bytes=sum(summary.checkpoint_sizes),
        )

    async def assign_project(self, owner: str, session_id: str, project_id: str | None) -> None:
        await self._table.assign_project(owner, session_id, project_id)
