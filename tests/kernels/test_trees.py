"""Attention and delta nets over shared prefixes, against the same kernels on the sequences laid out apart."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.kernels.test_delta_net import PUBLISHED, SMALL, random_inputs, rows_of
from tests.support.trees import NESTED, datums_of, forest_of
from tinsmith import kernels
from tinsmith.batching.forest import Forest
from tinsmith.kernels import attention_triton, exact
from tinsmith.kernels.attention import Packing, packed_attention
from tinsmith.kernels.attention_blocks import block_table
from tinsmith.kernels.delta_net import DeltaPacking, DeltaTreePacking, packed_delta_net, tree_delta_net
from tinsmith.kernels.tree_attention import TreePacking

CPU = torch.device("cpu")
SHORT = datums_of([[2, 3, 0], [2, 4], [2, 3], [2, 3, 1], [0]])
"""The interpreter is slow. These still have two depths of forks, and a tree of two blocks."""
ON_STEM = Forest(lengths=np.array([150, 170, 135, 140]), shared=np.array([0, 140, 133, 133]), stem=131)
"""Its stem ends within its second block, and two tokens before the first fork."""


def with_gradients(output, leaves):
    seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output)
    return [x.detach().double() for x in (output, *torch.autograd.grad(output, leaves, seed))]


def assert_close(ours, theirs, tolerance):
    for got, wanted in zip(ours, theirs, strict=True):
        assert (got - wanted).norm() <= tolerance * wanted.norm()


def check_attention(forest, device, sizes, window, dtype, tolerance, has_sinks=False):
    heads, kv_heads, dim = sizes
    split = [heads, kv_heads, kv_heads]
    qkv = torch.randn(len(forest.positions), sum(split), dim, generator=torch.Generator().manual_seed(0))
    inputs = [qkv, torch.linspace(0, 4, heads)] if has_sinks else [qkv]
    leaves = [x.bfloat16().to(device, dtype).requires_grad_() for x in inputs]
    q, k, v = leaves[0].split(split, dim=1)
    output = packed_attention(q[forest.stem :], k, v, TreePacking(forest, device), window, *leaves[1:])
    computed = forest.paths >= forest.stem
    ours = with_gradients(output[forest.paths[computed] - forest.stem], leaves)
    with pytest.MonkeyPatch.context() as plain:
        plain.setattr(kernels, "TRITON_DEVICES", set())
        leaves = [x.detach().double().requires_grad_() for x in leaves]
        apart = leaves[0][forest.paths].split(split, dim=1)
        output = packed_attention(*apart, Packing(forest.lengths, device), window, *leaves[1:])
        assert_close(ours, with_gradients(output[computed], leaves), tolerance)


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("window", [None, 2, 5, 40, 150])
def test_reference_attention(window, has_sinks):
    check_attention(forest_of(NESTED, SHORT), CPU, (4, 2, 16), window, torch.float64, 1e-12, has_sinks)


@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (34, True)])
def test_attention(device, window, has_sinks):
    check_attention(forest_of(SHORT), device, (2, 1, 16), window, torch.float32, 1e-5, has_sinks)


@pytest.mark.parametrize("window", [None, 2, 40])
def test_reference_attention_after_a_stem(window):
    check_attention(ON_STEM, CPU, (4, 2, 16), window, torch.float64, 1e-12, has_sinks=True)


@pytest.mark.parametrize(("window", "is_exact"), [(None, False), (34, False), (None, True)])
def test_attention_after_a_stem(device, window, is_exact, monkeypatch):
    monkeypatch.setattr(exact, "ENABLED", is_exact)
    check_attention(ON_STEM, device, (2, 1, 16), window, torch.float32, 1e-5)


def test_key_and_value_gradients_in_launches_of_their_own(device, monkeypatch):
    """Only wide heads in bfloat16 take those, and the interpreter cannot compute in that type."""
    monkeypatch.setattr(attention_triton, "tile_settings", lambda tuned, q: tuned.wide)
    check_attention(ON_STEM, device, (2, 1, 16), None, torch.float32, 1e-5)
    forest = Forest(np.array([140, 30]), np.zeros(2, int))
    leaf = torch.randn(170, 4, 16, device=device, requires_grad=True)
    packings = Packing(forest.lengths, device), TreePacking(forest, device)
    outputs = [packed_attention(*leaf.split([2, 1, 1], dim=1), packing) for packing in packings]
    assert_close(*(with_gradients(output, [leaf]) for output in outputs), 1e-5)


def test_attention_to_a_prompt_from_a_branch_whose_rows_lie_far_beyond_the_window(device):
    forest = Forest(lengths=np.array([400, 45]), shared=np.array([0, 40]))
    check_attention(forest, device, (1, 1, 16), 34, torch.float32, 1e-5)


@pytest.mark.long
def test_attention_in_the_tiles_of_a_small_gpu(device, small_gpu):
    check_attention(forest_of(SHORT), device, (2, 1, 16), 18, torch.float32, 1e-5)


@pytest.mark.long
def test_a_tokens_output_has_the_same_bits_whatever_is_shared(device):
    forest = forest_of(SHORT)
    qkv = torch.randn(len(forest.positions), 3, 16, device=device)
    together = packed_attention(*qkv.split(1, dim=1), TreePacking(forest, device))
    apart = packed_attention(*qkv[forest.paths].split(1, dim=1), Packing(forest.lengths, device))
    assert torch.equal(together[forest.paths], apart)


@pytest.mark.long
@pytest.mark.parametrize(("sizes", "window"), [((4, 2, 16), None), ((1, 1, 256), 2), ((2, 2, 32), 129)])
def test_attention_in_other_shapes(device, sizes, window):
    check_attention(forest_of(NESTED), device, sizes, window, torch.float32, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 5, 128, 150])
@pytest.mark.parametrize("sizes", [(16, 8, 128), (8, 1, 64), (4, 2, 256)])
def test_attention_in_bfloat16(sizes, window):
    long = [[*range(1000), *[reply] * (100 * reply)] for reply in range(1, 6)]
    check_attention(forest_of(NESTED, long), torch.device("cuda"), sizes, window, torch.bfloat16, 1e-2)
    check_attention(replace(forest_of(long), stem=990), torch.device("cuda"), sizes, window, torch.bfloat16, 1e-2)


@pytest.mark.parametrize("triton", [False, pytest.param(True, marks=pytest.mark.long)])
def test_attention_keeps_nan_inside_its_tenant(device, triton, monkeypatch):
    if not triton:
        monkeypatch.setattr(kernels, "TRITON_DEVICES", set())
    tenant = datums_of([[5, 0], [5, 1]])
    forest = forest_of(tenant, tenant, tenant)
    qkv = torch.randn(3 * 36, 3, 16, device=device)
    qkv[36:72] = torch.nan
    output = packed_attention(*qkv.requires_grad_().split(1, dim=1), TreePacking(forest, device))
    (grad,) = torch.autograd.grad(output, qkv, output.detach())
    for result in (output, grad):
        assert result.isnan().flatten(1).any(dim=1).tolist() == [False] * 36 + [True] * 36 + [False] * 36


def check_delta_net(config, device, dtype, tolerance):
    forest = forest_of(NESTED, SHORT)
    inputs = random_inputs(config, len(forest.positions), device, dtype)
    inputs.log_decay.mul_(0.1)  # So that a prompt is still remembered at a branch's end.
    leaves = [x.requires_grad_() for x in inputs]
    together = packed_delta_net(config, inputs, DeltaTreePacking(forest, 4, device))[forest.paths]
    apart = packed_delta_net(config, rows_of(inputs, forest.paths), DeltaPacking(np.int32(forest.lengths), 4, device))
    assert_close(with_gradients(together, leaves), with_gradients(apart, leaves), tolerance)


def test_a_branch_goes_on_from_its_parents_memory_and_inputs():
    check_delta_net(SMALL, CPU, torch.float32, 1e-5)


def check_delta_net_after_a_stem(config, device, dtype, tolerance):
    forest = ON_STEM
    inputs = random_inputs(config, len(forest.positions), device, dtype)
    inputs.log_decay.mul_(0.1)
    leaves = [x.requires_grad_() for x in (inputs.qkv, inputs.log_decay, inputs.beta)]
    stem = rows_of(inputs, slice(forest.stem))
    stem_packing = DeltaTreePacking(Forest(np.array([forest.stem]), np.array([0])), 4, device)
    first, memory = tree_delta_net(config, stem, stem_packing)
    after = rows_of(inputs, slice(forest.stem, None))
    others, _ = tree_delta_net(config, after, DeltaTreePacking(forest, 4, device), memory, stem.qkv[-3:])
    apart = packed_delta_net(config, rows_of(inputs, forest.paths), DeltaPacking(np.int32(forest.lengths), 4, device))
    ours = with_gradients(torch.cat([first, others])[forest.paths], leaves)
    assert_close(ours, with_gradients(apart, leaves), tolerance)


def test_a_delta_net_goes_on_from_a_stem(device):
    check_delta_net_after_a_stem(SMALL, device, torch.float32, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_delta_nets_in_the_published_shape(dtype, tolerance):
    check_delta_net(PUBLISHED, torch.device("cuda"), dtype, tolerance)
    check_delta_net_after_a_stem(PUBLISHED, torch.device("cuda"), dtype, tolerance)


def test_the_longest_sequence_is_launched_first_and_its_blocks_stay_together():
    table = block_table(np.array([130, 300, 5, 129]))
    assert table[:, 1:].tolist() == [[300, 2], [300, 1], [300, 0], [130, 1], [130, 0], [129, 1], [129, 0], [5, 0]]
