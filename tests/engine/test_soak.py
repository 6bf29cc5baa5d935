"""Memory and disk over a long RL run, with default settings."""

import contextlib
from collections import Counter

import numpy as np
import psutil
import pytest

from tests.api.helpers import new_trainer
from tests.engine.rl_tenant import rl_step, worker_of
from tests.support.models import tiny_model
from tinsmith.launch import LocalServer, connect

STEPS = 2000
MOST_LOG_MEGABYTES = 36
"""SQLite starts its two write-ahead logs over at 16 and 4 MB. A large transaction just before that makes one longer.

A log keeps its greatest length, so it grows at a step that nobody can foretell. It is held to this bound instead.
"""


def megabytes(server):
    """The server's memory, the worker's memory, the disk without SQLite's write-ahead logs, and those."""
    disk = Counter()
    for file in server.state_dir.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            disk[file.name.endswith("-wal")] += file.stat().st_size
    memory = [process.memory_info().rss for process in (psutil.Process(server.process.pid), worker_of(server))]
    return np.array([*memory, disk[False], disk[True]]) / 1e6


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_memory_and_disk_level_off():
    with LocalServer(str(tiny_model("qwen3", num_hidden_layers=1))) as server:
        trainer, usage = new_trainer(connect(server.url), server), []
        for step in range(1, STEPS + 1):
            rl_step(trainer, "stable_reinforce", step)
            if step % 10 == 0:
                usage.append(megabytes(server))
    peaks = np.array(usage).reshape(4, -1, 4).max(axis=1)
    print("Peak MB of server, worker, disk and logs in each quarter:", peaks.round(1).tolist())
    assert (peaks[3, :3] < 1.03 * peaks[2, :3] + 1).all()
    assert peaks[:, 3].max() < MOST_LOG_MEGABYTES
