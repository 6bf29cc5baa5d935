"""The cookbook's main recipes with their own default models and renderers, for which tiny Qwen3.5s stand in."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.api.helpers import Http
from tests.api.test_cookbook import metric
from tests.api.test_cookbook_bases import byte_tokenizer, write_rows
from tests.support.models import tiny_model
from tests.support.packages import installed
from tinsmith.launch import LocalServer

pytestmark = pytest.mark.long
NAMES = ("Qwen/Qwen3.5-9B-Base", "Qwen/Qwen3.5-9B", "Qwen/Qwen3.5-4B")
RECIPES = {
    "sl_basic": ("learning_rate=1e-3", "train_mean_nll"),
    "sl_loop": ("batch_size=2", "train_mean_nll"),
    "chat_sl.train": ("batch_size=2", "train_mean_nll"),
    "preference.dpo.train": ("batch_size=2", "dpo_loss"),
    "rl_loop": ("batch_size=1 group_size=2 max_tokens=8", "reward/total"),
    "math_rl.train": ("groups_per_batch=1 group_size=3 max_tokens=4", "optim/kl_sample_train_v1"),
    "multiplayer_rl.guess_number.train": (
        "batch_size=1 group_size=2 max_tokens=8 eval_every=0",
        "optim/kl_sample_train_v1",
    ),
}
"""What makes each one small, and a figure that it logs at every step."""


def dialogue(answer):
    return f"\n\nHuman: Who are you?\n\nAssistant: {answer}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the recipes run. They find their tokenizers and data sets in folders of those names."""
    folder = tmp_path_factory.mktemp("recipes")
    for name in NAMES:
        source = tiny_model("qwen3.5", max_position_embeddings=8192)
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("tokenizer*", "chat_template*"))
        byte_tokenizer().save_pretrained(folder / name)
    chat = [{"role": "user", "content": "Who are you?"}, {"role": "assistant", "content": "A tin can."}]
    rows = {
        "HuggingFaceH4/no_robots": {"messages": chat},
        "Anthropic/hh-rlhf": {"chosen": dialogue("A tin can."), "rejected": dialogue("Nobody.")},
        "openai/gsm8k": {"question": "What is 1 + 1?", "answer": "#### 2"},
    }
    for name, row in rows.items():
        for split, count in (("train", 256), ("test", 4)):  # sl_basic has no option for its batch of 128.
            write_rows(folder / name / f"{split}.jsonl", [row] * count)
    files = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    card = json.dumps({"configs": [{"config_name": "main", "data_files": files}]})
    (folder / "openai/gsm8k/README.md").write_text(f"---\n{card}\n---\n")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    first, *further = (f"{name}={folder / name}" for name in NAMES)
    with LocalServer(first, *(f"--base-model={base}" for base in further)) as running:
        yield running


@pytest.mark.parametrize("version", ["0.6.1", "0.8.1"])
def test_the_recipes_run_with_their_default_models(server, folder, version):
    logs = folder / version
    commands = [f"{name} {small} max_steps=2 log_path={logs / name}" for name, (small, _) in RECIPES.items()]
    env = os.environ | {"TINKER_BASE_URL": server.url, "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache")}
    env["PYTHONPATH"] = str(installed("tinker-cookbook", version))
    script = [sys.executable, "-P", str(Path(__file__).with_name("run_recipes.py"))]
    subprocess.run([*script, *commands], env=env, cwd=folder, check=True)

    for name, (_, figure) in RECIPES.items():
        first, second = metric(logs / name, figure).values()
        if figure == "train_mean_nll":
            assert second < first, name
        elif figure == "dpo_loss":
            assert first == pytest.approx(math.log(2), abs=1e-3) and second < first
        else:  # A random model gets no reward, and the sampler and the trainer agree.
            assert (first, second) == pytest.approx((0, 0), abs=1e-4), name
    with Http(server) as http:
        runs = http.get("training_runs").json()["training_runs"][: len(RECIPES)]
    assert {run["base_model"] for run in runs} == set(NAMES)
    assert "Traceback" not in server.log.read_text()
