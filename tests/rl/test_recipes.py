"""Whole runs of DAPO, distillation, tools and environments, and the settings around them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

from tests.rl.runs import ENVIRONMENT, PPO, TOOLS, assert_same_run, rows, run, small_model, write_task
from tests.support.chats import TEMPLATES, write_byte_tokenizer
from tests.support.models import tiny_model
from tinsmith.errors import UserError
from tinsmith.rl import trainer
from tinsmith.rl.config import load_config
from tinsmith.rl.prompts import Chat
from tinsmith.rl.rl_job import biases
from tinsmith.rl.run import train

EXAMPLES = Path(__file__).parents[2] / "examples"
LONG = pytest.mark.long
SPARSE = "def compute_score(solution_str): return {'score': len(solution_str) / 100, 'acc': 't7' in solution_str}"
DAPO = ("reward.file=sparse.py", "dapo.dynamic_sampling=true", "dapo.filter_by=acc", "rollout.samples_per_prompt=2")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sparse.py").write_text(SPARSE)
    return tmp_path


def trained_teacher(folder, on_server):
    """The path of a checkpoint that prefers even tokens."""
    run(folder, "teacher", *on_server, "steps=3", "actor.learning_rate=2e-2")
    [state] = (folder / "teacher").glob("checkpoints/*/state.json")
    return json.loads(state.read_text())["models"]["actor"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param((*DAPO, "dapo.overlong_buffer=2", "actor.loss=gspo", "rollout.ahead=true"), id="dapo"),
        pytest.param(("algorithm=distill", "rollout.temperature=0.8", "rollout.ahead=true"), id="distill", marks=LONG),
        pytest.param((*TOOLS, "grpo.baseline=leave-one-out", "actor.loss=cispo"), id="tools", marks=LONG),
        pytest.param((*ENVIRONMENT, *PPO, "rollout.ahead=true"), id="environment", marks=LONG),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(folder, on_server, settings):
    if "algorithm=distill" in settings:
        settings += (f"teacher.checkpoint={trained_teacher(folder, on_server)}",)
    overrides = *on_server, *settings, "checkpoint.export=true", "update.mini_batches=2"
    run(folder, "unbroken", *overrides, "steps=3")
    run(folder, "broken", *overrides, "steps=1")
    assert "Resuming after step 1" in run(folder, "broken", *overrides, "steps=3")
    assert_same_run(folder / "broken", folder / "unbroken", small_model("llama"))
    if TOOLS[0] in settings:
        assert all(row["episodes/tool_calls"] > 0 for row in rows(folder / "broken")[1:])


@pytest.mark.slow
def test_dynamic_sampling_learns_from_the_first_groups_that_differ(folder, on_server, monkeypatch):
    learnt = []
    make_experience = trainer.Trainer._make_experience

    def recording(self, batch, metrics):
        learnt.extend(reply.text for reply in batch.replies)
        return make_experience(self, batch, metrics)

    monkeypatch.setattr(trainer.Trainer, "_make_experience", recording)
    run(folder, "out", *on_server, *DAPO, "steps=1", "rollout.prompts_per_step=5")
    replies = np.array([row["reply"] for row in rows(folder / "out", "rollouts")]).reshape(-1, 2)
    right = np.char.find(replies, "t7") >= 0
    differing = np.flatnonzero(right[:, 0] != right[:, 1])
    assert learnt == replies[differing[:5]].ravel().tolist()
    assert 5 < len(replies) <= differing[4] + 5
    logged = rows(folder / "out")[1]
    assert (logged["groups/kept"], logged["groups/sampled"]) == (5, len(replies))
    assert logged["reward/extra/acc"] == pytest.approx(right.mean())
    lengths = np.char.str_len(replies)
    assert logged["groups/no_advantage_fraction"] == pytest.approx(np.mean(lengths[:, 0] == lengths[:, 1]))


def test_a_step_without_a_group_that_differs_makes_no_update(folder, on_server, capsys):
    (folder / "same.py").write_text("def compute_score(): return 1")
    run(folder, "out", *on_server, "reward.file=same.py", "dapo.dynamic_sampling=true", "dapo.max_rounds=2", "steps=1")
    logged = rows(folder / "out")[1]
    assert (logged["groups/kept"], logged["groups/sampled"], logged["groups/no_advantage_fraction"]) == (0, 6, 1)
    assert "actor/loss" not in logged
    assert "found 0 of 3 groups" in capsys.readouterr().err


def test_stop_strings_end_a_reply_as_end_tokens_still_do_and_pass_at_k_is_logged(folder, on_server):
    settings = (
        "steps=1 data.validation=validation.jsonl validation.temperature=1 validation.samples_per_prompt=4 "
        "validation.pass_at=[1,4] validation.pass_reward=0.7 rollout.max_tokens=200 rollout.top_k=20"
    )
    printed = run(folder, "out", *on_server, *settings.split(), "rollout.stop=t7")
    assert "The gradient is biased: rollout.top_k" in printed
    written = [row for row in rows(folder / "out", "rollouts") if row["step"] == 0]
    assert not any("t7 " in row["reply"] for row in written)
    assert {row["reply"].endswith("t7") for row in written} == {True, False}
    passed = np.array([row["reward"] >= 0.7 for row in written]).reshape(4, 4)
    logged = rows(folder / "out")[0]
    assert 0 < logged["validation/pass@1"] == passed.mean() < logged["validation/pass@4"] == passed.any(axis=1).mean()


@pytest.mark.long
def test_distillation_needs_no_reward_and_nears_the_teacher(folder, on_server):
    teacher = f"teacher.checkpoint={trained_teacher(folder, on_server)}"
    settings = "algorithm=distill reward= steps=6 data.validation=validation.jsonl validation.samples_per_prompt=16"
    run(folder, "out", *on_server, teacher, *settings.split(), "actor.learning_rate=1e-2")
    first, *_, last = rows(folder / "out")
    assert last["validation/teacher_kl"] < first["validation/teacher_kl"] / 2
    assert not any("reward" in name for name in last if not name.startswith("time/"))


@pytest.mark.long
def test_a_teacher_on_its_own_server_can_be_another_runs_result(folder, small_server, on_server):
    path = trained_teacher(folder, on_server)
    settings = *on_server, "algorithm=distill", "steps=1"
    run(folder, "by_path", *settings, f"teacher.checkpoint={path}")
    teacher = f"teacher.model={small_server.base_model}", f"teacher.checkpoint={folder / 'teacher'}"
    run(folder, "by_folder", *settings, *teacher)
    expected = rows(folder / "by_path")[1]["kl/teacher"]
    assert expected > 0.1
    assert rows(folder / "by_folder")[1]["kl/teacher"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("checkpoint", "message"), [("tinker://a/weights/b", "as server.url"), ("none", "is neither")])
def test_a_teachers_checkpoint_that_cannot_be_found_is_refused(folder, checkpoint, message):
    with pytest.raises(UserError, match=message):
        run(folder, "out", "algorithm=distill", f"model={small_model('llama')}", f"teacher.checkpoint={checkpoint}")


def test_a_temperature_that_the_losses_refuse_still_trains_and_is_named(folder, on_server):
    printed = run(folder, "out", *on_server, "steps=1", "rollout.temperature=200")
    assert "The gradient is biased: rollout.temperature" in printed
    assert rows(folder / "out")[1]["actor/kl"] < 1e-6


def test_a_teacher_with_other_tokens_is_refused(folder):
    models = f"model={tiny_model('llama')}", f"teacher.model={small_model('llama')}"
    with pytest.raises(UserError, match="student's tokenizer, but 't23' is not token 23"):
        run(folder, "out", "algorithm=distill", *models)


def config_with(folder, overrides):
    return load_config(write_task(folder), ["model=m", "output_dir=out", *overrides.split()])


@pytest.mark.parametrize(("value", "ending"), [("false", "</think>\n\n"), ("False", "</think>\n\n"), ("true", "t\n")])
def test_thinking_is_turned_on_and_off(folder, value, ending):
    model = str(write_byte_tokenizer(shutil.copytree(tiny_model("qwen3"), folder / "model"), TEMPLATES["qwen3"]))
    data = config_with(folder, f"data.chat_template_kwargs.enable_thinking={value}").data
    chat = Chat(model, variables=data.chat_template_kwargs)
    assert chat.tokenizer.decode(chat.encode([{"role": "user", "content": "Q"}])).endswith(ending)
    with pytest.raises(UserError, match=r"chat_template_kwargs\.thinking has no effect"):
        Chat(model, variables={"thinking": False})


def test_each_loss_has_its_own_defaults(folder):
    found = [config_with(folder, f"actor.loss={loss}") for loss in ("ppo", "gspo", "cispo")]
    assert [(each.actor.clip_low, each.actor.clip_high, each.update.aggregation) for each in found] == [
        (0.2, 0.2, "token-mean"),
        (3e-4, 4e-4, "sequence-mean"),
        (1, 3, "token-mean"),
    ]
    given = config_with(folder, "actor.loss=gspo actor.clip_high=0.1 update.aggregation=constant")
    assert (given.actor.clip_high, given.update.aggregation) == (0.1, "constant")


def test_only_the_settings_that_bias_the_gradient_are_named(folder):
    assert biases(config_with(folder, "rollout.temperature=0.7 kl.coefficient=1")) == []
    found = biases(config_with(folder, "rollout.top_p=0.9 rollout.ahead=true kl.coefficient=1 kl.estimator=k1"))
    assert [bias.split()[0] for bias in found] == ["rollout.top_p", "rollout.ahead", "kl.estimator"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("actor.loss=gspo actor.dual_clip=2", "actor.dual_clip has no effect when loss is gspo"),
        ("grpo.baseline=leave-one-out grpo.divide_by_std=true", "grpo.divide_by_std has no effect"),
        ("dapo.max_rounds=2", "dapo.max_rounds has no effect without dynamic_sampling"),
        ("dapo.overlong_buffer=9", "must not exceed rollout.max_tokens"),
        ("algorithm=RLOO", 'use grpo with grpo.baseline = "leave-one-out"'),
        ("algorithm=distill", "distill needs teacher.model"),
        ("teacher.model=big", "teacher has no effect when algorithm is grpo"),
        ("data.validation=a validation.pass_at=2", "validation.samples_per_prompt must be at least 2"),
        ("data.validation=a validation.pass_at=2 validation.samples_per_prompt=2", "temperature must be above 0"),
        ("reward.weights=[1,2]", "reward.weights must have one number for each of the 1 functions"),
        ("tools.file=a tools.functions=f environment.file=a", "cannot be combined"),
        ("tools.file=a tools.functions=f tools.call_pattern=(", "tools.call_pattern is not a regular expression"),
        ('tools.file=a tools.functions=["f","g"] tools.call_pattern=x', "needs a group (?P<tool>...)"),
    ],
)
def test_a_bad_setting_is_named(folder, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        config_with(folder, overrides)


@pytest.mark.parametrize("name", ["dapo_arithmetic", "distill_arithmetic", "grpo_calculator"])
def test_an_example_is_valid(name):
    assert Path(load_config(EXAMPLES / f"{name}.toml").data.validation[0]).exists()


def test_the_calculators_products_are_right_and_disjoint():
    lines = [line for file in EXAMPLES.glob("calculator/*.csv") for line in file.read_text().splitlines()[1:]]
    numbers = [[int(number) for number in re.findall(r"\d+", line)] for line in lines]
    assert all(a * b == product for a, b, product in numbers)
    assert len({frozenset(row[:2]) for row in numbers}) == 250


@pytest.mark.long
@pytest.mark.parametrize("name", ["dapo_arithmetic", "distill_arithmetic", "grpo_calculator"])
def test_an_example_gains_twenty_points(tmp_path, name):
    train(load_config(EXAMPLES / f"{name}.toml", [f"output_dir={tmp_path}"]), Console())
    first, *_, last = rows(tmp_path)
    assert last["validation/reward"] > first["validation/reward"] + 0.2
