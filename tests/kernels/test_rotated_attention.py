"""Attention whose backward kernels also undo the rotation and the norms, against those steps apart in float64."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.kernels.test_long_prefixes import TWO_TASKS, calls  # noqa: F401
from tests.kernels.test_trees import SHORT, assert_close, with_gradients
from tests.support.trees import forest_of
from tinsmith import kernels
from tinsmith.batching.forest import Forest
from tinsmith.kernels import exact, pointwise_triton
from tinsmith.kernels.attention import Packing
from tinsmith.kernels.rotated_attention import PackedAttend
from tinsmith.kernels.tree_attention import TreePacking

APART = Forest(np.array([70, 1, 33]), np.zeros(3, int))


@pytest.fixture
def apart(monkeypatch):
    """Lists the rotations whose backward pass was a kernel of its own."""
    made = []
    backward = pointwise_triton.SplitRotate.backward
    monkeypatch.setattr(pointwise_triton.SplitRotate, "backward", lambda *a: made.append(a) or backward(*a))
    return made


def check(forest, device, norms="frozen", window=None, has_sinks=False, recomputes=False):
    on_gpu = device.type == "cuda"
    heads, kv_heads, dim = (16, 8, 128) if on_gpu else (2, 1, 16)
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(len(forest.positions), (heads + 2 * kv_heads) * dim, generator=generator)
    gains = torch.rand(2, dim, generator=generator) + 0.5
    angles = torch.from_numpy(forest.positions)[:, None] * torch.rand(dim // 2, generator=generator)
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1).to(device)

    def results(dtype):
        inputs = [x.bfloat16().to(device, dtype) for x in (qkv, torch.linspace(0, 4, heads), *gains)]
        own_qkv, sinks, *weights = inputs
        leaves = [own_qkv, *[sinks] * has_sinks, *weights * (norms == "trained")]
        for leaf in leaves:
            leaf.requires_grad_()
        packing = TreePacking(forest, device) if forest.shared.any() else Packing(forest.lengths, device)
        rotating = kv_heads, rotation, tuple(weights) if norms else (), 1e-6
        attend = PackedAttend(packing, [window]).with_rotation
        arguments = 0, own_qkv, *rotating, sinks if has_sinks else None
        output = checkpoint(attend, *arguments, use_reentrant=False) if recomputes else attend(*arguments)
        return with_gradients(output, leaves)

    ours = results(torch.bfloat16 if on_gpu else torch.float32)
    with pytest.MonkeyPatch.context() as plain:
        plain.setattr(kernels, "TRITON_DEVICES", set())
        assert_close(ours, results(torch.float64), 2e-2 if on_gpu else 1e-5)


@pytest.mark.parametrize("forest", [APART, forest_of(SHORT)], ids=["apart", "tree"])
@pytest.mark.parametrize(("norms", "window", "has_sinks"), [("frozen", None, False), (None, 34, True)])
def test_the_gradient_is_fused(device, apart, forest, norms, window, has_sinks):
    check(forest, device, norms, window, has_sinks)
    assert not apart


@pytest.mark.parametrize("forest", [APART, TWO_TASKS], ids=["apart", "tree"])
def test_in_a_layer_that_is_recomputed(device, apart, forest):
    check(forest, device, recomputes=True)
    assert not apart


def test_in_the_exact_mode(device, apart, monkeypatch):
    monkeypatch.setattr(exact, "ENABLED", True)
    check(TWO_TASKS, device)
    assert not apart


def test_trained_norms_get_their_gradients(device):
    check(APART, device, norms="trained")


def test_with_long_prefixes(apart, calls):  # noqa: F811
    check(TWO_TASKS, torch.device("cpu"))
    assert calls
    assert not apart
