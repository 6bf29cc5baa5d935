import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.contract import parity, trainer
from tests.contract.tools import FULL, Tenant, assert_scores_close, frozen_reference, make_examples
from tests.support.models import tiny_model
from tests.support.worker import Worker
from tinsmith.errors import UserError
from tinsmith.weights.base_model import map_safetensors
from tinsmith.weights.megatron import INDEX, ConvertedWeights
from tinsmith.weights.merge import merge

pytestmark = pytest.mark.slow


def tensors_in(folder):
    stored = (entry for path in folder.glob("*.safetensors") for entry in map_safetensors(path).items())
    return {name: (tensor.dtype, tensor.shape, tensor.tobytes()) for name, tensor in stored}


def tinsmith(*arguments):
    subprocess.run([sys.executable, "-m", "tinsmith", *arguments], check=True)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted") / "model"
    script = Path(__file__).with_name("stock_model.py")
    subprocess.run([sys.executable, script, tiny_model("qwen3"), folder, folder.with_name("logits")], check=True)
    return folder


def test_a_stock_gpt_model_loads_it_and_equals_transformers(converted):
    expected = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("qwen3"))(torch.arange(20)[None]).logits
    torch.testing.assert_close(torch.load(converted.with_name("logits")), expected, rtol=0, atol=1e-4)


def test_merge_returns_the_original_exactly(converted, tmp_path):
    original = tiny_model("qwen3")
    tinsmith("merge", converted, tmp_path / "back", "--verify", original)
    assert tensors_in(tmp_path / "back") == tensors_in(original)
    ours, theirs = (
        {path.name: json.loads(path.read_text()) for path in folder.glob("*.json") if "index" not in path.name}
        for folder in (tmp_path / "back", original)
    )
    assert ours == theirs


@pytest.mark.long
def test_mistral_is_converted_trained_on_and_restored(tmp_path):
    original = tiny_model("mistral")
    tinsmith("convert", original, tmp_path / "converted")
    merge(tmp_path / "converted", tmp_path / "back")
    assert tensors_in(tmp_path / "back") == tensors_in(original)
    with Worker(tmp_path / "converted", "megatron") as worker:
        tenant = Tenant(worker, FULL)
        tenant.load()
        examples = make_examples(original, FULL)
        assert_scores_close(tenant.run(examples), frozen_reference(original, None).run(examples))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: next(folder.glob("*.distcp")).write_bytes(b"short"), "has 5 bytes instead of"),
        (lambda folder: next(folder.glob("*.distcp")).unlink(), "not a readable Megatron checkpoint"),
        (lambda folder: (folder / INDEX).write_text('{"version": 99}'), "format version 99"),
    ],
)
def test_a_damaged_folder_is_named(converted, tmp_path, damage, message):
    damage(folder := shutil.copytree(converted, tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        ConvertedWeights(folder)


@pytest.mark.long
@pytest.mark.parametrize("classifier", [False, True])
def test_bfloat16_biases_and_an_output_layer_or_value_head_come_back_exactly(classifier, tmp_path):
    kind = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(tiny_model("llama-linear", classifier=classifier), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "original")
    tinsmith("convert", tmp_path / "original", tmp_path / "converted")
    merge(tmp_path / "converted", tmp_path / "back")
    assert tensors_in(tmp_path / "back") == tensors_in(tmp_path / "original")
    assert all(tensor.dtype != np.float32 for tensor in ConvertedWeights(tmp_path / "converted").values())


@pytest.mark.long
class TestStartingFromIt(parity.LoraParity, parity.SamplerParity):
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls, converted):
        with Worker(converted, "megatron", tensor_parallel_size=2, pipeline_parallel_size=2) as worker:
            worker.base_model = tiny_model("qwen3")  # The reference reads the original.
            yield worker

    test_a_new_full_model = trainer.FullWeightsContract.test_a_new_full_model_is_the_base_model
