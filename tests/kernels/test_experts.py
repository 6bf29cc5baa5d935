"""Experts with many adapters: the tables that are computed on the device, against the host's loop over runs."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import tiny_model
from tinsmith import kernels
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.kernels.experts import copy_to_pairs, sort_pairs, sum_over_pairs
from tinsmith.kernels.routing import FixedRouting, Routing
from tinsmith.models.adapter import Adapter
from tinsmith.models.blocks import ForwardContext
from tinsmith.models.decoder import Decoder
from tinsmith.models.loading import load_decoder
from tinsmith.weights.parameters import ModelSpec, trainable_shapes

SPECS = (ModelSpec(3, alpha=2.0), ModelSpec(40, alpha=20.0))
"""The second takes two blocks of ranks."""


def run_block(device, dtype, counts, fixed):
    """The output, the input's gradient and the adapters' gradients of one layer's experts."""
    folder = tiny_model("gpt-oss")
    arch = read_description(folder)
    generator = torch.Generator().manual_seed(0)
    adapters = [Adapter(arch, spec, device, dtype) for spec in SPECS]
    for adapter, spec in zip(adapters, SPECS, strict=True):
        shapes = trainable_shapes(arch, spec)
        adapter.write((name, 0.1 * torch.randn(shape, generator=generator)) for name, shape in shapes.items())
        adapter.gradient = torch.zeros_like(adapter.matrix, dtype=torch.float32)
    runs = list(zip([adapters[0], None, adapters[1], adapters[0]], counts, strict=True))
    routing = FixedRouting(sum(counts) + 3, 4, 64, device) if fixed else Routing([*runs, (None, 3)], device)
    if fixed:
        routing.update(runs)
    x = (
        torch.randn(sum(counts) + 3, arch.hidden_size, generator=generator)
        .bfloat16()
        .to(device, dtype)
        .requires_grad_()
    )
    block = load_decoder(folder, arch, device, dtype).layers[1].mlp
    output = block(x, ForwardContext(None, routing, None))
    output.backward(output.detach())
    names = [name for name in adapters[0].layout.names if "layers.1.mlp" in name]
    gradients = [adapter.layout.view(adapter.gradient, name) for adapter in adapters for name in names]
    return [each.detach().float().cpu() for each in (output, x.grad, *gradients)]


@pytest.mark.parametrize(
    ("counts", "fixed"),
    [
        ((9, 1, 1, 2), True),
        pytest.param((70, 3, 2, 5), False, marks=pytest.mark.long),
        pytest.param((9, 3, 520, 5), False, marks=pytest.mark.long),
    ],
)
def test_adapters_on_experts(device, monkeypatch, counts, fixed):
    got = run_block(device, torch.float32, counts, fixed)
    monkeypatch.setattr(kernels, "TRITON_DEVICES", set())
    for own, wanted in zip(got, run_block(torch.device("cpu"), torch.float32, counts, False), strict=True):
        assert (own - wanted).norm() / wanted.norm() < 1e-5


@given(st.integers(1, 12), st.integers(1, 3), st.integers(0, 2), st.integers(0, 99))
def test_each_held_choice_becomes_one_pair_and_comes_back(tokens, top_k, rank, seed):
    chosen = torch.tensor(np.random.default_rng(seed).random((tokens, 6)).argsort()[:, :top_k]) - 2 * rank
    held_here = (chosen >= 0) & (chosen < 2)
    pairs = sort_pairs(chosen, 2, held_here)
    wanted = sorted((int(chosen[token, place]), token) for token, place in held_here.nonzero().tolist())
    assert list(zip(pairs.experts.tolist(), pairs.tokens.tolist(), strict=True)) == wanted
    assert pairs.ends.tolist() == [(chosen == 0).sum(), len(wanted)]
    x = torch.arange(1.0, tokens + 1)[:, None]
    assert torch.equal(sum_over_pairs(copy_to_pairs(x, pairs), pairs), x * held_here.sum(1, keepdim=True))


def test_a_width_that_the_grouped_product_cannot_take_is_refused():
    arch = read_description(tiny_model("qwen3-moe")).narrowed(2)
    with pytest.raises(UserError, match="64 by 12 numbers, but both must be multiples of 8"):
        Decoder(arch, torch.device("cpu"), torch.bfloat16)
