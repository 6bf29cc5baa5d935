"""How `serve` and `keys` behave at the terminal."""

import os
import socket
import stat
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest

from tests.support.models import tiny_model
from tinsmith import cli
from tinsmith.api.routes.service import parse_client_flags
from tinsmith.errors import UserError
from tinsmith.launch import LocalServer


def tinsmith(*arguments):
    return subprocess.run([sys.executable, "-m", "tinsmith", *map(str, arguments)], capture_output=True, text=True)


def imported_by(code):
    script = f"import sys\ntry:\n {code}\nfinally:\n print(*sys.modules, file=sys.stderr)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    )


def test_the_version_is_that_of_the_project():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    done = tinsmith("--version")
    assert (done.returncode, done.stdout) == (0, f"tinsmith {project['version']}\n")


def test_help_imports_nothing_heavy():
    modules = imported_by("sys.argv[1:] = ['serve', '--help']; import tinsmith.__main__")
    assert "tinsmith.cli.serve" in modules
    assert not modules & {"numpy", "fastapi", "sqlalchemy", "torch"}


def test_the_server_process_imports_no_framework():
    assert not imported_by("import tinsmith.api.app, tinsmith.api.server") & {"torch", "jax", "transformers"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "sentence"),
    [
        (["--port", "{taken}"], "Port {taken} on 127.0.0.1 is taken"),
        (["--host", "0.0.0.0", "--port", "{taken}"], "add --api-keys FILE"),
        (["--api-keys", "{folder}/none.json"], "none.json does not exist"),
        (["--base-model", "{folder}/misspelt"], "misspelt is neither a folder nor a model"),
        (["--client-config", '{{"fast": true}}'], "--client-config has no key fast"),
        (["--backend-config", '{{"pipeline_parallel_size": 2}}'], "pipeline_parallel_size"),
        (["--config", "{folder}/bases.toml"], "second cannot be served."),
    ],
)
def test_a_bad_start_ends_in_one_sentence(tmp_path, flags, sentence):
    second = f"[[base_model]]\nname = 'second'\nsource = '{tiny_model('llama')}'\ndevices = [99]"
    (tmp_path / "bases.toml").write_text(second)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        names = {"taken": taken.getsockname()[1], "folder": tmp_path}
        usual = "--base-model", tiny_model("qwen3"), "--port", 0, "--state-dir", tmp_path / "state"
        result = tinsmith("serve", *usual, *(flag.format(**names) for flag in flags))
    assert result.returncode == 1
    assert sentence.format(**names) in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_server_prints_the_lines_to_paste_and_ends_with_the_process_that_launched_it():
    with LocalServer(str(tiny_model("qwen3"))) as server:
        assert os.getpgid(server.process.pid) != os.getpgid(0)  # So Ctrl-C reaches us alone.
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.communicate()  # Closes its standard input, as our death would.
        assert server.process.returncode == 0
        assert children and not psutil.wait_procs(children, 60)[1]
        assert server.log.read_text().endswith(f"_BASE_URL={server.url}\n  export TINKER_API_KEY=tml-local\n\n")


def test_a_launched_server_that_refuses_to_start_passes_on_its_sentence(tmp_path):
    with pytest.raises(UserError, match=r"^The server did not start: \S+misspelt is neither a folder nor [^\n]+$"):
        LocalServer(str(tmp_path / "misspelt")).__enter__()


@pytest.mark.parametrize("flags", [["--port", "9000"], ["--port=9000"], ["--state-dir", "elsewhere"]])
def test_flags_that_would_hide_a_launched_server_from_its_parent_are_refused(flags):
    with pytest.raises(UserError, match=flags[0].partition("=")[0]):
        LocalServer("model", *flags)


@pytest.mark.parametrize("flag", ["fwdbwd_max_chunk_bytes_count", "fwdbwd_max_chunk_len"])
def test_clients_cannot_be_told_to_send_more_than_the_server_takes(flag):
    assert parse_client_flags(f'{{"{flag}": 1000}}') == {flag: 1000}
    with pytest.raises(UserError, match=f"{flag} can only be lowered"):
        parse_client_flags(f'{{"{flag}": 100000000}}')


def test_windows_is_named_before_a_posix_module_is_missed(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="WSL"):
        cli.main()


def test_text_that_the_locale_cannot_encode_is_escaped(tmp_path, monkeypatch):
    file = "--api-keys", tmp_path / "keys.json"
    tinsmith("keys", "create", "ada", "--note", "café", *file)
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert tinsmith("keys", "list", *file).stdout.endswith("caf\\xe9\n")


def test_keys_are_created_listed_and_revoked(tmp_path):
    file = "--api-keys", tmp_path / "keys.json"
    secret = tinsmith("keys", "create", "ada", "--note", "laptop", *file).stdout.strip()
    assert secret.startswith("tml-") and secret not in file[1].read_text()
    assert stat.S_IMODE(file[1].stat().st_mode) == 0o600
    assert "no key with the id 2" in tinsmith("keys", "revoke", 2, *file).stderr
    tinsmith("keys", "revoke", 1, *file)
    number, user, _, state, note = tinsmith("keys", "list", *file).stdout.splitlines()[1].split()
    assert (number, user, state, note) == ("1", "ada", "revoked", "laptop")


@pytest.mark.slow
@pytest.mark.parametrize(("cores", "started"), [(2, 0), (3, 1)])
def test_with_a_core_to_spare_the_decoder_of_large_bodies_starts_before_any_request(tmp_path, cores, started):
    (tmp_path / "sitecustomize.py").write_text(f"import os\nos.cpu_count = lambda: {cores}\n")
    with LocalServer(str(tiny_model("qwen3")), env={"PYTHONPATH": str(tmp_path)}) as server:
        children = psutil.Process(server.process.pid).children()
        decoders = [child for child in children if "tinsmith.api.codec_process" in child.cmdline()]
        assert len(decoders) == started
    assert not psutil.wait_procs(decoders, 60)[1]
