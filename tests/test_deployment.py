"""The deployment examples, as far as they can be checked without Docker or a cluster."""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import typer
import yaml

from tinsmith.cli import serve, worker
from tinsmith.protocol.settings import BackendConfig
from tinsmith.worker.ranks.joining import place_in_group

ROOT = Path(__file__).parents[1]
STAND_INS = {
    "tinsmith": 'printf "%s\\n" "$@" > "$(mktemp "$CALLS/${SLURM_PROCID:-0}.XXXXXX")"',
    "srun": 'while [[ $1 == --* ]]; do shift; done; for ((i=0; i<SLURM_NTASKS; i++)); do SLURM_PROCID=$i "$@"; done',
    "getent": "true",
    "openssl": "echo secret",
}


@pytest.fixture
def run(tmp_path):
    """Runs a script, and returns each of its calls of `tinsmith` as (Slurm's task, command, parsed flags)."""
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run_script(script, **env):
        (calls := tmp_path / env["HOSTNAME"]).mkdir()
        env |= {"PATH": f"{tmp_path}:/usr/bin:/bin", "CALLS": str(calls)}
        # The stand-ins end at once, and none may be killed before it has written its flags.
        subprocess.run(["bash", "-c", f"kill() {{ :; }}\n{script}"], env=env, check=True, stdout=subprocess.PIPE)
        return [(call.stem, *parse(*call.read_text().splitlines())) for call in calls.iterdir()]

    return run_script


def parse(name, *flags):
    app = typer.Typer()
    app.command()({"serve": serve, "worker": worker}[name].command)
    return name, typer.main.get_command(app).make_context(name, list(flags)).params


def places(calls, size, launcher=lambda task: {}):
    """The workers' ranks, after checking that they and the one server agree on the group."""
    [server] = [flags for _, name, flags in calls if name == "serve"]
    config = BackendConfig.parse(server["backend_config"])
    assert server["api_keys"] and config.fully_sharded_data_parallel_size == size
    workers = [(task, flags) for task, name, flags in calls if name == "worker"]
    assert {flags["coordinator_address"] for _, flags in workers} == {config.coordinator_address}
    return sorted(
        place_in_group(flags["process_id"], flags["num_processes"], launcher(task)) for task, flags in workers
    )


def test_the_pods_start_each_rank_once(run):
    pods, *_ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    [container] = pods["spec"]["template"]["spec"]["containers"]
    env = {entry["name"]: entry.get("value", "secret") for entry in container["env"]}
    names = [f"{pods['metadata']['name']}-{i}" for i in range(pods["spec"]["replicas"])]
    calls = [call for name in names for call in run(container["args"][0], HOSTNAME=name, **env)]
    size = len(names) * container["resources"]["limits"]["nvidia.com/gpu"]
    assert places(calls, size) == [(rank, size) for rank in range(1, size)]


def test_the_slurm_job_starts_a_task_for_each_gpu(run):
    script = (ROOT / "deploy/slurm.sbatch").read_text()
    options = dict(re.findall(r"#SBATCH --([\w-]+)=(\S+)", script))
    tasks, size = (int(options["nodes"]) * int(options[name]) for name in ("ntasks-per-node", "gpus-per-node"))
    env = {"HOSTNAME": "node0", "SLURMD_NODENAME": "node0", "SLURM_NTASKS": str(tasks)}
    found = places(run(script, **env), size, lambda task: env | {"SLURM_PROCID": task})
    assert found == [(rank, size) for rank in range(size)]


def test_the_image_is_made_of_what_exists():
    recipe = (ROOT / "Dockerfile").read_text()
    copied = [name for names in re.findall(r"^COPY (.+) \S+$", recipe, re.MULTILINE) for name in names.split()]
    allowed = (ROOT / ".dockerignore").read_text().split()
    assert "src" in copied and all((ROOT / name).exists() and f"!{name}" in allowed for name in copied)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.search(r"ARG EXTRAS=(\S+)", recipe)[1].split(",")) <= set(extras)
