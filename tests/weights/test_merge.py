import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.contract.tools import FULL, FULL_VALUE, LORA, OTHER_LORA, VALUE
from tests.support.models import tiny_model
from tests.weights.helpers import assert_is_trained, trained_checkpoint
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.tensors import EMBEDDING, UNEMBEDDING
from tinsmith.weights import merge as merging
from tinsmith.weights.checkpoint import write_checkpoint
from tinsmith.weights.merge import differences, merge
from tinsmith.weights.parameters import ModelSpec, trainable_shapes
from tinsmith.weights.peft import export_adapter


@pytest.mark.parametrize(
    ("variant", "spec", "tied"),
    [
        ("qwen3", LORA, False),
        ("qwen2", ModelSpec(4, train_unembed=False), True),
        ("llama-linear", OTHER_LORA, False),
        ("qwen3", FULL, True),
        ("qwen3", VALUE, True),
        ("llama", FULL_VALUE, False),
    ],
)
def test_transformers_loads_the_merged_model_as_the_trained_one(tmp_path, monkeypatch, variant, spec, tied):
    monkeypatch.setattr(merging, "SHARD_BYTES", 200_000)
    base, merged = tiny_model(variant), tmp_path / "merged"
    merge(trained_checkpoint(tmp_path / "checkpoint", base, spec), merged)
    kind = getattr(transformers, json.loads((merged / "config.json").read_text())["architectures"][0])
    model, report = kind.from_pretrained(merged, output_loading_info=True)
    assert not any(report.values())
    assert_is_trained(model, base, spec)
    assert read_description(merged).tied_embeddings == tied
    assert len(list(merged.glob("*.safetensors"))) > 2
    assert (merged / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    if spec.is_lora:
        export_adapter(tmp_path / "checkpoint", tmp_path / "adapter")
        merge(tmp_path / "adapter", tmp_path / "again")
        assert differences(merged, tmp_path / "again") == []


def test_a_bfloat16_base_model_is_merged_in_float32_unless_asked(tmp_path):
    base = tmp_path / "base"
    transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama"), dtype=torch.bfloat16).save_pretrained(base)
    checkpoint = trained_checkpoint(tmp_path / "checkpoint", base, LORA)
    merge(checkpoint, tmp_path / "exact")
    merge(checkpoint, tmp_path / "small", dtype="bfloat16")
    exact, small = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("exact", "small"))
    assert_is_trained(exact, base, LORA)
    assert torch.equal(small.lm_head.weight, exact.lm_head.weight.bfloat16())


def test_another_base_model_or_a_used_folder_is_refused(tmp_path):
    checkpoint = trained_checkpoint(tmp_path / "checkpoint", tiny_model("qwen3"), LORA)
    with pytest.raises(UserError, match="family is qwen3"):
        merge(checkpoint, tmp_path / "merged", tiny_model("llama"))
    with pytest.raises(UserError, match="already exists"):
        merge(checkpoint, tmp_path)
    with pytest.raises(UserError, match="neither a checkpoint"):
        merge(tmp_path, tmp_path / "merged")
    with pytest.raises(UserError, match="needs no merging"):
        merge(tiny_model("qwen3"), tmp_path / "merged")
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_differences_are_found_in_names_both_ways_in_shapes_and_in_values(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    merge(trained_checkpoint(tmp_path / "checkpoint", tiny_model("qwen3"), FULL), ours)
    tensors = load_file(shutil.copytree(ours, theirs) / "model.safetensors")
    save_file(tensors | {UNEMBEDDING: tensors[EMBEDDING]}, theirs / "model.safetensors")
    assert differences(ours, theirs) == []
    norms = [f"model.layers.{index}.input_layernorm.weight" for index in range(4)]
    tensors["extra"] = tensors.pop(norms[0])
    tensors[norms[1]][5] += 1e-5
    tensors[norms[2]] = tensors[norms[2]][:1]
    tensors[norms[3]][0] = np.nan
    save_file(tensors, theirs / "model.safetensors")
    assert [line.split()[0] for line in differences(ours, theirs)] == ["extra", *norms]


def test_the_command_fails_on_a_difference_and_needs_no_torch(tmp_path):
    base = tiny_model("qwen3")
    arch = read_description(base)
    zeros = (("weights", name, np.zeros(shape, np.float32)) for name, shape in trainable_shapes(arch, LORA).items())
    write_checkpoint(tmp_path / "untrained", "moved away", arch, LORA, 0, zeros)
    trained_checkpoint(tmp_path / "trained", base, LORA)

    def run(name, *flags):
        script = "import sys; sys.modules['torch'] = None; from tinsmith.cli import main; main()"
        arguments = ["merge", tmp_path / name, tmp_path / f"{name}-merged", "--verify", base, *flags]
        return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)

    assert (same := run("untrained", "--base-model", base)).returncode == 0, same.stderr
    assert (other := run("trained")).returncode == 1
    assert "in 29 of the tensors" in other.stderr
