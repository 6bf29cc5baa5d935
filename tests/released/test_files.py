"""The release's checkpoints, converted model and keys file open, and the same with a newer version are refused."""

import json
import re
import shutil

import pytest
from safetensors.numpy import load_file

from tests.api.helpers import datum
from tests.released.checks import assert_as_recorded, scores_of, tinsmith
from tests.released.client import TOKENS
from tests.released.fixtures import DATA, KEYS, VARIANTS, contents, unpack
from tests.support.reference import Reference, load_model
from tinsmith.api.keys import KeyFile, digest
from tinsmith.errors import UserError
from tinsmith.launch import LocalServer, connect
from tinsmith.weights.architecture import read_architecture
from tinsmith.weights.checkpoint import read_manifest
from tinsmith.weights.merge import differences, merge

NEWER = 1000


def make_newer(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": NEWER}))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_checkpoint_of_each_family_merges_to_what_peft_computes(models, tmp_path, variant):
    checkpoint = models / variant / "checkpoint"
    base = models / variant / "model"
    spec = read_manifest(checkpoint).spec
    reference = Reference(base, spec, load_file(checkpoint / "weights-00000.safetensors"))
    merge(checkpoint, tmp_path / "merged", base)
    assert_as_recorded(scores_of(load_model(tmp_path / "merged", spec.head)), scores_of(reference.model))


@pytest.mark.parametrize("variant", VARIANTS[:-1])
def test_a_checkpoint_fits_its_own_architecture_and_no_other(models, variant):
    manifest = read_manifest(models / variant / "checkpoint")
    manifest.require(read_architecture(models / variant / "model"))
    for other in set(VARIANTS[:-1]) - {variant}:
        with pytest.raises(UserError, match="was trained on"):
            manifest.require(read_architecture(models / other / "model"))


def test_a_converted_model_merges_back_to_the_original(base_folder, tmp_path):
    merge(unpack("converted", tmp_path), tmp_path / "back")
    assert not differences(tmp_path / "back", base_folder)


@pytest.mark.slow
def test_a_converted_model_is_served_by_megatron(base_folder, tmp_path):
    with LocalServer(str(unpack("converted", tmp_path)), "--backend", "megatron") as server:
        trainer = connect(server.url).create_lora_training_client(server.base_model, rank=2).result()
        output = trainer.forward([datum(TOKENS)], "cross_entropy").result().loss_fn_outputs[0]
    assert_as_recorded(output["logprobs"].to_numpy().tolist(), scores_of(load_model(base_folder)))


def test_a_keys_file_keeps_its_keys_when_one_is_added(tmp_path):
    keys = KeyFile(shutil.copyfile(DATA / "keys.json", tmp_path / "keys.json"))
    carol = keys.create("carol")
    users = [keys.find(digest(key)).user for key in (KEYS["alice"], KEYS["bob"], carol)]
    assert users == ["alice", "bob", "carol"]
    assert keys.find(digest(KEYS["revoked"])) is None
    assert [key.id for key in keys.read()] == [1, 2, 3, 4]
    assert keys.read()[1].note == "An example: bob"


def test_a_newer_checkpoint_is_refused_and_left_alone(models, base_folder, tmp_path):
    checkpoint = shutil.copytree(models / "qwen3" / "checkpoint", tmp_path / "checkpoint")
    make_newer(checkpoint / "checkpoint.json")
    stored = contents(tmp_path)
    with pytest.raises(UserError, match=f"{re.escape(str(checkpoint))}.* version {NEWER}"):
        merge(checkpoint, tmp_path / "merged", base_folder)
    assert contents(tmp_path) == stored


def test_a_newer_converted_model_is_refused_and_left_alone(tmp_path):
    converted = unpack("converted", tmp_path)
    make_newer(converted / "megatron.json")
    stored = contents(tmp_path)
    with pytest.raises(UserError, match=f"{re.escape(str(converted))}.* version {NEWER}"):
        merge(converted, tmp_path / "back")
    assert contents(tmp_path) == stored


@pytest.mark.parametrize("command", ["keys create carol", "serve --base-model unused --port 0"])
def test_a_newer_keys_file_is_refused_and_left_alone(hub_env, tmp_path, command):
    keys = shutil.copyfile(DATA / "keys.json", tmp_path / "keys.json")
    make_newer(keys)
    stored = keys.read_bytes()
    printed = tinsmith(*command.split(), "--api-keys", keys, env=hub_env, cwd=tmp_path, status=1)
    assert re.search(f"keys.json.* version {NEWER}", printed)
    assert keys.read_bytes() == stored
