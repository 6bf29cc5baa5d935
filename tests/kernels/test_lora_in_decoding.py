"""A decode step's product with adapters: every tile and split against plain arithmetic, and the choice among them."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.kernels import exact, lora_split_triton
from tinsmith.kernels.lora import lora_linear
from tinsmith.kernels.lora_split_plans import EARLY_TILE, FLOAT32_TILES, LOW_TILE, TILES, Plan, plan_for
from tinsmith.kernels.lora_split_triton import split_linear
from tinsmith.kernels.routing import SMALL_BATCH, FixedRouting, Site

PLANS = [Plan(tile, segment, prefetches=segment < 640) for tile in TILES for segment in (256, 640)]
PLANS += [Plan(EARLY_TILE, EARLY_TILE.STEP)]
PLANS += [Plan(LOW_TILE, segment, base_by_cublas=True) for segment in (128, 768)]


def check_product(product, device, dtype, site, rows):
    """The runs have a narrow adapter, none, a wide one, and one of NaNs. The last row is padding."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).bfloat16().to(device, dtype)

    narrow, wide, broken = (
        SimpleNamespace(matrix=random(site.end_row, rank) / 8, gradient=None, scale=0.5) for rank in (32, 64, 32)
    )
    broken.matrix.fill_(torch.nan)
    routing = FixedRouting(rows, 4, 100, device)
    routing.update([(narrow, rows - 5), (None, 1), (wide, 2), (broken, 1)])
    x, weight = random(rows, site.inputs), random(sum(site.outputs), site.inputs) / 8

    wanted = x.double() @ weight.double().T
    for adapter, own in routing.runs:
        for index in range(len(site.outputs) if adapter else 0):
            a, b = adapter.matrix[site.down(index)].double(), adapter.matrix[site.up(index)].double()
            wanted[own, site.columns(index)] += adapter.scale * x[own].double() @ a @ b.T
    errors = (product(x, weight, site, routing) - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert errors.isnan().tolist() == [False] * (rows - 2) + [True, False]
    assert errors.nan_to_num().max() < (1e-5 if dtype == torch.float32 else 8e-3)


@pytest.mark.parametrize("plan", PLANS, ids=lambda plan: f"{plan.tile.ROWS}x{plan.tile.COLUMNS}x{plan.segment}")
def test_every_tile_and_split(device, plan):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    site = Site(7, 592, (80, 32, 32))
    check_product(lambda *operands: split_linear(*operands, plan), device, dtype, site, plan.tile.ROWS + 5)


@pytest.mark.parametrize(("inputs", "outputs"), [(1104, (80, 32, 32)), (70, (101,))])
def test_a_small_step_takes_these_kernels(device, inputs, outputs, monkeypatch):
    """Rows of 70 numbers are not aligned for bulk copies."""
    plans = []

    def recording(*arguments):
        plans.append(arguments[-1])
        return split_linear(*arguments)

    monkeypatch.setattr(lora_split_triton, "split_linear", recording)
    dtypes = [torch.float32, torch.bfloat16] if device.type == "cuda" else [torch.float32]
    for dtype in dtypes:
        check_product(lora_linear, device, dtype, Site(7, inputs, outputs), rows=8)
    assert len(plans) == len(dtypes)
    assert plans[0].tile in FLOAT32_TILES


@given(st.integers(1, SMALL_BATCH), st.integers(1, 30_000), st.lists(st.integers(1, 30_000), min_size=1, max_size=3))
def test_an_early_tile_takes_one_step_and_the_exact_mode_never_splits(rows, inputs, outputs):
    x = torch.empty(rows, 0, dtype=torch.bfloat16)
    site = Site(0, inputs, tuple(outputs))
    plan = plan_for(x, site)
    assert not plan.tile.EARLY or plan.segment == plan.tile.STEP
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact, "ENABLED", True)
        assert plan_for(x, site).segment >= inputs
