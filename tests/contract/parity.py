"""The numbers that every model family and layout must get right."""

import numpy as np
import pytest

from tests.contract.tools import (
    FULL,
    FULL_VALUE,
    LORA,
    STEPS,
    TOLERANCE,
    UNEVEN_LORA,
    VALUE,
    Contract,
    assert_all_zero,
    assert_scores_close,
    assert_tensors_close,
    check_logprobs,
    expected_steps,
    frozen_reference,
    make_examples,
    make_job,
    trained_weights,
)
from tinsmith.protocol.commands import Sample
from tinsmith.protocol.training import Examples
from tinsmith.weights.checkpoint import write_checkpoint


class LoraParity(Contract):
    spec = LORA

    def test_scores_gradients_and_three_steps_match_the_reference(self, folder, create):
        tenant, before = create(self.spec), trained_weights(folder, self.spec)
        outcomes = expected_steps(folder, self.spec)
        assert outcomes[1].norm > 1.5 * STEPS[1].grad_clip_norm
        for adam, expected in zip(STEPS, outcomes, strict=True):
            assert_scores_close(tenant.run(expected.examples), expected.scores)
            assert_tensors_close(tenant.read("gradients"), expected.gradients)
            assert tenant.step(adam) == pytest.approx(expected.norm, rel=TOLERANCE)
            assert_tensors_close(tenant.read(), expected.after["weights"], since=before)
        assert_all_zero(tenant.read("gradients"))
        for part in ("first_moments", "second_moments"):
            assert_tensors_close(tenant.read(part), outcomes[-1].after[part])

    def test_a_run_saved_elsewhere_goes_on_as_if_unbroken(self, worker, folder, create):
        """Reading shows one rank's copy of each tensor. The pass after the step shows whether the others agree."""
        first, second, third = expected_steps(folder, self.spec)
        parts, checkpoint = first.after | {"gradients": second.gradients}, worker.new_path()
        entries = ((part, name, tensor) for part, tensors in parts.items() for name, tensor in tensors.items())
        write_checkpoint(checkpoint, str(folder), worker.arch, self.spec, 1, entries)
        tenant = create(self.spec, new=True)
        tenant.load(checkpoint, *parts)
        for part, tensors in parts.items():
            if part == "gradients" and self.spec.relative_scales:  # They are divided by those, and multiplied again.
                assert_tensors_close(tenant.read(part), tensors)
            else:
                np.testing.assert_equal(tenant.read(part), tensors)
        assert_scores_close(tenant.run(second.examples, backward=False), second.scores)
        assert tenant.step(STEPS[1]) == pytest.approx(second.norm, rel=TOLERANCE)
        assert_tensors_close(tenant.read(), second.after["weights"], since=first.after["weights"])
        assert_scores_close(tenant.run(third.examples), third.scores)
        assert_tensors_close(tenant.read("gradients"), third.gradients)


class FullWeightsParity(LoraParity):
    spec = FULL


class ValueHeadParity(LoraParity):
    spec = VALUE


class FullValueParity(LoraParity):
    spec = FULL_VALUE


class SamplerParity(Contract):
    spec = LORA

    def test_greedy_tokens_equal_those_of_transformers(self, worker, folder, create):
        replies = []
        for snapshot, spec in ((None, None), (create(self.spec).publish(), self.spec)):
            job = make_job(snapshot, max_tokens=20, temperature=0.0)
            result = worker.call(Sample(job))
            check_logprobs(frozen_reference(folder, spec), job, result)  # A random model often repeats one token.
            replies.append(result.completions[0].tokens.tolist())
            assert replies[-1] == frozen_reference(folder, spec).greedy(job.prompt, 20)
        assert replies[0] != replies[1]

    def test_after_a_step_sampled_logprobs_equal_the_trainers(self, worker, folder, create):
        tenant = create(self.spec)
        tenant.run(make_examples(folder, self.spec))
        tenant.step(STEPS[0])
        job = make_job(tenant.publish(), prompt=37, max_tokens=30, num_samples=3)
        for completion in worker.call(Sample(job)).completions:
            text = np.concatenate([job.prompt, completion.tokens])
            weights = {"weights": np.ones((len(text) - 1, 1), np.float32)}
            examples = Examples(np.int32([len(text) - 1]), text[:-1], text[1:, None], "cross_entropy", {}, weights)
            assert_scores_close(completion.logprobs, tenant.run(examples, backward=False)[-30:, 0])


class FullWeightsSamplerParity(SamplerParity):
    spec = FULL


class UnevenLoraParity(LoraParity):
    spec = UNEVEN_LORA
    test_sampling = SamplerParity.test_after_a_step_sampled_logprobs_equal_the_trainers
