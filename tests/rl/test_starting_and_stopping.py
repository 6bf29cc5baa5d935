"""Runs that start from other weights, that are stopped or killed, and what a finished one tells of its model."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time

import httpx
import numpy as np
import psutil
import pytest
import tinker

from tests.rl import runs
from tests.rl.runs import assert_same_run, exported, rows, small_model, weights
from tests.rl.supervised_runs import run, write_task
from tinsmith.cli import merge
from tinsmith.errors import UserError
from tinsmith.launch import LOCAL_KEY, LocalServer
from tinsmith.rl import stopping
from tinsmith.rl.results import find_result
from tinsmith.rl.supervised.dpo import DpoTrainer
from tinsmith.rl.supervised.job import SupervisedJob
from tinsmith.rl.supervised.sft import SftTrainer
from tinsmith.weights.merge import differences

TINSMITH = [sys.executable, "-m", "tinsmith"]


def untimed(output_dir):
    return [{name: row[name] for name in row if not name.startswith("time/")} for row in rows(output_dir)]


def signalling(trainer, at_step, times=1):
    def step(self, step, take=trainer.step):
        for _ in range(times * (step == at_step)):
            signal.raise_signal(signal.SIGTERM)
        return take(self, step)

    return step


@pytest.mark.parametrize(("algorithm", "trainer"), [("sft", SftTrainer), ("dpo", DpoTrainer)])
def test_a_stopped_run_saves_its_step_and_resumes_as_if_unbroken(
    tmp_path, small_server, on_server, monkeypatch, algorithm, trainer
):
    run(tmp_path, "first", "sft", *on_server)
    start = find_result(tmp_path / "first").path
    settings = *on_server, "epochs=3", "data.shuffle=true", "actor.decay=cosine", "validation.every=2"
    settings += (f"start_from={start}",)
    run(tmp_path, "unbroken", algorithm, *settings)
    with monkeypatch.context() as patch, pytest.raises(stopping.Stopped):
        patch.setattr(trainer, "step", signalling(trainer, at_step=3))
        run(tmp_path, "broken", algorithm, *settings)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    # The run keeps a copy of its reference.
    tinker.RestClient(base_url=small_server.url, api_key=LOCAL_KEY).delete_checkpoint_from_tinker_path(start).result()
    assert "Resuming after step 3" in run(tmp_path, "broken", algorithm, *settings)
    assert untimed(tmp_path / "broken") == untimed(tmp_path / "unbroken")
    found, expected = (weights(exported(tmp_path / name, 6)) for name in ("broken", "unbroken"))
    np.testing.assert_equal(found, expected)
    assert differences(exported(tmp_path / "broken", 6), exported(tmp_path / "first", 2))


def test_a_second_signal_saves_nothing(tmp_path, on_server, monkeypatch):
    monkeypatch.setattr(SftTrainer, "step", signalling(SftTrainer, at_step=2, times=2))
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, "out", "sft", *on_server, "steps=3")
    assert not (tmp_path / "out" / "checkpoints").exists()


STOPPING_REWARD = """
import os, pathlib, signal, time
calls = []
def compute_score(solution_str, ground_truth, judge=compute_score):
    calls.append(solution_str)
    marker = pathlib.Path(__file__).with_name("armed")
    if len(calls) == 30 and marker.exists():
        marker.unlink()
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(600)
    return judge(solution_str, ground_truth)
"""


@pytest.mark.parametrize("ahead", [False, True])
def test_rl_abandons_a_step_that_has_changed_no_weights(tmp_path, on_server, ahead):
    (tmp_path / "stopping.py").write_text(runs.REWARD + STOPPING_REWARD)
    settings = *on_server, "steps=4", "checkpoint.export=true", f"reward.file={tmp_path / 'stopping.py'}"
    settings += f"rollout.ahead={ahead}", "kl.coefficient=0.1", "kl.target=0.01", "kl.horizon=24"
    runs.run(tmp_path, "unbroken", *settings)
    (tmp_path / "armed").touch()
    with pytest.raises(stopping.Stopped):
        runs.run(tmp_path, "broken", *settings)
    assert "Resuming after step 2" in runs.run(tmp_path, "broken", *settings)
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken", small_model("llama"))


def test_rl_starts_from_another_run_which_is_its_reference(tmp_path, on_server):
    run(tmp_path, "first", "sft", *on_server, "actor.lora_rank=4")
    settings = *on_server, "kl.coefficient=0.1"
    runs.run(tmp_path, "base", *settings, "steps=1")
    printed = runs.run(tmp_path, "out", *settings, f"start_from={tmp_path / 'first'}", "epochs=0.5")
    assert "the run ends after step 2" in printed
    _, first, second = rows(tmp_path / "out")
    assert first["kl/reference"] < 1e-6 < second["kl/reference"]
    replies = [[row["reply"] for row in rows(tmp_path / name, "rollouts")[:12]] for name in ("base", "out")]
    assert replies[0] != replies[1]
    with pytest.raises(UserError, match="holds a run whose start_from is first, not None"):
        runs.run(tmp_path, "out", *settings, "steps=3")
    with pytest.raises(UserError, match=r"actor.lora_rank is 8, but the run goes on with start_from's rank of 4"):
        runs.run(tmp_path, "other", *settings, f"start_from={tmp_path / 'first'}", "actor.lora_rank=8")


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("tinker://run/weights/a", "give that of the server that has it as server.url"),
        ("{model}", "is a whole Hugging Face model; give it as the model"),
        ("{folder}/none", "is not a run's output folder, a PEFT adapter's folder or a tinker:// path"),
        ("{folder}", "has no checkpoint yet"),
    ],
)
def test_a_wrong_start_is_named_before_a_model_loads(tmp_path, start, message):
    model = small_model("llama")
    (tmp_path / "metrics.jsonl").touch()
    with pytest.raises(UserError, match=message):
        run(tmp_path, "out", "sft", f"model={model}", f"start_from={start.format(model=model, folder=tmp_path)}")


@pytest.mark.parametrize("rank", [0, 4])
def test_merge_takes_the_folder_of_a_run_on_a_running_server(tmp_path, on_server, rank):
    run(tmp_path, "out", "sft", *on_server, f"actor.lora_rank={rank}", "checkpoint.every=1")
    merge.command(str(tmp_path / "out"), tmp_path / "last", verify=str(exported(tmp_path / "out", 2)))
    first = exported(tmp_path / "out", 1)
    merge.command(str(first.parent), tmp_path / "first", verify=str(first))
    assert differences(tmp_path / "first", tmp_path / "last")


@pytest.mark.long
def test_a_run_starts_from_one_that_trained_all_the_weights(tmp_path, on_server):
    run(tmp_path, "first", "sft", *on_server, "actor.lora_rank=0")
    run(tmp_path, "out", "sft", on_server[0], f"start_from={tmp_path / 'first'}", "steps=1")
    loss = rows(tmp_path / "first")[-1]["validation/loss"]
    assert rows(tmp_path / "out")[0]["validation/loss"] == pytest.approx(loss, abs=1e-5)
    shutil.rmtree(tmp_path / "first")
    printed = run(tmp_path, "out", "sft", on_server[0], f"start_from={tmp_path / 'first'}", "steps=1")
    assert "already reached step 1" in printed and "out/start_model" in printed


def wait_for_step(process, output_dir, step):
    log = output_dir / "metrics.jsonl"
    while not log.exists() or log.read_text().count("\n") <= step:
        assert process.poll() is None
        time.sleep(0.01)


@pytest.mark.slow
def test_one_command_without_a_file_and_the_commands_that_it_prints(tmp_path, on_server):
    write_task(tmp_path, "sft")
    out = tmp_path / "my run"
    command = [*TINSMITH, "train", "algorithm=sft", on_server[0], f"data.train={tmp_path / 'rows.jsonl'}"]
    command += [f"output_dir={out}", "actor.learning_rate=1e-2"]
    with subprocess.Popen([*command, "epochs=10000"], stdout=subprocess.PIPE, text=True) as process:
        wait_for_step(process, out, 20)
        process.send_signal(signal.SIGTERM)
        printed, _ = process.communicate()
    last = rows(out)[-1]["step"]
    assert process.returncode == 143
    assert f"Stopped after step {last}, which is saved. Run the same command again" in printed

    printed = subprocess.run([*command, f"epochs={last}"], capture_output=True, text=True, check=True).stdout
    serve, curl, export = (shlex.split(line) for line in re.findall(r"^  (.*)", printed, re.MULTILINE))
    assert serve[:3] + serve[4:5] == ["tinsmith", "serve", "--base-model", "--state-dir"]
    with LocalServer(serve[3], state_dir=serve[5]) as server:
        body = json.loads(curl[-1]) | {"messages": [{"role": "user", "content": "t7"}], "temperature": 0}
        reply = httpx.post(curl[1].replace("http://127.0.0.1:8000", server.url), json=body, timeout=300).json()
    assert reply["choices"][0]["message"]["content"] == "t15 t16 t17"
    subprocess.run([*TINSMITH, *export[1:]], check=True)

    # The adapter reaches another server from the folder of a server that has stopped.
    run(tmp_path, "next", "sft", *on_server, f"start_from={out}", "steps=1")
    assert differences(out / "merged", small_model("llama"))
    assert rows(tmp_path / "next")[0]["validation/loss"] < 0.2 * rows(out)[1]["sft/loss"]


@pytest.mark.long
def test_after_a_kill_the_same_command_ends_the_orphan_and_its_session(tmp_path, on_server):
    out = tmp_path / "out"
    settings = on_server[0], "steps=30", "checkpoint.every=2", "checkpoint.export=false"
    command = [*TINSMITH, "train", write_task(tmp_path, "sft"), *settings, f"output_dir={out}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        wait_for_step(process, out, 3)
        (orphan,) = [child for child in psutil.Process(process.pid).children() if "serve" in child.cmdline()]
        orphan.suspend()  # As busy as can be: it would never give up the folder.
        process.kill()
    dead_session = (out / ".session").read_text()
    statuses = []

    def start(self, server, *others, start=SupervisedJob.start):
        statuses.append(server.http.get(f"/api/v1/sessions/{dead_session}").json()["status"]["type"])
        return start(self, server, *others)

    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(SupervisedJob, "start", start)
            assert "Resuming after step" in run(tmp_path, "out", "sft", *settings)
    finally:
        if orphan.is_running():
            orphan.kill()
    assert statuses == ["client_finished"]
    run(tmp_path, "unbroken", "sft", *settings, *on_server, "checkpoint.every=0")
    assert untimed(out) == untimed(tmp_path / "unbroken")
