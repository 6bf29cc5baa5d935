"""Start a server, and measure it under load.

    python benchmarks/load.py tiny-qwen3 --parts limits backlogs

journal:   what the journal costs in an RL step
sizes:     two training requests, of which one is ten times the other
crowd:     heartbeats beside thousands of requests
limits:    heartbeats and memory beside the worst request at each limit, with the server process capped at 2 GB
backlogs:  a small sample beside the backlogs of three other sessions

The model is as for `run.py`. The last two parts need a tiny one, and Linux. Other flags go to `tinsmith serve`.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import re
import resource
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
import worst_requests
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
MEMORY_CAP = 2 * 10**9
PARTS = ["journal", "sizes", "crowd", "limits", "backlogs"]
BACKLOGS = {
    "many requests": (512, 16, 1, 96),
    "large groups": (1, 16, 1024, 48),
    "long prompts": (16, 2000, 1, 1),
}
"""For each of three sessions: its requests, and their prompt's tokens, samples and `max_tokens`."""
RNG = np.random.default_rng(0)


def batch(size: int) -> list[types.Datum]:
    """About `size` bytes on the wire."""
    rows = RNG.integers(2, 256, (size // BYTES_PER_TOKEN // DATUM_TOKENS, DATUM_TOKENS + 1))
    return [datum(row, weights=np.ones(DATUM_TOKENS, np.float32)) for row in rows.tolist()]


def time_heartbeats(url: str, parent: Connection) -> None:
    """In a process of its own, so that the busy client adds nothing to the times."""
    with httpx.Client(base_url=f"{url}/api/v1", trust_env=False, timeout=60) as http:
        session = http.post("create_session", json={}).json()
        while parent.recv() == "start":
            seconds = []
            while not seconds or not parent.poll(0.02):
                started = time.perf_counter()
                http.post("session_heartbeat", json={"session_id": session["session_id"]}).raise_for_status()
                seconds.append(time.perf_counter() - started)
            parent.recv()
            parent.send(seconds)


class Heartbeats:
    """Times a session's heartbeats, in milliseconds, from each `start` to the next `stop`."""

    def __init__(self, server: LocalServer) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        context.Process(target=time_heartbeats, args=(server.url, theirs), daemon=True).start()
        self.start()
        self.stop()  # The process is now up.

    def start(self) -> None:
        self._pipe.send("start")

    def stop(self) -> np.ndarray:
        self._pipe.send("stop")
        return 1000 * np.array(self._pipe.recv())

    def close(self) -> None:
        self._pipe.send("close")


def crowd(server: LocalServer, service: tinker.ServiceClient) -> None:
    creating = [service.create_lora_training_client(server.base_model, rank=8) for _ in range(TRAINERS)]
    trainers = [future.result() for future in creating]
    data = batch(REQUEST_BYTES)
    sampler = trainers[0].save_weights_and_get_sampling_client().result()
    prompts = [types.ModelInput.from_ints(row) for row in RNG.integers(2, 256, (SAMPLES, 32)).tolist()]
    heartbeats = Heartbeats(server)
    heartbeats.start()

    started = time.perf_counter()
    passes = [trainer.forward_backward(data, "cross_entropy") for trainer in trainers]
    samples = [sampler.sample(prompt, 1, types.SamplingParams(max_tokens=32)) for prompt in prompts]
    finished = [future.result() for future in samples + passes]
    print(f"crowd: {len(finished)} requests finished in {time.perf_counter() - started:.1f} s")
    times = heartbeats.stop()
    heartbeats.close()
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


def limits(server: LocalServer, only: str) -> None:
    """The cap is the kernel's, on all the memory that the process can write to. The worker has started without it."""
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    main = psutil.Process(server.process.pid)
    client = worst_requests.Client(server)
    heartbeats = Heartbeats(server)
    slowest = 0.0
    largest = 0.0
    for name, send in worst_requests.REQUESTS.items():
        if not re.search(only, name):
            continue
        started = time.perf_counter()
        heartbeats.start()
        with watch_memory(main) as readings:
            outcome = send(client)
        heartbeat = heartbeats.stop().max()
        megabytes = max(readings) / 1e6
        seconds = time.perf_counter() - started
        print(f"  {name:42}{seconds:5.1f} s, server {megabytes:5.0f} MB, heartbeat {heartbeat:4.0f} ms; {outcome}")
        slowest = max(slowest, heartbeat)
        largest = max(largest, megabytes)
    heartbeats.close()
    if "Traceback" in server.log.read_text():
        raise RuntimeError(f"The server logged an error:\n{server.log.read_text()}")
    print(f"limits: the server took at most {largest:.0f} MB, and a heartbeat at most {slowest:.0f} ms")


def backlogs(server: LocalServer) -> None:
    small, *busy = [worst_requests.Client(server) for _ in range(4)]
    small.sample(16, 4)
    for name, (requests, prompt_tokens, samples, max_tokens) in BACKLOGS.items():
        started = time.perf_counter()
        acknowledged = []
        for _ in range(requests):
            for client in busy:
                prompt = {"chunks": [{"tokens": RNG.integers(2, 256, prompt_tokens).tolist()}]}
                body = client.sample_body(0, max_tokens, num_samples=samples, prompt=prompt)
                acknowledged.append((client, client.http.post("asample", content=body)))
        asked = time.perf_counter()
        small.sample(16, 4)
        waited = time.perf_counter() - asked
        for client, acknowledgement in reversed(acknowledged):
            client.wait(acknowledgement).raise_for_status()
        total = time.perf_counter() - started
        print(f"backlogs: beside {name} that took {total:.1f} s, 4 tokens took {waited:.2f} s, or {waited / total:.1%}")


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
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", default="", help="of the worst requests, those whose name matches this pattern")
    args, serve_flags = parser.parse_known_args()
    parts = set(args.parts)
    if "journal" in parts:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(journal_cost(Path(folder)))
    if parts & {"sizes", "crowd", "backlogs"}:
        with LocalServer(find_model(args.model), *serve_flags) as server:
            service = connect(server.url)
            if "sizes" in parts:
                sizes(server, service)
            if "crowd" in parts:
                crowd(server, service)
            if "backlogs" in parts:
                backlogs(server)
    if "limits" in parts:
        with LocalServer(find_model(args.model), *serve_flags) as server:
            limits(server, args.only)


if __name__ == "__main__":
    main()
