"""An adapter that one device holds whole goes to the sampler beside it in one copy."""

import pytest
import torch

from tests.support.models import tiny_model
from tests.support.tenants import add_tenant, backend_for
from tinsmith.models.adapter import Adapter
from tinsmith.protocol.training import Adam


@pytest.fixture
def written(monkeypatch):
    """Lists the adapters that were written tensor by tensor."""
    adapters = []
    write = Adapter.write
    monkeypatch.setattr(Adapter, "write", lambda adapter, tensors: adapters.append(adapter) or write(adapter, tensors))
    return adapters


def published_matrices(backend):
    return [adapter.matrix for adapter in backend.sampler._runner._adapters.values()]


def test_the_copy_has_the_streams_bits_and_does_not_follow_the_training(written):
    folder = tiny_model("qwen3")
    backend = backend_for(folder, "bfloat16")
    spec, _, segment = add_tenant(backend.trainer, folder, 4, [9], "a")
    backend.sampler.publish("copied", spec, backend.trainer.weights("a"))
    assert not written
    backend.sampler.publish("streamed", spec, iter(list(backend.trainer.weights("a"))))
    assert len(written) == 1
    backend.trainer.run([segment], True)
    backend.trainer.step("a", Adam(learning_rate=0.1), 1)
    backend.sampler.publish("later", spec, backend.trainer.weights("a"))
    copied, streamed, later = published_matrices(backend)
    assert torch.equal(copied, streamed)
    assert not torch.equal(copied, later)


def test_a_sampler_of_another_type_reads_the_stream(written):
    folder = tiny_model("qwen3")
    rounded, exact = backend_for(folder, "bfloat16"), backend_for(folder, "float32")
    spec, weights, _ = add_tenant(rounded.trainer, folder, 4, [9], "a")
    exact.sampler.publish("from the trainer", spec, rounded.trainer.weights("a"))
    exact.sampler.publish("from the weights", spec, weights.items())
    assert len(written) == 2
    assert torch.equal(*published_matrices(exact))
