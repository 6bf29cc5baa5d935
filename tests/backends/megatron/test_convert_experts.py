"""`tinsmith convert` of models with experts, delta nets or a tower."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.backends.megatron.test_convert import tensors_in
from tests.contract.tools import FULL, Tenant, assert_scores_close, frozen_reference, make_examples
from tests.support.expert_files import FORMS, file_tensors, in_form
from tests.support.models import tiny_model
from tests.support.worker import Worker
from tinsmith.weights.base_model import map_tower_weights
from tinsmith.weights.identity import fingerprint
from tinsmith.weights.merge import merge

pytestmark = pytest.mark.slow
CONVERT_ALL = """
import pathlib, sys
from tinsmith.cli import convert
for model in sys.argv[1:]:
    convert.command(model, pathlib.Path(model + "-converted"))
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The original and the converted folder of each form."""
    root = tmp_path_factory.mktemp("experts")
    originals = {(variant, form): in_form(variant, form, root / f"{variant}-{form}") for variant, form in FORMS}
    subprocess.run([sys.executable, "-c", CONVERT_ALL, *originals.values()], check=True)
    return {key: (original, Path(f"{original}-converted")) for key, original in originals.items()}


@pytest.mark.parametrize("form", FORMS, ids="-".join)
def test_every_name_shape_and_value_comes_back(folders, form, tmp_path):
    original, converted = folders[form]
    merge(converted, tmp_path / "back")
    assert tensors_in(tmp_path / "back") == tensors_in(original)
    assert fingerprint(converted) == fingerprint(original)
    assert map_tower_weights(converted).keys() == map_tower_weights(original).keys()
    assert not [path for path in converted.iterdir() if path.is_dir()]


@pytest.mark.filterwarnings("ignore")
def test_gated_attention_has_megatrons_order_of_rows(folders, tmp_path):
    original, converted = folders["qwen3.5-moe", "fused"]
    dcp_to_torch_save(converted, tmp_path / "plain")
    saved = torch.load(tmp_path / "plain", weights_only=False)["decoder.layers.3.self_attention.linear_qkv.weight"]
    query, gate, key, value = saved.view(2, -1, 64).split([64, 64, 32, 32], dim=1)
    q, k, v = (file_tensors(original)[f"model.language_model.layers.3.self_attn.{x}_proj.weight"] for x in "qkv")
    for found, expected in zip((query, gate, key, value), (*q.view(4, 2, 32, 64).unbind(1), k, v), strict=True):
        assert torch.equal(found.flatten(), expected.flatten())


@pytest.mark.long
@pytest.mark.parametrize("variant", ["qwen3-moe", "qwen3-moe-mixed"])
def test_a_stock_gpt_model_loads_it_and_equals_transformers(variant, tmp_path):
    script = Path(__file__).with_name("stock_model.py")
    subprocess.run([sys.executable, script, tiny_model(variant), tmp_path / "model", tmp_path / "logits"], check=True)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(variant))(torch.arange(20)[None]).logits
    torch.testing.assert_close(torch.load(tmp_path / "logits"), expected, rtol=0, atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("variant", "layout"),
    [("qwen3.5-moe", dict(tensor_parallel_size=2)), ("gpt-oss", dict(expert_parallel_size=2))],
)
def test_the_backend_starts_from_it(folders, variant, layout):
    with Worker(folders[variant, "fused"][1], "megatron", **layout) as worker:
        tenant = Tenant(worker, FULL)
        tenant.load()
        examples = make_examples(tiny_model(variant), FULL)
        assert_scores_close(tenant.run(examples), frozen_reference(tiny_model(variant), None).run(examples))
