"""The cookbook's image classifier, unmodified, on local pictures and a tiny random model under the hosted name."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest

from tests.api.test_cookbook import metric
from tests.api.test_cookbook_bases import byte_tokenizer
from tests.support.models import tiny_model
from tests.support.packages import installed
from tinsmith.launch import LocalServer

pytestmark = pytest.mark.long
MODEL = "Qwen/Qwen3.5-397B-A17B"
STEPS = 4


@pytest.mark.parametrize("version", ["0.6.1", "0.8.1"])
def test_vlm_classifier_trains_and_evaluates(tmp_path, version):
    folder = tmp_path / MODEL
    shutil.copytree(tiny_model("qwen3.5"), folder, ignore=shutil.ignore_patterns("tokenizer*", "chat_template*"))
    byte_tokenizer().save_pretrained(folder)
    for split, count in (("train", STEPS), ("test", 1)):
        for colour in ("red", "blue"):
            pictures = tmp_path / "dpdl-benchmark/caltech101" / split / colour
            pictures.mkdir(parents=True)
            for number in range(count):
                PIL.Image.new("RGB", (70 + 30 * number, 100), colour).save(pictures / f"{number}.png")

    command = (
        "vlm_classifier.train experiment_dir=logs batch_size=2 num_epochs=1 lora_rank=4 learning_rate=1e-2 "
        "max_tokens=4 eval_every=3"
    )
    script = [sys.executable, "-P", str(Path(__file__).with_name("run_recipes.py")), command]
    with LocalServer(f"{MODEL}={folder}") as server:
        env = os.environ | {"TINKER_BASE_URL": server.url, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
        env["PYTHONPATH"] = str(installed("tinker-cookbook", version))
        subprocess.run(script, env=env, cwd=tmp_path, check=True)
        assert "Traceback" not in server.log.read_text()

    [log] = (tmp_path / "logs").iterdir()
    assert list(metric(log, "train_mean_nll")) == list(range(STEPS))
    held_out = metric(log, "test/nll")
    assert held_out[3] < held_out[0] - 0.1
    assert list(metric(log, "accuracy")) == [0, 3]
