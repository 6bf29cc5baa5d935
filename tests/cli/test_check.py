"""`tinsmith check`, on layouts that are right and on layouts with a planted fault."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import tiny_model
from tinsmith.backends.fsdp.trunk import GRAPH_TOKENS
from tinsmith.check.scenario import LENGTHS, SHARED_PROMPT

pytestmark = pytest.mark.slow
TWO_RANKS = ("--backend-config", json.dumps({"tensor_parallel_size": 2}))


@pytest.fixture
def check(tmp_path):
    def run(variant, *flags, planted=None):
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        if planted:
            folders = [str(Path(__file__).with_name("planted")), env.get("PYTHONPATH", "")]
            env |= {"PLANTED": planted, "PYTHONPATH": os.pathsep.join(folders)}
        command = [sys.executable, "-m", "tinsmith", "check", "--base-model", str(tiny_model(variant)), *flags]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        assert "Traceback" not in done.stderr
        return done.returncode, done.stdout

    return run


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("qwen3.5", ()),
        pytest.param("qwen3", ("--dtype", "bfloat16"), marks=pytest.mark.long),
        pytest.param("gpt-oss", ("--quantize", "fp8", *TWO_RANKS), marks=pytest.mark.long),
        pytest.param("llama", ("--backend", "megatron", *TWO_RANKS), marks=pytest.mark.long),
        pytest.param("qwen2", ("--backend", "jax", "--device", "cpu"), marks=pytest.mark.long),
    ],
    ids=["fsdp", "bfloat16", "quantize", "megatron", "jax"],
)
def test_a_right_layout_passes(check, variant, flags):
    status, report = check(variant, *flags, "--port", "8000")
    assert (status, report.count("\nok  ")) == (0, 7)
    assert re.search(r"torch 2\.\d+.*NOT CHECKED: --port 8000.* x (CPU|cpu), .*Verdict: passed", report, re.DOTALL)


@pytest.mark.long
def test_a_wrong_kernel_fails(check):
    status, report = check("qwen3", *TWO_RANKS, planted="wrong")
    assert status == 1 and "FAILED  Logprobs:" in report and "Verdict: FAILED" in report


@pytest.mark.long
def test_a_wrong_kernel_for_shared_prefixes_fails_their_steps_only(check):
    status, report = check("qwen3", *TWO_RANKS, planted="tree")
    failed = re.findall(r"^FAILED  (.*): off by", report, re.MULTILINE)
    assert (status, failed) == (1, ["Logprobs with a shared prefix", "Two steps with a shared prefix"])


def test_no_cuda_graph_would_take_the_batch_with_the_shared_prefix():
    assert sum(len(SHARED_PROMPT) + length for length in LENGTHS) > max(GRAPH_TOKENS)


@pytest.mark.long
def test_a_hang_is_reported_with_its_rank_and_place(check):
    status, report = check("qwen3", *TWO_RANKS, "--timeout", "120", planted="hang")
    assert status == 1 and "no answer for 120 s" in report
    assert re.search(r"Rank 0 is in all_reduce .* called from forward \(.*split_decoder.py", report)
    assert re.search(r"Rank 1 is in wait .* called from forward \(.*blocks.py", report)
