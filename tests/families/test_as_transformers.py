"""A config that leaves a key out, or gives it in another way, means what it means in transformers."""

import json

import pytest
import transformers

from tinsmith.errors import UserError
from tinsmith.families import all_families, read_description

SIZES = dict(vocab_size=64, hidden_size=256, intermediate_size=32, num_hidden_layers=2, num_attention_heads=64)


def write(folder, **config):
    (folder / "config.json").write_text(json.dumps(SIZES | config))
    return transformers.AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gpt_oss"])
def test_a_config_of_sizes_alone_is_completed_as_in_transformers(tmp_path, family):
    completed = write(tmp_path, model_type=family, eos_token_id=0, hidden_act="swish")
    bare = read_description(tmp_path)
    completed.to_json_file(tmp_path / "config.json", use_diff=False)
    assert bare == read_description(tmp_path)


@pytest.mark.parametrize(
    "labels",
    [
        {},
        {"id2label": None},
        {"num_labels": 1},
        {"num_labels": 1, "id2label": None},
        {"id2label": {"0": "reward"}},
        {"num_labels": 1, "id2label": {"0": "bad", "1": "good"}},
        {"num_labels": 3, "id2label": {"0": "reward"}},
    ],
)
def test_labels_are_counted_as_in_transformers(tmp_path, labels):
    architectures = [all_families()["llama"].CLASS_PREFIX + "ForSequenceClassification"]
    if write(tmp_path, model_type="llama", architectures=architectures, **labels).num_labels == 1:
        assert read_description(tmp_path).classifier
    else:
        with pytest.raises(UserError, match="more than one label"):
            read_description(tmp_path)
