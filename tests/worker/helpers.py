import json
import os
import time
from pathlib import Path

import numpy as np
import psutil

from tests.support.models import tiny_model
from tests.support.worker import PATIENCE_SECONDS, Worker
from tinsmith.protocol.commands import Sample
from tinsmith.protocol.sampling import SampleJob
from tinsmith.protocol.training import Examples
from tinsmith.weights.parameters import ModelSpec

SPEC = ModelSpec(rank=4)
ENV = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH", "")])}


def fake_worker(faults=None, *, env=None, **config):
    return Worker(
        tiny_model("qwen3"), "fake", env=ENV | (env or {}), override_transformer_config=faults or {}, **config
    )


def calls(worker, rank=0):
    """What the fake backend has been asked so far. The first entry is ["build", pid, ranks, heavy imports]."""
    lines = (worker.settings.scratch_dir / f"{rank}.jsonl").read_text().split("\n")
    return [json.loads(line) for line in lines[:-1]]


def examples(tokens=1):
    """The fake backend answers with their tokens."""
    ids = np.arange(tokens, dtype=np.int32)
    return Examples(np.int32([tokens]), ids, ids[:, None], "cross_entropy", {}, {})


def sample(tokens, snapshot=None):
    return Sample(SampleJob(snapshot, np.array([1], np.int32), tokens, seed=0))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
