"""What the built-in sampler promises of penalties, biases, `min_p` and grammars, on every backend.

A subclass gives the fixture `sample`, which runs jobs together on the model in `folder` and returns their results.
"""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from tests.contract.sampler import check_frequencies, texts
from tests.contract.tools import make_job
from tests.support.chats import write_chat_model
from tests.support.models import VOCAB
from tinsmith.errors import UserError
from tinsmith.protocol.sampling import Grammar, Steering
from tinsmith.weights.tokenizer import Tokenizer

FEW_TOKENS = tuple((token, 12.0) for token in (20, 21, 22, 300, 508))
"""A bias that confines a reply to these, so that they repeat."""
PATTERN = "[a-c]{2,5}=[0-9]{1,3}"


def constrained(lark=f"start: /{PATTERN}/", steering=Steering(), **options):  # noqa: B008
    grammar = Grammar(lark, (0,), VOCAB, "the_option")
    return make_job(stop_tokens=(0,), steering=replace(steering, grammar=grammar), **options)


def raw_logits(model, job, reply):
    """[generated, vocabulary]"""
    with torch.no_grad():
        return model(torch.tensor([[*job.prompt, *reply[:-1]]])).logits[0, len(job.prompt) - 1 :]


def steered_logits(model, job, reply):
    """By transformers' processors, and for the two penalties that it lacks, by the formula in OpenAI's manual."""
    steering = job.steering
    rows = []
    for position, logits in enumerate(raw_logits(model, job, reply)):
        context = torch.tensor([[*job.prompt, *reply[:position]]])
        scores = logits[None]
        if steering.logit_bias:
            biases = {(token,): bias for token, bias in steering.logit_bias}
            scores = transformers.SequenceBiasLogitsProcessor(biases)(context, scores)
        scores = transformers.RepetitionPenaltyLogitsProcessor(steering.repetition_penalty)(context, scores)
        counts = torch.bincount(torch.tensor(reply[:position], dtype=torch.int64), minlength=VOCAB)
        scores = scores - counts * steering.frequency_penalty - (counts > 0) * steering.presence_penalty
        rows.append(transformers.MinPLogitsWarper(steering.min_p)(context, scores / (job.temperature or 1))[0])
    return torch.stack(rows)


class SteeringContract:
    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        return write_chat_model(tmp_path_factory.mktemp("model"))

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, folder):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def test_greedy_replies_match_the_reference_and_their_logprobs_stay_raw(self, sample, model):
        steerings = [
            Steering(FEW_TOKENS),
            Steering(FEW_TOKENS, frequency_penalty=0.7),
            Steering(FEW_TOKENS, presence_penalty=1.9),
            Steering(FEW_TOKENS, repetition_penalty=1.2),
            Steering(FEW_TOKENS, 1.1, 0.4, -0.8),
            Steering(repetition_penalty=0.3),
            Steering(tuple((token, -20.0) for token in range(1, VOCAB)), frequency_penalty=2.0, repetition_penalty=0.8),
        ]
        jobs = [make_job(None, [20, 7, 21, 9], 16, temperature=0, top_k_logprobs=2, steering=one) for one in steerings]
        results = sample(jobs)
        assert len({tuple(texts(result)[0]) for result in results}) == len(jobs)
        for job, result in zip(jobs, results, strict=True):
            [completion] = result.completions
            reply = completion.tokens.tolist()
            assert reply == steered_logits(model, job, reply).argmax(1).tolist()
            raw = raw_logits(model, job, reply).log_softmax(1)
            np.testing.assert_allclose(completion.logprobs, raw[range(len(reply)), reply], atol=1e-4)
            np.testing.assert_allclose(completion.top_k.logprobs, raw.topk(2).values, atol=1e-4)

    def test_draws_follow_the_steered_distribution(self, sample, model):
        steering = Steering(((20, 4.0), (21, 4.5)), repetition_penalty=1.3, min_p=0.06)
        job = make_job(None, [20, 7], 1, num_samples=300, temperature=0.7, steering=steering)
        [result] = sample([job])
        probabilities = steered_logits(model, job, [0])[0].double().softmax(0).numpy()
        assert 2 < np.count_nonzero(probabilities) < 30
        tokens = np.ravel(texts(result))
        check_frequencies(tokens, probabilities)
        assert set(tokens) == set(np.flatnonzero(probabilities))
        raw = (raw_logits(model, job, [0])[0] / 0.7).log_softmax(0)
        np.testing.assert_allclose([one.logprobs[0] for one in result.completions], raw[tokens], atol=1e-4)

    def test_replies_follow_a_grammar_and_leave_their_neighbours_alone(self, sample, folder):
        plain = make_job(num_samples=2, temperature=0.8, top_k=20)
        [alone] = sample([plain])
        cuts = {"top_k": 40, "top_p": 0.9, "steering": Steering(((0, 100.0),), min_p=0.01)}
        refused = constrained("start: /(/")
        beside, error, *results = sample(
            [plain, refused, constrained(num_samples=6), constrained(num_samples=6, **cuts)]
        )
        assert texts(beside) == texts(alone)
        assert isinstance(error, UserError)
        assert "the_option cannot be enforced" in str(error)
        for result in results:
            assert {completion.stop_reason for completion in result.completions} == {"stop"}
            replies = [Tokenizer(folder).decode(reply[:-1]) for reply in texts(result)]
            assert all(re.fullmatch(PATTERN, reply) for reply in replies)
            assert len(set(replies)) > 3
