"""The reference draws from the right distribution, and the Triton kernels draw the same tokens."""

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from tinsmith.kernels.sampling import draw, reference_draw, top_logits
from tinsmith.kernels.sampling_common import Draws
from tinsmith.protocol.randomness import mix

VOCAB = 1201
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy dislikes log(0).


def draws_of(settings):
    temperature, top_k, top_p = torch.tensor(settings, dtype=torch.float32).T.contiguous()
    keys = mix(np.array([7], np.uint64), np.arange(len(settings)))
    return Draws(torch.from_numpy(keys.view(np.int64)), temperature, top_k.int(), top_p)


def random_logits(rows, vocab=VOCAB):
    return 3 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("setting", [(1, 0, 1), (1.6, 0, 1), (0.8, 6, 1), (1.3, 0, 0.6), (2, 30, 0.7)])
def test_draws_follow_the_distribution_of_transformers(setting):
    (temperature, top_k, top_p), count, logits = setting, 6000, random_logits(1)
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or VOCAB)(None, logits / temperature))
    expected = count * kept.softmax(1)[0]

    tokens, logprobs = reference_draw(logits.expand(count, -1), draws_of([setting] * count))

    torch.testing.assert_close(logprobs, (logits[0] / temperature).log_softmax(0)[tokens], atol=1e-5, rtol=0)
    observed, common = tokens.bincount(minlength=VOCAB), expected > 10
    assert not observed[expected == 0].any()
    assert abs(observed[~common].sum() - expected[~common].sum()) <= 4 * expected[~common].sum() ** 0.5
    chi_square, cells = ((observed - expected) ** 2 / expected)[common].sum(), common.sum()
    assert chi_square < cells + 4 * (2 * cells) ** 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_triton_draws_the_tokens_of_the_reference(device, dtype):
    settings = [(0, 3, 0.5), (1e-40, 0, 1), (1, 0, 0), (1, 10**6, 1), (np.inf, 0, 1), *[(1, 0, 1), (0.5, 0, 1)] * 3]
    settings += [(3, 4, 1), (3, 0, 0.1), (3, 20, 0.4)] * (30 if device.type == "cuda" else 1)
    logits = random_logits(len(settings), 151936 if device.type == "cuda" else 5003).to(dtype)
    logits[1::2] -= 20
    logits[4, :600] = -torch.inf
    draws = draws_of(settings)

    tokens, logprobs = draw(logits.to(device), Draws(*(column.to(device) for column in draws)))

    expected_tokens, expected_logprobs = reference_draw(logits, draws)
    assert tokens.tolist() == expected_tokens.tolist()
    assert logits[:3].gather(1, expected_tokens[:3, None].long()).equal(logits[:3].amax(1, keepdim=True))
    torch.testing.assert_close(logprobs.cpu(), expected_logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("setting", [(0, 0, 1), (1, 0, 1), (1, 3, 0.5)])
def test_broken_logits_give_a_valid_token_and_a_logprob_that_tells(device, setting):
    logits, draws = random_logits(3), draws_of([setting] * 3)
    logits[0], logits[1, 700], logits[2, 9] = torch.nan, torch.nan, torch.inf
    on_device = draw(logits.to(device), Draws(*(column.to(device) for column in draws)))
    for tokens, logprobs in (reference_draw(logits, draws), on_device):
        assert ((tokens >= 0) & (tokens < VOCAB)).all()
        assert not logprobs.isfinite().any()


def test_a_top_k_beyond_the_finite_logits_keeps_them_all(device):
    logits, draws = random_logits(1), draws_of([(1, VOCAB - 5, 1)])
    logits[0, :10], logits[0, 1100] = -torch.inf, 40
    tokens, _ = draw(logits.to(device), Draws(*(column.to(device) for column in draws)))
    assert tokens.tolist() == [1100]


@pytest.mark.parametrize("count", [1, 4, 20])
def test_top_logits_are_those_of_topk(count):
    logits = random_logits(5)
    logits[0, -3:] += 20
    ids, values = top_logits(logits, count)
    assert ids.tolist() == logits.topk(count).indices.tolist()
    assert values.equal(logits.topk(count).values)
