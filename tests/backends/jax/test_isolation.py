"""A tenant's NaN stays its own, in the very micro-batch or decoding step that it shares with others."""

import numpy as np
import pytest

from tests.backends.jax.tools import add_model, make_backend, make_layout, sample
from tests.contract.tools import (
    LORA,
    assert_scores_close,
    assert_tensors_close,
    check_logprobs,
    expected_pass,
    frozen_reference,
    make_job,
    trained_weights,
)
from tests.support.models import tiny_model
from tinsmith.backends.jax import decoding, passes
from tinsmith.backends.jax.adapters import NO_SLOT
from tinsmith.protocol.training import Segment

pytestmark = pytest.mark.slow
MODELS = "before", "sick", "after"
EXPERTS_OWN = {"lora_A": "mlp.experts.down_proj", "lora_B": "mlp.experts.gate_proj"}
"""Where each expert has its own of a matrix."""


@pytest.fixture(scope="module", params=["qwen3", pytest.param("gpt-oss", marks=pytest.mark.long)])
def folder(request):
    return tiny_model(request.param)


@pytest.fixture(params=[("lora_A", np.nan), ("lora_B", np.nan), ("lora_B", np.inf)], ids=str)
def backend(folder, request):
    matrix, poison = request.param
    layout = make_layout(folder, decode_sizes=(4,))
    backend = make_backend(folder, layout)
    for model_id in MODELS:
        add_model(backend, folder, model_id, LORA)
    module = EXPERTS_OWN[matrix] if layout.arch.mixtures else "self_attn.v_proj"
    name = f"base_model.model.model.layers.1.{module}.{matrix}.weight"
    backend.trainer.write("sick", "weights", [(name, np.full_like(trained_weights(folder, LORA)[name], poison))])
    return backend


def record_adapters(monkeypatch, module, name, batch_argument):
    """How many adapters each call of a compiled function has in its batch."""
    function, counts = getattr(module, name), []

    def recorded(*arguments):
        counts.append(len(set(arguments[batch_argument].slots.ravel()) - {NO_SLOT}))
        return function(*arguments)

    monkeypatch.setattr(module, name, recorded)
    return counts


def test_in_one_training_row(folder, backend, monkeypatch):
    counts = record_adapters(monkeypatch, passes, "backward", 3)
    expected = expected_pass(folder, LORA, lengths=(9, 14))
    before, sick, after = backend.trainer.run([Segment(model_id, expected.examples) for model_id in MODELS], True)
    assert counts == [3]
    assert np.isnan(sick).all()
    for model_id, scores in (("before", before), ("after", after)):
        assert_scores_close(scores, expected.scores)
        assert_tensors_close(dict(backend.trainer.read(model_id, "gradients")), expected.gradients)


def test_in_one_sampling_step(folder, backend, monkeypatch):
    counts = record_adapters(monkeypatch, decoding, "advance", 4)
    for model_id in MODELS:
        backend.sampler.publish(model_id, LORA, backend.trainer.weights(model_id))
    jobs = [make_job(model_id) for model_id in MODELS]
    before, sick, after = sample(backend, *jobs)
    assert counts[:2] == [3, 3]
    assert isinstance(sick, Exception)
    check_logprobs(frozen_reference(folder, LORA), jobs[0], before)
    check_logprobs(frozen_reference(folder, LORA), jobs[2], after)
