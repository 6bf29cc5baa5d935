"""Qwen3.5's weights on their way out and in. Its delta nets have one module where Tinsmith has three."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.contract.tools import FULL, FULL_VALUE, LORA, VALUE, assert_scores_close, frozen_reference, trained_weights
from tests.support.models import tiny_model
from tests.support.reference import Reference, add_lora, load_model
from tests.weights.helpers import TOKENS, assert_is_trained, assert_same_function, trained_checkpoint
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.weights.checkpoint import map_part
from tinsmith.weights.merge import differences, merge
from tinsmith.weights.parameters import ModelSpec
from tinsmith.weights.peft import CONFIG, TENSORS, export_adapter, import_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "error:.*missing adapter keys")
NET = "model.layers.0.linear_attn"
UNEVEN = ModelSpec(
    rank=4,
    train_mlp=False,
    train_unembed=False,
    modules=((f"{NET}.in_proj_q", 4, 32.0), (f"{NET}.in_proj_k", 1, 5.0), (f"{NET}.in_proj_v", 2, 32.0)),
)


@pytest.fixture(scope="module")
def base():
    return tiny_model("qwen3.5")


def exported(folder, base, spec):
    export_adapter(trained_checkpoint(folder / "checkpoint", base, spec), folder / "adapter")
    return folder / "adapter"


def take_in(adapter, base):
    manifest = import_adapter(adapter, adapter.with_name("imported"), str(base), read_description(base))
    return manifest.spec, map_part(adapter.with_name("imported"), "weights")


def with_tower(base):
    return transformers.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)


def stored_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@torch.no_grad()
def assert_last_value_is_trained(classifier, base, spec):
    tokens = torch.tensor(TOKENS[None])
    reference = frozen_reference(base, spec).model
    expected = reference.score(reference.get_decoder()(tokens).last_hidden_state)[:, -1]
    assert_scores_close(classifier.eval()(input_ids=tokens).logits.numpy(), expected.numpy())


@pytest.mark.parametrize(("variant", "spec"), [("qwen3.5", LORA), ("qwen3.5-text", LORA), ("qwen3.5", UNEVEN)])
def test_a_download_loads_in_peft_with_every_tensor(tmp_path, variant, spec):
    base = tiny_model(variant)
    adapter = exported(tmp_path, base, spec)
    model = peft.PeftModel.from_pretrained(load_model(base), adapter)
    assert {name.replace(".default", "") for name in model.state_dict() if "lora_" in name} == load_file(
        adapter / TENSORS
    ).keys()
    assert_is_trained(model.get_base_model(), base, spec)
    assert_is_trained(Reference(base, *take_in(adapter, base)).model, base, spec)


def test_a_download_loads_beside_the_tower_with_the_documented_mapping(tmp_path, base):
    mapping = {"^model.layers": "model.language_model.layers"}
    model = peft.PeftModel.from_pretrained(with_tower(base), exported(tmp_path, base, LORA), key_mapping=mapping)
    assert_is_trained(model.get_base_model(), base, LORA)


@pytest.mark.parametrize("variant", ["qwen3.5", "qwen3.5-text"])
def test_a_value_models_download_loads_onto_the_classifier(tmp_path, variant):
    base = tiny_model(variant)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    adapter = exported(tmp_path, base, VALUE)
    assert_last_value_is_trained(peft.PeftModel.from_pretrained(classifier, adapter), base, VALUE)
    np.testing.assert_equal(take_in(adapter, base)[1], trained_weights(base, VALUE))


@pytest.mark.parametrize("trained", [True, False])
def test_a_download_comes_back_as_the_same_three_adapters(tmp_path, base, trained):
    adapter = exported(tmp_path, base, LORA)
    expected = trained_weights(base, LORA)
    if not trained:
        expected = {name: tensor * ("lora_A" in name) for name, tensor in expected.items()}
        save_file(
            {name: each * ("lora_A" in name) for name, each in load_file(adapter / TENSORS).items()}, adapter / TENSORS
        )
    spec, weights = take_in(adapter, base)
    assert spec == ModelSpec(LORA.rank)
    np.testing.assert_equal(weights, expected)


def hosted_adapter(folder, weights):
    folder.mkdir()
    config = dict(peft_type="LORA", r=LORA.rank, lora_alpha=32, target_modules="all-linear")
    (folder / CONFIG).write_text(json.dumps(config))
    save_file({name.replace("lm_head", "model.unembed_tokens"): weights[name] for name in weights}, folder / TENSORS)
    return folder


def test_an_adapter_in_the_hosted_layout_comes_in_and_merges(tmp_path, base):
    adapter = hosted_adapter(tmp_path / "adapter", trained_weights(base, LORA))
    spec, weights = take_in(adapter, base)
    assert spec == ModelSpec(LORA.rank)
    np.testing.assert_equal(weights, trained_weights(base, LORA))
    merge(adapter, tmp_path / "merged", base)
    assert_is_trained(load_model(tmp_path / "merged"), base, LORA)


def test_an_adapter_on_only_some_sections_is_refused(tmp_path, base):
    weights = {name: tensor for name, tensor in trained_weights(base, LORA).items() if f"{NET}.in_proj_k" not in name}
    with pytest.raises(UserError, match="either in_proj_qkv or all of"):
        take_in(hosted_adapter(tmp_path / "adapter", weights), base)


@pytest.mark.parametrize("load", [load_model, with_tower])
def test_an_adapter_that_peft_made_on_the_whole_module_keeps_its_function(tmp_path, base, load):
    torch.manual_seed(0)
    targets = ["in_proj_qkv", "out_proj", "q_proj"]
    model = add_lora(load(base), r=3, target_modules=targets, alpha_pattern={"in_proj_qkv": 2}, init_lora_weights=False)
    model.save_pretrained(tmp_path / "adapter")
    spec, weights = take_in(tmp_path / "adapter", base)
    assert spec.rank == 3
    assert_same_function(Reference(base, spec, weights).model, model.get_base_model())


def test_an_adapter_on_the_decay_and_beta_merges_but_is_not_trained(tmp_path, base):
    torch.manual_seed(0)
    model = add_lora(load_model(base), r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match=r"in_proj_a, on which .* `tinsmith merge`"):
        take_in(tmp_path / "adapter", base)
    merge(tmp_path / "adapter", tmp_path / "merged")
    assert_same_function(load_model(tmp_path / "merged"), model.get_base_model())


@pytest.mark.parametrize(
    ("variant", "spec"),
    [
        ("qwen3.5", LORA),
        ("qwen3.5", UNEVEN),
        ("qwen3.5", FULL),
        ("qwen3.5", VALUE),
        ("qwen3.5-text", LORA),
        ("qwen3.5-text", FULL_VALUE),
    ],
)
def test_a_merge_is_the_published_class_with_the_trained_function(tmp_path, variant, spec):
    base, merged = tiny_model(variant), tmp_path / "merged"
    merge(trained_checkpoint(tmp_path / "checkpoint", base, spec), merged)
    kind = getattr(transformers, json.loads((merged / "config.json").read_text())["architectures"][0])
    model, report = kind.from_pretrained(merged, output_loading_info=True)
    assert not any(report.values())
    assert read_description(merged).classifier == (spec.head == "value")
    if spec.head == "value":
        assert_last_value_is_trained(model, base, spec)
    else:
        assert_is_trained(model, base, spec)
        assert_is_trained(load_model(merged), base, spec)


def test_a_merge_keeps_all_that_lies_beside_the_decoder(tmp_path, base):
    published = tmp_path / "published"
    shutil.copytree(base, published, ignore=shutil.ignore_patterns("model*"))
    tensors = stored_tensors(base) | {"mtp.fc.weight": np.ones((2, 3), np.float32)}
    save_file(tensors, published / "model.safetensors")
    config = json.loads((published / "config.json").read_text())
    config["text_config"]["dtype"] = config["vision_config"]["dtype"] = "bfloat16"
    (published / "config.json").write_text(json.dumps(config))
    merge(exported(tmp_path, base, UNEVEN), tmp_path / "merged", published)
    assert stored_tensors(tmp_path / "merged").keys() == tensors.keys()
    (difference,) = differences(tmp_path / "merged", published)
    assert difference.startswith(f"{NET}.in_proj_qkv.weight differs")
    assert (tmp_path / "merged" / "preprocessor_config.json").exists()
    assert '"bfloat16"' not in (tmp_path / "merged" / "config.json").read_text()


def test_the_cookbook_merges_a_download_into_the_trained_model(tmp_path, base):
    from tinker_cookbook.weights import build_hf_model

    spec = ModelSpec(4, train_unembed=False)
    adapter = exported(tmp_path, base, spec)
    build_hf_model(base_model=str(base), adapter_path=str(adapter), output_path=str(tmp_path / "merged"))
    assert_is_trained(with_tower(tmp_path / "merged"), base, spec)
