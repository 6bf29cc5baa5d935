"""The output layer with its softmax in one kernel, against autograd in float64."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tinsmith.kernels import exact, output_layer_triton
from tinsmith.kernels.routing import Site
from tinsmith.losses import evaluate
from tinsmith.models.scoring import OutputLayer
from tinsmith.protocol.training import Examples

HIDDEN = 80


class Case:
    """A segment of 150 tokens for each rank, of which the first 30 are a prompt. Rank 0 has no adapter."""

    def __init__(self, device, ranks, loss="cross_entropy", vocabulary=200, tokens=150):
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self.tolerance = 2e-2 if device.type == "cuda" else 2e-5
        self.device = device
        self.chunk_rows = 4096
        self.rng = np.random.default_rng(0)
        self.site = Site(0, HIDDEN, (vocabulary,))
        self.weight = self.normal(vocabulary, HIDDEN) / 4
        self.hidden = self.normal(tokens * len(ranks), HIDDEN)
        self.segments = [(self.adapter(rank), self.examples(loss, tokens, vocabulary)) for rank in ranks]

    def normal(self, *shape):
        return torch.from_numpy(self.rng.normal(size=shape)).to(self.device, self.dtype)

    def adapter(self, rank):
        if not rank:
            return None
        matrix = self.normal(self.site.end_row, rank) / 8
        return SimpleNamespace(matrix=matrix, gradient=torch.zeros_like(matrix, dtype=torch.float32), scale=0.5)

    def examples(self, loss, tokens, vocabulary):
        weights = np.float32(self.rng.normal(size=(tokens, 1)))
        weights[:30] = 0
        inputs, config = {"weights": weights}, {}
        if loss == "dro":  # Its penalty has a gradient on the prompt too.
            inputs, config = {"advantages": weights, "logprobs": np.full_like(weights, -5)}, {"beta": 0.1}
        targets = self.rng.integers(0, vocabulary, (tokens, 1), np.int32)
        return Examples(np.int32([tokens]), targets[:, 0], targets, loss, config, inputs)

    def run(self, backward=True):
        """For each segment: its scores, and the gradients of its hidden states and its adapter. Then the weight's."""
        weight_gradient = torch.zeros_like(self.weight, dtype=torch.float32)
        grad = torch.zeros_like(self.hidden)
        layer = OutputLayer(self.weight, self.site, self.chunk_rows, weight_gradient)
        scores = layer.score(self.hidden, self.segments, grad if backward else None)
        by_segment = zip(scores, grad.chunk(len(scores)), self.segments, strict=True)
        results = [(own, own_grad, adapter and adapter.gradient) for own, own_grad, (adapter, _) in by_segment]
        return results, weight_gradient

    def expected(self, index):
        """As one of `run`'s results, with that segment's term of the weight's gradient."""
        adapter, examples = self.segments[index]
        hidden = self.hidden.chunk(len(self.segments))[index].double().requires_grad_()
        weight = self.weight.double().requires_grad_()
        logits = hidden @ weight.T
        matrix = adapter and adapter.matrix.double().requires_grad_()
        if adapter:
            logits = logits + hidden @ matrix[self.site.down(0)] @ matrix[self.site.up(0)].T * adapter.scale
        logprobs = logits.log_softmax(dim=1).gather(1, torch.from_numpy(examples.targets).to(self.device).long())
        scores = logprobs.detach().cpu().numpy()
        logprobs.backward(torch.from_numpy(evaluate(examples, scores)[1]).to(logprobs))
        return scores, hidden.grad, adapter and matrix.grad, weight.grad

    def assert_close(self, got, wanted):
        assert (got - wanted).norm() <= self.tolerance * wanted.norm()

    def check_segment(self, index, result):
        scores, *gradients, weight_term = self.expected(index)
        np.testing.assert_allclose(result[0], scores, atol=4 * self.tolerance, rtol=self.tolerance / 4)
        for got, wanted in zip(result[1:], gradients, strict=True):
            if wanted is not None:
                self.assert_close(got, wanted)
        return weight_term

    def check(self):
        results, weight_gradient = self.run()
        self.assert_close(weight_gradient, sum(self.check_segment(*each) for each in enumerate(results)))


@pytest.fixture
def apart(monkeypatch):
    """Any chunk may be fused. Lists the sizes of those that were computed apart all the same."""
    sizes = []
    launch = OutputLayer._launch_apart

    def recorded(layer, hidden, segments, chunk):
        sizes.append(len(chunk.rows))
        return launch(layer, hidden, segments, chunk)

    monkeypatch.setattr(output_layer_triton, "takes", lambda rows, runs, weight: True)
    monkeypatch.setattr(OutputLayer, "_launch_apart", recorded)
    return sizes


@pytest.mark.parametrize(("ranks", "loss"), [((32, 0, 64), "cross_entropy"), ((0,), "cross_entropy"), ((32,), "dro")])
def test_scores_and_gradients(device, apart, ranks, loss):
    Case(device, ranks, loss).check()
    assert not apart


def test_datums_that_share_lines_in_several_chunks(device, apart, monkeypatch):
    """Two datums have 40 rows in common, on which their weights differ, and the same targets in 39 of them."""
    case = Case(device, [32, 32], tokens=60)
    (adapter, first), (_, second) = case.segments
    second.targets[:39] = first.targets[:39]
    second.inputs["weights"][5:10] = 1
    second.inputs["weights"][30:35] = 0
    rows = np.concatenate([np.arange(60), np.arange(40), 60 + np.arange(20)])

    def results():
        adapter.gradient.zero_()
        grad = torch.zeros_like(case.hidden)
        scores = OutputLayer(case.weight, case.site, 41).score(
            case.hidden, [(adapter, first), (adapter, second)], grad, rows
        )
        return torch.from_numpy(np.concatenate(scores)), grad.float(), adapter.gradient.clone()

    fused = results()
    monkeypatch.setattr(output_layer_triton, "takes", lambda rows, runs, weight: False)
    for got, wanted in zip(fused, results(), strict=True):
        case.assert_close(got, wanted)
    assert apart == [41, 40]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_bfloat16_has_the_range_for_the_furthest_guess(apart, size):
    """Some rows' target has a logprob near -73, and the weights are tiny or huge."""
    case = Case(torch.device("cuda"), [32])
    case.hidden[:, 0] = 1
    case.hidden[:, 1:] /= 4
    case.weight[7, 0] = -68
    examples = case.segments[0][1]
    examples.targets[40:50] = 7
    examples.inputs["weights"][:] *= size
    case.check()
    assert not apart


def test_a_forward_pass_keeps_nothing(device, apart, monkeypatch):
    kept = []
    compute = output_layer_triton.shifted_logits
    monkeypatch.setattr(
        output_layer_triton, "shifted_logits", lambda *a, **k: kept.append(compute(*a, **k)) or kept[-1]
    )
    case = Case(device, [32], vocabulary=256)
    [(scores, _, _)], _ = case.run(backward=False)
    np.testing.assert_allclose(scores, case.expected(0)[0], atol=4 * case.tolerance)
    assert [shifted.exponentials for shifted in kept] == [None]


@pytest.mark.parametrize(("temperature", "sizes"), [(1, [75] * 2), (0.5, [50] * 3)])
def test_only_fused_chunks_are_larger(device, apart, temperature, sizes, monkeypatch):
    made = []
    launch = OutputLayer._launch
    monkeypatch.setattr(OutputLayer, "_launch", lambda *a, **k: made.append(len(a[3].rows)) or launch(*a, **k))
    case = Case(device, [32])
    [(adapter, examples)] = case.segments
    OutputLayer(case.weight, case.site, 50).score(
        case.hidden, [(adapter, replace(examples, temperature=temperature))], None
    )
    assert made == sizes


def test_prompts_skip_the_backward_pass(device, apart, monkeypatch):
    rows = []
    monkeypatch.setattr("tinsmith.models.scoring.lora_backward", lambda grad, x, *_: rows.append(len(grad)) or x)
    Case(device, [32, 32]).run()
    assert rows == [2 * 120]


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("offset", "logprob", "is_apart"), [(-200, -70, False), (0, -120, True)])
def test_extreme_logits(apart, offset, logprob, is_apart, monkeypatch):
    """All logits have the offset. One token's is far below the others, and it is some rows' target."""
    monkeypatch.setattr("tinsmith.kernels.TRITON_DEVICES", {"cpu"})
    case = Case(torch.device("cpu"), [0])
    case.tolerance = 2e-4
    case.hidden[:, 0] = 1
    case.hidden[:, 1:] /= 4
    case.weight[:, 0] = offset
    case.weight[7, 0] += logprob
    case.segments[0][1].targets[40:50] = 7
    case.check()
    assert apart == [75, 75] * is_apart


@pytest.mark.filterwarnings("ignore:overflow")
def test_only_the_chunk_with_an_extreme_logit_is_computed_again(apart, monkeypatch):
    monkeypatch.setattr("tinsmith.kernels.TRITON_DEVICES", {"cpu"})
    case = Case(torch.device("cpu"), [0])
    case.chunk_rows = 40
    case.hidden[:, 0] = 1
    case.weight[7, 0] = -120
    targets = case.segments[0][1].targets
    targets[targets == 7] = 8
    targets[70] = 7
    case.check()
    assert apart == [25, 25]


@pytest.mark.filterwarnings("ignore:overflow")
def test_an_adapter_that_lowers_all_logits(apart, monkeypatch):
    monkeypatch.setattr("tinsmith.kernels.TRITON_DEVICES", {"cpu"})
    case = Case(torch.device("cpu"), [32])
    case.tolerance = 2e-4
    matrix = case.segments[0][0].matrix
    case.hidden[:, 0] = 1
    matrix[:HIDDEN, 0] = torch.eye(HIDDEN)[0]
    matrix[HIDDEN:, 0] = -70
    case.check()
    assert apart == [75, 75]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_stays_inside_its_tenant(device, apart):
    case = Case(device, [32, 32, 32])
    case.segments[1][0].matrix.fill_(torch.nan)
    results, _ = case.run()
    assert np.isnan(results[1][0]).all()
    for index in 0, 2:
        case.check_segment(index, results[index])


def test_which_chunks_are_fused(monkeypatch):
    narrow, wide = (torch.empty(16, width, dtype=torch.bfloat16) for width in (2048, 2560))
    takes = output_layer_triton.takes
    assert takes(1024, 2, narrow)
    assert not takes(1024, 3, narrow)
    assert not any(takes(1024, 2, weight) for weight in (wide, narrow.float(), narrow[:15]))
    monkeypatch.setattr(exact, "ENABLED", True)
    assert not takes(1024, 2, narrow)


@pytest.mark.gpu
def test_a_published_vocabulary(apart):
    Case(torch.device("cuda"), [32, 0], vocabulary=151936, tokens=700).check()
    assert not apart
