"""What the trainer does when the device is full."""

import weakref
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.support.models import tiny_model
from tests.support.sampling import finish
from tests.support.tenants import add_tenant, backend_for, distance, flat
from tinsmith.backends.fsdp import FsdpBuilder
from tinsmith.backends.fsdp.trunk import GraphedTrunk
from tinsmith.kernels import lora
from tinsmith.kernels.routing import FixedRouting
from tinsmith.protocol.sampling import SampleJob


def two_passes(lengths, **config):
    """The second pass's scores and the summed gradients, for three tenants."""
    folder = tiny_model("qwen3")
    trainer = backend_for(folder, **config).trainer
    segments = [add_tenant(trainer, folder, rank, lengths)[2] for rank in (2, 4, 8)]
    trainer.run(segments[:1], backward=True)
    scores = np.concatenate(trainer.run(segments, backward=True))
    return scores, np.concatenate([flat(trainer.read(each.model_id, "gradients")) for each in segments]), trainer


def run_out_of_memory(monkeypatch, when):
    """Fail in the backward pass of the first layer, when all later ones have added their gradients."""
    backward, failures = lora.lora_backward, []

    def failing(grad, x, low, weight, site, routing):
        if site.first_row == 0 and when(len(x), len(failures)):
            failures.append(len(x))
            raise torch.OutOfMemoryError
        return backward(grad, x, low, weight, site, routing)

    monkeypatch.setattr(lora, "lora_backward", failing)
    return failures


@pytest.mark.parametrize(
    ("lengths", "when"),
    [([9, 14, 5], lambda rows, failed: rows > 30), ([20], lambda rows, failed: rows > 20 or failed == 0)],
    ids=["split", "single datum"],
)
def test_a_retried_micro_batch_counts_once(monkeypatch, lengths, when):
    scores, gradients, _ = two_passes(lengths)
    failures = run_out_of_memory(monkeypatch, when)
    retried_scores, retried_gradients, _ = two_passes(lengths)
    assert len(failures) >= 2
    np.testing.assert_allclose(retried_scores, scores, atol=1e-4)
    assert distance(retried_gradients, gradients) < 1e-4


def test_a_datum_that_never_fits_is_named(monkeypatch):
    run_out_of_memory(monkeypatch, lambda rows, failed: True)
    with pytest.raises(MemoryError, match="20 tokens"):
        two_passes([20])


def test_tenants_beyond_the_resident_limit_take_turns():
    _, gradients, _ = two_passes([9, 5])
    _, limited, trainer = two_passes([9, 5], max_lora_adapters=2)
    assert trainer.gauges()["adapters_on_device"] == 2
    assert distance(limited, gradients) < 1e-4


@pytest.mark.parametrize("busy", [False, True])
def test_a_large_pass_borrows_the_cache_of_a_sampler_only_if_that_is_idle(monkeypatch, busy):
    lengths = [400, 500, 600]
    expected_scores, expected_gradients, _ = two_passes(lengths)
    monkeypatch.setattr(FsdpBuilder, "_is_launch_bound", lambda builder: True)
    folder = tiny_model("qwen3")
    backend = backend_for(folder)
    trainer, sampler = backend.trainer, backend.sampler
    assert backend.capabilities.tokens_per_pass > 3 * sum(lengths)
    segments = [add_tenant(trainer, folder, rank, lengths)[2] for rank in (2, 4, 8)]
    job = SampleJob(None, np.arange(40, dtype=np.int32), 5, seed=0)
    (before,) = finish(sampler, [job])
    if busy:
        sampler.submit(7, job)
        sampler.step()
    sizes = []
    run_out_of_memory(monkeypatch, lambda rows, _: sizes.append(rows))

    trainer.run(segments[:1], backward=True)
    scores = np.concatenate(trainer.run(segments, backward=True))
    assert max(sizes) == (1000 if busy else 3 * sum(lengths))
    np.testing.assert_allclose(scores, expected_scores, atol=1e-5)
    gradients = np.concatenate([flat(trainer.read(each.model_id, "gradients")) for each in segments])
    assert distance(gradients, expected_gradients) < 1e-5
    assert sampler.gauges()["sequences_preempted"] == 0
    (after,) = finish(sampler, [job])
    assert after.cached_tokens == (39 if busy else 0)
    assert after.completions[0].tokens.tolist() == before.completions[0].tokens.tolist()


@pytest.mark.parametrize(
    ("ranks", "tokens", "is_whole"), [((8,), 1040, True), ((8,), 1400, False), ((8, 9), 1040, False)]
)
def test_a_pass_stays_whole_if_the_fused_mlp_leaves_room_for_it(monkeypatch, ranks, tokens, is_whole):
    """The plan holds 1,000 tokens. Only the rank 8 counts as fused here."""
    monkeypatch.setattr(FsdpBuilder, "_is_launch_bound", lambda builder: True)
    monkeypatch.setattr("tinsmith.backends.fsdp.trainer.is_fused", lambda device, rank: rank == 8)
    folder = tiny_model("qwen3")
    backend = backend_for(folder)
    trainer = backend.trainer
    assert backend.capabilities.tokens_per_group == trainer.borrowing_tokens([1]) > 0
    trainer._plan = replace(trainer._plan, activation_tokens=1000, micro_batch_tokens=1000, cache_bytes=0)
    segments = [add_tenant(trainer, folder, rank, [tokens // 4 // len(ranks)] * 4)[2] for rank in ranks]
    runs = Mock(wraps=trainer._runner.run)
    monkeypatch.setattr(trainer._runner, "run", runs)
    trainer.run(segments, backward=True)
    assert [recomputes for _, (_, _, recomputes), _ in runs.mock_calls] == [False] * (1 if is_whole else 2)


def test_a_graph_keeps_no_deleted_adapter_in_memory():
    folder = tiny_model("qwen3")
    trainer = backend_for(folder).trainer
    model_id = add_tenant(trainer, folder, 2, [5])[2].model_id
    graph = GraphedTrunk.__new__(GraphedTrunk)  # Only a GPU can capture one.
    graph._routing, trainer._runner.graphs = FixedRouting(16, 1, 2, torch.device("cpu")), [graph]
    adapter = weakref.ref(trainer._tenants[model_id].adapter)
    graph._routing.update([(adapter(), 5)])
    trainer.delete(model_id)
    assert adapter() is None
