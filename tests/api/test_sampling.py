"""Every sampling option through the SDK, against transformers."""

import pickle

import numpy as np
import pytest
import tinker
from tinker import types

from tests.api.helpers import PROMPT, Http, close, logprobs, new_trainer, text, train
from tests.support.models import VOCAB
from tinsmith.launch import connect


@pytest.fixture(scope="module")
def sampler(server):
    return connect(server.url).create_sampling_client(base_model=server.base_model).result()


def sample(sampler, prompt=PROMPT, samples=1, params=None, **options):
    return sampler.sample(
        text(prompt), samples, types.SamplingParams(**params or {"max_tokens": 1}), **options
    ).result()


def test_greedy_text_and_its_stops(sampler, base):
    greedy = base.greedy(PROMPT, 6)
    cut = greedy[: greedy.index(greedy[3]) + 1]
    for options, tokens, reason in [
        ({"temperature": 0, "stop": []}, greedy, "length"),
        ({"temperature": 1e-9, "stop": [greedy[3]]}, cut, "stop"),
        ({"top_k": 1, "stop": " ".join(f"t{token}" for token in cut)}, cut, "stop"),
        ({"top_p": 0, "stop": ["never"]}, greedy, "length"),
    ]:
        [sequence] = sample(sampler, params={"max_tokens": 6, **options}).sequences
        assert (sequence.tokens, sequence.stop_reason) == (tokens, reason)


def test_the_end_token_stops_only_by_default(sampler):
    params = {"max_tokens": 24, "temperature": 100, "seed": 3}
    ended, unbroken = (sample(sampler, [5], 128, params | stop).sequences for stop in ({}, {"stop": []}))
    assert any(0 in sequence.tokens[:-1] for sequence in unbroken)
    for short, long in zip(ended, unbroken, strict=True):
        assert short.tokens == (long.tokens[: long.tokens.index(0) + 1] if 0 in long.tokens else long.tokens)


def test_seeds(sampler):
    def draw(seed):
        params = {"max_tokens": 5, "seed": seed, "stop": []}
        return [tuple(sequence.tokens) for sequence in sample(sampler, samples=3, params=params).sequences]

    assert draw(-5) == draw(-5) != draw(6)
    assert len(set(draw(2**70))) == 3
    assert draw(None) != draw(None)


def test_without_max_tokens_the_context_is_the_limit(sampler):
    assert len(sample(sampler, [5] * 2040, params={"stop": []}).sequences[0].tokens) == 8


def test_sampled_logprobs_and_their_top_k(sampler, base):
    params = {"max_tokens": 4, "temperature": 0.7, "stop": []}
    for sequence in sample(sampler, samples=2, params=params, topk_sample_logprobs=3).sequences:
        table = base.logprobs(PROMPT + sequence.tokens[:-1], 0.7)[-4:]
        close(sequence.logprobs, table[range(4), sequence.tokens])
        assert (sequence.topk_logprobs_np.token_ids == np.argsort(-table)[:, :3]).all()
        close(sequence.topk_logprobs_np.logprobs, -np.sort(-table)[:, :3])


@pytest.mark.parametrize("last_n", [None, 2])
@pytest.mark.parametrize("others", [{}, {"prompt_alt_tokens_k": 1}])
def test_prompt_logprobs_and_their_top_k(sampler, base, last_n, others):
    options = {"include_prompt_logprobs": True, "topk_prompt_logprobs": 2, "prompt_logprobs_last_n": last_n}
    result, shown = sample(sampler, **options, **others), last_n or 5
    table = base.logprobs(PROMPT[:-1])[-shown:]
    assert result.prompt_logprobs[:-shown] == result.topk_prompt_logprobs[:-shown] == [None] * (6 - shown)
    close(result.prompt_logprobs[-shown:], table[range(shown), PROMPT[-shown:]])
    assert (result.topk_prompt_logprobs_np.token_ids[-shown:] == np.argsort(-table)[:, :2]).all()
    close(result.topk_prompt_logprobs_np.logprobs[-shown:], -np.sort(-table)[:, :2])


def test_a_prompt_of_one_token_has_no_logprob(sampler):
    assert sampler.compute_logprobs(text([5])).result() == [None]


def test_target_logprobs_dense_and_sparse(sampler, base):
    table, targets = base.logprobs(PROMPT[:-1]), np.array([[3, -1], [0, 4], [-1, -1], [508, 1], [2, 2]])
    result = sample(sampler, target_prompt_logprobs=types.TensorData.from_numpy(targets))
    close(result.target_prompt_logprobs.to_numpy(), np.take_along_axis(table, targets, 1) * (targets >= 0))
    assert result.prompt_logprobs is None
    pattern = {"shape": [5, 10**9], "sparse_crow_indices": [0, 0, 2, 2, 2, 3], "sparse_col_indices": [1, 10**8, 0]}
    sparse = types.TensorData(data=[0, 77, 400], dtype="int64", **pattern)
    scored = sample(sampler, target_prompt_logprobs=sparse).target_prompt_logprobs
    assert {name: getattr(scored, name) for name in pattern} == pattern
    close(scored.data, table[[1, 1, 4], [0, 77, 400]])


def test_alternative_tokens(sampler, base):
    drawn = sample(sampler, params={"max_tokens": 1, "temperature": 0.5}, prompt_alt_tokens_k=4).prompt_alt_tokens
    tokens = drawn.tokens.to_numpy()
    assert tokens.shape == (5, 4)
    assert (tokens != tokens[:, :1]).any()
    close(drawn.logprobs.to_numpy(), np.take_along_axis(base.logprobs(PROMPT[:-1], 0.5), tokens, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": [1, VOCAB]}, "prompt has the token 509 at position 1"),
        ({"prompt": []}, "prompt is empty"),
        ({"params": {"max_tokens": 2043}}, "6 tokens and max_tokens of 2043 exceed the context length of 2048"),
        ({"params": {"temperature": -1}}, "sampling_params.temperature"),
        ({"params": {"stop": [VOCAB]}}, "stop has the token 509"),
        ({"samples": 1025}, "num_samples.* 1024"),
        ({"topk_sample_logprobs": VOCAB + 1}, "no top 510"),
        ({"include_prompt_logprobs": True, "prompt_logprobs_last_n": 6}, "at most 5"),
        ({"target_prompt_logprobs": types.TensorData.from_numpy(np.zeros((6, 1), int))}, r"call for \[5\]"),
    ],
)
def test_bad_samples_are_refused_by_name(sampler, arguments, message):
    with pytest.raises(tinker.RequestFailedError, match=message):
        sample(sampler, **arguments)


def test_a_snapshot_stays_and_an_inflight_sampler_follows(service, server):
    trainer = new_trainer(service, server)
    fixed, moving = (trainer.save_weights_and_get_sampling_client(kind=k).result() for k in ("snapshot", "inflight"))
    before = logprobs(trainer)
    train(trainer)
    close(logprobs(moving), before)
    trainer.save_weights_and_get_sampling_client(kind="inflight").result()
    close(logprobs(moving), logprobs(trainer))
    close(logprobs(fixed), before)
    assert abs(logprobs(trainer) - before).max() > 0.1


def test_pickled_copies_poll_in_batches_and_each_get_their_own_answers(guarded, base):
    original = connect(guarded.url, guarded.alice).create_sampling_client(base_model=guarded.base_model).result()
    copies = [original, *(pickle.loads(pickle.dumps(original)) for _ in range(2))]
    futures = {token: copies[token % 3].compute_logprobs(text([5, token])) for token in range(12)}
    close([future.result()[1] for future in futures.values()], base.logprobs([5])[0, :12])
    assert all(copy._futures_poller is not None for copy in copies)
    with pytest.raises(tinker.RequestFailedError, match="outside the vocabulary"):
        sample(copies[1], [VOCAB])


def test_an_abandoned_sample_is_cancelled(service, server):
    sampler = service.create_sampling_client(base_model=server.base_model).result()
    future = sampler.sample(text(), 64, types.SamplingParams(stop=[]))  # Long, yet it leaves seats for the next.
    request = {"request_id": f"{sampler._sampling_session_id}:0"}
    sample(sampler)  # The first request has been acknowledged by the time that this one is answered.
    future.future().cancel()
    with Http(server) as http:
        assert "cancelled" in http.wait(request).json()["error"]
