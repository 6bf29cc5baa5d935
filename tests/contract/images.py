"""What a backend that takes images must get right."""

import functools

import numpy as np
import pytest

from tests.contract.tools import (
    FULL,
    LORA,
    STEPS,
    TOLERANCE,
    Contract,
    Outcome,
    assert_scores_close,
    assert_tensors_close,
    trained_weights,
)
from tests.support.images import END, IMAGE, START, VisionReference, join, picture, words
from tinsmith.protocol.commands import Run, Sample
from tinsmith.protocol.images import moved
from tinsmith.protocol.sampling import PromptScoring, SampleJob, Steering
from tinsmith.protocol.training import Examples, Segment

NO_IMAGE_TOKEN = Steering(logit_bias=((IMAGE, -100.0),))
"""transformers would take one in a reply for a part of an image."""


def image_examples(seed):
    """Wide, tall and single-token pictures: two in a datum, at its very start and end, and beside plain text."""
    datums = [
        join([*words(3, seed), START], picture(96, 64, seed), [END, *words(6)]),
        join(words(9, seed)),
        join(picture(60, 150, seed, "JPEG"), [END, 7, START], picture(128, 90, seed, mode="RGBA"), [END, *words(4)]),
        join([START], picture(20, 20, seed, mode="L"), [END, 9, START], picture(96, 64, seed + 10)),
    ]
    lengths = np.array([len(tokens) for tokens, _ in datums], np.int32)
    starts = np.cumsum(lengths) - lengths
    images = tuple(image for (_, own), start in zip(datums, starts, strict=True) for image in moved(own, int(start)))
    generator = np.random.default_rng(seed)
    targets = generator.integers(START, size=(lengths.sum(), 1), dtype=np.int32)
    weights = {"weights": generator.normal(0.5, 1, targets.shape).astype(np.float32)}
    tokens = np.concatenate([tokens for tokens, _ in datums])
    return Examples(lengths, tokens, targets, "cross_entropy", {}, weights, images=images)


def reference_for(folder, spec):
    return VisionReference(folder, spec, trained_weights(folder, spec))


@functools.cache
def expected_steps(folder, spec):
    reference, outcomes = reference_for(folder, spec), []
    for seed, adam in enumerate(STEPS):
        examples = image_examples(seed)
        outcome = Outcome(examples, reference.run(examples, True), reference.read("gradients"), reference.step(adam))
        outcome.after = reference.read()
        outcomes.append(outcome)
    return outcomes


class ImageParity(Contract):
    spec = LORA

    def test_scores_gradients_and_three_steps_with_images_match_the_reference(self, folder, create):
        tenant, before = create(self.spec), trained_weights(folder, self.spec)
        for adam, expected in zip(STEPS, expected_steps(folder, self.spec), strict=True):
            assert_scores_close(tenant.run(expected.examples), expected.scores)
            assert_tensors_close(tenant.read("gradients"), expected.gradients)
            assert tenant.step(adam) == pytest.approx(expected.norm, rel=TOLERANCE)
            assert_tensors_close(tenant.read(), expected.after, since=before)

    def test_tenants_with_other_pictures_share_a_pass(self, worker, folder, create):
        reference = reference_for(folder, self.spec)
        segments = [Segment(create(self.spec).id, image_examples(seed)) for seed in (4, 5)]
        for segment, scores in zip(segments, worker.call(Run(segments, False)), strict=True):
            assert_scores_close(scores, reference.run(segment.examples))

    def test_branches_and_later_turns_with_images_match_the_reference(self, worker, folder, create):
        snapshot, reference = create(self.spec).publish(), reference_for(folder, self.spec)
        parts, computed = [], 0
        for turn in range(2):
            parts += [[*words(5, turn), START], picture(160, 128, turn), [END, *words(4)]]
            prompt, images = join(*parts)
            options = dict(num_samples=2, images=images, steering=NO_IMAGE_TOKEN)
            jobs = [SampleJob(snapshot, prompt, 6, seed, **options) for seed in range(2)]
            results = [worker.result(call) for call in [worker.submit(Sample(job)) for job in jobs]]
            for job, result in zip(jobs, results, strict=True):
                reference.check(job, result)
            assert min(result.cached_tokens for result in results) >= computed
            parts.append(results[0].completions[1].tokens.tolist())
            computed = 16
        job = SampleJob(snapshot, prompt, 1, 0, scoring=PromptScoring(), images=images)
        reference.check(job, worker.call(Sample(job)))


class FullWeightsImageParity(ImageParity):
    spec = FULL
