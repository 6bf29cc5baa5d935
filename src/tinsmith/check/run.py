"""The check of one base model: a server in the user's layout, beside a reference server on the CPU."""

import platform
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib import metadata

import numpy as np
import tinker

from tinsmith.check.ranks import where_ranks_are
from tinsmith.check.scenario import SHARED_PROMPT, Scenario
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.launch import LocalServer, reason_of
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.weights.base_model import fetch_model

PACKAGES = ("tinsmith", "tinker", "torch", "triton", "fla-core", "megatron-core", "jax", "libtpu", "transformers")
LAYERS = 4
"""Enough for one of each kind. A pipeline keeps all of its model's, since its stages are counted in those."""
REFERENCE = ("--backend", "fsdp", "--device", "cpu", "--dtype", "float32")
LOGPROB_LIMITS = {"float32": 1e-4, "bfloat16": 0.05}
"""For the mean difference of logprobs."""
UPDATE_LIMITS = {"float32": 1e-3, "bfloat16": 0.15}
"""For the difference between two updates, relative to the reference's."""

Say = Callable[[str], object]


def describe_software() -> list[str]:
    installed = {distribution.name.replace("_", "-"): distribution.version for distribution in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    return [f"Python {sys.version.split()[0]} on {platform.platform()}", versions]


def layout_flags(worker: WorkerSettings) -> list[str]:
    """The flags of `tinsmith serve` for the layout of a base model, with the built-in sampler."""
    config = worker.config.model_dump_json(exclude_defaults=True)
    flags = ["--backend", worker.backend, "--backend-config", config, "--device", worker.device]
    if worker.dtype:
        flags += ["--dtype", worker.dtype]
    if worker.quantize:
        flags += ["--quantize", worker.quantize]
    if worker.exact:
        flags.append("--exact")
    for device in worker.devices:
        flags += ["--devices", str(device)]
    return flags


def check_model(worker: WorkerSettings, revision: str | None, timeout: float, say: Say) -> bool:
    """Whether everything agreed."""
    model = worker.base_model
    flags = layout_flags(worker)
    say(f"Checking {shlex.join(flags)}")
    if worker.remote_sampler:
        say(f"NOT CHECKED: {worker.remote_sampler.name}, for which the built-in sampler stands in")
    arch = read_description(fetch_model(model, weights=False, revision=revision))
    layers = arch.num_layers
    if worker.config.pipeline_parallel_size == 1:
        first_attention = [layer.mixer for layer in arch.layers].index(arch.attentions[0])
        layers = min(layers, max(LAYERS, first_attention + 1))
    say(f"A tiny random {arch.family} model of {layers} layers, with the heads of {model}")
    tiny = ["--random-weights", "--tiny-layers", str(layers), *(["--revision", revision] if revision else [])]
    same_weights = ["--quantize", worker.quantize] if worker.quantize else []

    servers = LocalServer(model, *tiny, *flags), LocalServer(model, *tiny, *same_weights, *REFERENCE)
    with ExitStack() as stack:
        for server in servers:
            server.start()
            stack.push(server)
        try:
            return _compare(*servers, timeout, stack, say)
        except TimeoutError:
            say(f"FAILED  There was no answer for {timeout:g} s.")
            for line in where_ranks_are(servers[0]):
                say(f"        {line}")
            servers[0].process.kill()  # It would wait for its worker.
        except UserError as error:
            say(f"FAILED  {error}")
        except tinker.TinkerError as error:
            say(f"FAILED  A request failed: {reason_of(error)}")
    return False


def _compare(server: LocalServer, reference: LocalServer, timeout: float, stack: ExitStack, say: Say) -> bool:
    server.wait_until_ready(timeout)
    reference.wait_until_ready(timeout)
    report = server.device_report()
    for line in report:
        say(line)
    dtype = "float32" if report[-1].endswith("float32") else "bfloat16"
    scenarios = [Scenario(each, timeout) for each in (server, reference)]
    for scenario in scenarios:
        stack.callback(scenario.close)
    all_agree = True
    for step, error, limits in _steps(*scenarios):
        agrees = bool(error <= limits[dtype])
        say(f"{'ok    ' if agrees else 'FAILED'}  {step}: off by {error:.1e}, where {limits[dtype]:g} is allowed")
        all_agree &= agrees
    return all_agree


def _steps(tested: Scenario, reference: Scenario) -> Iterator[tuple[str, float, dict[str, float]]]:
    """Each step's name, its error and its limits."""
    yield "Logprobs", _mean_gap(tested.score(), reference.score()), LOGPROB_LIMITS
    gap = _mean_gap(tested.score(prompt=SHARED_PROMPT), reference.score(prompt=SHARED_PROMPT))
    yield "Logprobs with a shared prefix", gap, LOGPROB_LIMITS
    yield "Two training steps", _relative_gap(tested.train(2), reference.train(2)), UPDATE_LIMITS

    texts, logprobs = tested.sample()
    yield "Sampling", _mean_gap(logprobs, reference.score_replies(texts)), LOGPROB_LIMITS

    tested.save_and_resume()
    yield "A step after saving and resuming", _relative_gap(tested.train(1), reference.train(1)), UPDATE_LIMITS

    tested.kill_worker()
    yield "A step after killing the worker", _relative_gap(tested.train(1), reference.train(1)), UPDATE_LIMITS

    # Rounding grows with each step, until a router chooses other experts on one server than on the other.
    tested.start_afresh()
    reference.start_afresh()
    gap = _relative_gap(tested.train(2, SHARED_PROMPT), reference.train(2, SHARED_PROMPT))
    yield "Two steps with a shared prefix", gap, UPDATE_LIMITS


def _mean_gap(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(actual - expected).mean())


def _relative_gap(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
