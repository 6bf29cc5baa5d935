"""Adapters and whole models with experts, on their way out and in."""

import json
import re
import tracemalloc

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.contract.tools import FULL, LORA, VALUE, trained_weights
from tests.support.expert_files import FORMS, file_tensors, in_form
from tests.support.models import MIXTURES, tiny_model
from tests.support.reference import Reference, add_lora, load_model
from tests.weights.helpers import assert_is_trained, assert_same_function, trained_checkpoint
from tests.weights.test_qwen3_5_weights import assert_last_value_is_trained, exported, hosted_adapter, take_in
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.weights.checkpoint import write_checkpoint
from tinsmith.weights.merge import differences, merge
from tinsmith.weights.parameters import ModelSpec, trainable_shapes
from tinsmith.weights.peft import CONFIG, TENSORS, export_adapter
from tinsmith.weights.peft_experts import count_fused_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "error:.*missing adapter keys")
FIRST, LAST = (f"model.layers.{layer}.mlp.experts" for layer in (0, 3))
UNEVEN = ModelSpec(
    rank=4,
    train_attn=False,
    train_unembed=False,
    modules=((f"{FIRST}.gate_proj", 4, 32.0), (f"{FIRST}.up_proj", 1, 5.0), (f"{LAST}.down_proj", 2, 32.0)),
)
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.mark.parametrize(
    ("variant", "spec"), [*((variant, LORA) for variant in MIXTURES), ("gpt-oss", UNEVEN), ("qwen3-moe", UNEVEN)]
)
def test_a_download_loads_in_peft_with_every_expert_and_comes_back(tmp_path, variant, spec):
    base = tiny_model(variant)
    adapter = exported(tmp_path, base, spec)
    model = peft.PeftModel.from_pretrained(load_model(base), adapter)
    loaded = {name.replace(".default", "") for name in model.state_dict() if "lora_" in name}
    assert loaded == load_file(adapter / TENSORS).keys()
    assert_is_trained(model.get_base_model(), base, spec)

    found, weights = take_in(adapter, base)
    assert_is_trained(Reference(base, found, weights).model, base, spec)
    if spec == LORA:
        assert found == ModelSpec(LORA.rank)
        np.testing.assert_equal(weights, trained_weights(base, LORA))


@pytest.mark.parametrize("variant", ["qwen3-moe", "gpt-oss"])
def test_a_value_models_download_loads_onto_the_classifier(tmp_path, variant):
    base = tiny_model(variant)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    adapter = exported(tmp_path, base, VALUE)
    assert_last_value_is_trained(peft.PeftModel.from_pretrained(classifier, adapter), base, VALUE)


def test_a_download_is_written_one_matrix_at_a_time(tmp_path):
    config = json.loads((tiny_model("qwen3-moe") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | dict(num_hidden_layers=24, num_experts=128)))
    arch = read_description(tmp_path)
    entries = (("weights", name, np.ones(shape, np.float32)) for name, shape in trainable_shapes(arch, LORA).items())
    write_checkpoint(tmp_path / "checkpoint", "base", arch, LORA, 0, entries)
    tracemalloc.start()
    export_adapter(tmp_path / "checkpoint", tmp_path / "adapter")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    size = (tmp_path / "adapter" / TENSORS).stat().st_size
    assert peak < size / 3
    assert size < 4 * count_fused_weights(arch, LORA) < 1.5 * size


def in_hosted_layout(weights, variant):
    hosted = {}
    for name, tensor in weights.items():
        if ".experts." in name:
            name = name.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2")
            tensor = tensor.reshape(-1, *tensor.shape[-2:])
        hosted[name.replace("self_attn", "attn") if variant == "gpt-oss" else name] = tensor
    return hosted


@pytest.mark.parametrize("variant", ["qwen3-moe", "qwen3.5-moe", "gpt-oss"])
def test_an_adapter_in_the_hosted_layout_comes_in(tmp_path, variant):
    base = tiny_model(variant)
    adapter = hosted_adapter(tmp_path / "adapter", in_hosted_layout(trained_weights(base, LORA), variant))
    spec, weights = take_in(adapter, base)
    assert spec == ModelSpec(LORA.rank)
    np.testing.assert_equal(weights, trained_weights(base, LORA))


@pytest.mark.parametrize(("variant", "form"), [("qwen3-moe", "separate"), ("qwen3.5-moe", "fused"), FORMS[-1]])
def test_the_cookbook_reads_the_hosted_layout_as_tinsmith_does(tmp_path, variant, form):
    from tinker_cookbook.weights import build_hf_model

    base = in_form(variant, form, tmp_path / "base")
    weights = trained_weights(tiny_model(variant), ModelSpec(LORA.rank, train_unembed=False))
    adapter = hosted_adapter(tmp_path / "adapter", in_hosted_layout(weights, variant))
    build_hf_model(base_model=str(base), adapter_path=str(adapter), output_path=str(tmp_path / "theirs"))
    merge(adapter, tmp_path / "ours", base)
    assert differences(tmp_path / "ours", tmp_path / "theirs") == []


def test_the_cookbooks_module_for_each_expert_comes_in(tmp_path):
    from tinker_cookbook.weights import build_lora_adapter

    base = tiny_model("qwen3-moe")
    hosted = hosted_adapter(tmp_path / "hosted", in_hosted_layout(trained_weights(base, LORA), "qwen3-moe"))
    adapter = tmp_path / "adapter"
    build_lora_adapter(base_model=str(base), adapter_path=str(hosted), output_path=str(adapter))
    np.testing.assert_equal(take_in(adapter, base)[1], trained_weights(base, LORA))

    tensors = load_file(adapter / TENSORS)
    save_file({name: tensor for name, tensor in tensors.items() if f"{LAST}.5." not in name}, adapter / TENSORS)
    with pytest.raises(UserError, match=f"must be on {LAST}.5.gate_proj too"):
        merge(adapter, tmp_path / "merged", base)


@pytest.mark.parametrize(
    ("variant", "targets", "refusal"),
    [
        ("qwen3-moe", dict(target_modules=["gate_proj", "up_proj", "down_proj"]), "Each expert has its own"),
        ("qwen3-moe", dict(target_modules="all-linear"), "mlp.gate, on which"),
        ("qwen3.5-moe", dict(target_modules=["down_proj"], target_parameters=FUSED[:1]), "Each expert has its own"),
        ("gpt-oss", dict(target_modules=["q_proj"], target_parameters=FUSED), "Each expert has its own"),
        ("gpt-oss", dict(target_modules=[], target_parameters=FUSED[1:]), r"its own .*down_proj.lora_B"),
    ],
)
def test_an_adapter_whose_experts_share_nothing_merges_but_is_not_trained(tmp_path, variant, targets, refusal):
    base = tiny_model(variant)
    torch.manual_seed(0)
    model = add_lora(load_model(base), r=2, lora_alpha=1, init_lora_weights=False, **targets)
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match=f"{refusal}.* `tinsmith merge`"):
        take_in(tmp_path / "adapter", base)
    merge(tmp_path / "adapter", tmp_path / "merged")
    assert_same_function(load_model(tmp_path / "merged"), model.get_base_model())


def test_an_adapter_on_attention_alone_comes_in(tmp_path):
    base = tiny_model("gpt-oss")
    model = add_lora(load_model(base), r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model.save_pretrained(tmp_path / "adapter")
    assert_same_function(Reference(base, *take_in(tmp_path / "adapter", base)).model, model.get_base_model())


def test_malformed_adapters_on_experts_are_refused_by_name(tmp_path):
    base = tiny_model("qwen3-moe")
    hosted = in_hosted_layout(trained_weights(base, LORA), "qwen3-moe")
    without_up = {name: tensor for name, tensor in hosted.items() if f"{LAST}.w3" not in name}
    with pytest.raises(UserError, match="both gate_proj and up_proj"):
        take_in(hosted_adapter(tmp_path / "without-up", without_up), base)
    name = f"base_model.model.{LAST}.w2.lora_A.weight"
    with pytest.raises(UserError, match=re.escape("down_proj.lora_A.weight has the shape (7, 8, 24)")):
        take_in(hosted_adapter(tmp_path / "too-few", hosted | {name: hosted[name][:7]}), base)

    adapter = exported(tmp_path, base, LORA)
    config = json.loads((adapter / CONFIG).read_text())
    for targets, refusal in (([], "no linear layer"), (FUSED[:1], "has the shape"), (["q_proj.bias"], "plain LoRA")):
        (adapter / CONFIG).write_text(json.dumps(config | {"target_parameters": targets}))
        with pytest.raises(UserError, match=refusal):
            take_in(adapter, base)


@pytest.mark.parametrize("spec", [LORA, FULL])
@pytest.mark.parametrize(("variant", "form"), FORMS)
def test_a_merge_keeps_the_files_names_and_shapes_and_has_the_trained_function(tmp_path, variant, form, spec):
    base = in_form(variant, form, tmp_path / "base")
    merge(trained_checkpoint(tmp_path / "checkpoint", base, spec), tmp_path / "merged")
    before, after = file_tensors(base), file_tensors(tmp_path / "merged")
    for tensors in (before, after):
        tensors.pop("lm_head.weight", None)  # An adapter on it unties it.
    assert {name: tensor.shape for name, tensor in after.items()} == {name: before[name].shape for name in before}
    assert all(torch.equal(after[name], before[name]) for name in before if ".visual." in name)
    assert_is_trained(load_model(tmp_path / "merged"), tiny_model(variant), spec)
