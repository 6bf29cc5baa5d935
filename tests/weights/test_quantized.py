"""Quantised base models: the formats, the published files, what is recorded, and merging."""

import json
import shutil
from statistics import NormalDist
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.contract.tools import LORA, trained_weights
from tests.support.expert_files import file_tensors
from tests.support.models import tiny_model
from tests.support.quantized import published, rounded_copy, write
from tests.support.reference import load_model
from tests.weights.helpers import assert_is_trained, assert_same_function
from tinsmith.cli.serve.base_models import choose_base_models
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.quantization import BLOCKS, Quantization
from tinsmith.models.loading import load_decoder, map_base
from tinsmith.protocol.settings import served_description
from tinsmith.weights import packing, peft
from tinsmith.weights.base_model import fetch_served_model
from tinsmith.weights.checkpoint import write_checkpoint
from tinsmith.weights.identity import fingerprint, identity_of, require_same_base
from tinsmith.weights.merge import merge
from tinsmith.weights.packing import LEVELS, RoundedMatrix, pack
from tinsmith.weights.quantized import frozen_bytes

CPU = torch.device("cpu")
PUBLISHED = ["mxfp4", "fp8-qwen3", "fp8-qwen3.5", "fp8-separate", "fp8-fused"]
SOURCE = np.random.default_rng(0).standard_normal((256, 384), np.float32)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: published(name, tmp_path_factory.mktemp(name)) for name in PUBLISHED}


def rounded_matrix(format, source=SOURCE):
    return RoundedMatrix(Quantization(format, BLOCKS[format]), source)


def with_settings(source, folder, **changes):
    """A copy of a quantised model, with other keys in its `quantization_config`."""
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def saved_adapter(folder, base, plain, quantize=None):
    entries = (("weights", *entry) for entry in trained_weights(plain, LORA).items())
    identity = identity_of(str(base), base, quantize)
    write_checkpoint(folder, str(base), read_description(base), LORA, 0, entries, identity)
    return folder


def test_nf4_has_the_levels_of_the_qlora_paper():
    negative, positive = ([NormalDist().inv_cdf(p) for p in np.linspace(0.5, 0.9677083, n)] for n in (8, 9))
    expected = np.unique([*np.negative(negative), *positive]) / positive[-1]
    np.testing.assert_allclose(LEVELS["nf4"], expected, atol=1e-6)


@pytest.mark.parametrize(("format", "most_error"), [("nf4", 0.1), ("mxfp4", 0.13)])
def test_each_weight_goes_to_the_nearest_level_of_its_block(format, most_error):
    blocks = SOURCE.reshape(-1, BLOCKS[format][1], 1)
    scales = np.abs(blocks).max(axis=1, keepdims=True)
    if format == "mxfp4":
        scales = 2 ** np.ceil(np.log2(scales / 6))
    errors = rounded_matrix(format)[:] - SOURCE
    np.testing.assert_allclose(abs(errors).ravel(), abs(scales * LEVELS[format] - blocks).min(2).ravel(), atol=1e-6)
    assert errors.std() < most_error


def test_fp8_is_packed_as_transformers_packs_it():
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config())
    expected = Fp8Quantize(quantizer).convert({"w": torch.tensor(SOURCE)})
    codes, scales = pack(SOURCE, Quantization("fp8", BLOCKS["fp8"]))
    np.testing.assert_allclose(scales, expected["w_scale_inv"], rtol=3e-7)
    assert (codes != expected["w"].view(torch.uint8).numpy()).mean() < 1e-4  # It multiplies where we divide.


@given(st.sampled_from(list(BLOCKS)), st.slices(200), st.slices(151))
def test_a_region_has_the_values_of_the_whole_matrix(format, rows, columns):
    source = SOURCE[:200, :151].copy()
    source[:128, :128] = 0
    matrix = rounded_matrix(format, source)
    whole = matrix[:]
    assert np.isfinite(whole).all() and not whole[:128, :128].any()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "CHUNK_WEIGHTS", 50 * 151)
        np.testing.assert_array_equal(matrix[rows, columns], whole[rows, columns])


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_files_read_as_transformers_unpacks_them(models, name):
    packed, plain = models[name]
    actual, expected = (map_base(folder, read_description(folder)) for folder in (packed, plain))
    for key, tensor in expected.items():
        np.testing.assert_array_equal(np.asarray(actual[key]), np.asarray(tensor), key, strict=True)
    assert fingerprint(packed) == fingerprint(plain)


@pytest.mark.long
@pytest.mark.parametrize(("name", "kind"), [("mxfp4", Mxfp4Config), ("fp8-qwen3", FineGrainedFP8Config)])
def test_transformers_loads_the_files_of_these_tests(models, name, kind):
    """Without `dequantize`, it would fetch kernels from the hub."""
    packed, plain = models[name]
    model = AutoModelForCausalLM.from_pretrained(packed, dtype=torch.float32, quantization_config=kind(dequantize=True))
    assert_same_function(model.float(), load_model(plain))


@pytest.mark.parametrize(
    ("name", "quantize", "packed_products"),
    [("mxfp4", None, 12), ("fp8-qwen3", "fp8", 7), ("fp8-separate", None, 27), ("fp8-qwen3", "nf4", 8)],
)
def test_the_device_holds_the_bytes_that_were_planned(models, monkeypatch, name, quantize, packed_products):
    folder, _ = models[name]
    arch = read_description(folder).quantized(quantize)
    at_once = load_decoder(folder, arch, CPU, torch.bfloat16)
    weights = [weight for key, weight in at_once.named_parameters() if key.endswith("weight")]
    assert sum(weight.dtype == torch.uint8 for weight in weights) == packed_products
    assert sum(weight.nbytes for weight in at_once.parameters()) == frozen_bytes(arch, itemsize=2)
    monkeypatch.setattr(packing, "CHUNK_WEIGHTS", 1000)
    in_chunks = load_decoder(folder, arch, CPU, torch.bfloat16)
    assert all(map(torch.equal, in_chunks.parameters(), at_once.parameters()))


def test_random_weights_are_rounded_as_their_model_is_published(models, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    packed, plain = (fetch_served_model(str(each), None, random_weights=True) for each in models["mxfp4"])
    name = "model.layers.0.mlp.experts.down_proj.weight"
    actual, drawn = (map_base(folder, read_description(folder))[name][3] for folder in (packed, plain))
    np.testing.assert_array_equal(actual, rounded_matrix("mxfp4", drawn)[:])
    assert fingerprint(packed) != fingerprint(plain)
    assert load_decoder(packed, read_description(packed), CPU, torch.float32).layers[0].mlp.expert_up.format == "mxfp4"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *((dict(quant_method=method), f"quantised by {method}") for method in ("gptq", "awq", "bitsandbytes", "mxfp4")),
        (dict(activation_scheme="static"), "activation_scheme is static"),
        (dict(scale_fmt="ue8m0"), "scale_fmt is ue8m0"),
        (dict(weight_block_size=None), "weight_block_size"),
        (dict(weight_block_size=[64, 128]), r"weight_scale_inv .* but blocks of 64 by 128"),
        (dict(modules_to_not_convert=["("]), "malformed pattern"),
        (dict(modules_to_not_convert=[]), r"layers\.1\.self_attn\.k_proj\.weight .* is not quantised"),
    ],
)
def test_other_methods_and_wrong_configs_are_refused_by_name(models, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        fingerprint(with_settings(models["fp8-qwen3"][0], tmp_path / "model", **changes))


def test_codes_and_scales_are_never_read_without_each_other(models, tmp_path):
    packed, plain = models["fp8-qwen3"]
    name = "model.layers.0.mlp.up_proj.weight"
    tensors = file_tensors(packed)
    without_scales = {key: tensor for key, tensor in tensors.items() if key != f"{name}_scale_inv"}
    with pytest.raises(UserError, match=f"lack the tensor {name}_scale_inv"):
        fingerprint(write(packed, tmp_path / "no-scales", without_scales))
    with pytest.raises(UserError, match=f"{name}_scale_inv .* is no part of a matrix in fp8"):
        fingerprint(write(packed, tmp_path / "widened", tensors | {name: tensors[name].float()}))
    with pytest.raises(UserError, match="has the type F8_E4M3"):
        fingerprint(write(plain, tmp_path / "no-config", tensors))


def test_only_fsdp_and_its_own_sampler_take_quantize(models, tmp_path):
    flags = dict(backend="fsdp", backend_config={}, quantize="nf4")
    file = tmp_path / "models.toml"
    file.write_text('[[base_model]]\nsource = "b"\nquantize = "fp8"')
    assert [base.worker.quantize for base in choose_base_models(["a"], file, flags)] == ["nf4", "fp8"]
    for backend in ("megatron", "jax"):
        with pytest.raises(UserError, match=f"{backend} backend cannot honour --quantize"):
            choose_base_models(["a"], None, flags | dict(backend=backend))
    with pytest.raises(UserError, match=r"built-in sampler .* --quantize"):
        choose_base_models(["a"], None, flags | dict(sampler="vllm"))
    [base] = choose_base_models(["a"], None, flags | dict(sampler="vllm", quantize=None))
    with pytest.raises(UserError, match=r"a model in fp8 .* use the built-in sampler"):
        served_description(models["fp8-qwen3"][0], base.worker)


def test_each_form_of_a_model_has_its_own_identity(models):
    packed, plain = models["fp8-qwen3"]
    as_it_is, in_nf4 = (identity_of(str(plain), plain, quantize) for quantize in (None, "nf4"))
    assert in_nf4.fingerprint == as_it_is.fingerprint + "+nf4-1"
    in_nf4.require_in(plain)
    with pytest.raises(UserError, match="Run Tinsmith without --quantize"):
        require_same_base("It", as_it_is, in_nf4)
    assert identity_of(str(packed), packed, "fp8") == identity_of(str(packed), packed)


@pytest.mark.parametrize("name", ["mxfp4", "fp8-separate"])
def test_merging_unpacks_a_published_model(models, tmp_path, name):
    packed, plain = models[name]
    merge(saved_adapter(tmp_path / "checkpoint", packed, plain), tmp_path / "merged")
    assert "quantization_config" not in (tmp_path / "merged" / "config.json").read_text()
    assert file_tensors(tmp_path / "merged").keys() == file_tensors(plain).keys()
    assert_is_trained(load_model(tmp_path / "merged"), plain, LORA)


def test_merging_rounds_the_base_as_training_did_unless_told_not_to(tmp_path):
    base = tiny_model("llama")
    plain = rounded_copy(base, "nf4", tmp_path / "rounded")
    checkpoint = saved_adapter(tmp_path / "checkpoint", base, plain, "nf4")
    peft.export_adapter(checkpoint, tmp_path / "download")
    for source in (checkpoint, tmp_path / "download"):
        merge(source, source.with_suffix(".merged"))
        assert_is_trained(load_model(source.with_suffix(".merged")), plain, LORA)
    merge(checkpoint, tmp_path / "unrounded", unrounded=True)
    assert_is_trained(load_model(tmp_path / "unrounded"), base, LORA)
    with pytest.raises(UserError, match="--unrounded is only for"):
        merge(saved_adapter(tmp_path / "plain", base, base), tmp_path / "refused", unrounded=True)
