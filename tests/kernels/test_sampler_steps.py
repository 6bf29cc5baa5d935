"""The sampler as it runs on a GPU: Triton kernels, padded batches, overlapped steps and, on a real one, graphs."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.models import tiny_model
from tests.support.sampling import LIMITS, assert_matches_one_pass, finish, make_sampler, mixed_jobs, random_adapter
from tinsmith import kernels
from tinsmith.families import read_description
from tinsmith.models.adapter import Adapter
from tinsmith.models.loading import load_decoder
from tinsmith.samplers.builtin import prefill
from tinsmith.samplers.builtin.graphs import Graphs
from tinsmith.samplers.builtin.runner import BASE, Limits, PrefillChunk
from tinsmith.samplers.builtin.torch_runner import TorchRunner


class Replays:
    """Stands in for graphs on a CPU. As they do, it repeats the work that it first got under a key."""

    def __init__(self):
        self.work = {}

    def run(self, key, work):
        self.work.setdefault(key, work)()

    def outside(self, call):
        call()


@pytest.fixture(autouse=True)
def little_padding_in_the_interpreter(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(prefill, "GRAPH_ROWS", (24, 48))


def count_adapters():
    gc.collect()
    return sum(type(thing) is Adapter for thing in gc.get_objects())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("qwen3", {}),
        pytest.param("mistral", dict(sliding_window=5), marks=pytest.mark.long),
        pytest.param("qwen3.5", dict(full_attention_interval=2), marks=pytest.mark.long),
    ],
)
def test_padded_and_replayed_steps_match_one_pass(device, variant, options, monkeypatch):
    on_gpu = device.type == "cuda"
    layers = 4 if on_gpu else options.get("full_attention_interval", 1)
    folder = tiny_model(variant, num_hidden_layers=layers, **options)
    decoder = load_decoder(folder, read_description(folder), device, torch.float32)
    sampler, adapters = make_sampler(
        decoder, Graphs(device) if on_gpu else Replays(), max_sequences=12 if on_gpu else 7, overlap=True
    )
    jobs = mixed_jobs()
    if not on_gpu:  # The interpreter is slow.
        jobs = [replace(job, max_tokens=2 + number % 3) for number, job in enumerate(jobs[:5])]

    def move_the_cache(step):
        if step == 1:
            sampler.sleep()
            squatters.append(torch.full((201 * 2048,), torch.nan, device=device))

    squatters = []
    results = finish(sampler, jobs, between=move_the_cache)

    kept = count_adapters()
    for name in adapters:
        sampler.drop(name)
    assert count_adapters() == kept - len(adapters)
    monkeypatch.setattr(kernels, "TRITON_DEVICES", set())
    for job, result in zip(jobs, results, strict=True):
        assert_matches_one_pass(decoder, adapters.get(job.snapshot), job, result)


@pytest.mark.long
def test_a_padded_prefill_keeps_the_routes_of_its_own_rows_only(device):
    """The prefill before it leaves NaNs in the rows that are now padding."""
    folder = tiny_model("qwen3-moe", num_hidden_layers=2)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    decoder = load_decoder(folder, read_description(folder), device, dtype)
    spec, tensors = random_adapter(decoder.arch, 4)
    pages = np.arange(9, dtype=np.int32).reshape(3, 3)
    text = np.arange(10, 22, dtype=np.int32)
    routes = []
    for graphs in (None, Graphs(device) if device.type == "cuda" else Replays()):
        runner = TorchRunner(decoder, Limits(**LIMITS, routes=True), 32, graphs)
        runner.publish(1, spec, tensors)
        runner.publish(2, spec, [(name, tensor * np.nan) for name, tensor in tensors])
        runner.prefill([PrefillChunk(1, text[:9], 0, pages[0]), PrefillChunk(2, text, 0, pages[1])])
        runner.prefill([PrefillChunk(BASE, text[5:], 0, pages[2]), PrefillChunk(1, text[9:], 9, pages[0])])
        routes.append(np.concatenate([runner.read_routes(pages[0], 12), runner.read_routes(pages[2], 7)]))
    eager, padded = routes
    assert len(np.unique(eager, axis=0)) > 5
    assert (eager == padded).mean() >= (0.9 if device.type == "cuda" else 1)  # In bfloat16, close scores change places.
