"""Advantages, losses, KL estimators and schedules, against cases worked out by hand."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tinsmith import losses
from tinsmith.rl import advantages
from tinsmith.rl.config.shared import Learner
from tinsmith.rl.prompts import prompts_of_step

LN2 = math.log(2)


def same(found, expected, atol=1e-6):
    np.testing.assert_allclose(found, expected, atol=atol, rtol=0)


def test_gae_discounts_and_ignores_padding():
    # First reply: surprises 0.5 * 0.4 - 0.2 = 0, 0.5 * 0.6 - 0.4 = -0.1 and 1 - 0.6 = 0.4, carried back at 0.4 a token.
    rewards, values = np.array([[0, 0, 1], [2, 9, 9]]), np.array([[0.2, 0.4, 0.6], [0.5, 9, 9]])
    found, returns = advantages.gae(rewards, values, np.array([[1, 1, 1], [1, 0, 0]], bool), gamma=0.5, lam=0.8)
    same(found, [[0.024, 0.06, 0.4], [1.5, 0, 0]])
    same(returns, [[0.224, 0.46, 1], [2, 0, 0]])


def test_gae_steps_over_masked_tokens():
    rewards, values = np.array([[0, 9, 1]]), np.array([[0.2, 9, 0.6]])
    same(advantages.gae(rewards, values, np.array([[1, 0, 1]], bool), gamma=0.5, lam=0.8)[0], [[0.26, 0, 0.4]])


def test_whitening_counts_only_unmasked_tokens():
    same(advantages.whiten(np.array([[1, 3], [5, 99]]), np.array([[1, 1], [1, 0]], bool)), [[-1, 0], [1, 0]])
    same(advantages.whiten(np.array([[7.0]]), np.array([[True]])), [[0]])


def test_group_advantages():
    rewards = np.array([1, 0, 0, 0, 5, 5, 1, 1.0])  # The deviations are 0.5 and sqrt(16 / 3).
    half_root = math.sqrt(3) / 2
    same(advantages.group_advantages(rewards, 4), [1.5, -0.5, -0.5, -0.5, *[half_root] * 2, *[-half_root] * 2], 1e-5)
    same(advantages.group_advantages(rewards, 4, divide_by_std=False), [0.75, -0.25, -0.25, -0.25, 2, 2, -2, -2])


@given(st.floats(-100, 100), st.integers(2, 9))
def test_equal_rewards_give_exactly_no_advantage(reward, size):
    assert not advantages.group_advantages(np.full(size, reward), size).any()


def test_rloo_compares_a_reply_with_the_others():
    rewards = np.array([1, 0, 0, 6, 2, 1.0])
    same(advantages.leave_one_out_advantages(rewards, 3), [1, -0.5, -0.5, 6 - 1.5, 2 - 3.5, 1 - 4])


def test_groups_that_vary():
    assert advantages.groups_that_vary(np.array([1, 1, 0, 0, 0, 1.0]), 2).tolist() == [False, False, True]


def test_the_overlong_penalty_rises_through_the_buffer():
    same(advantages.overlong_penalties(np.array([1, 16, 17, 19, 20]), max_tokens=20, buffer=4), [0, 0, 0.25, 0.75, 1])


def test_pass_at_k():
    # Of the six pairs among four replies, three hold the one that passes, and five hold one of two.
    passed = np.array([[0, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0]], bool)
    same([advantages.pass_at_k(passed, k) for k in (1, 2, 4)], [1 / 4, (3 / 6 + 5 / 6) / 3, 2 / 3])


def test_aggregation_by_a_constant_and_of_replies_without_a_token():
    mask = np.array([[1, 0, 1], [0, 0, 0], [1, 0, 0]], bool)
    same(advantages.token_weights(mask, "constant", max_tokens=5), mask / 15)
    same(advantages.token_weights(mask, "sequence-mean"), [[1 / 4, 0, 1 / 4], [0, 0, 0], [1 / 2, 0, 0]])
    for aggregation in ("token-mean", "sequence-mean"):
        same(advantages.token_weights(mask[1:2], aggregation), [[0, 0, 0]])


def test_gspo_takes_its_ratio_from_the_weighted_tokens_of_each_reply():
    # The first reply's ratios are 8, 100 (no weight) and 1/2, so its own is 2. The second's is 2 too, and is clipped.
    scores = np.log([0.8, 0.9, 0.1, 0.4])
    old = scores - np.log([8, 100, 0.5, 2])
    inputs = np.array([-1, -1, -1, 1]), np.array([0.25, 0, 0.25, 0.5]), scores - 1
    terms, gradient = losses.gspo_kl(scores, old, *inputs, 0.9, 1.1, lengths=np.array([3, 1]), k2=0.4)
    same(terms, [0.25 * (2 + 0.2), 0, 0.25 * (2 + 0.2), 0.5 * (-1.1 + 0.2)])
    same(gradient, [0.25 * (2 + 0.4), 0, 0.25 * (2 + 0.4), 0.5 * 0.4])


def test_cispo_keeps_the_gradient_of_a_clipped_token():
    scores = np.array([-1.0, -2.0])
    old = scores - np.log([8, 0.5])
    terms, gradient = losses.cispo_kl(scores, old, np.array([1, -2]), np.array([0.5, 0.25]), scores - 1, 0, 4, k2=0.4)
    same(terms, [0.5 * (4 + 0.2), 0.25 * (-2 + 0.2)])
    same(gradient, [0.5 * (-4 + 0.4), 0.25 * (1 + 0.4)])


def test_aggregation():
    mask = np.array([[1, 1, 1], [1, 0, 0]], bool)
    same(advantages.token_weights(mask, "token-mean"), [[1 / 4] * 3, [1 / 4, 0, 0]])
    same(advantages.token_weights(mask, "sequence-mean"), [[1 / 6] * 3, [1 / 2, 0, 0]])


@pytest.mark.parametrize(
    ("estimator", "estimates", "slopes"),
    [
        ("k1", [LN2, -LN2, 0], [1, 1, 1]),
        ("k2", [LN2**2 / 2, LN2**2 / 2, 0], [LN2, -LN2, 0]),
        ("k3", [LN2 - 0.5, 1 - LN2, 0], [0.5, -1, 0]),
    ],
)
def test_kl_estimators(estimator, estimates, slopes):
    same(losses.kl_estimate(estimator, np.log([0.5, 0.2, 0.3]), np.log([0.25, 0.4, 0.3])), [estimates, slopes])


def test_k3_is_capped():
    same(losses.kl_estimate("k3", np.array([-3.0, -2000.0]), np.zeros(2)), [[10, 10], [0, 0]])


def ppo_kl(scores, logprobs, advantage, weights, reference, **config):
    arrays = (np.array(each, float) for each in (scores, logprobs, advantage, weights, reference))
    return losses.ppo_kl(*arrays, **losses.LOSSES["ppo_kl"].config | config)


def test_policy_loss_clips_on_both_sides_and_twice():
    ratios, advantage = [1.1, 1.5, 0.5, 5, 0.5, 1.5, 5], [2, 2, 2, 2, -2, -2, -2]
    arguments = np.log(ratios) - 2, [-2] * 7, advantage, [0.5] * 7, [0] * 7
    same(ppo_kl(*arguments, dual_clip=3), [[-1.1, -1.2, -0.5, -1.2, 0.8, 1.5, 3], [-1.1, 0, -0.5, 0, 0, 1.5, 0]])
    same(np.array(ppo_kl(*arguments))[:, -1], [5, 5])


def test_policy_loss_adds_the_weighted_kl():
    half = [math.log(0.5)] * 2
    terms, gradient = ppo_kl(half, half, [1, 1], [0.25, 0], [math.log(0.25)] * 2, k3=0.4)
    same(terms, [0.25 * (-1 + 0.4 * (LN2 - 0.5)), 0])
    same(gradient, [0.25 * (-1 + 0.4 * 0.5), 0])


@given(st.integers(0, 2**32), st.sampled_from(["k1", "k2", "k3"]))
def test_policy_loss_gradient_is_the_slope_of_its_terms(seed, estimator):
    scores, *others = np.random.default_rng(seed).normal(size=(5, 20))
    config = {"dual_clip": 2.0, estimator: 0.3}
    above, below = (ppo_kl(scores + shift, *others, **config)[0] for shift in (1e-7, -1e-7))
    same(ppo_kl(scores, *others, **config)[1], (above - below) / 2e-7, 1e-5)


def test_value_loss_takes_the_worse_of_clipped_and_free():
    # From 0 towards a return of 1: within the range, beyond it on the right side, and beyond it on the wrong side.
    terms, gradient = losses.value(np.array([0.4, 0.9, -1]), np.ones(3), np.full(3, 2.0), np.zeros(3), clip_range=0.5)
    same([terms, gradient], [[0.36, 0.25, 4], [-1.2, 0, -4]])


@pytest.mark.parametrize(("kl", "coefficient"), [(1.1, 0.505), (9, 0.51), (0, 0.49), (1, 0.5)])
def test_adaptive_kl(kl, coefficient):
    same(advantages.adapt_kl_coefficient(0.5, kl, target=1, replies=100, horizon=1000), coefficient)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 2, 2, 2, 2]),
        ({"decay": "linear"}, [1, 2, 2, 4 / 3, 2 / 3]),
        ({"decay": "cosine", "final_fraction": 0.5}, [1, 2, 2, 1.75, 1.25]),
    ],
)
def test_learning_rate(settings, rates):
    learner = Learner(learning_rate=2, warmup_steps=2, **settings)
    same([advantages.learning_rate(learner, step, 5) for step in range(1, 6)], rates)


@given(st.integers(1, 12), st.integers(8, 20), st.integers(0, 1000))
def test_each_epoch_has_every_prompt_once_in_a_new_order(per_step, count, seed):
    stream = [index for step in range(1, 2 * count + 1) for index in prompts_of_step(step, per_step, count, seed)]
    first, second = stream[:count], stream[count : 2 * count]
    assert sorted(first) == sorted(second) == list(range(count))
    assert first != second


def test_file_order_wraps_around():
    assert prompts_of_step(2, 3, 4, None) == [3, 0, 1]
