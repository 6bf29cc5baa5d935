"""What each kind of damage to the state folder leads to. `test_damage.py` tries them at random."""

import contextlib
import random
import shutil
import sqlite3

import pytest

from tests.engine import damage
from tests.engine.rig import ME, STEP, STRANGER, eventually, forward
from tinsmith.engine.errors import GoneError
from tinsmith.engine.training import recovery
from tinsmith.errors import NotFoundError, UserError
from tinsmith.weights.parameters import ModelSpec

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("inline_worker")]


def file(rig, name):
    return next(rig.state.rglob(name))


def execute(path, statement, *parameters):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        assert connection.execute(statement, parameters).rowcount


def corrupt(rig, name, kind):
    execute(file(rig, "journal.db"), "UPDATE entries SET value = zeroblob(99) WHERE name = ? AND kind = ?", name, kind)


def flip_the_middle(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.fixture
async def model(rig, monkeypatch):
    """It has a weight of 3, and a recovery checkpoint."""
    with monkeypatch.context() as patch:
        patch.setattr(recovery, "REQUESTS", 3)
        model = await rig.model()
        await rig.do(model, forward([2]), STEP)
        await eventually(lambda: rig.engine.training.models[model].log.origin.seq == 2)
    return model


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("journal.db-wal", flip_the_middle),
        ("journal.db-wal", lambda path: path.unlink()),
        ("journal.db", lambda path: path.write_bytes(b"")),
    ],
)
async def test_lost_commits_are_never_taken_for_requests_that_were_not_sent(rig, model, name, harm):
    path = await rig.save(model, "a")
    for _ in range(10):
        await rig.do(model, forward([2]), STEP)
    await rig.kill_server(lambda: harm(file(rig, name)))
    for _ in range(2):
        with pytest.raises(UserError, match=r"journal\.db is damaged"):
            await rig.submit(model, STEP, 24)
        with pytest.raises(GoneError, match=r"journal\.db is damaged"):
            await rig.engine.sessions.heartbeat(ME, rig.session)
        with pytest.raises(NotFoundError):
            await rig.engine.training.submit(STRANGER, model, 24, STEP)
        await rig.kill_server()
    assert (await rig.engine.runs.get(ME, model)).run.corrupted
    assert len([*rig.state.glob("damaged/*/models/*/2/model.json")]) == 1
    resumed = await rig.engine.training.resume(ME, await rig.engine.sessions.create(ME), 0, path, True)
    assert await rig.weight((await rig.outcome(resumed)).model_id) == 3


async def test_work_whose_folder_has_gone_fails_by_name(rig, model):
    await rig.kill_server(lambda: shutil.rmtree(rig.state / "live"))
    with pytest.raises(UserError, match=r"journal\.db is missing"):
        await rig.submit(model, STEP)


@pytest.mark.parametrize("harm", damage.HARMS)
@pytest.mark.parametrize("name", ["secret", "id"])
async def test_no_work_depends_on_the_secret_or_the_journals_id(rig, model, name, harm):
    idle = await rig.engine.sessions.create(ME)
    secret = rig.engine.secret
    await rig.kill_server(lambda: harm(file(rig, name), random.Random(0)))
    assert (rig.engine.secret != secret) == (name == "secret")
    assert len(rig.engine.secret) >= 16
    assert await rig.weight(model) == 3
    await rig.model(session=idle)


async def test_the_secret_can_change_before_a_released_folder_is_first_opened(rig, model):
    def as_released_without_its_secret():
        for name in ("secret", "id", "journal.db-commits", "tinsmith.db-commits"):
            file(rig, name).unlink()

    await rig.kill_server(as_released_without_its_secret)
    assert await rig.weight(model) == 3


async def test_a_corrupt_origin_fails_its_model_by_name_and_keeps_its_files(rig, model):
    other = await rig.model()
    pending = await rig.submit(model, STEP, 9)
    await rig.kill_server(lambda: corrupt(rig, model, "origin"))
    with pytest.raises(UserError, match=f"origin of {model} is corrupt"):
        await rig.submit(model, STEP, 3)
    assert "is corrupt" in (await rig.outcome(pending)).message
    assert (await rig.engine.runs.get(ME, model)).run.corrupted
    assert len(rig.folders("models")) == 1
    assert await rig.weight(other) == 1


async def test_in_flight_samplers_never_go_back_because_the_newest_is_corrupt(rig, model):
    first = await rig.sampler(model, inflight=True)
    await rig.do(model, forward([3]), STEP)
    newest = await rig.sampler(model, inflight=True)
    await rig.settled()
    await rig.kill_server(lambda: corrupt(rig, newest, "sampler"))
    for sampler in (first, newest):
        with pytest.raises(UserError, match=f"sampler of {newest} is corrupt"):
            await rig.sample(sampler)
    assert len(rig.folders("snapshots")) >= 1
    await rig.sampler(model, inflight=True)
    assert await rig.sampler_weight(first) == 7


async def test_a_corrupt_outcome_or_upload_is_named(rig, model):
    upload = await rig.engine.uploads.start(ME, ModelSpec(4))

    def harm():
        corrupt(rig, f"{model}:2", "outcome")
        corrupt(rig, f"upload:{upload.id}", "upload")
        (file(rig, "uploads") / upload.id).mkdir()

    await rig.kill_server(harm)
    assert "is corrupt" in (await rig.outcome(f"{model}:2")).message
    with pytest.raises(UserError, match="is corrupt"):
        await rig.engine.uploads.finish(ME, upload.id)
    assert len(rig.folders("uploads")) == 1
    assert await rig.weight(model) == 3


async def test_a_model_never_goes_on_without_a_step_that_its_client_may_have_seen(rig, model):
    await rig.do(model, forward([3]), STEP)

    def harm():
        execute(file(rig, "journal.db"), "DELETE FROM entries WHERE name = ? AND kind != 'request'", f"{model}:4")
        corrupt(rig, f"{model}:4", "request")

    await rig.engine.runtime.journal.write({})
    await rig.kill_server(harm)
    assert "is corrupt" in (await rig.do(model, STEP)).message
    await rig.kill_server()
    assert "is corrupt" in (await rig.do(model, STEP)).message


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: path.with_name("tinsmith.db-wal").write_bytes(b""), "commits are lost"),
        (lambda path: execute(path, "UPDATE checkpoints SET public = 1"), "checksum"),
    ],
)
async def test_a_damaged_database_refuses_the_start_until_its_owner_accepts_it(rig, model, harm, cause):
    await rig.stop()
    await rig.start()
    await rig.save(model, "a")
    with pytest.raises(UserError, match=rf"tinsmith\.db is damaged: .*{cause}"):
        await rig.kill_server(lambda: harm(rig.state / "tinsmith.db"))
    (rig.state / "tinsmith.db-commits").unlink()
    await rig.start()
    await rig.kill_server()
    assert await rig.weight(model) == 3


async def test_a_refused_start_keeps_a_log_in_which_no_commit_is_whole(rig, model):
    log = rig.state / "tinsmith.db-wal"
    with pytest.raises(UserError, match="is damaged"):
        await rig.kill_server(lambda: log.write_bytes(log.read_bytes()[:100]))
    assert log.stat().st_size == 100
