"""What the fingerprint of a base model notices, and how checkpoints, exports and `merge` use it."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from peft import PeftModel
from safetensors.numpy import load_file, save_file

from tests.released.fixtures import unpack
from tests.support.hub import NAME, fine_tuned
from tests.support.models import tiny_model
from tests.support.reference import load_model
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.weights import peft
from tinsmith.weights.base_model import fetch_model, map_weights
from tinsmith.weights.checkpoint import read_manifest, write_checkpoint
from tinsmith.weights.identity import fingerprint, identity_of
from tinsmith.weights.merge import differences, merge, write_model
from tinsmith.weights.parameters import ModelSpec, random_weights, stored_shapes

BASE = tiny_model("qwen3")
ARCH = read_description(BASE)
CONFIG = json.loads((BASE / "config.json").read_text())


def rewritten(folder, change=lambda name, tensor: tensor, config=CONFIG):
    """The base model in one file, in place of several."""
    tensors = map_weights(BASE, stored_shapes(ARCH)).items()
    write_model(folder, BASE, config, ((name, change(name, tensor)) for name, tensor in tensors))
    return folder


def saved(kind, folder, name):
    """An adapter that changes nothing, as a checkpoint or as an export."""
    spec = ModelSpec(2, train_unembed=False)
    entries = (("weights", *entry) for entry in zero_adapter(spec).items())
    write_checkpoint(folder / "checkpoint", name, ARCH, spec, 0, entries, identity_of(name, fetch_model(name)))
    peft.export_adapter(folder / "checkpoint", folder / "export")
    return folder / kind


def zero_adapter(spec):
    first = dict(random_weights(ARCH, spec))
    shapes = peft.trainable_shapes(ARCH, spec)
    return {name: first.get(name, np.zeros(shape, np.float32)) for name, shape in shapes.items()}


def test_the_same_values_have_one_fingerprint_in_any_files_and_any_wider_type(tmp_path):
    assert fingerprint(rewritten(tmp_path / "one-file")) == fingerprint(BASE)
    rope = CONFIG["rope_parameters"] | {"rope_theta": int(CONFIG["rope_parameters"]["rope_theta"])}
    respelt = rewritten(tmp_path / "respelt", config=CONFIG | {"rope_parameters": rope, "use_cache": False})
    assert fingerprint(respelt) == fingerprint(BASE)
    narrow = rewritten(tmp_path / "narrow", lambda _, tensor: tensor.astype(ml_dtypes.bfloat16))
    widened = rewritten(tmp_path / "wide", lambda _, tensor: tensor.astype(ml_dtypes.bfloat16).astype(np.float32))
    assert fingerprint(narrow) == fingerprint(widened) != fingerprint(BASE)


def test_a_converted_model_has_the_fingerprint_of_its_source_and_that_never_changes(tmp_path):
    source = unpack("models", tmp_path) / "qwen3" / "model"
    assert fingerprint(unpack("converted", tmp_path)) == fingerprint(source) == "034d7f51389470efab59cf5716bdde2f"


def test_a_change_to_any_one_tensor_or_to_the_architecture_shows(tmp_path):
    found = {fingerprint(BASE), fingerprint(rewritten(tmp_path / "eps", config=CONFIG | {"rms_norm_eps": 1e-3}))}
    for changed in stored_shapes(ARCH):

        def nudge(name, tensor, changed=changed):
            return np.nextafter(tensor, np.float32(9)) if name == changed else tensor

        found.add(fingerprint(rewritten(tmp_path / changed, nudge)))
    assert len(found) == 2 + len(stored_shapes(ARCH))


def test_a_revision_is_a_branch_or_a_commit_of_a_hub_model(hub, tmp_path):
    first = hub.push(BASE)
    tuned = hub.push(fine_tuned(tmp_path / "tuned"), "tuned")
    for revision, commit in {None: first, "tuned": tuned, first: first}.items():
        assert identity_of(NAME, fetch_model(NAME, revision=revision)).commit == commit
    assert fingerprint(fetch_model(NAME)) == fingerprint(BASE)
    with pytest.raises(UserError, match="has no revision typo"):
        fetch_model(NAME, revision="typo")
    with pytest.raises(UserError, match="only a hub model has a revision"):
        fetch_model(str(BASE), revision="main")


@pytest.mark.parametrize("kind", ["checkpoint", "export"])
def test_merge_takes_the_commit_that_was_trained_on_after_main_has_moved(hub, tmp_path, kind):
    first = hub.push(BASE)
    source = saved(kind, tmp_path, NAME)
    assert read_manifest(tmp_path / "checkpoint").base_identity.commit == first
    assert json.loads((tmp_path / "export" / peft.CONFIG).read_text())["revision"] == first
    second = hub.push(fine_tuned(tmp_path / "tuned"))
    for number, base_model in enumerate([None, NAME, BASE]):
        merge(source, tmp_path / f"merged-{number}", base_model)
        assert not differences(tmp_path / f"merged-{number}", BASE)
    with pytest.raises(UserError, match=f"{first}.*{second}.*--revision {first}.*--allow-other-base"):
        merge(source, tmp_path / "other", revision="main")
    merge(source, tmp_path / "other", revision="main", allow_other_base=True)
    assert not differences(tmp_path / "other", tmp_path / "tuned")


def test_peft_loads_an_export_and_finds_the_commit_that_it_was_trained_on(hub, tmp_path):
    hub.push(BASE)
    export = saved("export", tmp_path, NAME)
    hub.push(fine_tuned(tmp_path / "tuned"))
    model = PeftModel.from_pretrained(load_model(BASE), export)
    assert fingerprint(fetch_model(NAME, revision=model.peft_config["default"].revision)) == fingerprint(BASE)


@pytest.mark.parametrize("kind", ["checkpoint", "export"])
def test_merge_does_not_mistake_a_relative_path(tmp_path, monkeypatch, kind):
    shutil.copytree(BASE, tmp_path / "here" / "m")
    fine_tuned(tmp_path / "there" / "m")
    monkeypatch.chdir(tmp_path / "here")
    source = saved(kind, tmp_path, "./m")
    monkeypatch.chdir(tmp_path / "there")
    merge(source, tmp_path / "merged")
    assert not differences(tmp_path / "merged", BASE)

    (tmp_path / "here").rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"here/m.*another base model.*there/m"):
        merge(source, tmp_path / "refused")
    monkeypatch.chdir(tmp_path / "moved")
    merge(source, tmp_path / "after-the-move")


@pytest.mark.parametrize("dtype", [np.float64, np.int8, bool])
def test_a_tensor_of_an_unknown_type_is_named_and_never_dropped(tmp_path, dtype):
    adapter = saved("export", tmp_path, str(BASE))
    tensors = load_file(adapter / peft.TENSORS)
    save_file(
        {name: one.astype(dtype) if ".mlp." in name else one for name, one in tensors.items()}, adapter / peft.TENSORS
    )
    with pytest.raises(UserError, match=r"mlp.* has the type (F64|I8|BOOL)"):
        peft.import_adapter(adapter, tmp_path / "imported", str(BASE), ARCH)

    model = rewritten(tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    save_file(tensors | {"unused": np.ones(1, dtype)}, model / "model.safetensors")
    assert fingerprint(model) == fingerprint(BASE)
    save_file(tensors | {"model.norm.weight": np.ones(64, dtype)}, model / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.norm\.weight .* has the type"):
        fingerprint(model)
