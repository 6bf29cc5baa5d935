"""Passes that run out of memory where the backend cannot split them, on the real worker."""

from dataclasses import replace

import pytest

from tests.engine.rig import STEP, Rig, forward
from tests.worker.helpers import ENV
from tinsmith.engine.outcomes import Scored
from tinsmith.engine.supervisor import worker
from tinsmith.protocol.settings import BackendConfig

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
async def rig(request, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENV["PYTHONPATH"])
    rig, config = Rig(tmp_path), BackendConfig(data_parallel_size=getattr(request, "param", 1))
    await rig.start(worker=replace(rig.settings.worker, backend="tight", config=config))
    yield rig
    await rig.stop()


@pytest.mark.parametrize("rig", [1, 2], indirect=True)
async def test_passes_are_halved_and_no_gradient_counts_twice(rig, caplog):
    model = await rig.model()
    await rig.do(model, forward([100]))
    assert isinstance(await rig.do(model, forward(*[[1] * 4] * 6)), Scored)
    assert (await rig.do(model, STEP)).metrics == {"grad_norm": 124}
    assert rig.stat("worker_restarts_total") == 1
    assert "at most 8 tokens" in caplog.text


async def test_a_datum_that_does_not_fit_fails_alone_and_shrinks_no_pass(rig):
    model = await rig.model()
    before, large = [await rig.submit(model, one) for one in (forward([2]), forward([5], [1] * 20))]
    assert (await rig.do(model, STEP)).metrics == {"grad_norm": 2}
    assert isinstance(await rig.outcome(before), Scored)
    assert "A datum of 20 tokens" in (await rig.outcome(large)).message
    assert rig.engine.runtime.worker.tokens_per_pass == 16


async def test_passes_shrink_no_further_than_the_floor(rig, monkeypatch):
    monkeypatch.setattr(worker, "MOST_SHRINKING", 1)
    assert "crashed" in (await rig.do(await rig.model(), forward([1] * 6, [1] * 6))).message
