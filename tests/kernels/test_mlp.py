"""The fused MLPs of training and of decoding, against plain arithmetic in float64."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.contract.tools import assert_tensors_close
from tests.support.models import tiny_model
from tests.support.reference import Reference
from tests.support.tenants import add_tenant, backend_for
from tinsmith import kernels
from tinsmith.kernels import exact, mlp_triton
from tinsmith.kernels import routing as routing_module
from tinsmith.kernels.lora import lora_linear
from tinsmith.kernels.mlp import lora_mlp
from tinsmith.kernels.pointwise import swiglu
from tinsmith.kernels.routing import FixedRouting, Routing, Site

HIDDEN = 48


def operands(device, dtype, width, ranks, rows):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).bfloat16().to(device, dtype)

    gate_up = Site(5, HIDDEN, (width, width))
    down = Site(gate_up.end_row + 3, width, (HIDDEN,))
    weights = random(2 * width, HIDDEN) / 8, random(HIDDEN, width) / 8
    matrices = [random(down.end_row, rank) / 8 for rank in ranks]
    adapters = [SimpleNamespace(matrix=each, gradient=torch.ones_like(each).float(), scale=0.5) for each in matrices]
    return random(rows, HIDDEN), weights, (gate_up, down), adapters


def plain_mlp(x, weights, sites, matrix):
    def linear(x, weight, site):
        output = x @ weight.double().T
        if matrix is None:
            return output
        slices = range(len(site.outputs))
        return output + 0.5 * torch.cat([x @ matrix[site.down(i)] @ matrix[site.up(i)].T for i in slices], dim=1)

    gate, up = linear(x, weights[0], sites[0]).chunk(2, dim=1)
    return linear(F.silu(gate) * up, weights[1], sites[1])


def dtypes_of(device):
    return [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)][: 2 if device.type == "cuda" else 1]


def assert_near(got, wanted, tolerance):
    assert (got - wanted).norm() < tolerance * wanted.norm()


def test_training_with_tenants_side_by_side(device, monkeypatch):
    """The width ends within a second segment. A tenant of NaNs lies between the others, and some rows have none."""
    monkeypatch.setattr(routing_module, "SMALL_BATCH", 0)
    monkeypatch.setattr(routing_module, "LARGE_SPAN", 64)
    monkeypatch.setattr(mlp_triton.FusedMlp, "apply", Mock(wraps=mlp_triton.FusedMlp.apply))
    for dtype, tolerance in dtypes_of(device):
        x, weights, sites, (first, broken, last) = operands(device, dtype, 528, [32] * 3, rows=80)
        broken.matrix.fill_(torch.nan)
        routing = Routing([(first, 70), (broken, 2), (None, 3), (last, 5)], device)
        output = lora_mlp(x.requires_grad_(), weights, sites, routing)
        seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output)
        output.backward(seed)

        for adapter, rows in routing.runs:
            if adapter is broken:
                continue
            own = x[rows].detach().double().requires_grad_()
            matrix = adapter and adapter.matrix.double().requires_grad_()
            wanted = plain_mlp(own, weights, sites, matrix)
            wanted.backward(seed[rows].double())
            assert_near(output[rows], wanted, tolerance)
            assert_near(x.grad[rows], own.grad, tolerance)
            for site in sites if adapter else ():
                for index in range(len(site.outputs)):
                    for band in site.down(index), site.up(index):
                        assert_near(adapter.gradient[band] - 1, matrix.grad[band], tolerance)
    assert mlp_triton.FusedMlp.apply.call_count == len(dtypes_of(device))


@pytest.mark.slow
@pytest.mark.parametrize("recomputes", [False, True])
def test_a_trainer_with_the_fused_mlp_matches_peft(recomputes, monkeypatch):
    monkeypatch.setattr(kernels, "TRITON_DEVICES", {"cpu"})
    monkeypatch.setattr(routing_module, "SMALL_BATCH", 0)
    monkeypatch.setattr(mlp_triton.FusedMlp, "apply", Mock(wraps=mlp_triton.FusedMlp.apply))
    folder = tiny_model("qwen3", num_hidden_layers=1)
    trainer = backend_for(folder, "float32", gradient_checkpointing=recomputes).trainer
    spec, weights, segment = add_tenant(trainer, folder, 8, [9, 4])
    peft = Reference(folder, spec, weights)
    np.testing.assert_allclose(trainer.run([segment], True)[0], peft.run(segment.examples, True), atol=1e-4)
    wanted = {name: parameter.grad.numpy() for name, parameter in peft.parameters.items()}
    assert_tensors_close(dict(trainer.read(segment.model_id, "gradients")), wanted)
    assert mlp_triton.FusedMlp.apply.call_count == 1 + recomputes


def test_a_wider_rank_and_the_exact_mode_take_the_separate_kernels(device, monkeypatch):
    x, _, _, (usual, wide) = operands(device, torch.float32, 16, [32, 64], rows=1)
    assert mlp_triton.takes(x, Routing([(usual, 2000)], device))
    assert not mlp_triton.takes(x, Routing([(usual, 2000), (wide, 1)], device))
    monkeypatch.setattr(exact, "ENABLED", True)
    assert not mlp_triton.takes(x, Routing([(usual, 2000)], device))


@pytest.mark.parametrize("rows", [8, pytest.param(320, marks=pytest.mark.slow)])
def test_decoding_has_the_bits_of_the_separate_kernels(device, rows):
    for dtype, tolerance in dtypes_of(device):
        x, weights, sites, (narrow, wide) = operands(device, dtype, 80, [32, 64], rows)
        routing = FixedRouting(rows, 3, 100, device)
        routing.update([(narrow, rows - 4), (None, 1), (wide, 2)])
        output = lora_mlp(x, weights, sites, routing)
        activated = swiglu(lora_linear(x, weights[0], sites[0], routing))
        assert torch.equal(output, lora_linear(activated, weights[1], sites[1], routing))
        for adapter, own in routing.runs:
            wanted = plain_mlp(x[own].double(), weights, sites, adapter and adapter.matrix.double())
            assert_near(output[own], wanted, tolerance)
