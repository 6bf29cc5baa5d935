"""Starting and supervising a server, with a script in the place of vLLM's Python."""

import subprocess
import sys
import time

import psutil
import pytest

from tinsmith.errors import UserError
from tinsmith.protocol.settings import BackendConfig, RemoteSamplerSettings, WorkerSettings
from tinsmith.samplers.vllm.process import VllmProcess, server_flags
from tinsmith.weights.megatron import INDEX

SERVER = f"""#!{sys.executable} -S
import os, socket, subprocess, sys, time
if "--bad-flag" in sys.argv:
    sys.exit("error: unrecognized arguments: --bad-flag")
engine = subprocess.Popen(["sleep", "600"])
listener = socket.socket(socket.AF_UNIX)
listener.bind(sys.argv[-1])
listener.listen()
with open(sys.argv[0] + ".pids", "a") as file:
    print(os.getpid(), engine.pid, file=file)
time.sleep(600)
"""
WORKER = """
import pathlib, sys
from tinsmith.samplers.remote import process
from tinsmith.samplers.vllm.process import VllmProcess
from tinsmith.worker import remote_sampler
process.RESTART_SECONDS = 0.01
VllmProcess(sys.argv[1], [], pathlib.Path(sys.argv[2]))
print("heavy" if {"torch", "vllm", "jax"} & sys.modules.keys() else "light", flush=True)
sys.stdin.read()
"""
CHECKED = """
def check():
    if pathlib.Path(sys.argv[2]).with_name("replaced").exists():
        raise process.UserError("Other weights.")
VllmProcess(sys.argv[1], [], pathlib.Path(sys.argv[2]), check)
"""


@pytest.fixture
def python(tmp_path):
    (script := tmp_path / "python").write_text(SERVER)
    script.chmod(0o700)
    script.with_suffix(".pids").touch()
    return script


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_server_is_replaced_whole_and_does_not_outlive_a_killed_worker(python, tmp_path):
    def pids():
        return [int(pid) for pid in python.with_suffix(".pids").read_text().split()]

    command = [sys.executable, "-c", WORKER, python, tmp_path / ("long" * 40)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline() == b"light\n"
        until(pids)
        psutil.Process(pids()[0]).kill()
        until(lambda: len(pids()) == 4 and is_gone(pids()[1]))
        assert not any(map(is_gone, pids()[2:]))
        worker.kill()
        until(lambda: all(map(is_gone, pids())))


def test_a_failure_to_start_says_why(python, tmp_path):
    with pytest.raises(UserError, match=r"(?s)did not start.*unrecognized arguments: --bad-flag"):
        VllmProcess(str(python), ["--bad-flag"], tmp_path / "folder")
    with pytest.raises(UserError, match="is not a program"):
        VllmProcess(str(tmp_path / "missing"), [], tmp_path / "other")


def test_the_config_becomes_flags_and_the_users_come_last(tmp_path):
    def flags(**config):
        vllm = RemoteSamplerSettings.from_flags("vllm", (), None, "--max-loras 2")
        return " ".join(server_flags(WorkerSettings("model", config=BackendConfig(**config)), vllm, tmp_path))

    given = flags(max_lora_rank=24, sampler_tensor_parallel_size=2, enforce_eager=True)
    assert "--tensor-parallel-size 2 --max-lora-rank 32 " in given
    assert given.endswith("--enforce-eager --max-loras 2")
    with pytest.raises(UserError, match="max_lora_rank above 512"):
        flags(max_lora_rank=513)
    (tmp_path / INDEX).touch()
    with pytest.raises(UserError, match="cannot read a converted model"):
        flags()


def test_urls_may_be_repeated_or_listed():
    urls = "http://127.0.0.1:1/v1/, http://127.0.0.1:2", "http://127.0.0.1:1"
    assert RemoteSamplerSettings.from_flags(None, urls, None, None).urls == ("http://127.0.0.1:1", "http://127.0.0.1:2")
    assert RemoteSamplerSettings.from_flags(None, (), None, None) is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("builtin", ["http://127.0.0.1:1"], None, None), "leave out --sampler builtin"),
        ((None, [], "python", None), "need --sampler vllm"),
        (("vllm", ["http://127.0.0.1:1"], None, "--seed 1"), "no --external-inference-url"),
        (("sglang", [], "python", None), "need --sampler vllm"),
        (("vllm", [], None, None, "python", None), "need --sampler sglang"),
        (("sglang", ["http://127.0.0.1:1"], None, None, None, "--tp 2"), "--sglang-args need .* no --external"),
        ((None, ["127.0.0.1:1"], None, None), "takes a URL"),
        ((None, ["http://127.0.0.1:port"], None, None), "takes a URL"),
        (("vllm", [], None, "'"), "cannot be split"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        RemoteSamplerSettings.from_flags(*flags)


def test_a_server_is_not_started_again_on_other_base_weights(python, tmp_path):
    script = WORKER.replace("VllmProcess(sys.argv[1], [], pathlib.Path(sys.argv[2]))", CHECKED)
    pids = python.with_suffix(".pids")
    command = [sys.executable, "-c", script, python, tmp_path / "vllm"]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as worker:
        assert "Starting vLLM" in worker.stderr.readline()
        worker.stdout.readline()
        until(pids.read_text)
        (tmp_path / "replaced").touch()
        psutil.Process(int(pids.read_text().split()[0])).kill()
        assert "cannot be started again. Other weights." in worker.stderr.readline()
        assert len(pids.read_text().splitlines()) == 1
        (tmp_path / "replaced").unlink()
        until(lambda: len(pids.read_text().splitlines()) == 2)
