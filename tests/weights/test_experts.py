"""Reading a mixture of experts from each form of file."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.expert_files import FORMS, in_form
from tests.support.models import MIXTURES, tiny_model
from tests.support.reference import Reference
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.weights.base_model import fetch_served_model, map_weights
from tinsmith.weights.experts import ExpertStack, read_flat
from tinsmith.weights.identity import fingerprint
from tinsmith.weights.parameters import stored_shapes

UP = "model.layers.0.mlp.experts.up_proj.weight"


def read(folder):
    return map_weights(folder, stored_shapes(read_description(folder)))


@pytest.mark.parametrize(("variant", "form"), FORMS)
def test_every_form_gives_what_transformers_reads_and_one_fingerprint(variant, form, tmp_path):
    folder = in_form(variant, form, tmp_path / "model")
    tensors = read(folder)
    assert isinstance(tensors[UP], ExpertStack) == (form == "separate")
    np.testing.assert_equal(tensors, Reference(folder).read())
    assert fingerprint(folder) == fingerprint(tiny_model(variant))
    whole = np.asarray(tensors[UP]).reshape(-1)
    for run in (slice(0, len(whole)), slice(5, 9), slice(1500, 5000)):
        np.testing.assert_array_equal(read_flat(tensors[UP], run), whole[run])


@pytest.mark.parametrize("region", [(), 3, -1, slice(2, 4), (slice(4, 4),), (slice(1, 3), slice(None), slice(2, 5))])
def test_a_stack_reads_only_the_experts_of_a_region(region):
    whole = np.arange(8 * 4 * 6).reshape(8, 4, 6)
    asked = []
    stack = ExpertStack(whole.shape, whole.dtype, lambda number: asked.append(number) or whole[number])
    np.testing.assert_array_equal(stack[region], whole[region], strict=True)
    assert len(asked) == np.arange(8)[region[:1] if isinstance(region, tuple) else region].size


def test_a_missing_or_misshapen_expert_is_named(tmp_path):
    file = in_form("qwen3-moe", "separate", tmp_path / "model") / "model.safetensors"
    tensors = load_file(file)
    name = "model.layers.2.mlp.experts.5.down_proj.weight"
    save_file(tensors | {name: tensors[name][:1]}, file)
    with pytest.raises(UserError, match=rf"{name} in .* has the shape \(1, 24\)"):
        read(file.parent)
    del tensors[name]
    save_file(tensors, file)
    with pytest.raises(UserError, match=f"lack the tensor {name}"):
        read(file.parent)


@pytest.mark.parametrize("variant", MIXTURES)
@pytest.mark.parametrize("layers", [None, 4])
def test_random_experts_differ(variant, layers, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    bare = shutil.copytree(tiny_model(variant), tmp_path / "bare", ignore=shutil.ignore_patterns("model*"))
    folder = fetch_served_model(str(bare), None, random_weights=True, tiny_layers=layers)
    arch = read_description(folder)
    for name, tensor in read(folder).items():
        values = tensor.astype(np.float32)
        assert values.shape == arch.tensors[name].shape and np.abs(values).max() < 2
        if arch.tensors[name].by_expert or name.endswith("sinks"):
            assert len(np.unique(values, axis=0)) == len(values)
