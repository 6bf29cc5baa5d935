"""Finding, reading and editing runs, and the route through which scripts log to them."""

import asyncio
from datetime import datetime

import orjson
from fastapi import APIRouter, Response

from tinsmith.api.call import PREFIX, Call, Caller, off_the_loop, reply
from tinsmith.api.dashboard import requests
from tinsmith.api.dashboard.run_table import search_runs, sort_runs
from tinsmith.engine.catalog.thinning import thin
from tinsmith.engine.sessions import session_of
from tinsmith.store.run_overviews import RunOverview

router = APIRouter(prefix=PREFIX)
RUN = "/training_runs/{run_id}"


def _describe(call: Call, run: RunOverview) -> dict[str, object]:
    session = call.engine.sessions.live.get(session_of(run.id))
    silent_seconds = None
    if session and session.status == "active":
        silent_seconds = session.silence
    return vars(run) | {"silent_seconds": silent_seconds}


@router.get("/dashboard/runs")
async def find_runs(call: Caller) -> Response:
    query = call.query(requests.ListRuns)
    runs = await call.engine.runs.overviews(call.owner)
    page, about = await asyncio.to_thread(_table, runs, query)
    return reply({"runs": [_describe(call, run) for run in page], **about})


def _table(runs: list[RunOverview], query: requests.ListRuns) -> tuple[list[RunOverview], dict[str, object]]:
    """The page that was asked for, and what there is besides."""
    found = search_runs(runs, query.search)
    if query.base_model:
        found = [run for run in found if run.base_model == query.base_model]
    hidden = sum(run.hidden for run in found)
    if not query.hidden:
        found = [run for run in found if not run.hidden]
    until: datetime | None = query.until
    if until is None and runs:
        until = runs[0].created
    listed = [run for run in found if until is None or run.created <= until]
    about: dict[str, object] = {
        "total": len(listed),
        "newer": len(found) - len(listed),
        "hidden": hidden,
        "until": until,
        "base_models": sorted({run.base_model for run in runs}),
        "figures": sorted({name for run in listed for name in run.latest}),
        "metadata_keys": sorted({key for run in listed for key in run.metadata}),
    }
    in_order = sort_runs(listed, query.sort, query.descending)
    return in_order[query.offset : query.offset + query.limit], about


@router.get(f"{RUN}/overview")
async def get_overview(call: Caller, run_id: str) -> Response:
    family = await call.engine.runs.family(call.owner, run_id)
    parent = family.parent and _link(family.parent)
    children = [_link(child) for child in family.children]
    return reply(_describe(call, family.run) | {"parent": parent, "children": children})


def _link(run: RunOverview) -> dict[str, str]:
    return {"id": run.id, "name": run.name}


@router.patch(RUN)
async def edit_run(call: Caller, run_id: str) -> Response:
    edit = await call.read(requests.EditRun)
    await call.engine.runs.edit(call.owner, run_id, name=edit.name, tags=edit.tags, hidden=edit.hidden)
    return reply({})


@router.get(f"{RUN}/curve")
async def get_curve(call: Caller, run_id: str) -> Response:
    query = call.query(requests.OfCurve)
    created, curve = await call.engine.runs.curve(call.owner, run_id, query.name)

    def points() -> dict[str, object]:
        x = curve[query.x]
        if query.x == "time":
            x = x - created.timestamp()
        return vars(thin(curve, x, start=query.start, stop=query.stop, buckets=query.buckets, window=query.window))

    return reply(await off_the_loop(curve.nbytes, points))


@router.post(f"{RUN}/log")
async def log(call: Caller, run_id: str) -> Response:
    entry = await call.read(requests.Log, requests.LOG_BYTES)
    rollouts = await asyncio.to_thread(entry.rollouts_as_json)
    step = await call.engine.runs.log(call.owner, run_id, entry.step, entry.metrics, rollouts)
    return reply({"step": step})


@router.get(f"{RUN}/rollouts")
async def get_rollouts(call: Caller, run_id: str) -> Response:
    found = await call.engine.runs.rollouts(call.owner, run_id, call.query(requests.OfRollouts).step)
    return reply(vars(found) | {"rollouts": [orjson.Fragment(content) for content in found.rollouts]})
