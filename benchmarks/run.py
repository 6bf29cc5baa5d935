"""Start a server, and print each workload of the yardstick beside its floor and beside transformers + PEFT.

    python benchmarks/run.py qwen3-0.6b
    python benchmarks/run.py HuggingFaceTB/SmolLM2-135M-Instruct --scale 0.1 --only sft rollout

The model is a shape that `make_model.py` knows, a folder or a hub name. Other flags go to `tinsmith serve`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from floors import Floors
from probes import Probes
from yardstick import measure

from tinsmith.families import read_description
from tinsmith.launch import LocalServer
from tinsmith.weights.base_model import fetch_model

BASELINES = ["latency", "sft", "tenants", "rollout", "rl"]
"""The workloads that `baseline.py` has."""
WORKLOADS = [*BASELINES, "stream", "think", "agent"]
RL_STEPS = ["rl", "think", "agent"]
PROBES = ["new_shapes", "publish", "full_weights", "long_sequence", "crowd", "adapters"]
ROW = "{:<10}{:>20}{:>20}{:>22}  {}"


def script(name: str, *arguments: str) -> str:
    """Run a neighbouring script in a process of its own, so that it leaves the device empty."""
    command = [sys.executable, str(Path(__file__).with_name(name)), *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def find_model(name: str, with_weights: bool = True) -> str:
    if "/" in name or Path(name).is_dir():
        return name
    folder = Path(tempfile.gettempdir(), "tinsmith-benchmarks", name if with_weights else f"{name}-config")
    if not (folder / "tokenizer.json").exists():
        script("make_model.py", name, str(folder), *([] if with_weights else ["--no-weights"]))
    return str(folder)


def figure(workload: str, seconds: float, tokens: float) -> str:
    if workload == "latency":
        return f"{1000 * seconds:.1f} ms"
    return f"{seconds:.2f} s a step" if workload in RL_STEPS else f"{tokens / seconds:,.0f} tokens/s"


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every length")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="*", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--baseline", nargs="*", choices=BASELINES, help="which to run on PEFT; by default the same")
    parser.add_argument("--baseline-repeats", type=int, help="by default as --repeats")
    parser.add_argument("--neighbours", type=int, default=0, help="how many other tenants work meanwhile")
    parser.add_argument("--probes", nargs="*", choices=PROBES, default=[], help="further measurements; see probes.py")
    return parser.parse_known_args()


def main() -> None:
    args, serve_flags = parse_arguments()
    os.environ["TINKER_TELEMETRY"] = "0"
    model = find_model(args.model, with_weights="--random-weights" not in serve_flags)
    arch = read_description(fetch_model(model))
    flags = [f"--scale={args.scale}", f"--repeats={args.baseline_repeats or args.repeats}", "--only"]
    baselines = [name for name in args.only if name in BASELINES] if args.baseline is None else args.baseline
    lines = script("baseline.py", model, *flags, *baselines)
    peer = {row.pop("workload"): row for row in map(json.loads, lines.splitlines())}
    floors = Floors(arch, args.scale, **peer["ceilings"])
    print(f"Ceilings: {floors.flops / 1e12:.3g} TFLOP/s, {floors.bytes_per_second / 1e9:,.0f} GB/s")

    launched = time.perf_counter()
    with LocalServer(model, *serve_flags) as server:
        try:
            workloads = Probes(server.url, model, arch.vocab_size, args.scale)
            workloads.latency()()
            print(f"Launch to first finished step: {time.perf_counter() - launched:.1f} s")
            print(ROW.format("workload", "Tinsmith", "floor", "transformers + PEFT", ""))
            for name in args.only:
                with workloads.neighbours(args.neighbours):
                    own = measure(getattr(workloads, name)(), args.repeats)
                note = f"first {own['cold_s']} s, then {own['best_s']} to {own['worst_s']} s"
                note += f"; mean logprob gap {own['mean_logprob_gap']:.2g}" if name in RL_STEPS else ""
                cells = [figure(name, seconds, own["tokens"]) for seconds in (own["median_s"], floors.seconds(name))]
                theirs = figure(name, peer[name]["median_s"], peer[name]["tokens"]) if name in peer else "not run"
                print(ROW.format(name, *cells, theirs, note), flush=True)
            for name in args.probes:
                figures = getattr(workloads, name)()
                print(name, ", ".join(f"{key} {value:,.2f}" for key, value in figures.items()), flush=True)
        finally:
            print(server.log.read_text(), file=sys.stderr)


if __name__ == "__main__":
    main()
