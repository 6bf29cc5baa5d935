"""A decode step's output layer in one kernel, against plain arithmetic in float64 and the reference's draws."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tests.kernels.test_sampler_steps import Replays
from tests.kernels.test_sampling import draws_of
from tests.support.models import tiny_model
from tests.support.sampling import assert_matches_one_pass, finish, make_sampler
from tinsmith import kernels
from tinsmith.families import read_description
from tinsmith.kernels import exact, step_logits_triton
from tinsmith.kernels.routing import FixedRouting, Routing, Site
from tinsmith.kernels.sampling import draw, reference_draw
from tinsmith.kernels.sampling_common import Draws
from tinsmith.kernels.step_logits_triton import takes, weighed_logits
from tinsmith.models.loading import load_decoder
from tinsmith.protocol.sampling import SampleJob

HIDDEN = 80
SETTINGS = [(1, 0, 1), (0, 0, 1), (0.6, 0, 1), (2, 20, 0.8)]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy dislikes log(0).


class Step:
    """Its vocabulary ends within a tile, and has more than one block."""

    def __init__(self, device, rows):
        self.device = device
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self.generator = torch.Generator().manual_seed(0)
        vocabulary = 151928 if device.type == "cuda" else 712
        self.site = Site(7, HIDDEN, (vocabulary,))
        self.weight = self.normal(vocabulary, HIDDEN) / 4
        self.hidden = self.normal(rows, HIDDEN)
        self.draws = draws_of([SETTINGS[row % len(SETTINGS)] for row in range(rows)])

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def adapter(self, rank):
        return SimpleNamespace(matrix=self.normal(self.site.end_row, rank) / 4, gradient=None, scale=0.5)

    def routing(self, runs):
        routing = FixedRouting(len(self.hidden), 3, 100, self.device)
        routing.update(runs)
        return routing

    def run(self, routing):
        draws = Draws(*(column.to(self.device) for column in self.draws))
        logits, masses = weighed_logits(self.hidden, self.weight, self.site, routing, draws.temperature)
        return [result.cpu() for result in (logits, *draw(logits, draws, masses))]

    def check(self, adapter, rows, logits, tokens, logprobs):
        hidden = self.hidden[rows].double()
        wanted = hidden @ self.weight.double().T
        if adapter:
            matrix = adapter.matrix.double()
            wanted += hidden @ matrix[self.site.down(0)] @ matrix[self.site.up(0)].T * adapter.scale
        tolerance = 1e-2 if self.device.type == "cuda" else 1e-5
        assert (logits[rows] - wanted.cpu()).abs().max() < tolerance * wanted.abs().max()
        wanted_tokens, wanted_logprobs = reference_draw(logits[rows], Draws(*(column[rows] for column in self.draws)))
        assert tokens[rows].tolist() == wanted_tokens.tolist()
        torch.testing.assert_close(logprobs[rows], wanted_logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rows", [16, 80, pytest.param(144, marks=pytest.mark.slow)])
def test_logits_and_draws_with_adapters_side_by_side(device, rows):
    step = Step(device, rows)
    routing = step.routing([(step.adapter(32), rows - 10), (None, 4), (step.adapter(64), 5)])
    results = step.run(routing)
    for adapter, own_rows in routing.runs:
        step.check(adapter, own_rows, *results)


def test_the_base_model(device):
    step = Step(device, 8)
    step.check(None, slice(8), *step.run(Routing([(None, 8)], device)))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("matrix", ["down", "up"])
def test_one_broken_number_fails_its_own_rows_only(device, matrix, value):
    step = Step(device, 12)
    first, broken, last = (step.adapter(32) for _ in range(3))
    broken.matrix[getattr(step.site, matrix)(0)][5, 3] = value
    results = logits, _, logprobs = step.run(step.routing([(first, 4), (broken, 4), (last, 4)]))
    assert not logits[4:8].isfinite().all(dim=1).any()
    assert not logprobs[4:8].isfinite().any()
    step.check(first, slice(0, 4), *results)
    step.check(last, slice(8, 12), *results)


def test_which_steps_take_it(device, monkeypatch):
    narrow, wide = (torch.empty(16, width, dtype=torch.bfloat16, device=device) for width in (2048, 2560))
    few, many = (FixedRouting(32, runs, 32, device) for runs in (3, 4))
    if device.type == "cpu":
        assert takes(32, narrow, few)
    assert not any([takes(16, narrow, few), takes(32, wide, few), takes(32, narrow, many)])
    monkeypatch.setattr(exact, "ENABLED", True)
    assert not takes(32, narrow, few)


@pytest.mark.slow
def test_a_sampler_with_it_matches_one_pass(monkeypatch):
    monkeypatch.setattr(kernels, "TRITON_DEVICES", {"cpu"})
    monkeypatch.setattr(step_logits_triton, "takes", lambda *_: True)
    monkeypatch.setattr(step_logits_triton, "weighed_logits", Mock(wraps=weighed_logits))
    monkeypatch.setattr("tinsmith.samplers.builtin.prefill.GRAPH_ROWS", (8,))
    folder = tiny_model("qwen3", num_hidden_layers=1, vocab_size=320)
    decoder = load_decoder(folder, read_description(folder), torch.device("cpu"), torch.float32)
    sampler, adapters = make_sampler(decoder, Replays(), max_sequences=2, overlap=True)
    prompt = torch.arange(3, 6, dtype=torch.int32).numpy()
    jobs = [SampleJob("a", prompt, 3, 0, temperature=0.7, top_k_logprobs=2), SampleJob(None, prompt, 2, 1)]
    results = finish(sampler, jobs)
    assert step_logits_triton.weighed_logits.called
    monkeypatch.setattr(kernels, "TRITON_DEVICES", set())
    for job, result in zip(jobs, results, strict=True):
        assert_matches_one_pass(decoder, adapters.get(job.snapshot), job, result)
