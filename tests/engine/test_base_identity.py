"""Sessions and checkpoints stay with the base weights that they were trained on."""

import os
import shutil
import signal

import huggingface_hub
import psutil
import pytest
import sqlalchemy as sa

from tests.api.helpers import close, logprobs, trained
from tests.engine.rig import ME, STEP, forward
from tests.support.hub import NAME, fine_tuned
from tests.support.models import tiny_model
from tinsmith.engine.requests import Load
from tinsmith.errors import UserError
from tinsmith.launch import LocalServer, connect
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.weights.identity import fingerprint

pytestmark = pytest.mark.anyio
BASE = tiny_model("qwen3")


async def serve(rig, name, *, finish=False, quantize=None, **settings):
    """Start anew. With `finish`, the session of the last server is not left active."""
    if finish:
        await rig.engine.sessions.finish(ME, rig.session, "success", None)
        rig.session = None
    await rig.stop()
    worker = WorkerSettings(str(name), quantize=quantize)
    await rig.start(worker=worker, **{"revision": None, "allow_other_base": False} | settings)


def as_released(rig):
    """Remove what the first release did not record."""
    database = rig.engine.runs._table._db
    database.run_blocking(lambda sql: sql.execute(sa.text("DELETE FROM base_pins")))
    database.run_blocking(lambda sql: sql.execute(sa.text("UPDATE checkpoints SET base_identity = NULL")))


async def test_active_sessions_keep_their_commit_when_main_moves(idle_rig, hub, tmp_path, monkeypatch):
    rig = idle_rig
    first = hub.push(BASE)
    await serve(rig, NAME)
    model = await rig.model()
    await rig.do(model, forward([2]), STEP)
    path = await rig.save(model, "a")
    assert (await rig.engine.runs.get(ME, model)).run.base_identity.commit == first
    second = hub.push(fine_tuned(tmp_path / "tuned"))
    huggingface_hub.snapshot_download(NAME)  # Another program moves the cache's `main` too.

    await rig.kill_server()
    assert (rig.engine.folder.name, await rig.weight(model)) == (first, 3)
    with pytest.raises(UserError, match=f"{first}.*{second}.*Leave out --revision"):
        await serve(rig, NAME, revision="main")
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        await serve(rig, NAME)
    assert (rig.engine.folder.name, await rig.weight(model)) == (first, 3)

    await serve(rig, NAME, finish=True)
    assert rig.engine.folder.name == second
    with pytest.raises(UserError, match=f"{first}.*{second}.*--revision {first}"):
        await rig.base_sampler(path)
    await serve(rig, NAME, finish=True, revision=first)
    assert await rig.sampler_weight(await rig.base_sampler(path)) == 3
    await serve(rig, BASE, finish=True)
    assert await rig.sampler_weight(await rig.base_sampler(path)) == 3


async def test_a_named_branch_is_pinned_too(idle_rig, hub, tmp_path):
    first = hub.push(BASE, "dev")
    await serve(idle_rig, NAME, revision="dev")
    hub.push(fine_tuned(tmp_path / "tuned"), "dev")
    for revision in ("dev", None, "dev"):
        await serve(idle_rig, NAME, revision=revision)
        assert idle_rig.engine.folder.name == first


async def test_the_releases_sessions_keep_what_it_had_downloaded(idle_rig, hub, tmp_path):
    first = hub.push(BASE)
    await serve(idle_rig, NAME)
    as_released(idle_rig)
    hub.push(fine_tuned(tmp_path / "tuned"))
    await serve(idle_rig, NAME)
    assert idle_rig.engine.folder.name == first


async def test_a_replaced_folder_stops_the_start_and_loses_nothing(idle_rig, tmp_path):
    rig = idle_rig
    folder = shutil.copytree(BASE, tmp_path / "m")
    await serve(rig, folder)
    model = await rig.model()
    await rig.do(model, forward([2]), STEP)
    before = await rig.save(model, "before")
    both = f"{fingerprint(BASE)[:12]}.*{fingerprint(fine_tuned(folder))[:12]}"
    with pytest.raises(UserError, match=f"{both}.*Put the earlier model back"):
        await serve(rig, folder)

    await serve(rig, folder, allow_other_base=True)
    await rig.do(model, STEP, Load(before, optimizer=False))
    assert await rig.weight(model) == 3
    after = await rig.save(model, "after")
    await serve(rig, folder)
    await rig.engine.checkpoints.loadable(ME, after)
    for path in (before, await rig.engine.checkpoints.copy(ME, before)):
        with pytest.raises(UserError, match=both):
            await rig.engine.checkpoints.loadable(ME, path)
    as_released(rig)
    await rig.engine.checkpoints.loadable(ME, before)
    await serve(rig, BASE, finish=True)
    with pytest.raises(UserError, match="and this server runs"):
        await rig.engine.checkpoints.loadable(ME, before)


async def test_sessions_and_checkpoints_stay_with_the_form_of_their_base(idle_rig):
    rig = idle_rig
    await serve(rig, BASE, quantize="nf4")
    saved = await rig.save(await rig.model(), "saved")
    with pytest.raises(UserError, match=r"rounded to nf4.*Run Tinsmith with --quantize nf4 to let them go on"):
        await serve(rig, BASE)
    await serve(rig, BASE, quantize="nf4")
    await rig.engine.checkpoints.loadable(ME, saved)
    await serve(rig, BASE, finish=True, quantize="fp8")
    with pytest.raises(UserError, match=r"rounded to nf4.*rounded to fp8.*Run Tinsmith with --quantize nf4, or"):
        await rig.engine.checkpoints.loadable(ME, saved)
    with pytest.raises(UserError, match="Run Tinsmith with --quantize fp8"):
        await serve(rig, BASE, quantize="nf4")


@pytest.mark.long
async def test_what_the_first_release_trained_is_not_moved_onto_rounded_weights(idle_rig):
    rig = idle_rig
    await serve(rig, BASE)
    saved = await rig.save(await rig.model(), "saved")
    as_released(rig)
    with pytest.raises(UserError, match="Run Tinsmith without --quantize"):
        await serve(rig, BASE, quantize="nf4")
    await serve(rig, BASE)
    await serve(rig, BASE, finish=True, quantize="nf4")
    with pytest.raises(UserError, match="not rounded to nf4"):
        await rig.engine.checkpoints.loadable(ME, saved)
    await serve(rig, BASE, quantize="nf4", allow_other_base=True)
    await rig.engine.checkpoints.loadable(ME, saved)


async def test_a_relative_path_is_not_mistaken_in_either_direction(idle_rig, tmp_path, monkeypatch):
    rig = idle_rig
    shutil.copytree(BASE, tmp_path / "here" / "m")
    fine_tuned(tmp_path / "there" / "m")
    monkeypatch.chdir(tmp_path / "here")
    await serve(rig, "./m")
    path = await rig.save(await rig.model(), "a")
    monkeypatch.chdir(tmp_path / "there")
    await serve(rig, "./m", finish=True)
    with pytest.raises(UserError, match=r"here/m.*there/m"):
        await rig.engine.checkpoints.loadable(ME, path)
    await serve(rig, "../here/m", finish=True)
    await rig.engine.checkpoints.loadable(ME, path)


@pytest.mark.slow
def test_a_real_worker_restarts_on_the_same_weights_after_main_has_moved(hub, tmp_path):
    hub.push(BASE, "dev")
    with LocalServer(NAME, "--revision", "dev") as server:
        trainer = trained(connect(server.url), server)
        before = logprobs(trainer)
        hub.push(fine_tuned(tmp_path / "tuned"), "dev")
        children = psutil.Process(server.process.pid).children()
        (worker,) = [child for child in children if "tinsmith.worker" in child.cmdline()]
        os.kill(worker.pid, signal.SIGKILL)
        close(logprobs(trainer), before)
