"""Sessions: opening, keeping alive, ending and finding them."""

from fastapi import APIRouter, Response

from tinsmith.api.call import PREFIX, Caller, reply
from tinsmith.engine.sessions import SessionInfo
from tinsmith.protocol.wire import requests
from tinsmith.store.records import Session

router = APIRouter(prefix=PREFIX)
FINISHED = ("success", "errored", "interrupted")
STATUSES = {"active": ("active",), "failed": ("expired",), "cancelled": (), "client_finished": FINISHED}
"""The engine's statuses behind each of the wire's."""


@router.post("/session_heartbeat")
async def heartbeat(call: Caller) -> Response:
    request = await call.read(requests.InSession)
    await call.engine.sessions.heartbeat(call.owner, request.session_id)
    return reply({})


@router.post("/create_session")
async def create(call: Caller) -> Response:
    request = await call.read(requests.CreateSession)
    session_id = await call.engine.sessions.create(call.owner, **request.model_dump())
    return reply({"session_id": session_id, "info_message": f"Tinsmith dashboard: {call.request.base_url}"})


@router.post("/sessions/{session_id}/finish")
async def finish(call: Caller, session_id: str) -> Response:
    request = await call.read(requests.FinishSession)
    await call.engine.sessions.finish(call.owner, session_id, request.reason.type, request.detail)
    return reply({})


@router.put("/sessions/{session_id}/project")
async def assign_project(call: Caller, session_id: str) -> Response:
    request = await call.read(requests.AssignProject)
    await call.engine.sessions.assign_project(call.owner, session_id, request.project_id)
    return reply({})


@router.get("/sessions/{session_id}")
async def get(call: Caller, session_id: str) -> Response:
    info = await call.engine.sessions.get(call.owner, session_id)
    return reply(_summary(info) | {"training_run_ids": info.run_ids, "sampler_ids": info.sampler_ids})


@router.get("/sessions")
async def page(call: Caller) -> Response:
    query = call.query(requests.Listing)
    found = await call.engine.sessions.page(call.owner, query.limit, query.offset)
    return reply({"sessions": [session.id for session in found.items]})


@router.post("/sessions/search")
async def search(call: Caller) -> Response:
    request = await call.read(requests.SearchSessions)
    statuses: list[str] | None = None
    if request.statuses is not None:
        statuses = []
        for status in request.statuses:
            statuses += status.reasons or STATUSES[status.type]
    only_other_users = request.owner.type == "user" and call.owner not in request.owner.owner_urns
    if statuses == [] or only_other_users:
        return reply({"sessions": []})
    after = None
    if request.cursor:
        after = (request.cursor.last_created_at, request.cursor.last_session_id)
    found = await call.engine.sessions.search(
        call.owner,
        **request.model_dump(include={"session_id", "display_name", "user_metadata", "project_ids"}),
        statuses=statuses,
        limit=request.limit + 1,  # One more shows whether another page follows.
        after=after,
    )
    cursor = None
    if len(found) > request.limit:
        last = found[request.limit - 1].session
        cursor = {"last_created_at": last.created, "last_session_id": last.id}
    return reply({"sessions": [_summary(info) for info in found[: request.limit]], "next_cursor": cursor})


def _summary(info: SessionInfo) -> dict[str, object]:
    session = info.session
    return {
        "session_id": session.id,
        "created_at": session.created,
        "owner": session.owner,
        "project_id": session.project_id or "",
        "status": _status(session),
        "display_name": session.display_name,
        "user_metadata": session.user_metadata,
        "checkpoints_count": info.checkpoint_count,
        "checkpoint_storage_bytes": info.checkpoint_bytes,
    }


def _status(session: Session) -> dict[str, object]:
    if session.status in FINISHED:
        return {"type": "client_finished", "reason": {"type": session.status}, "detail": session.detail}
    if session.status == "expired":
        return {"type": "failed", "category": "user", "reason": {"type": "session"}, "message": "Heartbeats stopped."}
    return {"type": "active"}
