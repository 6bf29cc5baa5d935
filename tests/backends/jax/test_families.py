"""Every variant against transformers, in training and in sampling far beyond any window."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.jax.tools import add_model, make_backend, make_layout, sample
from tests.contract.tools import (
    FULL,
    LORA,
    assert_scores_close,
    assert_tensors_close,
    check_logprobs,
    expected_pass,
    frozen_reference,
    make_examples,
    make_job,
    trained_weights,
)
from tests.support.models import VARIANTS, tiny_model
from tests.support.reference import Reference
from tinsmith.backends.jax import decoding
from tinsmith.backends.jax.stacking import find_period
from tinsmith.families import read_description
from tinsmith.protocol.training import Segment

pytestmark = pytest.mark.slow
LENGTHS = (70, 1, 13, 37)


def check_training_and_sampling(folder, layout):
    backend = make_backend(folder, layout)
    add_model(backend, folder, "model", LORA)
    expected = expected_pass(folder, LORA, lengths=LENGTHS)
    assert_scores_close(backend.trainer.run([Segment("model", expected.examples)], True)[0], expected.scores)
    assert_tensors_close(dict(backend.trainer.read("model", "gradients")), expected.gradients)

    backend.sampler.publish("snapshot", LORA, backend.trainer.weights("model"))
    # The long prompt takes two prefill chunks, and the short one's reply outgrows the window.
    jobs = make_job("snapshot", 150, 20, num_samples=2), make_job("snapshot", [7, 8, 9], 40)
    for job, result in zip(jobs, sample(backend, *jobs), strict=True):
        check_logprobs(frozen_reference(folder, LORA), job, result)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_matches_transformers(variant):
    folder = tiny_model(variant)
    check_training_and_sampling(folder, make_layout(folder, decode_sizes=(4,)))


@pytest.mark.long
def test_the_kernels_match_transformers_where_some_layers_have_a_window():
    folder = tiny_model("qwen2-windows")
    check_training_and_sampling(folder, make_layout(folder, kernels=True, decode_sizes=(4,)))


@pytest.mark.long
def test_the_kernels_match_transformers_with_experts_and_sinks():
    folder = tiny_model("gpt-oss")
    check_training_and_sampling(folder, make_layout(folder, kernels=True, decode_sizes=(4,)))


def test_pages_that_have_left_the_window_are_given_back(monkeypatch):
    folder, advance, tables = tiny_model("mistral"), decoding.advance, []

    def recorded(layout, weights, cache, last_drawn, rows):
        tables.append(rows.pages[0, : rows.positions.max() // layout.sizes.page + 1].tolist())
        return advance(layout, weights, cache, last_drawn, rows)

    monkeypatch.setattr(decoding, "advance", recorded)
    backend, job = make_backend(folder, make_layout(folder, decode_sizes=(4,))), make_job(prompt=3, max_tokens=120)
    check_logprobs(frozen_reference(folder, None), job, sample(backend, job)[0])
    assert len(set(tables[-1])) < len(tables[-1])


def without_mlp_bias(layer):
    return replace(layer, mlp=replace(layer.mlp, bias=False))


def test_only_what_differs_besides_windows_lengthens_the_period():
    assert len(find_period(read_description(tiny_model("qwen2-windows")).layers)) == 1
    a = read_description(tiny_model("llama-linear")).layers[0]
    b = without_mlp_bias(a)
    assert find_period([a, a, b] * 2) == [a, a, b]
    assert find_period([a, b, a]) == [a, b, a]


@pytest.mark.long
def test_layers_whose_tensors_differ_are_scanned_by_their_period():
    """To transformers, the biases that every other layer lacks here are zeros."""
    folder = tiny_model("llama-linear")
    layout = make_layout(folder, decode_sizes=(4,))
    layers = [without_mlp_bias(layer) if index % 2 else layer for index, layer in enumerate(layout.arch.layers)]
    arch = layout.arch.with_layers(layers)
    weights = {name: tensor for name, tensor in trained_weights(folder, FULL).items() if name in arch.tensors}
    missing = {
        name: np.zeros(t.shape, np.float32) for name, t in layout.arch.tensors.items() if name not in arch.tensors
    }
    assert len(missing) == 6
    reference, examples = Reference(folder, FULL, weights | missing), make_examples(folder, FULL)

    backend = make_backend(folder, replace(layout, arch=arch))
    backend.trainer.create("model", FULL)
    backend.trainer.write("model", "weights", weights.items())
    assert_scores_close(backend.trainer.run([Segment("model", examples)], True)[0], reference.run(examples, True))
    gradients = {name: tensor for name, tensor in reference.read("gradients").items() if name in weights}
    assert_tensors_close(dict(backend.trainer.read("model", "gradients")), gradients)
    backend.sampler.publish("snapshot", FULL, backend.trainer.weights("model"))
    job = make_job("snapshot", 40, num_samples=2)
    check_logprobs(reference, job, sample(backend, job)[0])
