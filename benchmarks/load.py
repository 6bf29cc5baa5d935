"""Start a server, and measure it under a crowd, with requests of two sizes, and the journal's cost in an RL step.

    python benchmarks/load.py tiny-qwen3

The model is as for `run.py`. Other flags go to `tinsmith serve`.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import httpx
import numpy as np
import psutil
import tinker
from run import find_model
from tinker import types
from yardstick import ADAM, GROUP, datum, rollout_lengths

from tinsmith.engine.core import CODEC
from tinsmith.engine.outcomes import Scored
from tinsmith.engine.requests import Forward, MakeSampler, Optimize
from tinsmith.engine.sampling import SampleRequest
from tinsmith.launch import LocalServer, connect
from tinsmith.protocol.sampling import SampleJob
from tinsmith.protocol.training import Adam, Examples
from tinsmith.store.journal import Journal

SAMPLES = 2000
TRAINERS = 64
REQUEST_BYTES = 500_000
DATUM_TOKENS = 125
BYTES_PER_TOKEN = 16
RNG = np.random.default_rng(0)


def batch(size: int) -> list[types.Datum]:
    """About `size` bytes on the wire."""
    rows = RNG.integers(2, 256, (size // BYTES_PER_TOKEN // DATUM_TOKENS, DATUM_TOKENS + 1))
    return [datum(row, weights=np.ones(DATUM_TOKENS, np.float32)) for row in rows.tolist()]


def time_heartbeats(url: str, parent: Connection) -> None:
    """In a process of its own, so that the busy client adds nothing to the times."""
    with httpx.Client(base_url=f"{url}/api/v1", trust_env=False, timeout=60) as http:
        session = http.post("create_session", json={}).json()
        seconds = []
        parent.send("ready")
        while not parent.poll(0.02):
            started = time.perf_counter()
            http.post("session_heartbeat", json={"session_id": session["session_id"]}).raise_for_status()
            seconds.append(time.perf_counter() - started)
    parent.send(seconds)


def crowd(server: LocalServer, service: tinker.ServiceClient) -> None:
    creating = [service.create_lora_training_client(server.base_model, rank=8) for _ in range(TRAINERS)]
    trainers = [future.result() for future in creating]
    data = batch(REQUEST_BYTES)
    sampler = trainers[0].save_weights_and_get_sampling_client().result()
    prompts = [types.ModelInput.from_ints(row) for row in RNG.integers(2, 256, (SAMPLES, 32)).tolist()]
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=time_heartbeats, args=(server.url, theirs), daemon=True).start()
    ours.recv()

    started = time.perf_counter()
    passes = [trainer.forward_backward(data, "cross_entropy") for trainer in trainers]
    samples = [sampler.sample(prompt, 1, types.SamplingParams(max_tokens=32)) for prompt in prompts]
    finished = [future.result() for future in samples + passes]
    print(f"crowd: {len(finished)} requests finished in {time.perf_counter() - started:.1f} s")
    ours.send("stop")
    times = 1000 * np.array(ours.recv())
    median, tail = np.percentile(times, [50, 99])
    print(
        f"  {len(times)} heartbeats: median {median:.1f} ms, 99th percentile {tail:.1f} ms, most {times.max():.0f} ms"
    )


@contextlib.contextmanager
def watch_memory(process: psutil.Process) -> Iterator[list[int]]:
    readings = [process.memory_info().rss]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    yield readings
    done.set()


def cpu_seconds(processes: list[psutil.Process]) -> float:
    times = [process.cpu_times() for process in processes]
    return sum(spent.user + spent.system for spent in times)


def sizes(server: LocalServer, service: tinker.ServiceClient) -> None:
    trainer = service.create_lora_training_client(server.base_model, rank=8).result()
    trainer.forward_backward(batch(REQUEST_BYTES // 10), "cross_entropy").result()
    main = psutil.Process(server.process.pid)
    processes = [main, *main.children(recursive=True)]
    for size in (REQUEST_BYTES, 10 * REQUEST_BYTES):
        data = batch(size)
        started = time.perf_counter()
        cpu_before = cpu_seconds(processes)
        with watch_memory(main) as readings:
            trainer.forward_backward(data, "cross_entropy").result()
            trainer.optim_step(ADAM).result()
        seconds = time.perf_counter() - started
        cpu = cpu_seconds(processes) - cpu_before
        growth = (max(readings) - readings[0]) / 1e6
        print(f"sizes: {size / 1e6:.1f} MB took {seconds:.2f} s, {cpu:.2f} s of CPU, and {growth:.1f} MB in the server")


async def journal_an_rl_step(journal: Journal, step: int) -> float:
    """Write what the server writes in a step of the yardstick's `rl`, and return the seconds that it takes."""
    rollouts = rollout_lengths(32, 1.0)
    samples = [SampleRequest(SampleJob("", np.ones(n, np.int32), most, 0, GROUP), False, {}) for n, most in rollouts]
    lengths = np.repeat([prompt + reply - 1 for prompt, reply in rollouts], GROUP).astype(np.int32)
    tokens = np.ones((lengths.sum(), 1), np.int32)
    values = np.ones((lengths.sum(), 1), np.float32)
    examples = Examples(lengths, tokens[:, 0], tokens, "ppo", {}, {"logprobs": values, "advantages": values})
    entries = [
        MakeSampler(step),
        *samples,
        Forward(examples, True),
        Optimize(Adam()),
        Scored(values, lengths, "", {}, {}),
    ]
    started = time.perf_counter()
    for index, entry in enumerate(entries):  # One fsync each, which is the worst case.
        await journal.write({(f"{step}:{index}", "entry"): entry})
    return time.perf_counter() - started


async def journal_cost(folder: Path) -> None:
    journal = Journal(folder / "journal.db", CODEC)
    seconds = [await journal_an_rl_step(journal, step) for step in range(21)]
    journal.close()
    print(f"journal: a median of {1000 * statistics.median(seconds):.0f} ms for the entries of an rl step")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    args, serve_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(journal_cost(Path(folder)))
    with LocalServer(find_model(args.model), *serve_flags) as server:
        service = connect(server.url)
        sizes(server, service)
        crowd(server, service)


if __name__ == "__main__":
    main()
