"""A decode step's layers with norms and rotations fused into the products, against the separate kernels and PEFT."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.support.models import tiny_model
from tests.support.reference import Reference
from tests.support.sampling import random_adapter
from tinsmith.families import read_description
from tinsmith.kernels import exact
from tinsmith.kernels.attention import Packing, packed_attention
from tinsmith.kernels.lora import lora_linear
from tinsmith.kernels.lora_finish_triton import finish_add_norm, finish_rotated, finish_swiglu
from tinsmith.kernels.lora_split_plans import LOW_TILE, Plan
from tinsmith.kernels.lora_split_triton import multiply_segments
from tinsmith.kernels.pointwise import add_norm, split_rotate, swiglu
from tinsmith.kernels.routing import FixedRouting, Routing, Site
from tinsmith.models import fused_layers
from tinsmith.models.adapter import Adapter
from tinsmith.models.loading import load_decoder

HIDDEN = 272
"""Three segments, and five tiles of columns, the last of which is not full."""
HEAD_DIM = 32
ROWS = 7
EPS = 0.5


@pytest.mark.parametrize(("by_cublas", "has_head_norms"), [(False, True), (True, False)])
def test_each_second_kernel_does_what_the_separate_kernels_do(device, by_cublas, has_head_norms):
    """The runs have a narrow adapter, none, one of NaNs, and a wide one. The last row is padding."""
    dtype, tolerance = (torch.bfloat16, 2e-2) if device.type == "cuda" else (torch.float32, 1e-5)
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    output = Site(3, 144, (HIDDEN,))
    qkv = Site(output.end_row, HIDDEN, (2 * HEAD_DIM, HEAD_DIM, HEAD_DIM))
    gate_up = Site(qkv.end_row, HIDDEN, (80, 80))
    weights = {site: random(sum(site.outputs), site.inputs) / 8 for site in (output, qkv, gate_up)}
    narrow, broken, wide = (
        SimpleNamespace(matrix=random(gate_up.end_row, rank) / 8, gradient=None, scale=0.5) for rank in (32, 32, 64)
    )
    broken.matrix.fill_(torch.nan)
    runs = [(narrow, 2), (None, 1), (broken, 1), (wide, 2)]
    routing = FixedRouting(ROWS, 4, 100, device)
    routing.update(runs)
    x, residual, gain = random(ROWS, output.inputs), random(ROWS, HIDDEN), random(HIDDEN)
    rotation = random(ROWS, HEAD_DIM).float()
    norms = (random(HEAD_DIM), random(HEAD_DIM)) if has_head_norms else ()

    def terms(x, site):
        return multiply_segments(x, weights[site], site, routing, Plan(LOW_TILE, 128, by_cublas))

    def product(x, site):
        return lora_linear(x, weights[site], site, Routing([*runs, (None, 1)], device))

    late, total = finish_add_norm(terms(x, output), residual, gain, EPS, 1.0)
    heads = finish_rotated(terms(late, qkv), dtype, rotation, norms, EPS)
    fused = total, finish_swiglu(terms(late, gate_up), dtype), *heads
    normed, total = add_norm(product(x, output), residual, gain, EPS, 1.0)
    apart = total, swiglu(product(normed, gate_up)), *split_rotate(product(normed, qkv), 1, rotation, norms, EPS)

    for got, wanted in zip(fused, apart, strict=True):
        assert got.shape == wanted.shape
        errors = (got - wanted).flatten(1).norm(dim=1) / wanted.flatten(1).norm(dim=1)
        assert errors.isnan().tolist() == [row == 3 for row in range(ROWS)]
        assert errors.nan_to_num().max() < tolerance


def logprobs_in_a_graph(folder, device, spec, tensors, tokens):
    arch = read_description(folder)
    decoder = load_decoder(folder, arch, device, torch.float32)
    adapter = Adapter(arch, spec, device, torch.float32)
    adapter.write(tensors)
    routing = FixedRouting(len(tokens), 1, spec.rank, device)
    routing.update([(adapter, len(tokens))])
    packing = Packing(np.array([len(tokens)]), device)

    def attend(index, q, k, v):
        return packed_attention(q, k, v, packing, arch.attentions[index].window)

    hidden = decoder.hidden(
        torch.tensor(tokens, device=device), torch.arange(len(tokens), device=device), routing, attend
    )
    return decoder.logits(hidden, routing).log_softmax(1).cpu().numpy()


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "is_fused"), [("qwen3", True), ("llama", True), ("qwen2", False)])
def test_a_decoder_matches_peft_and_fuses_layers_that_have_no_biases(device, variant, is_fused, monkeypatch):
    monkeypatch.setattr(fused_layers, "run", Mock(wraps=fused_layers.run))
    folder = tiny_model(variant, num_hidden_layers=2)
    spec, tensors = random_adapter(read_description(folder), rank=8)
    tokens = np.arange(5, 14)
    wanted = Reference(folder, spec, dict(tensors)).logprobs(tokens)
    np.testing.assert_allclose(logprobs_in_a_graph(folder, device, spec, tensors, tokens), wanted, atol=1e-4)
    assert fused_layers.run.called == is_fused


def test_training_a_wide_model_and_the_exact_mode_take_the_separate_kernels(device, monkeypatch):
    folder = tiny_model("qwen3", num_hidden_layers=2)
    layers = load_decoder(folder, read_description(folder), device, torch.float32).layers
    batch = torch.zeros(4, 64, device=device), FixedRouting(4, 1, 32, device)
    assert not fused_layers.takes(layers, *batch)
    with torch.no_grad():
        assert fused_layers.takes(layers, *batch)
        assert not fused_layers.takes(layers, torch.zeros(4, fused_layers.WIDEST + 1, device=device), batch[1])
        monkeypatch.setattr(exact, "ENABLED", True)
        assert not fused_layers.takes(layers, *batch)
