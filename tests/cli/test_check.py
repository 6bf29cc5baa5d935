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
from tinsmith.check.run import layout_flags
from tinsmith.check.scenario import LENGTHS, SHARED_PROMPT
from tinsmith.protocol.settings import BackendConfig, WorkerSettings

pytestmark = pytest.mark.slow
TWO_RANKS = ("--backend-config", json.dumps({"tensor_parallel_size": 2}))


@pytest.fixture
def check(tmp_path):
    def run(variant, *flags, planted=None):
        if variant:
            flags = ("--base-model", str(tiny_model(variant)), *flags)
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        if planted:
            folders = [str(Path(__file__).with_name("planted")), env.get("PYTHONPATH", "")]
            env |= {"PLANTED": planted, "PYTHONPATH": os.pathsep.join(folders)}
        command = [sys.executable, "-m", "tinsmith", "check", *flags]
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
def test_each_base_model_of_a_config_file_is_checked_in_its_own_layout(check, tmp_path):
    tables = ['dtype = "bfloat16"\nvllm_args = "-O0"', "devices = [99]"]
    file = tmp_path / "bases.toml"
    file.write_text("".join(f'[[base_model]]\nsource = "{tiny_model("qwen3")}"\n{keys}\n' for keys in tables))
    status, report = check(None, "--config", str(file), "--sampler", "vllm")
    assert (status, report.count("\nok  ")) == (1, 7)
    assert re.search(r"NOT CHECKED: vLLM.*, bfloat16\n.*\nFAILED  The server did not start: .*99", report, re.DOTALL)


def test_a_flag_that_serve_does_not_know_is_refused(check):
    assert check(None, "--base-model", "org/model", "--backend-confg", TWO_RANKS[1]) == (2, "")


def test_the_server_under_test_gets_the_whole_layout():
    config = BackendConfig(max_lora_rank=8)
    worker = WorkerSettings("a", config=config, dtype="float32", devices=(2,), quantize="fp8", exact=True)
    assert " ".join(layout_flags(worker)) == (
        '--backend fsdp --backend-config {"max_lora_rank":8} --device auto --dtype float32 --quantize fp8 --exact '
        "--devices 2"
    )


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
