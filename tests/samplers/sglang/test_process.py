"""Starting a server, with a script in the place of SGLang's Python. vLLM's tests cover supervising it."""

import json
import subprocess
import sys

import pytest

from tinsmith.cli.serve.base_models import choose_base_models
from tinsmith.errors import UserError
from tinsmith.protocol.settings import BackendConfig, RemoteSamplerSettings
from tinsmith.samplers.sglang.process import EXTENSION, SglangProcess, server_flags
from tinsmith.weights.megatron import INDEX

SERVER = f"""#!{sys.executable} -S
import json, os, socket, sys, time
if "--bad-flag" in sys.argv:
    sys.exit("error: unrecognized arguments: --bad-flag")
with open(sys.argv[0] + ".json", "w") as file:
    json.dump([sys.argv[1:], dict(os.environ)], file)
listener = socket.create_server((sys.argv[-3], int(sys.argv[-1])))
time.sleep(600)
"""
WORKER = """
import pathlib, sys
from tinsmith.samplers.sglang.process import SglangProcess
process = SglangProcess(sys.argv[1], ["--port", "1"], pathlib.Path(sys.argv[2]))
print(process.address, process.key)
"""


@pytest.fixture
def python(tmp_path):
    script = tmp_path / "python"
    script.write_text(SERVER)
    script.chmod(0o700)
    return script


def worker_settings(**flags):
    (base,) = choose_base_models(
        ["model"], None, {"backend": "fsdp", "backend_config": {}, "sampler": "sglang"} | flags
    )
    return base.worker


def test_a_server_is_kept_to_loopback_and_behind_a_key(python, tmp_path, monkeypatch):
    monkeypatch.setenv("DUMPER_ENABLE", "1")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    address, key = subprocess.check_output(
        [sys.executable, "-c", WORKER, python, tmp_path / "sglang"], text=True
    ).split()
    arguments, environment = json.loads(python.with_suffix(".json").read_text())
    assert arguments[:2] == ["-m", "tinsmith_sglang"]
    assert arguments[-4:] == ["--host", "127.0.0.1", "--port", address.removeprefix("http://127.0.0.1:")]
    assert environment["PYTHONPATH"] == str(EXTENSION)
    assert (environment["SGLANG_HOST_IP"], environment["GLOO_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")
    assert environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"].startswith(f"file://{tmp_path}")
    assert "DUMPER_ENABLE" not in environment
    assert environment["SGLANG_API_KEY"] == environment["SGLANG_ADMIN_API_KEY"] == key
    assert key not in " ".join(arguments)


def test_a_failure_to_start_says_why(python, tmp_path):
    with pytest.raises(UserError, match=r"(?s)SGLang did not start.*unrecognized arguments: --bad-flag"):
        SglangProcess(str(python), ["--bad-flag"], tmp_path / "folder")
    with pytest.raises(UserError, match=r"--sglang-python .* is not a program"):
        SglangProcess(str(tmp_path / "missing"), [], tmp_path / "other")


def test_the_config_becomes_flags_and_the_users_come_last(tmp_path):
    config = BackendConfig(max_lora_rank=24, max_lora_adapters=2, sampler_tensor_parallel_size=2, enforce_eager=True)
    settings = worker_settings(backend_config=config, sglang_python="python", sglang_args="--base-gpu-id 1")
    assert settings.remote_sampler.python == "python"
    flags = " ".join(server_flags(settings, settings.remote_sampler, tmp_path))
    assert "--tp-size 2 --max-lora-rank 24 --max-device-loras 3 " in flags
    assert flags.endswith("--disable-decode-cuda-graph --base-gpu-id 1")
    (tmp_path / INDEX).touch()
    with pytest.raises(UserError, match="cannot read a converted model"):
        server_flags(settings, settings.remote_sampler, tmp_path)


def test_the_sampler_flag_says_what_a_url_leads_to():
    url = "http://127.0.0.1:1"
    assert worker_settings(external_inference_url=[url]).remote_sampler == RemoteSamplerSettings((url,), kind="sglang")
    assert worker_settings(external_inference_url=[url], sampler=None).remote_sampler.kind == "vllm"
