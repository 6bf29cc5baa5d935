"""The delta net's packed, cached and one-token forms against the recurrence taken token by token in float64."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import tiny_model
from tinsmith.families import read_description
from tinsmith.families.delta_net import DeltaNetConfig
from tinsmith.kernels.delta_net import CachedDeltaNet, DeltaPacking, packed_delta_net
from tinsmith.kernels.delta_net_common import DeltaInputs, StateCache, StateSpans

CPU = torch.device("cpu")
SMALL = DeltaNetConfig(8, num_key_heads=2, num_value_heads=4, key_dim=6, value_dim=5, conv_width=4)
PUBLISHED = DeltaNetConfig(2560, num_key_heads=16, num_value_heads=32, key_dim=128, value_dim=128, conv_width=4)


def random_inputs(config, tokens, device=CPU, dtype=torch.float32):
    generator = torch.Generator().manual_seed(tokens)
    channels, heads = sum(config.qkv_widths), config.num_value_heads
    qkv, filters = (torch.randn(shape, generator=generator) for shape in [(tokens, channels), (channels, 1, 4)])
    rates = torch.rand(2, tokens, heads, generator=generator).to(device)
    return DeltaInputs(qkv.to(device, dtype), filters.to(device, dtype), -0.2 * rates[0], rates[1].clone())


def rows_of(inputs, rows):
    return DeltaInputs(inputs.qkv[rows], inputs.filters, inputs.log_decay[rows], inputs.beta[rows])


def token_by_token(config, inputs):
    qkv, filters, log_decay, beta = (x.double() for x in inputs)
    mixed = F.silu(F.conv1d(F.pad(qkv.T, (3, 0)), filters, groups=len(filters))).T
    q, k, v = mixed.split(config.qkv_widths, dim=1)
    q, k = (x.unflatten(1, (-1, config.key_dim)).repeat_interleave(2, dim=1) for x in (q, k))
    q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    memory, read = qkv.new_zeros(config.state.memory_shape), []
    for t, value in enumerate(v.unflatten(1, (-1, config.value_dim))):
        memory = memory * log_decay[t].exp()[:, None, None]
        error = value - torch.einsum("hk,hkv->hv", k[t], memory)
        memory = memory + torch.einsum("hk,h,hv->hkv", k[t], beta[t], error)
        read.append(torch.einsum("hk,hkv->hv", q[t], memory) / config.key_dim**0.5)
    return torch.stack(read)


def check_packed(config, lengths, device, dtype, tolerance):
    """A sequence of NaN lies before all the others, and another after them."""
    inputs = random_inputs(config, 3 + sum(lengths) + 2, device, dtype)
    inputs.qkv[:3] = inputs.qkv[-2:] = torch.nan
    leaves = [x.requires_grad_() for x in (inputs.qkv, inputs.log_decay, inputs.beta)]
    actual = packed_delta_net(config, inputs, DeltaPacking(np.array([3, *lengths, 2]), 4, device))
    starts = 3 + np.cumsum([0, *lengths])
    expected = torch.cat([token_by_token(config, rows_of(inputs, slice(*pair))) for pair in itertools.pairwise(starts)])
    seed = torch.randn(actual.shape, generator=torch.Generator().manual_seed(0)).to(actual)
    seed[:3] = seed[-2:] = torch.nan
    ours = [x[3:-2] for x in (actual, *torch.autograd.grad(actual, leaves, seed))]
    theirs = [expected, *(x[3:-2] for x in torch.autograd.grad(expected, leaves, seed[3:-2].double()))]
    for got, wanted in zip(ours, theirs, strict=True):
        assert (got - wanted).norm() <= tolerance * wanted.norm() + 1e-6


@settings(max_examples=15)
@given(st.lists(st.integers(1, 5) | st.integers(62, 67), min_size=1, max_size=4))
def test_packed_sequences_are_computed_as_if_alone(lengths):
    check_packed(SMALL, lengths, CPU, torch.float32, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_packed_sequences_in_the_published_shape(dtype, tolerance):
    check_packed(PUBLISHED, [1, 130, 64, 7], torch.device("cuda"), dtype, tolerance)


@pytest.mark.parametrize("prefilled", [0, 2, 70])
def test_decoding_goes_on_from_a_prefill(device, prefilled):
    from tinsmith.kernels.delta_net_triton import DecodeDeltaNet

    arch = read_description(tiny_model("qwen3.5"))
    cache, inputs = StateCache(arch, 5, device, torch.float32), random_inputs(arch.delta_nets[0], 75, device)
    for tensor in cache.allocate():
        tensor.fill_(torch.nan)
    read = []
    for start, end, source, target in [(0, 1, 0, 1), (1, prefilled, 1, 3)] if prefilled else []:
        spans = StateSpans(*np.array([[start], [end - start], [source], [target]]))
        read.append(CachedDeltaNet(cache, spans)(2, rows_of(inputs, slice(start, end))))
    for position in range(prefilled, prefilled + 5):
        where = torch.tensor([[position], [3]], dtype=torch.int32, device=device)
        read.append(DecodeDeltaNet(cache, *where)(2, rows_of(inputs, slice(position, position + 1))))
    expected = token_by_token(cache.config, rows_of(inputs, slice(prefilled + 5)))
    torch.testing.assert_close(torch.cat(read).double(), expected, rtol=0, atol=1e-5)
    assert all(tensor[:2].isnan().all() for tensor in cache.allocate()[:2])
    assert all(tensor[:, [0, 2, 4]].isnan().all() for tensor in cache.allocate())


@pytest.mark.parametrize("decoded", [1, 2, 3, 4, 5])
def test_a_state_with_pending_updates_can_be_copied_prefilled_from_and_decoded_on(device, decoded):
    """State 0 is decoded. Two prefills in one batch then go on from it, and so do a copy and it itself."""
    from tinsmith.kernels.delta_net_triton import DecodeDeltaNet

    config = DeltaNetConfig(8, num_key_heads=1, num_value_heads=2, key_dim=6, value_dim=5, conv_width=4)
    cache = StateCache(SimpleNamespace(delta_nets=[config] * 2), 4, device, torch.float32)
    for tensor in cache.allocate():
        tensor.fill_(torch.nan)
    inputs = random_inputs(config, decoded + 2, device)
    expected = token_by_token(config, inputs)

    def decode(position, states):
        where = torch.tensor([[position] * len(states), states], dtype=torch.int32, device=device)
        read = DecodeDeltaNet(cache, *where)(1, rows_of(inputs, [position] * len(states)))
        torch.testing.assert_close(read.double(), expected[[position] * len(states)], rtol=0, atol=1e-5)

    for position in range(decoded):
        decode(position, [0])
    cache.copy_states(*torch.tensor([[0, 0], [1, 2]], device=device))
    spans = StateSpans(np.array([decoded] * 2), np.array([1, 1]), sources=np.array([0, 0]), targets=np.array([2, 3]))
    read = CachedDeltaNet(cache, spans)(1, rows_of(inputs, [decoded] * 2))
    torch.testing.assert_close(read.double(), expected[[decoded] * 2], rtol=0, atol=1e-5)
    decode(decoded, [0, 1])
    decode(decoded + 1, [0, 1, 2, 3])
