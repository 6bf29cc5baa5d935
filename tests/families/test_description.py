"""A config is read as transformers reads it, and what a checkpoint records of it never changes."""

import dataclasses
import json

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.models import HYBRIDS, MIXTURES, SIZES, VARIANTS, tiny_model
from tests.support.published import CONFIGS, END_OF_TEXT, END_OF_TURN, write_settings
from tinsmith.errors import UserError
from tinsmith.families import all_families, read_description
from tinsmith.families.blocks import AttentionConfig
from tinsmith.families.rope import read_rope
from tinsmith.weights.architecture import read_architecture
from tinsmith.weights.checkpoint import Manifest
from tinsmith.weights.parameters import ModelSpec, trainable_shapes

DEEPSEEK_YARN = dict(
    rope_type="yarn", factor=4.0, original_max_position_embeddings=32768, attn_factor=0.8782488562869419
)
"""As in DeepSeek-R1-0528-Qwen3-8B."""
S, F = "sliding_attention", "full_attention"


def describe(folder, model_type, **config):
    (folder / "config.json").write_text(json.dumps(SIZES | {"model_type": model_type} | config))
    return read_description(folder)


def assert_rope_matches(config):
    theirs = transformers.Qwen3Config(**json.loads(json.dumps(config)))
    frequencies, attention_factor = ROPE_INIT_FUNCTIONS["yarn"](theirs)
    rope = read_rope(config)
    np.testing.assert_allclose(rope.frequencies(theirs.head_dim), frequencies, rtol=1e-6)
    assert rope.frequencies(theirs.head_dim).dtype == np.float32
    assert rope.attention_factor == pytest.approx(attention_factor, rel=1e-12)


def test_every_family_has_a_test_variant():
    assert all_families().keys() == {family for family, _ in (VARIANTS | HYBRIDS | MIXTURES).values()}


@given(
    st.fixed_dictionaries(
        {"type": st.just("yarn"), "factor": st.sampled_from([1.0, 2.5, 4, 32.0])},
        optional={
            "original_max_position_embeddings": st.sampled_from([64, 4096, 32768]),
            "beta_fast": st.sampled_from([None, 8, 32.0]),
            "beta_slow": st.sampled_from([None, 1, 2.0]),
            "truncate": st.booleans(),
            "attention_factor": st.sampled_from([None, 0.9]),
            "mscale": st.sampled_from([0.707, 1.0]),
            "mscale_all_dim": st.sampled_from([0, 0.5]),
        },
    ),
    st.sampled_from([1e4, 1e6]),
    st.sampled_from([16, 128]),
)
def test_yarn_is_that_of_transformers(yarn, theta, head_dim):
    assert_rope_matches(dict(rope_scaling=yarn, rope_theta=theta, head_dim=head_dim, max_position_embeddings=40960))


def test_deepseeks_attn_factor_is_read_as_transformers_reads_it_and_that_is_said(caplog):
    assert_rope_matches(dict(rope_scaling=DEEPSEEK_YARN, rope_theta=1e6, max_position_embeddings=131072))
    assert "for vLLM's numbers, add attention_factor: 1 beside it" in caplog.text


@pytest.mark.parametrize(("declared", "context"), [(40960, 131072), (131072, 131072), (262144, 262144)])
def test_yarn_lengthens_the_context(tmp_path, declared, context):
    yarn = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32768)
    assert describe(tmp_path, "qwen3", rope_scaling=yarn, max_position_embeddings=declared).context_length == context


@pytest.mark.parametrize(
    ("model_type", "config", "windows"),
    [
        ("qwen2", dict(sliding_window=7, max_window_layers=0), [None] * 4),
        ("qwen2", dict(use_sliding_window=True, sliding_window=7, max_window_layers=3), [None, None, None, 7]),
        ("qwen3", dict(use_sliding_window=True, max_window_layers=2), [None, None, 4096, 4096]),
        ("qwen3", dict(use_sliding_window=True, sliding_window=7, layer_types=[S, F, F, S]), [7, None, None, 7]),
        ("mistral", {}, [4096] * 4),
        ("mistral", dict(sliding_window=None), [None] * 4),
        ("mistral", dict(sliding_window=7, layer_types=[F, S, S, F]), [None, 7, 7, None]),
    ],
)
def test_each_layer_has_the_window_that_transformers_gives_it(tmp_path, model_type, config, windows):
    assert [layer.mixer.window for layer in describe(tmp_path, model_type, **config).layers] == windows
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    layer_types = getattr(theirs, "layer_types", None) or [S] * 4
    assert [theirs.sliding_window if kind == S else None for kind in layer_types] == windows


def test_what_a_checkpoint_records_is_frozen():
    assert read_description(tiny_model("qwen2-windows")).stored_settings() == {
        "family": "qwen2",
        "vocab_size": 509,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_layers": 4,
        "num_heads": 4,
        "num_kv_heads": 2,
        "head_dim": 16,
        "norm_eps": 1e-6,
        "rope": dict(
            theta=1e4, scaling="default", factor=1.0, low_freq_factor=1.0, high_freq_factor=4.0, original_length=8192
        ),
        "tied_embeddings": False,
        "qk_norm": False,
        "qkv_bias": True,
        "output_bias": False,
        "mlp_bias": False,
        "sliding_window": [None, 5, 5, 5],
    }


def test_a_checkpoint_does_not_pass_between_models_with_and_without_a_window(tmp_path):
    plain = describe(tmp_path, "qwen2")
    windowed = describe(tmp_path, "qwen2", use_sliding_window=True, max_window_layers=0)
    for saved, other in ((plain, windowed), (windowed, plain)):
        manifest = Manifest("base", saved.stored_settings(), ModelSpec(1), 0, ())
        manifest.require(saved, parts=())
        with pytest.raises(UserError, match="sliding_window"):
            manifest.require(other, parts=())


def test_a_block_that_a_backend_lacks_is_refused_by_name():
    with pytest.raises(UserError, match="The small backend cannot run qwen3 models: it has no Mlp block"):
        read_description(tiny_model("qwen3")).require_blocks([AttentionConfig], "small")


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_flat_architecture_stands_for_the_description(variant):
    flat, arch = read_architecture(tiny_model(variant)), read_description(tiny_model(variant))
    assert flat.layers == arch.layers
    assert flat.stored_settings() == arch.stored_settings()
    shorter = dataclasses.replace(flat, num_layers=2)
    assert trainable_shapes(shorter, ModelSpec(0)) == trainable_shapes(arch.with_layers(arch.layers[:2]), ModelSpec(0))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_model_stops_at_the_end_of_a_turn(tmp_path, name):
    assert {END_OF_TEXT, END_OF_TURN} <= set(read_description(write_settings(name, tmp_path)).end_tokens)


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("content", ["", "{}", '{"added_tokens": [1], "eos_token": {}}'])
def test_a_damaged_tokenizer_leaves_the_end_tokens_of_the_config(tmp_path, file, content):
    (write_settings("Qwen3.5-4B", tmp_path) / file).write_text(content)
    assert read_description(tmp_path).end_tokens == (END_OF_TEXT,)


def test_a_delta_net_with_another_gate_than_that_of_qwen3_6_is_refused(tmp_path):
    config = CONFIGS["Qwen3.5-27B"]["text_config"]
    describe(tmp_path, **config, output_gate_type="swish")
    with pytest.raises(UserError, match="output_gate_type is sigmoid"):
        describe(tmp_path, **config, output_gate_type="sigmoid")
