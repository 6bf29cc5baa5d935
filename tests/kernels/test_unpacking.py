"""Unpacking on the device, and the products with a packed weight."""

import numpy as np
import pytest
import torch

from tinsmith import kernels
from tinsmith.families.quantization import BLOCKS, Quantization
from tinsmith.kernels.experts import expert_linear
from tinsmith.kernels.lora import lora_linear
from tinsmith.kernels.routing import Routing, Site
from tinsmith.kernels.unpacking import PackedWeight, unpack
from tinsmith.weights.packing import NUMPY, Library, RoundedMatrix, pack

FORMATS = pytest.mark.parametrize("format", BLOCKS)


def random_weight(format, shape, device="cpu"):
    """A packed weight, and its values as NumPy unpacks them."""
    quantization = Quantization(format, BLOCKS[format])
    *rows, inputs = shape
    source = np.random.default_rng(0).standard_normal((np.prod(rows), inputs), np.float32)
    matrix = RoundedMatrix(quantization, source)
    codes, scales = matrix.packed(range(len(matrix)))
    scales = scales.take(np.arange(0, inputs, quantization.group_size(inputs)) // quantization.block[1], axis=1)
    both = (torch.tensor(each.view(np.uint8), device=device).reshape(*rows, -1) for each in (codes, scales))
    return PackedWeight(format, *both), torch.tensor(matrix[:]).view(shape)


@FORMATS
@pytest.mark.parametrize("shape", [(37, 384), (130, 72), (3, 6)], ids=str)
def test_kernel_and_reference_give_numpys_bits(device, monkeypatch, format, shape):
    weight, expected = random_weight(format, shape, device)
    assert torch.equal(unpack(weight, torch.float32).cpu(), expected)
    # The interpreter cuts off where a GPU rounds.
    slack = 2**-7 if device.type == "cpu" else 0
    torch.testing.assert_close(unpack(weight, torch.bfloat16).cpu(), expected.bfloat16(), rtol=slack, atol=0)
    monkeypatch.setattr(kernels, "TRITON_DEVICES", set())
    for dtype in (torch.float32, torch.bfloat16):
        assert torch.equal(unpack(weight, dtype).cpu(), expected.to(dtype))


@FORMATS
@pytest.mark.parametrize("triton", [True, False], ids=["triton", "reference"])
def test_experts_without_pairs_are_not_unpacked(device, monkeypatch, format, triton):
    if not triton:
        monkeypatch.setattr(kernels, "TRITON_DEVICES", set())
    weight, expected = random_weight(format, (5, 140, 64), device)
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **options: new_empty(*args, **options).fill_(7))
    ends = torch.tensor([0, 2, 2, 3, 3], dtype=torch.int32, device=device)
    expected[[0, 2, 4]] = 7
    assert torch.equal(unpack(weight, torch.float32, ends).cpu(), expected)


@FORMATS
def test_torch_packs_as_numpy_does(device, format):
    quantization = Quantization(format, BLOCKS[format])
    source = np.random.default_rng(0).standard_normal((300, 1000), np.float32)
    source[128:256, :128] = 0
    library = Library(torch, torch.float8_e4m3fn, lambda array: torch.tensor(array, device=device))
    on_device = pack(library.load(source), quantization, library)
    for actual, expected in zip(on_device, pack(source, quantization, NUMPY), strict=True):
        np.testing.assert_array_equal(actual.cpu().numpy(), expected, strict=True)


@pytest.mark.parametrize("experts", [(), (2,)], ids=["dense", "experts"])
def test_the_backward_pass_keeps_no_unpacked_weight(device, experts):
    weight, values = random_weight("nf4", (*experts, 96, 64), device)
    values = values.to(device).expand(2, 96, 64)
    site = Site(0, 64, (96,))
    routing = Routing([(None, 4)], device)
    x = torch.randn(4, 64, device=device, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        if experts:
            ends = torch.tensor([2, 4], dtype=torch.int32, device=device)
            output = expert_linear(x, weight, ends, site, routing, routing)
        else:
            output = lora_linear(x, weight, site, routing)
    kept = [*saved, *filter(torch.is_tensor, vars(output.grad_fn).values())]
    assert max(tensor.numel() for tensor in kept) == x.numel()
    output.sum().backward()
    torch.testing.assert_close(x.grad, values.sum(1).repeat_interleave(2, dim=0), rtol=0, atol=1e-4)
