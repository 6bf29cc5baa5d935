import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.reference_losses import total_loss
from tinsmith.losses import LOSSES, evaluate, loss_terms
from tinsmith.protocol.training import Examples

LN2, NAN = math.log(2), math.nan


def examples_of(loss, lengths, inputs, config=None):
    count = sum(lengths)
    arrays = {name: np.float32(rows).reshape(count, -1) for name, rows in inputs.items()}
    tokens = np.zeros(count, np.int32)
    return Examples(np.int32(lengths), tokens, tokens[:, None], loss, LOSSES[loss].config | (config or {}), arrays)


SCORES = [-1, -1, -1, -1]
POLICY = {"logprobs": [-1 - LN2, -1 - LN2, -1 + LN2, -1 + LN2], "advantages": [1, -1, 3, -3]}
"""The ratios are 2, 2, 1/2 and 1/2."""


@pytest.mark.parametrize(
    ("loss", "scores", "inputs", "total", "gradient"),
    [
        ("cross_entropy", [-1, -2, -3, -4], {"weights": [2, 0, -1, 0.5]}, 1, [-2, 0, 1, -0.5]),
        ("importance_sampling", SCORES, POLICY, 0, [-2, 2, -1.5, 1.5]),
        ("ppo", SCORES, POLICY, -1.2 + 2 - 1.5 + 2.4, [0, 2, -1.5, 0]),
        ("cispo", SCORES, {"logprobs": [-4, -1, -1, 9], "advantages": [1, 2, 0, 0]}, 4 + 2, [-4, -2, 0, 0]),
        ("dro", SCORES, {"logprobs": [-3, -1, -1, 1], "advantages": [1, 2, 0, 0]}, 3.2, [-0.9, -2, 0, -0.1]),
        # The datum's ratio is 2, from the first two tokens; it is clipped where the advantage is positive.
        ("gspo", SCORES, POLICY | {"sequence_ratio_mask": [1, 1, 0, 0]}, 8 - 4 * 1.0004, [0, 2, 0, 6]),
        (
            "value",
            [1, 1, 1, 1],
            {"returns": [3, 3, -1, 3], "weights": [1, 1, 1, 0], "values": [NAN, 0, 0, 0]},
            2 + 3.125 + 2,
            [-2, 0, 2, 0],
        ),
    ],
)
def test_cases_worked_out_by_hand_with_the_default_config(loss, scores, inputs, total, gradient):
    found = evaluate(examples_of(loss, [4], inputs), np.float32(scores)[:, None])
    assert found[0] == pytest.approx(total, abs=1e-5)
    np.testing.assert_allclose(found[1][:, 0], gradient, atol=1e-5)


def test_stable_reinforce_by_hand_and_as_plain_reinforce_on_policy():
    # In the first row rho = (1 - 1/2) / (1 - 1/4), so the centering is 1/2 - 2/3 * 1/4. The last column is padding.
    inputs = {"logprobs": [0, 0], "advantages": [3, 3], "sampler_probs": [[0, 0.5, 0], [0, 0.25, 0]]}
    _, gradient = evaluate(examples_of("stable_reinforce", [2], inputs), np.log(np.float32([[0.1, 0.25, 0.3]] * 2)))
    np.testing.assert_allclose(gradient, [[-3, 1, 0], [-3, 0, 0]], atol=1e-6)


def test_the_entropy_bonus_by_hand():
    inputs = {"weights": [[1, 2], [0, 0]], "entropy_weights": [2, 4]}
    examples = dataclasses.replace(examples_of("cross_entropy", [2], inputs), entropy_coefficient=0.25)
    terms, gradient = loss_terms(examples, np.float32([[-1, -2, 3], [-1, -1, 0.5]]))
    assert terms.tolist() == [[1 - 0.25 * 2 * 3, 4], [-0.25 * 4 * 0.5, 0]]
    assert gradient.tolist() == [[-1, -2, -0.5], [0, 0, -1]]


@pytest.mark.parametrize("name", LOSSES)
@given(lengths=st.lists(st.integers(1, 6), min_size=1, max_size=4), seed=st.integers(0, 2**32), data=st.data())
def test_totals_and_gradients_equal_autograds_however_the_tokens_are_split(name, lengths, seed, data):
    loss, generator, count = LOSSES[name], np.random.default_rng(seed), sum(lengths)
    width = 3 if loss.wide or name == "stable_reinforce" else 1
    scores = generator.uniform(-4, -1, (count, width)).astype(np.float32)
    inputs = {key: generator.normal(-1, 2, count) for key in (*loss.inputs, *loss.optional_inputs)}
    special = {
        "weights": generator.normal(size=(count, width)),
        "logprobs": scores[:, 0] + generator.normal(0, 0.5, count),
        "sequence_ratio_mask": generator.integers(2, size=count),
    }
    inputs |= {key: special[key] for key in inputs.keys() & special.keys()}
    if name == "stable_reinforce":
        inputs["sampler_probs"] = generator.uniform(-0.1, 0.4, (count, width)).clip(0)
    config = {key: generator.uniform(0.05, 1) + ("high" in key) for key in loss.config}
    examples = examples_of(name, lengths, inputs, config)
    if loss.head == "logits" and data.draw(st.booleans()):
        examples.inputs["entropy_weights"] = generator.normal(size=(count, 1)).astype(np.float32)
        examples = dataclasses.replace(examples, entropy_coefficient=generator.normal())
        scores = np.hstack([scores, generator.uniform(0, 5, (count, 1)).astype(np.float32)])

    leaf = torch.tensor(scores, dtype=torch.float64, requires_grad=True)
    (expected := total_loss(examples, leaf)).backward()
    cut = count if loss.whole_datums else data.draw(st.integers(1, count))
    pieces = [evaluate(examples, scores[start:stop], start) for start, stop in ((0, cut), (cut, count)) if start < stop]
    assert sum(total for total, _ in pieces) == pytest.approx(expected.item(), rel=1e-9, abs=1e-9)
    np.testing.assert_allclose(np.concatenate([gradient for _, gradient in pieces]), leaf.grad, rtol=1e-6, atol=1e-9)
