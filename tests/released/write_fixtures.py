"""Writes `data/`. It must be run with the code of commit 707cda4, the first release, and never with later code:

    git worktree add ../release 707cda4
    PYTHONPATH=../release/src python -m tests.released.write_fixtures

The files stand for what users have on their disks, so a test that fails on them is mended in `src`.
"""

import json
import lzma
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil

import tinsmith
from tests.released import scenario
from tests.released.fixtures import DATA, KEYS, MODEL, RELEASE, VARIANTS, contents, offline_hub
from tests.support.models import tiny_model
from tinsmith.api.keys import KeyFile
from tinsmith.launch import LocalServer
from tinsmith.weights.architecture import read_architecture
from tinsmith.weights.checkpoint import write_checkpoint
from tinsmith.weights.parameters import ModelSpec, trainable_shapes

SIZES = dict(
    vocab_size=23, hidden_size=16, intermediate_size=24, num_hidden_layers=2, head_dim=8, initializer_range=0.3
)
MAIN = "from tinsmith.cli import main; main()"
SERVER = f"""
from tinsmith.engine import checkpoints, replay, uploads
replay.REQUESTS = {scenario.SNAPSHOT_AFTER}
checkpoints.LONGEST_TTL = {scenario.CENTURY}
uploads.LIFETIME = uploads.timedelta(seconds={scenario.CENTURY})
{MAIN}
"""
"""Only limits are changed: the recovery checkpoint comes at a known request, and nothing expires by the date."""
KILLED_TRAINER = f"""
import os, signal
from tinsmith.rl.trainer import Trainer
def step(self, step, take=Trainer.step):
    if step == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    return take(self, step)
Trainer.step = step
{MAIN}
"""
"""It dies with a checkpoint of step 2, after it has logged step 3."""
TRAINER_CONFIG = f"""
model = "{MODEL}"
output_dir = "out"
algorithm = "ppo"
steps = 5
data = {{ train = "train.jsonl" }}
reward = {{ file = "reward.py" }}
rollout = {{ prompts_per_step = 3, samples_per_prompt = 2, max_tokens = 6, ahead = true }}
actor = {{ lora_rank = 2, learning_rate = 3e-3, eps = 1e-3, decay = "cosine" }}
critic = {{ lora_rank = 2, learning_rate = 3e-3, eps = 1e-3 }}
kl = {{ coefficient = 0.1, target = 0.01, horizon = 24 }}
checkpoint = {{ every = 2 }}
"""
REWARD = """
def compute_score(solution_str, ground_truth):
    words = solution_str.split()
    return sum(int(word[1:]) % 2 == 0 for word in words) / max(len(words), 1)
"""
EXAMPLE_SECRET = "00" * 32


def record(name, value):
    (DATA / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")


def pack(name):
    """An archive keeps empty folders, and shrinks SQLite's half-empty pages."""

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    for path, content in contents(Path(name)).items():
        assert f"{tempfile.gettempdir()}/".encode() not in content, f"{path} holds an absolute path"
    with tarfile.open(DATA / f"{name}.tar.xz", "w:xz") as archive:
        archive.add(name, filter=anonymous)


def new_state_folder(folder):
    folder.mkdir(parents=True)
    (folder / "secret").write_text(EXAMPLE_SECRET)
    return folder.resolve()


def write_models():
    """A tiny model of each kind that the release reads, and a checkpoint whose manifest describes it."""
    for variant in VARIANTS:
        classifier = variant == "classifier"
        model = tiny_model("llama" if classifier else variant, classifier=classifier, **SIZES)
        folder = shutil.copytree(model, Path("models", variant, "model"))
        arch = read_architecture(folder)
        spec = ModelSpec(2, alpha=4.0, head="value" if classifier else "logits")
        rng = np.random.default_rng(0)
        shapes = trainable_shapes(arch, spec)
        tensors = [("weights", name, rng.standard_normal(shape, np.float32) / 8) for name, shape in shapes.items()]
        write_checkpoint(folder.with_name("checkpoint"), "model", arch, spec, 0, tensors)
    pack("models")


def write_keys():
    keys = KeyFile(Path("keys.json"))
    for user, key in KEYS.items():
        with patch("secrets.token_urlsafe", return_value=key.removeprefix("tml-")):
            keys.create("alice" if user == "revoked" else user, note=f"An example: {user}")
    keys.revoke(3)
    shutil.copyfile(keys.path, DATA / "keys.json")


def serve(name):
    server = LocalServer(MODEL, "--api-keys", "keys.json", state_dir=new_state_folder(Path(name)))
    server._command[1:3] = ["-c", SERVER]
    return server


def write_state():
    with serve("unbroken-state") as server:
        workers = psutil.Process(server.process.pid).children()

        def stop_worker():
            time.sleep(7)  # The curves of runs are stored every five seconds.
            for worker in workers:
                worker.suspend()

        ids = scenario.before(server, stop_worker)
        for worker in workers:
            worker.resume()
        record("state-expected", scenario.after(server, ids))
    with serve("state") as server:
        workers = psutil.Process(server.process.pid).children()
        record("state-ids", scenario.before(server, stop_worker))
        time.sleep(1.5)
        server.process.send_signal(signal.SIGKILL)
        server.process.wait()
    pack("state")


def write_converted():
    subprocess.run([sys.executable, "-c", MAIN, "convert", MODEL, "converted"], check=True)
    pack("converted")


def write_trainer():
    folder = Path("trainer")
    new_state_folder(folder / "out" / "server")
    rows = [{"prompt": " ".join(f"t{first + i}" for i in range(1 + first % 4)), "answer": 0} for first in range(5, 12)]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    (folder / "run.toml").write_text(TRAINER_CONFIG)
    subprocess.run([sys.executable, "-c", MAIN, "train", "run.toml", "output_dir=../unbroken"], cwd=folder, check=True)
    logs = {name: Path("unbroken", f"{name}.jsonl").read_text().splitlines() for name in ("metrics", "rollouts")}
    record("trainer-expected", {name: [json.loads(line) for line in lines] for name, lines in logs.items()})

    subprocess.run([sys.executable, "-c", KILLED_TRAINER, "train", "run.toml"], cwd=folder)
    time.sleep(25)  # Its server notices, drains and stops.
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    config = folder / "out" / "config.json"  # Written for people, and never read.
    config.write_text(config.read_text().replace(f"{folder.resolve()}/", ""))
    pack("trainer")


def write_programs(checkout):
    command = ["git", "archive", "--prefix=programs/", RELEASE, "examples", "benchmarks"]
    (DATA / "programs.tar.xz").write_bytes(lzma.compress(subprocess.check_output(command, cwd=checkout)))


def main():
    checkout = Path(tinsmith.__file__).parent
    commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=checkout, capture_output=True, text=True).stdout
    if not commit.startswith(RELEASE):
        sys.exit(f"Put the src folder of commit {RELEASE} on PYTHONPATH.")
    DATA.mkdir(exist_ok=True)
    write_programs(checkout.parents[1])
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(PYTHONPATH=str(checkout.parent), OMP_NUM_THREADS="1", TINKER_TELEMETRY="0")
        os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TINKER_BASE_URL="http://127.0.0.1:9", GLOO_SOCKET_IFNAME="lo")
        os.chdir(scratch)
        write_models()
        os.environ.update(offline_hub(Path("models/qwen3/model"), Path("hub").resolve()))
        write_keys()
        write_state()
        write_converted()
        write_trainer()


if __name__ == "__main__":
    main()
