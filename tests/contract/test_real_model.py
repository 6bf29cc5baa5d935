"""Parity on real weights, whose activations are far larger than a tiny random model's."""

import dataclasses

import numpy as np
import pytest
import transformers

from tests.contract.tools import (
    LORA,
    STEPS,
    Contract,
    assert_scores_close,
    assert_tensors_close,
    make_job,
    trained_weights,
)
from tests.support.models import SMOL
from tests.support.reference import Reference
from tests.support.worker import Worker
from tinsmith.protocol.commands import Sample
from tinsmith.protocol.training import Examples
from tinsmith.weights.base_model import fetch_model


@pytest.fixture(scope="module")
def worker():
    with Worker(fetch_model(SMOL)) as worker:
        yield worker


@pytest.mark.slow
class TestSmolLM2(Contract):
    def test_logprobs_gradients_three_steps_and_greedy_text(self, worker, folder, create):
        text = transformers.AutoTokenizer.from_pretrained(folder).encode(
            "The river rose all night, and by morning the old bridge was gone. Nobody in the village was surprised."
        )
        tokens, ones = np.int32(text), np.ones((len(text) - 1, 1), np.float32)
        lengths = np.int32([14, len(text) - 15])
        examples = Examples(lengths, tokens[:-1], tokens[1:, None], "cross_entropy", {}, {"weights": ones})
        start = {name: tensor / 4 for name, tensor in trained_weights(folder, LORA).items()}
        tenant, reference = create(LORA, start), Reference(folder, LORA, start)
        job = make_job(tenant.publish(), text[:6], 16, temperature=0.0)
        assert worker.call(Sample(job)).completions[0].tokens.tolist() == reference.greedy(job.prompt, 16)
        for adam in STEPS:
            assert_scores_close(tenant.run(examples), reference.run(examples, backward=True))
            assert_tensors_close(tenant.read("gradients"), reference.read("gradients"))
            for model in (tenant, reference):
                model.step(dataclasses.replace(adam, learning_rate=adam.learning_rate / 10))
            assert_tensors_close(tenant.read(), reference.read(), since=start)
