"""The examples and benchmarks of the release, unchanged, against today's code and on a tiny model."""

import json
import re
import subprocess
import sys

import pytest

from tests.released.checks import tinsmith
from tests.released.fixtures import unpack
from tests.rl.runs import rows, small_model
from tests.support.models import VOCAB, tiny_model
from tinsmith.launch import LocalServer

pytestmark = pytest.mark.long
WORKLOADS = ["latency", "sft", "tenants", "rollout", "rl"]
PROBES = ["new_shapes", "publish", "full_weights", "long_sequence", "crowd"]
SMALL = ["--scale", "0.02", "--repeats", "1"]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return unpack("programs", tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def small_server():
    with LocalServer(str(small_model("llama"))) as running:
        yield running


def run(script, *arguments):
    ended = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "Traceback" not in ended.stderr
    return ended.stdout


@pytest.mark.parametrize("name", ["sft", "rl", "dpo"])
def test_an_example_script_lowers_what_it_prints(programs, small_server, name):
    printed = run(programs / "examples" / f"{name}.py", "--url", small_server.url, "--model", small_server.base_model)
    figures = [float(figure) for figure in re.findall(r"step \d+: .* (\S+)", printed)]
    assert len(figures) == 8
    assert figures[-1] < 0.7 * figures[0]


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_an_example_config_trains(programs, tmp_path, algorithm):
    config = programs / "examples" / f"{algorithm}_arithmetic.toml"
    tinsmith("train", config, f"model={small_model('llama')}", "steps=2", env={}, cwd=tmp_path)
    metrics = rows(tmp_path / "runs" / f"{algorithm}_arithmetic")
    assert [row["step"] for row in metrics] == [0, 1, 2]
    assert {"actor/grad_norm", "validation/reward"} <= metrics[-1].keys()


def test_the_yardstick(programs, server):
    flags = ["--url", server.url, "--model", server.base_model, "--vocab", str(VOCAB)]
    results = [json.loads(line) for line in run(programs / "benchmarks" / "yardstick.py", *flags, *SMALL).splitlines()]
    assert [result["workload"] for result in results] == WORKLOADS
    assert results[-1]["mean_logprob_gap"] < 1e-4


def test_the_benchmark_with_its_floors_baseline_and_probes(programs):
    printed = run(programs / "benchmarks" / "run.py", tiny_model("qwen3"), *SMALL, "--probes", *PROBES)
    assert [line.split()[0] for line in printed.splitlines()[3:]] == WORKLOADS + PROBES
    assert "not run" not in printed


def test_the_load_benchmark(programs):
    printed = run(programs / "benchmarks" / "load.py", tiny_model("qwen3", num_hidden_layers=1))
    assert re.findall(r"^(\w+):", printed, re.MULTILINE) == ["journal", "sizes", "sizes", "crowd"]
