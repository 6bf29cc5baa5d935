"""The end of sessions, finding them, and who may see what."""

import asyncio
import sqlite3

import pytest

from tests.engine.fake_worker import HOLD
from tests.engine.rig import ME, STEP, STRANGER, eventually, forward, job
from tinsmith.engine import core
from tinsmith.engine.errors import GoneError
from tinsmith.engine.outcomes import Saved
from tinsmith.engine.requests import SaveCheckpoint
from tinsmith.errors import NotFoundError
from tinsmith.weights.parameters import ModelSpec

pytestmark = pytest.mark.anyio


async def test_a_silent_session_expires_and_leaves_only_its_named_checkpoints(rig, monkeypatch):
    monkeypatch.setattr(core, "LINGER_SECONDS", 0)
    model = await rig.model()
    path = await rig.save(model, "a")
    await rig.engine.training.resume(ME, rig.session, 50, path, True)
    rig.switch("hold", True)
    await rig.ask(await rig.sampler(model), job(HOLD))
    await rig.ask(await rig.base_sampler(), record=True)
    await rig.submit(model, forward([1]), 9)
    await rig.engine.sessions.sweep(400)
    await rig.engine.sessions.heartbeat(ME, rig.session)
    await rig.engine.sessions.sweep(400)
    assert rig.stat("models") == 2
    await rig.engine.sessions.sweep(400)

    await eventually(lambda: not rig.engine.sessions.live and rig.stat("fake_models") == 0)
    with pytest.raises(GoneError, match="expired"):
        await rig.engine.sessions.heartbeat(ME, rig.session)
    assert (await rig.engine.checkpoints.get(ME, path)).size > 0
    assert not any(
        rig.stat(name) for name in ("resident_snapshots", "queued_sample_requests", "stability_record_bytes")
    )
    await rig.stop()
    assert not rig.folders("models") + rig.folders("snapshots") + [*rig.state.glob("staging/*")]
    with sqlite3.connect(next(rig.state.glob("live/*/journal.db"))) as journal:
        assert journal.execute("SELECT name, kind FROM entries").fetchall() == []


async def test_silence_starts_anew_after_a_restart(rig):
    model = await rig.model()
    await rig.engine.sessions.sweep(400)
    await rig.kill_server()
    await rig.engine.sessions.sweep(400)
    assert await rig.weight(model) == 1


async def test_a_finished_session_still_gets_its_acknowledged_checkpoints(rig):
    model = await rig.model()
    rig.switch("hold-saves", True)
    await rig.do(model, forward([2]), STEP)
    save = await rig.submit(model, SaveCheckpoint("weights", "last"))
    await rig.engine.sessions.finish(ME, rig.session, "success")
    with pytest.raises(NotFoundError, match="has finished"):
        await rig.submit(model, STEP)
    await rig.kill_server(lambda: rig.switch("hold-saves", False))
    assert isinstance(await rig.outcome(save), Saved)
    await eventually(lambda: not rig.stat("models"))


async def test_sessions_are_found_by_name_metadata_status_and_project(rig):
    sessions = rig.engine.sessions
    first = await sessions.create(ME, display_name="Big 100% Sweep", user_metadata={'a"é': "1", "b": "2"})
    second = await sessions.create(ME, display_name="small sweep", project_id="p")
    await sessions.create(STRANGER, display_name="sweep")
    await sessions.finish(ME, first, "errored", "Why.")
    await sessions.finish(ME, first, "success")

    async def found(**query):
        return [info.session.id for info in await sessions.search(ME, **query)]

    assert await found(display_name="SWEEP") == [second, first]
    assert await found(display_name="sweep big") == await found(display_name="%") == [first]
    assert await found(display_name="small", session_id=rig.session) == [second, rig.session]
    assert await found(user_metadata={'a"é': "1"}) == await found(statuses=["errored"]) == [first]
    assert await found(project_ids=["p"]) == [second]
    assert await found(limit=1, after=((await sessions.get(ME, second)).session.created, second)) == [first]
    page = await sessions.page(ME, limit=1, offset=1)
    assert ([session.detail for session in page.items], page.total) == (["Why."], 3)


async def test_another_owners_things_do_not_exist(rig):
    engine, model = rig.engine, await rig.model()
    sampler, path = await rig.sampler(model), await rig.save(model, "a")
    request, theirs = (await rig.ask(sampler)).request_id, await engine.sessions.create(STRANGER)
    upload = await engine.uploads.start(ME, ModelSpec(4))
    attempts = [
        (engine.sessions.heartbeat, rig.session),
        (engine.sessions.finish, rig.session, "success"),
        (engine.sessions.get, rig.session),
        (engine.sessions.assign_project, rig.session, "p"),
        (engine.training.create, rig.session, 9, ModelSpec(4)),
        (engine.training.resume, theirs, 0, path, False),
        (engine.training.spec, model),
        (engine.training.submit, model, 9, STEP),
        (engine.training.unload, model),
        (engine.samplers.create, rig.session, 9, None),
        (engine.samplers.create, theirs, 0, path),
        (engine.samplers.get, sampler),
        (engine.samplers.join, sampler),
        (engine.sampling.submit, sampler, 0, job()),
        (engine.sampling.cancel, request),
        (engine.sampling.completions, sampler, 0, 0, 0),
        (lambda *arguments: anext(engine.sampling.generate(*arguments)), path, job()),
        (engine.futures.wait, request, 0),
        (engine.runs.get, model),
        (engine.runs.history, model),
        (engine.checkpoints.of_run, model),
        *((getattr(engine.checkpoints, name), path) for name in ("get", "delete", "copy", "files", "archive")),
        (engine.checkpoints.publish, path, True),
        (engine.checkpoints.set_ttl, path, 10),
        (engine.checkpoints.read, path, "model.json"),
        (engine.uploads.receive, upload.id, upload.files[0], None),
        (engine.uploads.finish, upload.id),
    ]
    for method, *arguments in attempts:
        with pytest.raises(NotFoundError) as raised:
            await method(STRANGER, *arguments)
        assert raised.type is NotFoundError
    pages = await asyncio.gather(engine.runs.page(STRANGER, 9, 0), engine.checkpoints.page(STRANGER, 9, 0))
    assert [page.total for page in pages] == [0, 0]
    assert await engine.checkpoints.search(STRANGER, published_too=True) == []
