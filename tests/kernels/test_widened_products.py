"""LoRA as further columns of the base product, against autograd in float64."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tests.kernels.test_mlp import assert_near, dtypes_of
from tinsmith.kernels import exact, lora_widened_triton
from tinsmith.kernels.lora import lora_linear
from tinsmith.kernels.lora_widened_triton import sole_adapter
from tinsmith.kernels.routing import FixedRouting, Routing, Site


def adapter_for(site, device, dtype, rank=32):
    matrix = torch.randn(site.end_row + 2, rank).bfloat16().to(device, dtype) / 8
    return SimpleNamespace(matrix=matrix, gradient=torch.ones_like(matrix).float(), scale=0.5)


@pytest.mark.parametrize(("inputs", "outputs"), [(80, (96, 40, 48)), (80, (88, 88)), (64, (136,))])
def test_the_output_and_all_gradients(device, inputs, outputs, monkeypatch):
    """Neither the rows nor the outputs fill their tiles."""
    monkeypatch.setattr(lora_widened_triton, "ROWS_PER_INPUT", 0)
    torch.manual_seed(0)
    site = Site(3, inputs, outputs)
    for dtype, tolerance in dtypes_of(device):
        shapes = (70, inputs), (sum(outputs), inputs), (70, sum(outputs))
        x, weight, seed = (torch.randn(shape).bfloat16().to(device, dtype) / 4 for shape in shapes)
        adapter = adapter_for(site, device, dtype)
        with monkeypatch.context() as watched:
            watched.setattr(lora_widened_triton, "forward", widened := Mock(wraps=lora_widened_triton.forward))
            output = lora_linear(x.requires_grad_(), weight, site, Routing([(adapter, 70)], device))
            output.backward(seed)
        assert widened.called

        own, matrix = (each.detach().double().requires_grad_() for each in (x, adapter.matrix))
        slices = range(len(outputs))
        of_adapter = torch.cat([own @ matrix[site.down(i)] @ matrix[site.up(i)].T for i in slices], dim=1)
        wanted = own @ weight.double().T + adapter.scale * of_adapter
        wanted.backward(seed.double())
        assert_near(output, wanted, tolerance)
        assert_near(x.grad, own.grad, tolerance)
        for band in *map(site.down, slices), *map(site.up, slices):
            assert_near(adapter.gradient[band] - 1, matrix.grad[band], tolerance)


def test_which_products_are_widened(monkeypatch):
    cpu = torch.device("cpu")
    site = Site(0, 16, (32,))
    usual, other, wide = (adapter_for(site, cpu, torch.float32, rank) for rank in (32, 32, 64))
    x = torch.empty(128, 16)
    alone = Routing([(usual, 128)], cpu)
    in_graph = FixedRouting(128, 1, 32, cpu)
    in_graph.update([(usual, 128)])
    assert sole_adapter(x, 32, alone) is usual
    assert sole_adapter(x, 31, alone) is None
    assert sole_adapter(x[1:], 32, alone) is None
    for runs in [(usual, 127), (other, 1)], [(usual, 127), (None, 1)], [(wide, 128)], [(None, 128)]:
        assert sole_adapter(x, 32, Routing(runs, cpu)) is None
    assert sole_adapter(x, 32, in_graph) is None
    monkeypatch.setattr(exact, "ENABLED", True)
    assert sole_adapter(x, 32, alone) is None
