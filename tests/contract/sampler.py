"""What a sampler promises beyond parity: every option of a `SampleJob`, and snapshots that never change."""

import dataclasses

import numpy as np
import pytest

from tests.contract.tools import (
    LORA,
    OTHER_LORA,
    Contract,
    assert_scores_close,
    check_logprobs,
    frozen_reference,
    make_examples,
    make_job,
    pick,
    reply_logprobs,
    trained_weights,
)
from tests.support.models import VOCAB
from tests.support.worker import FailedError
from tinsmith.protocol.commands import Cancel, DropSnapshot, LoadSnapshot, Sample
from tinsmith.protocol.sampling import PromptScoring
from tinsmith.protocol.training import Adam

DRAWS = 400


def texts(result):
    return [completion.tokens.tolist() for completion in result.completions]


def check_top_k(top_k, logprobs, width):
    assert_scores_close(top_k.logprobs, -np.sort(-logprobs)[:, :width])
    assert_scores_close(top_k.logprobs, pick(logprobs, top_k.ids))


def check_frequencies(tokens, probabilities):
    """Each token that is expected often, and all others together, are within five standard deviations."""
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), len(tokens) * probabilities
    assert not counts[probabilities == 0].any()
    often = expected >= 10
    assert often.any()
    counts, expected = (np.append(each[often], each[~often].sum()) for each in (counts, expected))
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected * np.abs(1 - expected / len(tokens))) + 1).all()


class SamplerContract(Contract):
    @pytest.fixture
    def snapshot(self, create):
        return create(LORA).publish()

    @pytest.fixture
    def reference(self, folder):
        return frozen_reference(folder, LORA)

    @pytest.mark.parametrize("options", [{"temperature": 0.0}, {"temperature": 0.7, "top_k": 5, "top_p": 0.8}])
    def test_logprobs_come_after_temperature_and_before_the_cuts(self, worker, snapshot, reference, options):
        job = make_job(snapshot, num_samples=2, top_k_logprobs=7, **options)
        result = worker.call(Sample(job))
        check_logprobs(reference, job, result)
        for completion in result.completions:
            check_top_k(completion.top_k, reply_logprobs(reference, job, completion), 7)

    @pytest.mark.parametrize(("temperature", "top_k", "nucleus"), [(0.4, 0, 0), (1.5, 4, 0), (2.0, 0, 6), (2.0, 8, 4)])
    def test_draws_follow_the_cut_distribution(self, worker, snapshot, reference, temperature, top_k, nucleus):
        job = make_job(snapshot, 5, 1, num_samples=DRAWS, temperature=temperature, top_k=top_k)
        probabilities = np.exp(reference.logprobs(job.prompt, temperature)[-1].astype(np.float64))
        order = np.argsort(-probabilities)
        probabilities[order[top_k or VOCAB :]] = 0
        if nucleus:  # Of what top-k leaves, top_p reaches halfway into the last token that it keeps.
            mass = np.cumsum(probabilities[order]) / probabilities.sum()
            job = dataclasses.replace(job, top_p=float(mass[nucleus - 2 : nucleus].mean()))
            probabilities[order[nucleus:]] = 0
        tokens = np.ravel(texts(worker.call(Sample(job))))
        check_frequencies(tokens, probabilities / probabilities.sum())
        if top_k or nucleus:
            assert set(tokens) == set(np.flatnonzero(probabilities))

    def test_draws_are_independent_and_only_the_given_stops_end_a_text(self, worker):
        result = worker.call(Sample(make_job(prompt=1, max_tokens=64, num_samples=64, temperature=1000.0)))
        tokens = np.array(texts(result))
        assert {completion.stop_reason for completion in result.completions} == {"length"}
        assert (tokens[:, :-1] == 0).any()
        assert (tokens[1:] == tokens[:-1]).mean() < 0.01
        assert (tokens[:, 1:] == tokens[:, :-1]).mean() < 0.01

    def test_a_seed_gives_the_same_samples_whatever_shares_the_batch(self, worker, snapshot):
        job = make_job(snapshot, num_samples=3, seed=2**63 - 1)
        alone = texts(worker.call(Sample(job)))
        others = [make_job(None, 9, 30, temperature=0.5, top_k=3), make_job(snapshot, num_samples=3, seed=2**32 - 1)]
        calls = [worker.submit(Sample(each)) for each in (*others, job, dataclasses.replace(job, num_samples=5))]
        _, reseeded, again, more = (texts(worker.result(call)) for call in calls)
        assert again == more[:3] == alone
        assert len({tuple(text) for text in more + reseeded}) == 8

    def test_adapters_share_a_batch_and_a_prompt_but_not_its_cache(self, worker, folder, create):
        specs = [None, LORA, OTHER_LORA, dataclasses.replace(LORA, train_attn=False, train_unembed=False)]
        snapshots = [spec and create(spec).publish() for spec in specs]
        for length in (70, 70, 83):
            jobs = [make_job(snapshot, length, num_samples=2) for snapshot in snapshots]
            for spec, job, call in zip(specs, jobs, [worker.submit(Sample(job)) for job in jobs], strict=True):
                check_logprobs(frozen_reference(folder, spec), job, worker.result(call))
                assert 0 <= worker.result(call).cached_tokens <= length

    def test_a_stop_token_ends_its_sample_and_stays_in_it(self, worker):
        job = make_job(num_samples=3)
        free = texts(worker.call(Sample(job)))
        stops = (free[0][0], free[1][-1])
        result = worker.call(Sample(dataclasses.replace(job, stop_tokens=stops)))
        for text, completion in zip(free, result.completions, strict=True):
            ends = [index + 1 for index, token in enumerate(text) if token in stops]
            assert completion.tokens.tolist() == text[: min(ends, default=None)]
            assert len(completion.logprobs) == len(completion.tokens)
            assert completion.stop_reason == ("stop" if ends else "length")

    def test_a_stop_string_may_span_tokens_and_end_within_one(self, worker):
        job = make_job()
        (free,) = texts(worker.call(Sample(job)))
        stops = (f"t{job.prompt[-2]} t{job.prompt[-1]}", f"{free[4]} t{free[5]} t")
        (completion,) = worker.call(Sample(dataclasses.replace(job, stop_strings=stops))).completions
        assert (completion.tokens.tolist(), completion.stop_reason) == (free[:7], "stop")

    @pytest.mark.parametrize("first", [1, 60])
    def test_a_prompt_is_scored_by_the_raw_model_even_when_cached(self, worker, snapshot, reference, first):
        job = make_job(snapshot, 70, 1, temperature=0.5, scoring=PromptScoring(first, top_k=4))
        assert worker.call(Sample(dataclasses.replace(job, scoring=None))).prompt is None
        scores, expected = worker.call(Sample(job)).prompt, reference.logprobs(job.prompt)[first - 1 : -1]
        assert_scores_close(scores.logprobs, pick(expected, job.prompt[first:, None])[:, 0])
        check_top_k(scores.top_k, expected, 4)

    def test_a_prompt_of_one_token_has_no_scores(self, worker):
        assert worker.call(Sample(make_job(None, 1, 1, scoring=PromptScoring()))).prompt.logprobs.shape == (0,)

    def test_further_targets_are_scored(self, worker, snapshot, reference):
        targets = np.random.default_rng(0).integers(VOCAB, size=(18, 3), dtype=np.int32)
        targets[::4, 1] = -1
        job = make_job(snapshot, 21, 1, temperature=0.5, scoring=PromptScoring(3, targets=targets))
        expected = pick(reference.logprobs(job.prompt)[2:-1], targets) * (targets >= 0)
        assert_scores_close(worker.call(Sample(job)).prompt.targets, expected)

    def test_alternatives_are_drawn_at_the_jobs_temperature(self, worker, snapshot, reference):
        job = make_job(snapshot, 4, 1, temperature=0.25, scoring=PromptScoring(alternatives=DRAWS))
        drawn, expected = worker.call(Sample(job)).prompt.alternatives, reference.logprobs(job.prompt, 0.25)[:-1]
        assert drawn.ids.shape == (3, DRAWS)
        assert_scores_close(drawn.logprobs, pick(expected, drawn.ids))
        for tokens, logprobs in zip(drawn.ids, expected, strict=True):
            check_frequencies(tokens, np.exp(logprobs.astype(np.float64)))

    def test_a_stream_adds_up_to_the_result(self, worker):
        job = make_job(num_samples=2, top_k_logprobs=2)
        quiet = worker.submit(Sample(job))
        stop = texts(worker.result(quiet))[0][5]
        call = worker.submit(Sample(dataclasses.replace(job, stream=True, stop_tokens=(stop,))))
        for index, completion in enumerate(worker.result(call).completions):
            pieces = [progress.piece for progress in worker.progress[call] if progress.index == index]
            assert [piece.stop_reason for piece in pieces] == [None] * (len(pieces) - 1) + [completion.stop_reason]
            for field in (lambda each: each.tokens, lambda each: each.logprobs, lambda each: each.top_k.ids):
                np.testing.assert_array_equal(np.concatenate([field(piece) for piece in pieces]), field(completion))
        assert not worker.progress[quiet]

    def test_a_cancelled_job_fails_and_its_neighbour_goes_on(self, worker, snapshot, reference):
        job = make_job(snapshot, max_tokens=40)
        endless = worker.submit(Sample(make_job(snapshot, max_tokens=1500, num_samples=2, stream=True)))
        worker.wait_until(lambda: worker.progress[endless])
        neighbour = worker.submit(Sample(job))
        worker.call(Cancel(endless))
        with pytest.raises(FailedError, match="cancelled"):
            worker.result(endless)
        check_logprobs(reference, job, worker.result(neighbour))

    def test_a_snapshot_ignores_training_during_and_after_its_jobs(self, worker, folder, create, reference):
        tenant = create(LORA)
        job = make_job(tenant.publish(), max_tokens=60)
        running = worker.submit(Sample(job))
        tenant.run(make_examples(folder, LORA))
        tenant.step(Adam(learning_rate=0.05))
        later = worker.call(Sample(dataclasses.replace(job, snapshot=tenant.publish())))
        tenant.load()
        for result in (worker.result(running), worker.call(Sample(job))):
            check_logprobs(reference, job, result)
            assert texts(result) != texts(later)

    def test_a_checkpoint_loads_as_a_snapshot_and_its_jobs_outlast_the_drop(self, worker, folder, reference):
        job = make_job(worker.new_name(), max_tokens=40)
        worker.call(LoadSnapshot(job.snapshot, worker.checkpoint(LORA, trained_weights(folder, LORA))))
        running = worker.submit(Sample(job))
        for _ in range(2):
            worker.call(DropSnapshot(job.snapshot))
        with pytest.raises(FailedError):
            worker.call(Sample(job))
        check_logprobs(reference, job, worker.result(running))

    def test_a_nan_snapshot_fails_its_own_jobs_only(self, worker, folder, create, snapshot, reference):
        poison = {name: np.full_like(tensor, np.nan) for name, tensor in trained_weights(folder, LORA).items()}
        job = make_job(snapshot, num_samples=2)
        sick_job = make_job(create(LORA, poison).publish(), 40, num_samples=3)
        sick, healthy = worker.submit(Sample(sick_job)), worker.submit(Sample(job))
        with pytest.raises(FailedError):
            worker.result(sick)
        check_logprobs(reference, job, worker.result(healthy))
        successor = make_job(snapshot, 3, num_samples=4)
        check_logprobs(reference, successor, worker.call(Sample(successor)))
