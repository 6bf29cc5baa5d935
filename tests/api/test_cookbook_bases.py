"""The cookbook's recipes that take a second base model, unmodified, with the server killed in the middle of each.

Tiny random models stand in under the hosted names. The recipes find their tokenizers and data sets in folders of the
same names, so they download nothing.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.api.helpers import Http
from tests.api.test_cookbook import metric
from tests.support.models import VOCAB, tiny_model
from tinsmith.launch import LocalServer

pytestmark = pytest.mark.long
STUDENT, TEACHER, OTHER_TEACHER = "Qwen/Qwen3.5-4B", "Qwen/Qwen3.5-9B", "Qwen/Qwen3.6-27B"
VARIANTS = {STUDENT: "qwen3", TEACHER: "llama", OTHER_TEACHER: "qwen2"}
STEPS = 4
QUESTIONS = [f"What is {number} + {number}?" for number in range(2 * STEPS)]


def byte_tokenizer():
    """It reads any text, and has the chat tokens that the cookbook's renderers for Qwen look for."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"w{number}" for number in range(VOCAB - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=special[0])


def write_rows(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the recipes run."""
    folder = tmp_path_factory.mktemp("recipes")
    for name, variant in VARIANTS.items():
        source = tiny_model(variant, max_position_embeddings=8192)
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("tokenizer*", "chat_template*"))
        byte_tokenizer().save_pretrained(folder / name)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    write_rows(folder / "zwhe99/DeepMath-103K/train.jsonl", [{"question": question} for question in QUESTIONS])
    write_rows(folder / "allenai/tulu-3-sft-mixture/train.jsonl", [{"messages": chat} for chat in chats])
    rubric = {
        "rubric_str": "Is the sum right?",
        "extraction_regex": r"(\d)",  # A random grader writes some digit, so that rewards differ.
        "grader_output_format_instruction": "Answer with a digit.",
    }
    write_rows(folder / "rubrics.jsonl", [{"convo": chat, "rubric_items": [rubric]} for chat in chats])
    return folder


@pytest.fixture
def server(folder):
    """One for each recipe, since a restart would count another recipe's samples among this one's.

    A sample that was delivered just before a kill is computed again at each start for as long as its session lives,
    and the distillation recipes leave theirs open.
    """
    first, *further = (f"{name}={folder / name}" for name in VARIANTS)
    with LocalServer(first, *(f"--base-model={base}" for base in further)) as running:
        yield running


def steps_logged(log):
    file = log / "metrics.jsonl"
    return file.read_text().count("\n") if file.exists() else 0


RECIPES = {
    "on_policy": (
        f"distillation.on_policy_distillation teacher_model={TEACHER} groups_per_batch=2 group_size=2 lora_rank=4",
        [TEACHER],
    ),
    "multi_teacher": (
        f"distillation.on_policy_multi_teacher tulu3_teacher_model={TEACHER} lora_rank=4 "
        "deepmath_groups_per_batch=1 tulu3_groups_per_batch=1 group_size=2",
        [TEACHER, OTHER_TEACHER],
    ),
    "rubric": (
        f"rubric.train grader_llm_name={OTHER_TEACHER} train_jsonl_path=rubrics.jsonl test_jsonl_path=rubrics.jsonl "
        "groups_per_batch=1 train_group_size=4 lora_rank=4",
        [OTHER_TEACHER],
    ),
    "twenty_questions": ("multiplayer_rl.twenty_questions.train batch_size=1 group_size=2", [TEACHER]),
}
"""The command line of each, and the base models that it samples beside the student."""


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_runs_on_several_bases_through_a_kill(server, folder, recipe):
    arguments, partners = RECIPES[recipe]
    log = folder / recipe
    common = f"model_name={STUDENT} renderer_name=qwen3_5_disable_thinking learning_rate=1e-2 max_tokens=8"
    command = f"{arguments} {common} eval_every=0 max_steps={STEPS} log_path={shlex.quote(str(log))}"
    script = [sys.executable, "-P", str(Path(__file__).with_name("run_recipes.py")), command]
    env = os.environ | {"TINKER_BASE_URL": server.url, "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache")}
    with subprocess.Popen(script, env=env, cwd=folder) as client:
        try:
            while not steps_logged(log) and client.poll() is None:
                time.sleep(0.005)
            server.process.kill()
            server.process.communicate()
            steps_before_kill = steps_logged(log)
            server.start()
            assert client.wait() == 0
        finally:
            client.kill()
    assert 0 < steps_before_kill < STEPS

    gaps = metric(log, "optim/kl_sample_train_v1")
    assert gaps == pytest.approx(dict.fromkeys(range(STEPS), 0), abs=1e-4)
    if "distillation" in arguments:
        assert all(abs(divergence) > 0.01 for divergence in metric(log, "teacher_kl").values())
    with Http(server) as http:
        run = http.get("training_runs").json()["training_runs"][0]
        points = http.get(f"training_runs/{run['training_run_id']}/history").json()["points"]
        bases = http.get("stats").json()["base_models"]
    assert (run["base_model"], run["corrupted"]) == (STUDENT, False) and run["last_checkpoint"]
    assert [point["step"] for point in points] == list(range(1, STEPS + 1))
    assert {name for name, own in bases.items() if own["sampled_tokens_total"]} == {STUDENT, *partners}
    assert "Traceback" not in server.log.read_text()
