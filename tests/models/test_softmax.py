"""The output layer's temperature and entropy, worked out by hand."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from tinsmith.kernels import tempered_softmax
from tinsmith.kernels.routing import Site
from tinsmith.models.scoring import OutputLayer
from tinsmith.protocol.training import Examples

LN2 = math.log(2)
ONE = np.ones((1, 1), np.float32)
PLAIN = Examples(np.int32([1]), np.int32([0]), np.int32([[1]]), "cross_entropy", {}, {"weights": ONE})


def score(examples, logits):
    """The scores, and the gradient of the logits, which an identity matrix makes the hidden states."""
    hidden = torch.tensor([logits])
    grad = torch.zeros_like(hidden)
    (scores,) = OutputLayer(torch.eye(3), Site(0, 3, (3,)), 8).score(hidden, [(None, examples)], grad)
    return scores[0].tolist(), grad[0].tolist()


def test_at_half_the_temperature_the_odds_are_squared():
    # The odds of 2 : 1 : 1 become 4 : 1 : 1.
    scores, grad = score(dataclasses.replace(PLAIN, temperature=0.5), [LN2, 0, 0])
    assert scores == pytest.approx([math.log(1 / 6)])
    assert grad == pytest.approx([2 * 4 / 6, 2 * (1 / 6 - 1), 2 * 1 / 6])


def test_the_entropy_bonus_evens_out_the_odds():
    # At temperature 2 the probabilities are 1/2, 1/4 and 1/4, whose entropy is 1.5 bits.
    inputs = {"weights": 0 * ONE, "entropy_weights": 3 * ONE}
    examples = dataclasses.replace(PLAIN, inputs=inputs, temperature=2.0, entropy_coefficient=4.0)
    scores, grad = score(examples, [2 * LN2, 0, 0])
    assert scores == pytest.approx([-2 * LN2, 1.5 * LN2])
    # 3 * 4 / 2 times p * (log p + H)
    assert grad == pytest.approx([6 * LN2 / 4, -6 * LN2 / 8, -6 * LN2 / 8], abs=1e-6)


def test_a_pass_that_asks_for_neither_runs_none_of_their_kernels(monkeypatch):
    monkeypatch.delattr(tempered_softmax, "log_normalizers")
    assert score(PLAIN, [LN2, 0, 0])[0] == pytest.approx([-2 * LN2])
    with pytest.raises(AttributeError):
        score(dataclasses.replace(PLAIN, temperature=0.5), [LN2, 0, 0])
