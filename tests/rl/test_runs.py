"""Whole runs: learning, resuming, and what they leave in the output folder."""

import json
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
import tinker

from tests.rl.runs import PPO, assert_same_run, exported, rows, run, small_model, write_task
from tinsmith.errors import UserError
from tinsmith.launch import LOCAL_KEY, free_port
from tinsmith.rl import checkpoints, trainer
from tinsmith.rl.collector import Collector
from tinsmith.weights.tokenizer import Tokenizer

VALIDATING = ("data.validation=validation.jsonl", "validation.temperature=1", "validation.samples_per_prompt=8")


@pytest.mark.slow
@pytest.mark.plots
@pytest.mark.parametrize("algorithm", [(), PPO], ids=["grpo", "ppo"])
def test_the_validation_reward_rises(tmp_path, on_server, algorithm):
    settings = "steps=10 rollout.samples_per_prompt=8 validation.every=4"
    run(tmp_path, "out", *on_server, *algorithm, *VALIDATING, *settings.split())
    validated = {row["step"]: row["validation/reward"] for row in rows(tmp_path / "out") if "validation/reward" in row}
    assert list(validated) == [0, 4, 8, 10]
    assert validated[10] > validated[0] + 0.25
    assert (tmp_path / "out" / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("ahead", [False, True])
def test_an_interrupted_run_resumes_as_if_unbroken(tmp_path, small_server, on_server, monkeypatch, ahead):
    # The checkpoint of step 2 falls at the end of an epoch, and step 3 is logged but lost.
    settings = (
        "steps=5 checkpoint.every=2 checkpoint.export=true actor.warmup_steps=2 actor.decay=cosine critic.decay=linear "
        "ppo.critic_warmup_steps=1 update.epochs=2 update.mini_batches=2 kl.coefficient=0.1 kl.target=0.01 "
        f"kl.horizon=28 rollout.prompts_per_step=7 rollout.samples_per_prompt=2 rollout.ahead={ahead}"
    )
    overrides = *on_server, *PPO, *settings.split()
    run(tmp_path, "unbroken", *overrides)

    def interrupted(self, step, take=trainer.Trainer.step):
        if step == 4:
            raise KeyboardInterrupt
        return take(self, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer.Trainer, "step", interrupted)
        run(tmp_path, "broken", *overrides)
    assert "Resuming after step 2" in run(tmp_path, "broken", *overrides)
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken", small_model("llama"))

    _, first, second, *_, last = rows(tmp_path / "broken")
    assert "actor/loss" not in first and "critic/loss" in first
    assert second["actor/learning_rate"] == pytest.approx(1.5e-3)
    assert (first["kl/coefficient"], second["kl/coefficient"]) == pytest.approx((0.1, 0.09))
    assert last["actor/clip_fraction"] > 0
    # Step 3 is the first whose rollouts can come from trained weights, unless they were sampled a step early.
    assert (rows(tmp_path / "broken")[3]["kl/reference"] < 1e-6) == ahead


def test_only_the_last_checkpoints_are_kept(tmp_path, small_server, on_server):
    run(tmp_path, "out", *on_server, "steps=3", "checkpoint.every=1", "checkpoint.keep=2")
    states = [json.loads(path.read_text()) for path in sorted((tmp_path / "out").glob("checkpoints/*/state.json"))]
    assert [state["step"] for state in states] == [2, 3]
    paths = {state["models"]["actor"] for state in states}
    rest = tinker.RestClient(base_url=small_server.url, api_key=LOCAL_KEY)
    listed = rest.list_checkpoints(min(paths).split("/")[2]).result().checkpoints
    assert {checkpoint.tinker_path: checkpoint.expires_at for checkpoint in listed} == dict.fromkeys(paths)

    assert "already reached step 3" in run(tmp_path, "out", *on_server, "steps=3")
    with pytest.raises(UserError, match="holds a run whose seed is 0, not 1; choose another output_dir"):
        run(tmp_path, "out", *on_server, "steps=4", "seed=1")
    with pytest.raises(UserError, match="holds a run whose set of training prompts is 7 with"):
        run(tmp_path, "out", *on_server, "steps=4", "data.prompt_suffix= t5")


def test_a_run_cut_off_before_a_commit_leaves_nothing_behind(tmp_path, small_server, on_server, monkeypatch):
    out, lost = tmp_path / "out", []

    def interrupted(self, state, rest, commit=checkpoints.Checkpoints.commit):
        if state.step == 2:
            lost.append(state.models["actor"])
            raise KeyboardInterrupt
        commit(self, state, rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints.Checkpoints, "commit", interrupted)
        run(tmp_path, "out", *on_server, "checkpoint.every=1", "checkpoint.export=true")
    rest = tinker.RestClient(base_url=small_server.url, api_key=LOCAL_KEY)
    listed = rest.list_checkpoints(lost[0].split("/")[2]).result().checkpoints
    assert [checkpoint.tinker_path for checkpoint in listed if checkpoint.expires_at] == lost

    before = rows(out)
    (out / "rollouts.jsonl").write_bytes(b"\0\0\n" + (out / "rollouts.jsonl").read_bytes())
    assert "Resuming after step 1" in run(tmp_path, "out", *on_server)
    norms, earlier = ([row["actor/grad_norm"] for row in some[1:]] for some in (rows(out), before))
    assert norms == pytest.approx(earlier, rel=1e-5)  # Rounding depends on which samples shared a batch.
    assert exported(out, 1).exists() and not exported(out, 2).exists()


def test_a_failing_reward_loses_only_the_steps_since_the_clock_last_saved(tmp_path, on_server, monkeypatch):
    monkeypatch.setattr("tinsmith.rl.run.SECONDS_BETWEEN_CHECKPOINTS", 0, raising=False)
    (tmp_path / "brief.py").write_text("scores = list(range(12))\ndef compute_score(): return scores.pop()")
    with pytest.raises(UserError, match="pop from empty list"):
        run(tmp_path, "out", *on_server, f"reward.file={tmp_path / 'brief.py'}")
    assert "Resuming after step 1" in run(tmp_path, "out", *on_server)


def test_an_adaptive_kl_can_be_added_on_resuming(tmp_path, on_server):
    run(tmp_path, "out", *on_server, "steps=1")
    run(tmp_path, "out", *on_server, "kl.coefficient=0.1", "kl.target=0.01")
    assert rows(tmp_path / "out")[2]["kl/coefficient"] == 0.1


@pytest.mark.slow
def test_a_second_run_in_one_folder_is_refused(tmp_path, on_server, monkeypatch):
    command = [sys.executable, "-m", "tinsmith", "train", tmp_path / "run.toml", *on_server]
    second = []

    def step(self, step, take=trainer.Trainer.step):
        second.append(subprocess.run([*command, f"output_dir={tmp_path / 'out'}"], capture_output=True, text=True))
        return take(self, step)

    monkeypatch.setattr(trainer.Trainer, "step", step)
    run(tmp_path, "out", *on_server, "steps=1")
    assert "Another run is using" in second[0].stderr


def test_rollouts_ahead_end_before_newer_weights_can_evict_theirs(tmp_path, on_server, monkeypatch):
    events, published = [], []

    def noted(self, publish=trainer.Trainer._publish_actor):
        published.append(publish(self))
        return published[-1]

    def slow(self, step, sampler, roll_out=Collector._roll_out):
        time.sleep(step - 1)
        rollouts = roll_out(self, step, sampler)
        events.append(sampler is published[-1])
        return rollouts

    monkeypatch.setattr(trainer.Trainer, "_publish_actor", noted)
    monkeypatch.setattr(Collector, "_roll_out", slow)
    run(tmp_path, "out", *on_server, "steps=1", "rollout.ahead=true")
    assert events == [True, True]


def test_no_reply_runs_past_a_token_that_only_the_tokenizer_ends_a_turn_with(tmp_path, on_server, monkeypatch):
    monkeypatch.setattr(Tokenizer, "end_of_turn", 7)
    run(tmp_path, "out", *on_server, *VALIDATING, "steps=1", "rollout.samples_per_prompt=16")
    replies = rows(tmp_path / "out", "rollouts")
    assert {row["split"] for row in replies} == {"train", "validation"}
    assert [row for row in replies if "t7" in row["reply"].split()] == []


def test_overlong_prompts_are_filtered_and_counted(tmp_path, on_server):
    printed = run(tmp_path, "out", *on_server, *VALIDATING, "steps=1", "data.max_prompt_tokens=6")
    assert "5 training and 3 validation prompts; 3 left out" in printed
    assert rows(tmp_path / "out")[0]["data/overlong_prompts"] == 3
    assert max(len(row["prompt"][0]["content"].split()) for row in rows(tmp_path / "out", "rollouts")) == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.max_prompt_tokens=6 data.overlong=refuse", "train.jsonl, line 3 has a prompt of 7 tokens"),
        ("data.max_prompt_tokens=1", "Every prompt from"),
        ("rollout.max_tokens=2044", "must stay below the model's context of 2048"),
        ("data.answer_column=prompt reward.file=", "line 1: the answer 't5 t6' is not a number"),
        ("reward.file= reward.model={model}", "must be a sequence-classification model"),
        ("", "No server answers at http://127.0.0.1:"),
    ],
)
def test_mistakes_are_named_before_a_server_is_needed(tmp_path, overrides, message):
    model = small_model("llama")
    with pytest.raises(UserError, match=re.escape(message)):
        run(
            tmp_path,
            "out",
            f"model={model}",
            f"server.url=http://127.0.0.1:{free_port()}",
            *overrides.format(model=model).split(),
        )


def test_what_the_server_refuses_is_one_sentence(tmp_path, on_server):
    with pytest.raises(UserError, match=r"A request to the server for .* failed: .*rank.*\.$"):
        run(tmp_path, "out", *on_server, "actor.lora_rank=100000")


@pytest.mark.slow
def test_tensorboard_and_wandb_get_the_metrics(tmp_path, on_server, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    run(tmp_path, "out", *on_server, "logging.tensorboard=true", "logging.wandb_project=sums")
    rewards = [row["reward/mean"] for row in rows(tmp_path / "out")[1:]]

    events = EventAccumulator(str(tmp_path / "out" / "tensorboard")).Reload().Scalars("reward/mean")
    assert {event.step: event.value for event in events} == pytest.approx(dict(enumerate(rewards, 1)))
    (log,) = (tmp_path / "out").glob("wandb/offline-run-*/*.wandb")
    assert all(repr(reward).encode() in log.read_bytes() for reward in rewards)


@pytest.mark.slow
def test_the_command_starts_its_own_server_and_resumes_after_being_killed(tmp_path, on_server):
    settings = "steps=12", "checkpoint.every=3", "checkpoint.export=true", "actor.learning_rate=1e-3"
    command = [sys.executable, "-m", "tinsmith", "train", write_task(tmp_path), *settings]
    command += [f"model={small_model('llama')}", f"output_dir={tmp_path / 'out'}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while not (exported(tmp_path / "out", 3).parent / "state.json").exists():
            assert process.poll() is None
            time.sleep(0.01)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
    assert children
    for child in children:
        while child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)

    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "Resuming after step" in printed
    assert "on 1 x CPU, float32" in " ".join(printed.split())
    run(tmp_path, "unbroken", *on_server, *settings)
    assert_same_run(tmp_path / "out", tmp_path / "unbroken", small_model("llama"))
