"""Time a training step on 32 datums with one long prompt, and on 32 that share nothing, through the SDK.

    python benchmarks/prefixes.py HuggingFaceTB/SmolLM2-135M-Instruct

The second kind also runs on a server with `share_prefixes` off, which shows what looking for prefixes costs.
Beside the seconds that a client waits, it prints the CPU seconds of the servers and their workers, which other work on
the machine disturbs far less. Other flags go to `tinsmith serve`.
"""

import argparse
import os
import time

import numpy as np
import psutil
import tinker
from run import find_model
from yardstick import ADAM, datum, ready

from tinsmith.families import read_description
from tinsmith.launch import LocalServer, connect
from tinsmith.weights.base_model import fetch_model

DATUMS = 32
ROW = "{:<36}{:>10}{:>14}"


def cpu_seconds() -> float:
    """Of all the processes that this one has started."""
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def batch(vocab: int, prompt: int, reply: int, shared: bool) -> list[tinker.types.Datum]:
    tokens = np.random.default_rng().integers(2, vocab, (DATUMS, prompt + reply + 1))
    if shared:
        tokens[:, :prompt] = tokens[0, :prompt]
    weights = (np.arange(prompt + reply) >= prompt).astype(np.float32)
    return [datum(own, weights=weights) for own in tokens.tolist()]


def step(trainer: tinker.TrainingClient, data: list[tinker.types.Datum]) -> tuple[float, float]:
    """Seconds on the clock, and CPU seconds."""
    start = time.perf_counter()
    cpu_start = cpu_seconds()
    backward = trainer.forward_backward(data, "cross_entropy")
    trainer.optim_step(ADAM).result()
    backward.result()
    return time.perf_counter() - start, cpu_seconds() - cpu_start


def new_trainer(server: LocalServer, model: str, vocab: int) -> tinker.TrainingClient:
    """It has taken a first step, which loads libraries."""
    trainer = ready(connect(server.url).create_lora_training_client(base_model=model, rank=32))
    step(trainer, batch(vocab, prompt=32, reply=2, shared=True))
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", help="as for run.py")
    parser.add_argument("--prompt", type=int, default=1000, help="tokens")
    parser.add_argument("--reply", type=int, default=50, help="tokens")
    parser.add_argument("--repeats", type=int, default=3)
    args, serve_flags = parser.parse_known_args()
    os.environ["TINKER_TELEMETRY"] = "0"
    model = find_model(args.model)
    vocab = read_description(fetch_model(model)).vocab_size

    with (
        LocalServer(model, *serve_flags) as sharing,
        LocalServer(model, "--backend-config", '{"share_prefixes": false}', *serve_flags) as plain,
    ):
        first, second = (new_trainer(server, model, vocab) for server in (sharing, plain))
        cases = {
            "with one prompt": (first, True),
            "with nothing shared": (first, False),
            "the same, with share_prefixes off": (second, False),
        }
        times = {name: [] for name in cases}
        for _ in range(args.repeats):
            for name, (trainer, shared) in cases.items():
                times[name].append(step(trainer, batch(vocab, args.prompt, args.reply, shared)))
    print(ROW.format("32 datums", "seconds", "CPU seconds"))
    for name, own in times.items():
        print(ROW.format(name, *(f"{median:.2f}" for median in np.median(own, axis=0))))


if __name__ == "__main__":
    main()
