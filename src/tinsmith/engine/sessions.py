"""Sessions: who owns them, when they end, and finding them again.

The id of every model, sampler and request begins with its session's id and a colon.
"""

import logging
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from tinsmith.engine.errors import BusyError, GoneError
from tinsmith.errors import NotFoundError, UserError
from tinsmith.store.database import Database, Page
from tinsmith.store.errors import StoreError
from tinsmith.store.records import Session, SessionJournal
from tinsmith.store.sessions import SessionSummary, SessionTable

log = logging.getLogger(__name__)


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
    journals: set[str] = field(default_factory=set)
    """The ids of those of this server's journals that the database files it under."""
    absent_bases: list[str] = field(default_factory=list)
    """The base models that it has work on, and that this server does not run. With any, it does not expire."""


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
    `further_journals` has the other base models, by the ids of their journals.
    """

    def __init__(
        self,
        db: Database,
        base_model: str,
        journal_id: str,
        timeout: float,
        list_samplers: Callable[[str], list[str]] = lambda _: [],
        on_end: Callable[[str], object] = lambda _: None,
        further_journals: Mapping[str, str] | None = None,
    ) -> None:
        self._table = SessionTable(db)
        self._base_model = base_model
        self._journals = {journal_id: base_model, **(further_journals or {})}
        self._timeout = timeout
        self.live: dict[str, LiveSession] = {}
        self._abandoned: dict[str, Session] = {}
        """Those whose journal was found damaged."""
        self.draining = False
        self._list_samplers = list_samplers
        self._on_end = on_end

    async def recover(self, with_models: set[str]) -> None:
        """`with_models` are the journals' sessions. Without their records, their files would be taken for garbage."""
        self._abandoned = {record.id: record for record in await self._table.abandoned()}
        for record, entries in await self._table.in_journals(list(self._journals)):
            session = LiveSession(record.id, record.owner, record.status)
            for entry in entries:
                if entry.journal in self._journals:
                    session.journals.add(entry.journal)
                else:
                    session.absent_bases.append(str(entry.base_model))
            self.live[record.id] = session
            if session.absent_bases and session.status == "active":
                log.warning("%s", self.missing_work(session.id).strip())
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
        )
        live = LiveSession(session.id, owner)
        if len(self._journals) == 1:  # There is no choice to wait for, and this spares a write.
            live.journals.update(self._journals)
        await self._table.add(session, [self._entry(live, journal_id) for journal_id in live.journals])
        self.live[session.id] = live
        return session.id

    def _entry(self, session: LiveSession, journal_id: str) -> SessionJournal:
        return SessionJournal(session_id=session.id, journal=journal_id, base_model=self._journals[journal_id])

    async def attach(self, session: LiveSession, journal_id: str) -> None:
        """Record that a session uses a base model. This comes before anything of it is written to that journal."""
        if journal_id not in session.journals:
            await self._table.attach_to_journal(self._entry(session, journal_id))
            session.journals.add(journal_id)

    def missing_work(self, name: str) -> str:
        """For the end of a message that says that something was not found: where else its session has had work."""
        session_id = session_of(name)
        if session_id in self._abandoned:
            return f" {_why_abandoned(self._abandoned[session_id])}"
        session = self.live.get(session_id)
        if session is None or not session.absent_bases:
            return ""
        return (
            f" The session {session_id} has work on {' and '.join(session.absent_bases)}, "
            "which waits until the server is started with that --base-model again."
        )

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
            if session.status == "active" and session.silence > self._timeout and not session.absent_bases:
                await self.finish(session.owner, session.id, "expired")

    async def release(self, session_id: str) -> None:
        await self._table.detach_from_journals(session_id, list(self._journals), self.live[session_id].status)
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
