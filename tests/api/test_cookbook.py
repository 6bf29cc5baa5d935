"""The cookbook's recipes, unmodified, on a real model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tinker
from tinker import types

from tests.support.models import SMOL
from tinsmith.launch import LocalServer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*is experimental")]
MODEL = f"model_name={SMOL} renderer_name=qwen3_instruct behavior_if_log_dir_exists=resume"
CONVERSATION = {
    "messages": [{"role": "user", "content": "Who are you?"}, {"role": "assistant", "content": "A tin can."}]
}


@pytest.fixture(scope="module")
def smol():
    with LocalServer(SMOL) as running:
        yield running


@pytest.fixture
def conversations(tmp_path):
    (file := tmp_path / "conversations.jsonl").write_text(f"{json.dumps(CONVERSATION)}\n" * 2)
    return file


def run_recipes(server, folder, *commands):
    env = os.environ | {"TINKER_BASE_URL": server.url, "HF_HUB_OFFLINE": "1"}
    script = [sys.executable, "-P", str(Path(__file__).with_name("run_recipes.py"))]
    subprocess.run([*script, *(f"{command} {MODEL}" for command in commands)], env=env, cwd=folder, check=True)
    sessions = tinker.RestClient(base_url=server.url).search_sessions(types.SessionSearchRequest()).result().sessions
    assert [session.status.reason.type for session in sessions[: len(commands)]] == ["success"] * len(commands)
    assert "Traceback" not in server.log.read_text()


def metric(log, name):
    """Its value at each step. No step may have run twice."""
    rows = [row for row in map(json.loads, (log / "metrics.jsonl").read_text().splitlines()) if name in row]
    assert len({row["step"] for row in rows}) == len(rows)
    return {row["step"]: row[name] for row in rows}


def test_chat_sl_and_math_rl_train_close_and_resume(smol, tmp_path, conversations):
    chat = f"chat_sl.train dataset={conversations} batch_size=1 learning_rate=1e-3 lora_rank=4 log_path=chat"
    math = "math_rl.train env=arithmetic groups_per_batch=1 group_size=3 max_tokens=4 lora_rank=4 log_path=math"
    first, resumed = (f"{chat} num_epochs=1", f"{math} max_steps=2"), (f"{chat} num_epochs=2", f"{math} max_steps=3")
    run_recipes(smol, tmp_path, *first, *resumed)
    losses = metric(tmp_path / "chat", "train_mean_nll")
    assert list(losses) == [0, 1, 2, 3]
    assert losses[0] > losses[1] > losses[2] > losses[3]
    gaps = metric(tmp_path / "math", "optim/kl_sample_train_v1")
    assert gaps == pytest.approx({0: 0, 1: 0, 2: 0}, abs=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("recipe", "steps"),
    [
        ("prompt_distillation.train file_path=conversations.jsonl", 2),
        ("preference.shorter.train group_size=2 max_tokens=8", 2),
        ("multiplayer_rl.guess_number.train group_size=2 max_tokens=8", 1),
    ],
    ids=["prompt_distillation", "shorter", "guess_number"],
)
def test_the_other_recipes_that_need_no_download(smol, tmp_path, conversations, recipe, steps):
    run_recipes(smol, tmp_path, f"{recipe} batch_size=1 eval_every=0 max_steps={steps} log_path=log")
    assert list(metric(tmp_path / "log", "grad_norm")) == list(range(steps))
