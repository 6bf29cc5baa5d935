import dataclasses
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from tests.contract.tools import FULL, LORA, OTHER_LORA, UNEVEN_LORA, VALUE, trained_weights
from tests.support.models import tiny_model
from tests.support.reference import ATTENTION, MLP, Reference, add_lora, load_model
from tests.weights.helpers import assert_is_trained, assert_same_function, trained_checkpoint
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.samplers.remote.snapshots import SnapshotStore
from tinsmith.weights import peft_config
from tinsmith.weights.checkpoint import map_part
from tinsmith.weights.merge import merge
from tinsmith.weights.parameters import ModelSpec
from tinsmith.weights.peft import ADAPTER_FILES, CONFIG, TENSORS, export_adapter, import_adapter
from tinsmith.weights.peft_config import UNDERSTOOD

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:.*_pattern keys did not match")
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def take_in(adapter, base):
    manifest = import_adapter(adapter, adapter.with_name("imported"), str(base), read_description(base))
    return manifest.spec, map_part(adapter.with_name("imported"), "weights")


def saved_by_peft(folder, base, **config):
    torch.manual_seed(0)
    model = add_lora(load_model(base), init_lora_weights=False, r=4, lora_alpha=3, **config)
    model.save_pretrained(folder)
    return model.get_base_model()


@pytest.mark.parametrize(
    ("variant", "spec"),
    [("qwen3", LORA), ("llama", OTHER_LORA), ("qwen2", ModelSpec(4, train_attn=False, alpha=1.5)), ("qwen3", VALUE)],
)
def test_an_export_loads_in_peft_unchanged_and_comes_back(tmp_path, variant, spec):
    base, adapter = tiny_model(variant), tmp_path / "adapter"
    export_adapter(trained_checkpoint(tmp_path / "checkpoint", base, spec), adapter)
    assert {path.name for path in adapter.iterdir()} == set(ADAPTER_FILES)
    assert_is_trained(peft.PeftModel.from_pretrained(load_model(base, spec.head), adapter).get_base_model(), base, spec)
    back, weights = take_in(adapter, base)
    np.testing.assert_equal(weights, trained_weights(base, spec))
    assert (back.rank, back.alpha, back.head, back.train_attn) == (spec.rank, spec.alpha, spec.head, spec.train_attn)


def test_a_whole_model_is_no_adapter(tmp_path):
    with pytest.raises(UserError, match="tinsmith merge"):
        export_adapter(trained_checkpoint(tmp_path / "checkpoint", tiny_model("qwen3"), FULL), tmp_path / "adapter")


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (dict(target_modules="all-linear", task_type="CAUSAL_LM"), (True, True, False)),
        (dict(target_modules=ATTENTION, use_rslora=True), (True, False, False)),
        (dict(target_modules=[*MLP, "lm_head"]), (False, True, True)),
    ],
)
def test_an_adapter_made_by_peft_keeps_its_function(tmp_path, config, flags):
    base = tiny_model("qwen3")
    original = saved_by_peft(tmp_path / "adapter", base, **config)
    spec, weights = take_in(tmp_path / "adapter", base)
    assert (spec.train_attn, spec.train_mlp, spec.train_unembed) == flags
    assert_same_function(Reference(base, spec, weights).model, original)


def test_unchanged_copies_of_the_embedding_layers_are_passed_over(tmp_path):
    base = tiny_model("llama")
    model = add_lora(load_model(base), init_lora_weights=False, r=4)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    assert_same_function(Reference(base, *take_in(tmp_path / "adapter", base)).model, model.get_base_model())


def check_every_way_through(folder, base, **config):
    """In as PEFT made it, and out again: as an adapter of the same shapes, and merged."""
    original = saved_by_peft(folder / "adapter", base, **config)
    spec, weights = take_in(folder / "adapter", base)
    stored = {name: tensor for name, tensor in load_file(folder / "adapter" / TENSORS).items() if "lora_" in name}
    np.testing.assert_equal(weights, stored)
    assert_same_function(Reference(base, spec, weights).model, original)
    export_adapter(folder / "imported", folder / "exported")
    again = peft.PeftModel.from_pretrained(load_model(base), folder / "exported").get_base_model()
    assert_same_function(again, original)
    assert shapes_of(again) == shapes_of(original)
    for source in ("adapter", "imported", "exported"):
        merge(folder / source, folder / f"merged-{source}")
        assert_same_function(load_model(folder / f"merged-{source}"), original)


def shapes_of(model):
    return {name: tensor.shape for name, tensor in model.named_parameters()}


@pytest.mark.parametrize(
    "config",
    [
        dict(lora_dropout=0.1),
        dict(target_modules=["o_proj", "up_proj"], layers_to_transform=[1, 2], exclude_modules=".*1.mlp.*"),
        dict(target_modules=r".*\.[03]\.self_attn\.[kv]_proj|lm_head", alpha_pattern={"^lm_head": 9}),
        dict(target_modules="all-linear", rank_pattern={r"1\.mlp\..*": 7, "up_proj": 1}, use_rslora=True),
    ],
    ids=["default", "layers", "expression", "patterns"],
)
def test_any_modules_layers_and_ranks_keep_their_function(tmp_path, config):
    check_every_way_through(tmp_path, tiny_model("qwen2"), **config)


NAMES = st.sampled_from(["q_proj", "v_proj", "0.self_attn.v_proj", "2.mlp.up_proj", "down_proj", "lm_head"])


@settings(max_examples=5, deadline=None, derandomize=True)
@given(
    target_modules=st.lists(NAMES, min_size=1, unique=True),
    rank_pattern=st.dictionaries(NAMES, st.integers(1, 9)),
    alpha_pattern=st.dictionaries(NAMES, st.integers(1, 9)),
    use_rslora=st.booleans(),
)
def test_drawn_adapters_keep_their_function(tmp_path_factory, **config):
    check_every_way_through(tmp_path_factory.mktemp("drawn"), tiny_model("llama"), **config)


@pytest.mark.parametrize(
    ("variant", "spec"), [("llama", LORA), ("llama", UNEVEN_LORA), ("qwen3", ModelSpec(4, train_unembed=False))]
)
def test_the_cookbook_merges_an_export_into_the_trained_model(tmp_path, variant, spec):
    from tinker_cookbook.weights import build_hf_model

    base = tiny_model(variant)
    export_adapter(trained_checkpoint(tmp_path / "checkpoint", base, spec), tmp_path / "adapter")
    build_hf_model(base_model=str(base), adapter_path=str(tmp_path / "adapter"), output_path=str(tmp_path / "merged"))
    assert_is_trained(load_model(tmp_path / "merged"), base, spec)


def test_an_inference_server_is_given_the_same_function_at_one_rank_and_scale(tmp_path):
    base = tiny_model("llama")
    store = SnapshotStore(tmp_path, read_description(base))
    folder = store.write(UNEVEN_LORA, trained_weights(base, UNEVEN_LORA).items()).adapter
    config = json.loads((folder / CONFIG).read_text())
    assert_is_trained(
        peft.PeftModel.from_pretrained(load_model(base), folder, config=peft.LoraConfig(**config)).get_base_model(),
        base,
        UNEVEN_LORA,
    )


def test_the_cookbook_refuses_to_merge_into_a_tied_output_layer(tmp_path):
    from tinker_cookbook.weights import build_hf_model

    base = tiny_model("qwen3")
    export_adapter(trained_checkpoint(tmp_path / "checkpoint", base, LORA), tmp_path / "adapter")
    with pytest.raises(Exception, match=r"lm_head\.weight.* does not exist"):
        build_hf_model(base_model=str(base), adapter_path=str(tmp_path / "adapter"), output_path=str(tmp_path / "out"))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    export_adapter(trained_checkpoint(folder / "checkpoint", tiny_model("llama"), LORA), folder / "adapter")
    return folder / "adapter"


@pytest.fixture
def adapter(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "adapter")


def edit(adapter, config=None, tensors=None):
    (adapter / CONFIG).write_text(json.dumps(json.loads((adapter / CONFIG).read_text()) | (config or {})))
    changed = load_file(adapter / TENSORS) | (tensors or {})
    save_file({name: tensor for name, tensor in changed.items() if tensor is not None}, adapter / TENSORS)


def test_the_hosted_services_name_for_the_output_layer_is_understood(adapter):
    weights = load_file(adapter / TENSORS)
    save_file({name.replace("lm_head", "model.unembed_tokens"): weights[name] for name in weights}, adapter / TENSORS)
    edit(adapter, {"target_modules": "all-linear"})
    np.testing.assert_equal(take_in(adapter, tiny_model("llama"))[1], weights)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"use_dora": True}, None, "use_dora"),
        ({"peft_type": "IA3"}, None, "peft_type"),
        ({"init_lora_weights": "pissa"}, None, "pissa"),
        ({"alpha_pattern": {"q_proj": 0}}, None, "alpha_pattern .* positive number"),
        ({"alpha_pattern": ["q_proj"]}, None, "alpha_pattern .* must be an object"),
        ({"rank_pattern": {"q_proj": 2.5}}, None, "rank_pattern .* positive integer"),
        ({"rank_pattern": {"q_proj": 2}}, None, "q_proj.lora_A.weight has the shape"),
        ({"rank_pattern": {"q_(proj": 8}}, None, "is no regular expression"),
        ({"rank_pattern": {"(q{9999}){9999}": 8}}, None, "has braces"),
        (None, {f"{QUERY}s.lora_A.weight": np.ones((8, 64), np.float32)}, "q_projs, which is no linear layer"),
        (None, {"base_model.model.model.unembed_tokens.lora_A.weight": np.ones((8, 64), np.float32)}, "twice"),
        ({"not_invented_yet": 1}, None, "not_invented_yet"),
        ({"lora_alpha": None}, None, "lora_alpha"),
        ({"r": "8"}, None, "positive integer"),
        ({"r": 4}, None, "has the shape"),
        ({"target_modules": ATTENTION + MLP}, None, "lm_head, which target_modules"),
        ({"target_modules": ".*_proj"}, None, "lm_head, which target_modules"),
        ({"exclude_modules": ["v_proj"]}, None, "v_proj, which exclude_modules"),
        ({"exclude_modules": r".*\.2\..*"}, None, r"layers\.2\..*, which exclude_modules"),
        ({"layers_to_transform": [0, 1, 3]}, None, r"layers\.2\..*, which layers_to_transform"),
        ({"layers_to_transform": 0}, None, "which layers_to_transform"),
        (None, {f"{QUERY}.lora_B.weight": None}, "lacks .*q_proj.lora_B"),
        (None, {f"{QUERY}.lora_A.weight": np.full((8, 64), np.nan, np.float32)}, "NaN"),
        (None, {"base_model.model.model.norm.weight": np.ones(64, np.float32)}, "model.norm.weight is no LoRA"),
        (None, {"base_model.model.lm_head.base_layer.weight": np.ones((509, 64), np.float32)}, "differs from that"),
    ],
)
def test_what_is_not_plain_lora_on_this_model_is_refused_by_name(adapter, config, tensors, message):
    edit(adapter, config, tensors)
    with pytest.raises(UserError, match=message):
        take_in(adapter, tiny_model("llama"))
    assert not adapter.with_name("imported").exists()


def test_a_pattern_that_would_take_for_ever_is_refused(adapter, monkeypatch):
    monkeypatch.setattr(peft_config, "MATCHING_SECONDS", 0.05)
    edit(adapter, {"alpha_pattern": {r"((.|..|.?)+)+\3\4\d": 2}})
    with pytest.raises(UserError, match="takes too long"):
        take_in(adapter, tiny_model("llama"))


@pytest.mark.slow
def test_pickled_weights_are_named_with_a_command_that_converts_them(adapter):
    weights = load_file(adapter / TENSORS)
    torch.save({name: torch.tensor(tensor) for name, tensor in weights.items()}, adapter / "adapter_model.bin")
    (adapter / TENSORS).unlink()
    with pytest.raises(UserError, match=r"adapter_model\.bin, a pickle") as refusal:
        merge(adapter, adapter.with_name("merged"))
    (script,) = re.findall('python -c "(.*)"', str(refusal.value))
    subprocess.run([sys.executable, "-c", script], cwd=adapter, check=True)
    np.testing.assert_equal(take_in(adapter, tiny_model("llama"))[1], weights)


@pytest.mark.parametrize(
    "notes",
    [
        {"runtime_config": {"ephemeral_gpu_offload": False}},
        {"unsloth_training_method": "lora"},
        {"peft_version": "0.18.1", "trained_by": "a tool of ours"},
    ],
)
def test_keys_that_peft_ignores_are_accepted(adapter, notes):
    edit(adapter, notes)
    np.testing.assert_equal(take_in(adapter, tiny_model("llama"))[1], load_file(adapter / TENSORS))


def test_no_key_that_peft_reads_or_may_come_to_read_is_taken_for_a_note(adapter):
    read_by_peft = {field.name for field in dataclasses.fields(peft.LoraConfig)} - UNDERSTOOD
    cases = [(peft.__version__, key) for key in read_by_peft] + [("9.0.0", "new"), ("0.22.1.dev0", "new")]
    for version, key in cases:
        edit(adapter, {"peft_version": version, key: "on"})
        with pytest.raises(UserError, match=f"sets {key} "):
            take_in(adapter, tiny_model("llama"))
        edit(adapter, {key: None})


@pytest.mark.parametrize("name", ADAPTER_FILES)
@pytest.mark.parametrize("size", [0, 5, -3])
def test_a_cut_file_is_named(adapter, name, size):
    (adapter / name).write_bytes((adapter / name).read_bytes()[:size])
    with pytest.raises(UserError, match=name):
        take_in(adapter, tiny_model("llama"))


@pytest.mark.parametrize("name", ADAPTER_FILES)
def test_endless_nesting_is_a_refusal(adapter, name):
    (adapter / name).write_bytes((10**5).to_bytes(8, "little") * (name == TENSORS) + b"[" * 10**5)
    with pytest.raises(UserError, match=name):
        take_in(adapter, tiny_model("llama"))
