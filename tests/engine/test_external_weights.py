"""Exported and uploaded adapters are checked whenever they are used."""

import asyncio
import shutil

import numpy as np
import pytest

from tests.engine.rig import ME
from tests.support.hub import fine_tuned
from tests.support.models import tiny_model
from tinsmith.engine.catalog.checkpoints import Source
from tinsmith.engine.requests import SaveCheckpoint
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.store.offline import fetched_checkpoint
from tinsmith.weights.checkpoint import write_checkpoint
from tinsmith.weights.identity import identity_of
from tinsmith.weights.parameters import ModelSpec, trainable_shapes
from tinsmith.weights.peft import ADAPTER_FILES, CONFIG, TENSORS, export_adapter

pytestmark = pytest.mark.anyio
BASE = tiny_model("qwen3")
SPEC = ModelSpec(4)


def checkpoint_of(base, folder):
    arch = read_description(base)
    entries = (("weights", name, np.ones(shape, np.float32)) for name, shape in trainable_shapes(arch, SPEC).items())
    write_checkpoint(folder, str(base), arch, SPEC, 0, entries, identity_of(str(base), base))
    return folder


async def put(rig, upload, adapter):
    async def chunks(name):
        yield (adapter / name).read_bytes()

    for name in ADAPTER_FILES:
        await rig.engine.uploads.receive(ME, upload.id, name, chunks(name))


async def started_upload(rig, folder, base=BASE):
    export_adapter(checkpoint_of(base, folder / "checkpoint"), folder / "adapter")
    upload = await rig.engine.uploads.start(ME, SPEC)
    await put(rig, upload, folder / "adapter")
    return upload


async def exported(rig, folder):
    request = SaveCheckpoint("external_weights", "a")
    saved = await rig.engine.checkpoints.commit(ME, await rig.model(), request, "b", checkpoint_of(BASE, folder / "c"))
    return saved.path


async def uploaded(rig, folder):
    return await rig.engine.uploads.finish(ME, (await started_upload(rig, folder)).id)


async def copied(rig, folder):
    return await rig.engine.checkpoints.copy(ME, await exported(rig, folder))


def damage(file):
    """In a way that leaves the file well-formed."""
    content = file.read_bytes()
    if file.name == CONFIG:
        file.write_bytes(content.replace(b'"lora_alpha": 3', b'"lora_alpha": 2'))
    else:
        file.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    assert file.read_bytes() != content


@pytest.mark.parametrize("make", [exported, uploaded, copied])
async def test_a_damaged_or_missing_file_is_named_by_every_way_out(rig, tmp_path, make):
    catalog = rig.engine.checkpoints
    path = await make(rig, tmp_path)
    checkpoint = await catalog.get(ME, path)
    assert sorted(await catalog.files(ME, path)) == sorted(ADAPTER_FILES)
    for name in ADAPTER_FILES:
        file = rig.state / "checkpoints" / checkpoint.blob / name
        intact = file.read_bytes()
        assert b"".join([block async for block in await catalog.read(ME, path, name)]) == intact
        for harm in (damage, type(file).unlink):
            harm(file)
            for way in (
                catalog.read(ME, path, name),
                catalog.archive(ME, path),
                catalog.fetch(Source.of(checkpoint), tmp_path / "fetched"),
                asyncio.to_thread(fetched_checkpoint(path, rig.state, None, None).__enter__),
            ):
                with pytest.raises(UserError, match=f"{name} is (corrupt|missing)"):
                    await way
        file.write_bytes(intact)
    await catalog.fetch(Source.of(checkpoint), tmp_path / "fetched")


async def test_a_file_that_is_damaged_before_its_upload_finishes_can_be_put_again(rig, tmp_path):
    upload = await started_upload(rig, tmp_path)
    await rig.kill_server(lambda: damage(rig.folders("uploads")[0] / TENSORS))
    with pytest.raises(UserError, match=f"{TENSORS} was damaged"):
        await rig.engine.uploads.finish(ME, upload.id)
    await put(rig, upload, tmp_path / "adapter")
    shutil.rmtree(rig.folders("uploads")[0] / "checksums")  # As the first release left it.
    await rig.engine.uploads.finish(ME, upload.id)


async def test_an_export_from_other_base_weights_is_uploaded_only_on_purpose(rig, tmp_path):
    upload = await started_upload(rig, tmp_path, fine_tuned(tmp_path / "tuned"))
    with pytest.raises(UserError, match=r"trained on .*tuned.*--allow-other-base"):
        await rig.engine.uploads.finish(ME, upload.id)
    await rig.stop()
    await rig.start(allow_other_base=True)
    await rig.engine.uploads.finish(ME, upload.id)
