"""The sampler as it runs on a GPU: Triton kernels, padded batches, overlapped steps and, on a real one, graphs."""

import gc
from dataclasses import replace

import pytest
import torch

from tests.support.models import tiny_model
from tests.support.sampling import assert_matches_one_pass, finish, make_sampler, mixed_jobs
from tinsmith import kernels
from tinsmith.families import read_description
from tinsmith.models.adapter import Adapter
from tinsmith.models.loading import load_decoder
from tinsmith.samplers.builtin.graphs import Graphs


class Replays:
    """Stands in for graphs on a CPU. As they do, it repeats the work that it first got under a key."""

    def __init__(self):
        self.work = {}

    def run(self, key, work):
        self.work.setdefault(key, work)()

    def outside(self, call):
        call()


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
