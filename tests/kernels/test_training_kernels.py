"""Each training kernel against its plain-torch reference, forward and backward."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tinsmith import kernels
from tinsmith.batching.forest import Forest
from tinsmith.families.experts import ClampedSwiGlu
from tinsmith.kernels.attention import FixedPacking, Packing, packed_attention
from tinsmith.kernels.convolution import convolve
from tinsmith.kernels.delta_net import DeltaTreePacking
from tinsmith.kernels.experts import weighted_activation
from tinsmith.kernels.lora import lora_linear
from tinsmith.kernels.pointwise import (
    add_norm,
    delta_rates,
    gated_norm,
    sigmoid_gate,
    split_rotate,
    split_rotate_gated,
    swiglu,
)
from tinsmith.kernels.routing import FixedRouting, Routing, Site
from tinsmith.kernels.softmax import log_normalizers, logit_gradients
from tinsmith.models.softmax import TemperedSoftmax


@pytest.fixture
def check(device, monkeypatch):
    """Compare `function(*inputs)` and its gradients with the float64 reference path, in each type the device has."""

    def outcome(function, inputs, dtype):
        leaves = [x.to(device, dtype).requires_grad_() for x in inputs]
        outputs = function(*leaves)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        traced = [output for output in outputs if output.requires_grad]
        torch.manual_seed(1)
        seeds = [torch.randn(output.shape).bfloat16().to(output) for output in traced]
        grads = torch.autograd.grad(traced, leaves, seeds, allow_unused=True) if traced else ()
        return [x.detach().double() for x in (*outputs, *grads) if x is not None]

    def compare(function, *inputs):
        inputs = [x.bfloat16() for x in inputs]
        with monkeypatch.context() as plain:
            plain.setattr(kernels, "TRITON_DEVICES", set())
            expected = outcome(function, inputs, torch.float64)
        for dtype, tolerance in [(torch.float32, 1e-5), (torch.bfloat16, 8e-3)][: 2 if device.type == "cuda" else 1]:
            for got, wanted in zip(outcome(function, inputs, dtype), expected, strict=True):
                assert (got - wanted).norm() / wanted.norm() < tolerance, dtype

    torch.manual_seed(0)
    return compare


@pytest.mark.parametrize(("width", "offset"), [(64, 0.0), (576, 1.0)])
def test_add_norm(check, width, offset):
    check(lambda x, r, w: add_norm(x, r, w.detach(), 1e-2, offset), *torch.randn(2, 5, width), torch.randn(width))


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "normed"), [(16, 8, 128, True), (9, 3, 64, False)])
def test_split_rotate(check, device, heads, kv_heads, dim, normed):
    angles = torch.rand(5, dim // 2, device=device) * 6
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1)

    def function(qkv, norms):
        return split_rotate(qkv, kv_heads, rotation, tuple(norms.detach()) if normed else (), 1e-2)

    check(function, torch.randn(5, (heads + 2 * kv_heads) * dim), torch.randn(2, dim))


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "pairs"), [(16, 4, 256, 32), (3, 3, 32, 16)])
def test_split_rotate_gated(check, device, heads, kv_heads, dim, pairs):
    angles = torch.rand(3, pairs, device=device) * 6
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1)

    def function(qkv, norms):
        return split_rotate_gated(qkv, kv_heads, rotation, tuple(norms.detach()), 1e-2, 1.0)

    check(function, torch.randn(3, 2 * (heads + kv_heads) * dim), torch.randn(2, dim))


def test_sigmoid_gate(check):
    check(lambda x, gates: sigmoid_gate(x, gates[:, 1::2]), torch.randn(3, 5, 256), torch.randn(3, 10, 256))
    check(sigmoid_gate, torch.randn(3, 70), torch.randn(3, 1))


@pytest.mark.parametrize("dim", [24, 128])
def test_gated_norm(check, dim):
    inputs = torch.randn(5, 7, dim), 3 * torch.randn(5, 7 * dim), torch.randn(dim)
    check(lambda x, gate, weight: gated_norm(x, gate, weight.detach(), 1e-2), *inputs)


def test_delta_rates(check, device):
    check(lambda rates, both: delta_rates(rates, *both.detach()), 3 * torch.randn(4, 48), torch.randn(2, 24))
    extremes = torch.linspace(-30, 30, 48 * 4, device=device).view(4, 48)
    a_log, dt_bias = torch.randn(2, 24, device=device)
    unfused = delta_rates(extremes, a_log.clone().requires_grad_(), dt_bias)
    torch.testing.assert_close(delta_rates(extremes, a_log, dt_bias), unfused, rtol=5e-5, atol=0)


@pytest.mark.parametrize("clamped", [None, ClampedSwiGlu(1.702, 1.3)])
def test_weighted_activation(check, clamped):
    check(lambda *inputs: weighted_activation(*inputs, clamped), *(2 * torch.randn(2, 5, 24)), torch.rand(5))


@pytest.mark.parametrize("shared", [(0, 0, 0, 0, 0), (0, 5, 5, 2, 0)], ids=["apart", "tree"])
def test_convolution(check, device, shared):
    forest = Forest(np.array([9, 6, 8, 4, 1]), np.array(shared))
    taps = DeltaTreePacking(forest, 4, device).taps
    assert (taps.jumps is not None) == any(shared)

    def function(x, filters):
        return convolve(F.pad(x, (0, 0, 0, 1)), filters.detach(), taps)

    check(function, torch.randn(forest.row_offsets[-1], 300), torch.randn(300, 1, 4))


def test_swiglu(check):
    check(swiglu, torch.randn(3, 2 * 1536) * 3)


def heads_for(lengths, heads, kv_heads, dim):
    return torch.randn(sum(lengths), heads + 2 * kv_heads, dim), [heads, kv_heads, kv_heads]


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(2, 1, 128), (3, 3, 32), (1, 1, 256)])
def test_attention(check, device, heads, kv_heads, dim):
    lengths = np.array([1, 131, 7] + [128, 700, 257] * (device.type == "cuda"))
    qkv, split = heads_for(lengths, heads, kv_heads, dim)
    check(lambda x: packed_attention(*x.split(split, dim=1), Packing(lengths, device)), qkv)


@pytest.mark.parametrize(("dim", "window"), [(16, None), (16, 18), (256, None), (256, 10)])
def test_attention_in_the_tiles_of_a_small_gpu(check, device, small_gpu, dim, window):
    lengths = np.array([3, 41] + [128, 300] * (device.type == "cuda"))
    qkv, split = heads_for(lengths, 2, 1, dim)
    check(lambda x: packed_attention(*x.split(split, dim=1), Packing(lengths, device), window), qkv)


def test_reference_attention_treats_each_sequence_by_itself():
    lengths = [5, 1, 6, 40, 7, 33]
    qkv, split = heads_for(lengths, 4, 2, 16)
    packed = packed_attention(*qkv.split(split, dim=1), Packing(np.array(lengths), qkv.device))
    for got, own in zip(packed.split(lengths), qkv.split(lengths), strict=True):
        wanted = F.scaled_dot_product_attention(*own.transpose(0, 1).split(split), is_causal=True, enable_gqa=True)
        torch.testing.assert_close(got, wanted.transpose(0, 1))


def naive_attention(q, k, v, lengths, window, sinks=None):
    """Attention as its definition reads, with one mask over all tokens."""
    sequence = torch.tensor(np.repeat(np.arange(len(lengths)), lengths), device=q.device)
    row = torch.arange(len(q), device=q.device)
    distance = row[:, None] - row[None, :]
    visible = (sequence[:, None] == sequence[None, :]) & (distance >= 0) & (distance < window)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
    scores = scores.masked_fill(~visible, -torch.inf)
    weights = scores.softmax(dim=2)
    if sinks is not None:
        weights = weights * (scores.logsumexp(dim=2) - sinks[:, None]).sigmoid()[:, :, None]
    return torch.einsum("hqk,khd->qhd", weights, v)


@pytest.mark.parametrize("window", [None, 5])
def test_attention_sinks(check, device, window):
    lengths = np.array([1, 70, 7])
    qkv, split = heads_for(lengths, 4, 2, 16)

    def function(x, sinks):
        output = packed_attention(*x.split(split, dim=1), Packing(lengths, device), window, sinks)
        if x.dtype == torch.float64:
            torch.testing.assert_close(output, naive_attention(*x.split(split, dim=1), lengths, window or 70, sinks))
        return output

    check(function, qkv, torch.tensor([-1.0, 0.5, 3.0, 1.0]))


# The kernels step by 32 or 64 tokens, and the table's blocks hold 128. At 34 and 66, one token needs a further step.
@pytest.mark.parametrize("window", [1, 5, 32, 34, 64, 66, 128, 150, 4096])
def test_sliding_window_attention(check, device, window):
    lengths = np.array([1, 163, 7] + [128, 700, 257] * (device.type == "cuda"))
    qkv, split = heads_for(lengths, 2, 1, 128 if device.type == "cuda" else 16)

    def function(x):
        if x.dtype == torch.float64:
            return naive_attention(*x.split(split, dim=1), lengths, window)
        return packed_attention(*x.split(split, dim=1), Packing(lengths, device), window)

    check(function, qkv)


@pytest.mark.parametrize("window", [1, 5, 39, 40, 128, 150, 4096])
def test_reference_sliding_window_attention(window):
    lengths = np.array([5, 1, 6, 40, 300, 33, 270])
    qkv, split = heads_for(lengths, 4, 2, 16)
    qkv = qkv.double().requires_grad_()
    got = packed_attention(*qkv.split(split, dim=1), Packing(lengths, qkv.device), window)
    wanted = naive_attention(*qkv.split(split, dim=1), lengths, window)
    torch.testing.assert_close(got, wanted)
    seed = torch.randn_like(got)
    torch.testing.assert_close(torch.autograd.grad(got, qkv, seed), torch.autograd.grad(wanted, qkv, seed))


def test_attention_keeps_nan_inside_its_sequence(device):
    lengths = np.array([9, 5, 9])
    qkv, split = heads_for(lengths, 2, 1, 16)
    qkv[9:14] = torch.nan
    qkv = qkv.to(device).requires_grad_()
    packing = FixedPacking(256, 8, device)
    packing.update(lengths)
    output = packed_attention(*qkv.split(split, dim=1), packing)
    (grad,) = torch.autograd.grad(output, qkv, output.detach())
    for result in (output, grad):
        assert result.isnan().flatten(1).any(dim=1).tolist() == [False] * 9 + [True] * 5 + [False] * 9


@dataclass(eq=False)
class Matrices:
    matrix: torch.Tensor
    gradient: torch.Tensor
    scale: float


@pytest.mark.parametrize("outputs", [(160, 32, 32), (509,)])
@pytest.mark.parametrize(
    ("counts", "fixed", "widest"),
    [((19, 3, 1, 5), False, 64), ((19, 3, 1, 5), True, 64), ((9, 3, 1030, 5), False, 64), ((9, 3, 1030, 5), False, 32)],
)
def test_lora(check, device, outputs, counts, fixed, widest, monkeypatch):
    from tinsmith.kernels import lora_backward_triton

    monkeypatch.setattr(lora_backward_triton, "NARROWEST", 0 if len(outputs) > 1 else 1000)
    site = Site(7, 80, outputs)

    def function(x, weight, narrow, wide):
        first, second = (
            Matrices(matrix.detach(), torch.ones_like(matrix, dtype=torch.float32), scale)
            for matrix, scale in [(narrow, 0.5), (wide, 2.0)]
        )
        runs = list(zip([first, None, second, first], counts, strict=True))
        routing = FixedRouting(len(x), 4, 100, device) if fixed else Routing(runs, device)
        if fixed:
            routing.update([(second, 2)])
            routing.update(runs)
        output = lora_linear(x, weight.detach(), site, routing)
        (grad,) = torch.autograd.grad(output, x, output.detach())
        return output.detach(), grad, first.gradient, second.gradient

    matrices = [torch.randn(site.end_row + 3, rank) / 8 for rank in (32, widest)]
    check(function, torch.randn(sum(counts), 80), torch.randn(sum(outputs), 80) / 8, *matrices)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("vocab", [509, 9000])
def test_softmax(check, device, vocab, width):
    rows = torch.tensor([0, 2, 3], device=device)
    targets = torch.tensor([[5, 1, 5], [0, 0, 0], [vocab - 1, 7, 8]], device=device)[:, :width]
    grad = torch.randn(3, width, device=device)

    def function(logits):
        normalizers = log_normalizers(logits.detach())
        return normalizers, logit_gradients(logits.detach(), normalizers, rows, targets, grad)

    check(function, torch.randn(4, vocab) * 4)


@pytest.mark.parametrize("vocab", [50, 9000])
def test_tempered_softmax(check, device, vocab):
    targets = torch.tensor([[5, 1, 5], [2, 2, 3], [0, 0, 0], [vocab - 4, 7, 8]], device=device)
    scales = torch.tensor([1.0, 3.0, 0.4, 2.5], device=device)
    rows = torch.tensor([0, 2, 3], device=device)
    grad = torch.randn(3, 4, device=device)

    def function(logits):
        padded = logits.detach().clone()
        padded[:, -3:] = -torch.inf
        softmax = TemperedSoftmax(padded, targets, None, scales, with_entropy=True)
        return softmax.scores, softmax.logit_gradients(rows, grad)

    check(function, torch.randn(4, vocab) * 4)
