import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import transformers
from safetensors.numpy import save_file
from tinker_cookbook.hyperparam_utils import get_lora_param_count

from tests.contract.tools import FULL, FULL_VALUE, LORA, VALUE
from tests.support.models import HYBRIDS, VARIANTS, tiny_model
from tests.support.reference import Reference, load_model
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.tensors import EMBEDDING, UNEMBEDDING
from tinsmith.weights.architecture import read_architecture
from tinsmith.weights.base_model import fetch_model, map_weights
from tinsmith.weights.parameters import ModelSpec, base_shapes, random_weights, trainable_shapes


@pytest.mark.parametrize("variant", VARIANTS)
def test_names_shapes_and_rope_are_those_of_transformers_and_peft(variant):
    arch = read_architecture(folder := tiny_model(variant))
    for spec in (LORA, FULL, VALUE, FULL_VALUE):
        expected = Reference(folder, spec).read()
        assert trainable_shapes(arch, spec) == {name: tensor.shape for name, tensor in expected.items()}
    np.testing.assert_equal(map_weights(folder, base_shapes(arch)), Reference(folder).read())
    expected = load_model(folder).model.rotary_emb.inv_freq
    np.testing.assert_allclose(arch.rope.frequencies(arch.head_dim), expected, rtol=3e-7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma3", "architectures": ["Gemma3ForCausalLM"]}, "Gemma3ForCausalLM"),
        ({"model_type": "qwen2_moe", "architectures": ["Qwen2MoeForCausalLM"]}, "Qwen2MoeForCausalLM"),
        ({"architectures": ["Qwen3ForTokenClassification"]}, "Qwen3ForTokenClassification"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "more than one label"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"use_sliding_window": True, "sliding_window": 0}, "sliding_window"),
        ({"layer_types": ["chunked_attention"] * 4}, "layer_types"),
        ({"layer_types": ["sliding_attention"] * 4}, "no sliding window"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"attention_dropout": 0.1}, "dropout"),
    ],
)
def test_what_is_not_supported_is_refused_by_name_before_any_download(tmp_path, monkeypatch, change, message):
    config = json.loads((tiny_model("qwen3") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    asked = []

    def download(name, file, **_):
        asked.append(file)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: asked.append("the rest"))
    with pytest.raises(UserError, match=message):
        fetch_model("someone/model")
    assert asked == ["config.json"]


def test_a_missing_or_misshapen_tensor_is_named():
    with pytest.raises(UserError, match=r"lack the tensor score\.weight"):
        map_weights(tiny_model("qwen3"), {"score.weight": (1, 64)})
    with pytest.raises(UserError, match=r"embed_tokens.*\(509, 64\).*\(512, 64\)"):
        map_weights(tiny_model("qwen3"), {EMBEDDING: (512, 64)})


def test_a_download_that_breaks_off_ends_in_one_sentence(monkeypatch):
    def download(*_, **__):
        raise huggingface_hub.errors.HTTPError("The connection was reset.\nMore lines follow.")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(UserError, match=r"hub failed: The connection was reset\.$"):
        fetch_model("someone/model")


@pytest.mark.parametrize("index", ["{", "{}"])
def test_a_damaged_index_is_named(tmp_path, index):
    folder = shutil.copytree(tiny_model("qwen3"), tmp_path / "model")
    (folder / "model.safetensors.index.json").write_text(index)
    with pytest.raises(UserError, match=r"index\.json"):
        map_weights(folder, {})


def test_a_tied_model_may_repeat_its_output_layer_but_not_hold_another(tmp_path):
    shapes = base_shapes(read_architecture(tiny_model("qwen3")))
    tensors = dict(map_weights(tiny_model("qwen3"), shapes))
    shutil.copy(tiny_model("qwen3") / "config.json", tmp_path)
    tensors[UNEMBEDDING] = tensors[EMBEDDING].copy()
    save_file(tensors, tmp_path / "model.safetensors")
    assert map_weights(tmp_path, shapes).keys() == shapes.keys()
    tensors[UNEMBEDDING][-1, -1] += 1
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="tie_word_embeddings"):
        map_weights(tmp_path, shapes)


def test_first_weights_depend_only_on_seed_and_name_and_have_pefts_spread():
    arch = read_architecture(tiny_model("qwen3"))
    first, fewer, other = (
        dict(random_weights(arch, spec))
        for spec in (ModelSpec(32, seed=-1), ModelSpec(32, seed=-1, train_attn=False), ModelSpec(32, seed=1))
    )
    np.testing.assert_equal({name: first[name] for name in fewer}, fewer)
    assert len({tensor[0, 0] for tensor in (*first.values(), *other.values())}) == 2 * len(first)
    for name, tensor in Reference(tiny_model("qwen3"), ModelSpec(32)).read().items():
        assert first.get(name, np.zeros(1)).std() == pytest.approx(tensor.std(), rel=0.1)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("pytorch_model.bin", r"are in pytorch_model\.bin files.*save_pretrained"),
        ("pytorch_model.bin.index.json", r"are in pytorch_model\.bin files.*save_pretrained"),
        ("README.md", r"no model\.safetensors\. If the model comes as \.bin files"),
    ],
)
def test_pickled_weights_are_named_with_the_way_to_convert_them(tmp_path, file, message):
    (tmp_path / "config.json").write_bytes((tiny_model("qwen3") / "config.json").read_bytes())
    (tmp_path / file).touch()
    with pytest.raises(UserError, match=message):
        map_weights(tmp_path, {})


@pytest.mark.parametrize("variant", HYBRIDS)
def test_a_hybrid_models_tensors_are_read_in_sections(variant):
    arch = read_description(folder := tiny_model(variant))
    for spec in (LORA, FULL, VALUE):
        expected = Reference(folder, spec).read()
        assert trainable_shapes(arch, spec) == {name: tensor.shape for name, tensor in expected.items()}
    np.testing.assert_equal(map_weights(folder, base_shapes(arch)), Reference(folder).read())


def test_a_tensor_with_more_rows_than_its_sections_is_refused(tmp_path):
    folder = shutil.copytree(tiny_model("qwen3.5-text"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"linear_key_head_dim": 8}))
    with pytest.raises(UserError, match=r"in_proj_qkv.weight .* \(160, 64\), but config.json implies \(128, 64\)"):
        map_weights(folder, base_shapes(read_description(folder)))


def test_an_adapter_on_the_published_4b_shape_has_the_hosted_services_size(tmp_path):
    from benchmarks.make_model import SHAPES

    family, sizes = SHAPES["qwen3.5-4b"]
    transformers.AutoConfig.for_model(family, **sizes).save_pretrained(tmp_path)
    shapes = trainable_shapes(read_description(tmp_path), ModelSpec(rank=32))
    assert sum(rows * columns for rows, columns in shapes.values()) == get_lora_param_count("Qwen/Qwen3.5-4B", 32)
