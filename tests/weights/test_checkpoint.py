import dataclasses
import errno
import json
import os
import weakref

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.models import tiny_model
from tinsmith.errors import UserError
from tinsmith.weights import checkpoint
from tinsmith.weights.architecture import read_architecture
from tinsmith.weights.checkpoint import MANIFEST, map_part, read_manifest, write_checkpoint
from tinsmith.weights.parameters import ModelSpec, trainable_shapes

SPEC = ModelSpec(rank=4, seed=-7, train_attn=False, alpha=5.5)
PARTS = ("weights", "first_moments")
LIMIT = 6000


@pytest.fixture
def arch(monkeypatch):
    monkeypatch.setattr(checkpoint, "SHARD_BYTES", LIMIT)
    return read_architecture(tiny_model("llama"))


def stream(arch):
    generator = np.random.default_rng(0)
    for part in PARTS:
        for name, shape in trainable_shapes(arch, SPEC).items():
            yield part, name, generator.random(shape[::-1], np.float32).T


@pytest.fixture
def saved(tmp_path, arch):
    write_checkpoint(tmp_path / "saved", "base", arch, SPEC, 3, stream(arch))
    return tmp_path / "saved"


def test_what_is_written_is_read_back(saved, arch):
    manifest = read_manifest(saved)
    assert (manifest.base_model, manifest.spec, manifest.steps, manifest.parts) == ("base", SPEC, 3, PARTS)
    assert manifest.size == sum(path.stat().st_size for path in saved.glob("*.safetensors"))
    manifest.require(arch, PARTS)
    parts = {part: map_part(saved, part) for part in PARTS}
    for part, name, tensor in stream(arch):
        np.testing.assert_array_equal(parts[part].pop(name), tensor)
    assert not any(parts.values())


def test_shards_are_bounded_and_the_safetensors_library_reads_them(saved):
    ours = map_part(saved, "weights")
    shards = [load_file(path) for path in saved.glob("weights-*")]
    assert len(shards) > 3
    for shard in shards:
        assert len(shard) == 1 or sum(tensor.nbytes for tensor in shard.values()) <= LIMIT
        for name, tensor in shard.items():
            np.testing.assert_array_equal(ours.pop(name), tensor)
    assert not ours


def test_the_writer_lets_go_of_what_it_has_written(tmp_path, arch):
    seen, held = [], []

    def watched():
        for entry in stream(arch):
            held.append(sum(tensor().nbytes for tensor in seen if tensor() is not None))
            seen.append(weakref.ref(entry[2]))
            yield entry

    write_checkpoint(tmp_path / "saved", "base", arch, SPEC, 0, watched())
    assert max(held) < 3 * LIMIT < read_manifest(tmp_path / "saved").size / 4


@pytest.mark.parametrize("name", ["weights-00001.safetensors", MANIFEST])
@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_file_is_named(saved, name, damage):
    content = (saved / name).read_bytes()
    (saved / name).unlink()
    if damage == "flip":
        flipped = content.replace(b'"steps": 3', b'"steps": 2') if name == MANIFEST else content[:-1] + b"\0"
        (saved / name).write_bytes(flipped)
    elif damage == "cut":
        (saved / name).write_bytes(content[:-4])
    with pytest.raises(UserError, match=name):
        map_part(saved, "weights")


def test_a_newer_version_is_refused(saved):
    (saved / MANIFEST).write_text(json.dumps({"version": 3}))
    with pytest.raises(UserError, match="format version 3"):
        read_manifest(saved)


def test_another_architecture_or_a_missing_part_is_refused(saved, arch):
    with pytest.raises(UserError, match="num_kv_heads is 2; this model's is 4"):
        read_manifest(saved).require(dataclasses.replace(arch, num_kv_heads=4))
    with pytest.raises(UserError, match="no second moments"):
        read_manifest(saved).require(arch, ["second_moments"])


def test_a_full_disk_is_said_and_leaves_nothing(tmp_path, arch, monkeypatch):
    def fsync(descriptor):
        if len(list((tmp_path / "saved").iterdir())) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(UserError, match="No space left"):
        write_checkpoint(tmp_path / "saved", "base", arch, SPEC, 0, stream(arch))
    assert not list(tmp_path.iterdir())


def test_an_incomplete_model_is_not_saved(tmp_path, arch):
    with pytest.raises(ValueError, match="came without"):
        write_checkpoint(tmp_path / "saved", "base", arch, SPEC, 0, list(stream(arch))[1:])
    assert not list(tmp_path.iterdir())


def test_an_existing_checkpoint_is_not_overwritten(saved, arch):
    with pytest.raises(UserError, match="already exists"):
        write_checkpoint(saved, "other", arch, SPEC, 0, stream(arch))
    assert read_manifest(saved).base_model == "base"
