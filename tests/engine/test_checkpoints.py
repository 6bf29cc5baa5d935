"""The rules of named checkpoints."""

import pytest
import sqlalchemy as sa

from tests.engine.rig import ME, STEP, STRANGER, eventually, forward
from tinsmith.engine.catalog import exports
from tinsmith.engine.outcomes import Failure
from tinsmith.engine.requests import Load, SaveCheckpoint
from tinsmith.errors import NotFoundError, UserError
from tinsmith.weights.parameters import ModelSpec

pytestmark = pytest.mark.anyio


def blobs(rig):
    return list(rig.state.glob("checkpoints/*"))


async def test_a_name_is_replaced_only_on_request_and_in_order(rig):
    model = await rig.model()
    path = await rig.save(model, "a", user_metadata={"k": "v"})
    assert "overwrite=True" in (await rig.do(model, SaveCheckpoint("weights", "a"))).message
    overwrite = SaveCheckpoint("weights", "a", overwrite=True)
    await rig.do(model, overwrite, forward([2]), STEP, overwrite, STEP, Load(path, optimizer=True))
    assert await rig.weight(model) == 3
    assert (await rig.engine.checkpoints.get(ME, path)).user_metadata is None
    assert len(blobs(rig)) == 1


async def test_bad_names_and_lifetimes_fail_and_odd_names_stay_in_the_store(rig):
    model = await rig.model()
    for name in ("../x", "..", "a/b", "a\\b", "", "a?b", "a\n", "x" * 256):
        assert "cannot name a checkpoint" in (await rig.do(model, SaveCheckpoint("weights", name))).message
    for options in ({"ttl_seconds": 0}, {"ttl_seconds": 10**30}, {"recipients": ("nonsense",)}):
        assert (await rig.do(model, SaveCheckpoint("external_weights", "a", **options))).by_user
    assert not rig.commands("Save")
    await rig.save(model, "..é *:~")
    assert [folder.name.isalnum() for folder in blobs(rig)] == [True]


async def test_a_failed_load_leaves_the_model_as_it_was(rig):
    model = await rig.model()
    path = await rig.save(model, "a", "sampler_weights")
    await rig.do(model, forward([2]), STEP, forward([3]))
    assert "no optimiser state" in (await rig.do(model, Load(path, optimizer=True))).message
    assert "does not exist" in (await rig.do(model, Load(path + "x", optimizer=False))).message
    (blobs(rig)[0] / "model.json").write_text("")
    for failure in (await rig.do(model, Load(path, optimizer=False)), await rig.sample(await rig.base_sampler(path))):
        assert failure.message.startswith(f"{path} cannot be loaded")
    assert (await rig.do(model, STEP)).metrics == {"grad_norm": 3}

    resuming = await rig.engine.training.resume(ME, rig.session, 50, path, False)
    assert "corrupt" in (await rig.outcome(resuming)).message
    await rig.kill_server()
    assert isinstance(await rig.do(f"{rig.session}:train:50", STEP), Failure)


async def test_a_database_that_fails_for_a_while_leaves_no_files_behind_and_loses_no_curve(rig):
    def refuse_changes(connection, cursor, statement, *_):
        if statement.startswith(("INSERT", "UPDATE")):
            raise OSError("The disk is full.")

    model, database = await rig.model(), rig.engine.runs._table._db.engine
    kept = await rig.save(model, "kept")
    sa.event.listen(database, "before_cursor_execute", refuse_changes)
    assert "database failed" in (await rig.do(model, STEP, SaveCheckpoint("weights", "a"))).message
    with pytest.raises(UserError, match="database failed"):
        await rig.engine.runs.flush()
    sa.event.remove(database, "before_cursor_execute", refuse_changes)
    await rig.engine.checkpoints.sweep()
    assert [folder.name for folder in blobs(rig)] == [(await rig.engine.checkpoints.get(ME, kept)).blob]
    assert len(await rig.engine.runs.history(ME, model)) == 1


async def test_a_lifetime_really_ends_unless_it_is_lifted(rig):
    model, checkpoints = await rig.model(), rig.engine.checkpoints
    kept, doomed = await rig.save(model, "kept", ttl_seconds=3600), await rig.save(model, "doomed")
    await checkpoints.set_ttl(ME, kept, None)
    await checkpoints.set_ttl(ME, doomed, 1)
    await eventually(lambda: len(blobs(rig)) == 1)
    with pytest.raises(NotFoundError):
        await checkpoints.get(ME, doomed)
    assert [(one.path, one.expires) for one in await checkpoints.of_run(ME, model)] == [(kept, None)]


async def test_a_published_checkpoint_can_be_read_and_copied_but_not_changed_by_others(rig):
    model, checkpoints = await rig.model(), rig.engine.checkpoints
    path = await rig.save(model, "a", user_metadata={"k": "v"})
    await rig.save(model, "private", "sampler_weights")
    await checkpoints.publish(ME, path, True)
    assert [one.path for one in await checkpoints.of_run(STRANGER, model)] == [path]
    assert [one.path for one in await checkpoints.search(STRANGER, published_too=True)] == [path]
    with pytest.raises(NotFoundError):
        await checkpoints.delete(STRANGER, path)

    (copy,) = {await checkpoints.copy(STRANGER, path, project_id="p", idempotency_key="once") for _ in range(2)}
    assert [one.path for one in await checkpoints.search(STRANGER, project_ids=["p"], kind="weights")] == [copy]
    assert (await rig.engine.runs.page(STRANGER, 9, 0, "p")).items[0].last_checkpoint.path == copy
    await checkpoints.delete(ME, path)
    assert len(blobs(rig)) == 2
    await checkpoints.delete(STRANGER, copy)
    assert len(blobs(rig)) == 1


async def test_a_copy_cannot_enter_an_existing_run(rig):
    created = await rig.engine.training.create(ME, rig.session, 3, ModelSpec(4))
    path = await rig.save((await rig.outcome(created)).model_id, "a")
    with pytest.raises(UserError, match="already exists"):
        await rig.engine.checkpoints.copy(ME, path, session_id=rig.session, model_seq_id=3)
    copies = {await rig.engine.checkpoints.copy(ME, path, session_id=rig.session, model_seq_id=4) for _ in range(2)}
    assert copies == {f"tinker://{rig.session}:train:4/weights/a"}


async def test_an_upload_is_bounded_and_survives_a_restart(rig):
    async def chunks(count):
        for _ in range(count):
            yield bytes(1 << 20)

    upload = await rig.engine.uploads.start(ME, ModelSpec(4))
    config, tensors = upload.files
    await rig.engine.uploads.receive(ME, upload.id, config, chunks(1))
    await rig.kill_server()
    with pytest.raises(UserError, match="is over"):
        await rig.engine.uploads.receive(ME, upload.id, tensors, chunks(100))
    with pytest.raises(NotFoundError):
        await rig.engine.uploads.receive(ME, upload.id, "../x", chunks(1))
    with pytest.raises(UserError, match=f"lacks {tensors}"):
        await rig.engine.uploads.finish(ME, upload.id)


async def test_finishing_an_upload_can_be_repeated_after_a_kill(rig, monkeypatch):
    async def chunks():
        yield b"{}"

    monkeypatch.setattr(exports, "import_files", lambda *_: ModelSpec(4))
    upload = await rig.engine.uploads.start(ME, ModelSpec(4))
    for name in upload.files:
        await rig.engine.uploads.receive(ME, upload.id, name, chunks())
    path = await rig.engine.uploads.finish(ME, upload.id)
    await rig.kill_server()
    assert await rig.engine.uploads.finish(ME, upload.id) == path
