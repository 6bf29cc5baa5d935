"""What a trainer promises beyond parity."""

import dataclasses
import math

import numpy as np
import pytest

from tests.contract.tools import (
    FULL,
    LENGTHS,
    LORA,
    OTHER_LORA,
    STEPS,
    VALUE,
    Contract,
    assert_all_zero,
    assert_scores_close,
    assert_tensors_close,
    expected_pass,
    expected_steps,
    frozen_reference,
    make_examples,
    make_job,
    reference_for,
    trained_weights,
)
from tests.support.reference import Reference
from tests.support.worker import FailedError
from tinsmith.losses import LOSSES
from tinsmith.protocol.commands import Delete, Run, Sample
from tinsmith.protocol.training import Adam, Segment
from tinsmith.weights.parameters import ModelSpec, random_weights

STATE = ("weights", "first_moments", "second_moments")


def check_pass(worker, *work):
    """Run (tenant, expected outcome) pairs as one pass, and compare each tenant's scores and summed gradients."""
    segments = [Segment(tenant.id, expected.examples) for tenant, expected in work]
    for scores, (_, expected) in zip(worker.call(Run(segments, True)), work, strict=True):
        assert_scores_close(scores, expected.scores)
    for tenant in {tenant for tenant, _ in work}:
        own = [expected.gradients for other, expected in work if other is tenant]
        assert_tensors_close(tenant.read("gradients"), {name: sum(each[name] for each in own) for name in own[0]})


class TrainerContract(Contract):
    def test_a_new_adapter_has_its_seeds_weights_and_equals_the_base_model(self, worker, folder, create):
        tenant, examples = create(LORA, new=True), make_examples(folder, LORA)
        weights = tenant.read()
        np.testing.assert_equal(
            {name: weights[name] for name in weights if "lora_A" in name}, dict(random_weights(worker.arch, LORA))
        )
        assert_scores_close(tenant.run(examples, backward=False), frozen_reference(folder, None).run(examples))
        for part in ("first_moments", "second_moments", "gradients"):
            assert_all_zero(tenant.read(part))

    @pytest.mark.parametrize("loss", [name for name, loss in LOSSES.items() if loss.head == "logits"])
    def test_each_loss(self, worker, folder, create, loss):
        check_pass(worker, (create(LORA), expected_pass(folder, LORA, loss, width=4 if "reinforce" in loss else 1)))

    def test_several_targets_for_each_token_with_repeats(self, worker, folder, create):
        expected = expected_pass(folder, LORA, width=20)
        assert any(len(set(row)) < 20 for row in expected.examples.targets)
        check_pass(worker, (create(LORA), expected))

    def test_tenants_ranks_losses_and_widths_share_a_pass(self, worker, folder, create):
        """In the second pass, they differ in temperature and entropy as well."""
        first, second = create(LORA), create(OTHER_LORA)
        check_pass(
            worker,
            (first, expected_pass(folder, LORA, "ppo", seed=1, lengths=(7, 12))),
            (second, expected_pass(folder, OTHER_LORA, seed=2, lengths=(3, 20, 1), width=4)),
            (first, expected_pass(folder, LORA, "gspo", seed=3, lengths=(11, 6, 14))),
        )
        first, second, third = create(LORA), create(OTHER_LORA), create(LORA)
        check_pass(
            worker,
            (first, expected_pass(folder, LORA, "ppo", seed=1, lengths=(7, 12), temperature=0.6)),
            (second, expected_pass(folder, OTHER_LORA, seed=2, lengths=(3, 20, 1), width=3, entropy=2.0)),
            (third, expected_pass(folder, LORA, "ppo", seed=1, lengths=(7, 12))),
            (first, expected_pass(folder, LORA, "gspo", seed=3, lengths=(11, 6, 14), temperature=0.3, entropy=0.7)),
            (second, expected_pass(folder, OTHER_LORA, "cispo", seed=4, lengths=(5,), temperature=1.5, entropy=0.0)),
        )

    def test_the_entropy_bonus_alone_has_the_references_gradient(self, folder, create):
        examples = make_examples(folder, LORA, lengths=(9, 22), temperature=0.4, entropy=1.5)
        no_weights = {"weights": np.zeros_like(examples.inputs["weights"])}
        examples = dataclasses.replace(examples, inputs=examples.inputs | no_weights)
        tenant, reference = create(LORA), reference_for(folder, LORA)
        assert_scores_close(tenant.run(examples), reference.run(examples, backward=True))
        assert_tensors_close(tenant.read("gradients"), reference.read("gradients"))

    def test_at_the_samplers_temperature_the_scores_are_its_logprobs(self, worker, folder, create):
        tenant = create(LORA)
        job = make_job(tenant.publish(), temperature=0.6, top_k=5)
        (completion,) = worker.call(Sample(job)).completions
        text = np.concatenate([job.prompt, completion.tokens])
        examples = make_examples(folder, LORA, lengths=(len(text) - 1,), temperature=0.6)
        scores = tenant.run(dataclasses.replace(examples, tokens=text[:-1], targets=text[1:, None]), backward=False)
        assert_scores_close(completion.logprobs, scores[len(job.prompt) - 1 :, 0])

    def test_adapters_train_exactly_the_chosen_modules(self, worker, folder, create):
        flags = ("train_attn", "train_mlp", "train_unembed")
        specs = [ModelSpec(8, **{flag: flag == chosen for flag in flags}) for chosen in flags]
        check_pass(worker, *((create(spec), expected_pass(folder, spec, lengths=(9, 22))) for spec in specs))

    def test_gradients_add_up_however_the_batch_is_split(self, folder, create):
        tenant, expected = create(LORA), expected_pass(folder, LORA, "gspo")
        for start, stop in ((0, 1), (1, 2), (2, 5), (5, len(LENGTHS))):
            tenant.run(expected.examples.datums(start, stop))
        assert_tensors_close(tenant.read("gradients"), expected.gradients)

    def test_a_long_datum_among_many_short_ones(self, worker, folder, create):
        check_pass(worker, (create(LORA), expected_pass(folder, LORA, lengths=(*[3] * 10, 531, *[1] * 10))))

    def test_a_forward_pass_adds_no_gradient(self, folder, create):
        tenant, expected = create(LORA), expected_pass(folder, LORA)
        tenant.run(make_examples(folder, LORA, seed=1), backward=False)
        tenant.run(expected.examples)
        assert_scores_close(tenant.run(expected.examples, backward=False), expected.scores)
        assert_tensors_close(tenant.read("gradients"), expected.gradients)

    def test_a_step_touches_no_other_tenant(self, folder, create):
        stepping, waiting, expected = create(LORA), create(LORA), expected_pass(folder, LORA)
        for tenant in (stepping, waiting):
            tenant.run(expected.examples)
        stepping.step(STEPS[1])
        np.testing.assert_equal(waiting.read(), trained_weights(folder, LORA))
        assert_tensors_close(waiting.read("gradients"), expected.gradients)

    def test_zero_weights_and_zero_eps_change_nothing(self, folder, create):
        tenant, expected = create(LORA), expected_pass(folder, LORA)
        silent = dataclasses.replace(expected.examples, inputs={"weights": np.zeros_like(expected.scores)})
        assert_scores_close(tenant.run(silent), expected.scores)
        assert tenant.step(Adam(learning_rate=0.1, eps=0.0, grad_clip_norm=1.0)) == 0
        np.testing.assert_equal(tenant.read(), trained_weights(folder, LORA))

    def test_a_nan_tenant_harms_neither_its_neighbours_nor_its_successor(self, worker, folder, create):
        poison = {name: np.full_like(tensor, np.nan) for name, tensor in trained_weights(folder, LORA).items()}
        before, sick, after = create(LORA), create(LORA, poison), create(LORA)
        expected = expected_pass(folder, LORA, lengths=(9, 22))
        scores = worker.call(Run([Segment(each.id, expected.examples) for each in (before, sick, after)], True))
        assert np.isnan(scores[1]).all()
        assert math.isnan(sick.step(STEPS[0]))
        for tenant, own in ((before, scores[0]), (after, scores[2])):
            assert_scores_close(own, expected.scores)
            assert_tensors_close(tenant.read("gradients"), expected.gradients)
        sick.run(expected.examples)
        worker.call(Delete(sick.id))
        check_pass(worker, (create(OTHER_LORA), expected_pass(folder, OTHER_LORA, lengths=(9, 22))))

    def test_a_gradient_that_is_not_finite_is_dropped_and_costs_no_step(self, folder, create):
        tenant, (first, second, _) = create(LORA), expected_steps(folder, LORA)
        tenant.run(first.examples)
        tenant.step(STEPS[0])
        tenant.run(dataclasses.replace(first.examples, inputs={"weights": np.full_like(first.scores, np.inf)}))
        assert not math.isfinite(tenant.step(STEPS[1]))
        tenant.run(second.examples)
        tenant.step(STEPS[1])
        assert_tensors_close(tenant.read(), second.after["weights"], since=trained_weights(folder, LORA))

    def test_a_model_saved_in_mid_batch_resumes_with_its_moments_and_gradients(self, folder, create):
        tenant, resumed, (first, second, _) = create(LORA), create(LORA, new=True), expected_steps(folder, LORA)
        tenant.run(first.examples)
        tenant.step(STEPS[0])
        tenant.run(second.examples.datums(0, 3))
        resumed.load(tenant.save(*STATE, "gradients"), *STATE, "gradients")
        resumed.run(second.examples.datums(3, len(LENGTHS)))
        resumed.step(STEPS[1])
        assert_tensors_close(resumed.read(), second.after["weights"], since=trained_weights(folder, LORA))

    def test_loading_only_weights_in_place_takes_a_fresh_adam_step(self, folder, create):
        tenant, (first, second, _) = create(LORA), expected_steps(folder, LORA)
        tenant.run(first.examples)
        tenant.step(STEPS[0])
        tenant.run(first.examples)
        tenant.load(tenant.save(*STATE, "gradients"), "weights")
        reference = Reference(folder, LORA, start := tenant.read())
        for model in (tenant, reference):
            model.run(second.examples, backward=True)
            model.step(STEPS[2])
        assert_tensors_close(tenant.read(), reference.read(), since=start)


class FullWeightsContract(Contract):
    def test_a_new_full_model_is_the_base_model(self, worker, folder, create):
        assert worker.capabilities.full_fine_tuning
        np.testing.assert_equal(create(FULL, new=True).read(), frozen_reference(folder, None).read())

    def test_full_models_and_an_adapter_share_a_pass(self, worker, folder, create):
        specs = (FULL, LORA, dataclasses.replace(FULL, seed=5))
        check_pass(worker, *((create(spec), expected_pass(folder, spec, "ppo", lengths=(9, 22))) for spec in specs))
        check_pass(worker, (create(FULL), expected_pass(folder, FULL, lengths=(9, 22), temperature=0.6, entropy=1.0)))

    def test_training_leaves_the_base_model_and_earlier_snapshots_alone(self, worker, folder, create):
        tenant, job = create(FULL, new=True), make_job(temperature=0.0)
        earlier = tenant.publish()
        tenant.run(make_examples(folder, FULL))
        tenant.step(Adam(learning_rate=0.05))
        check_pass(worker, (create(LORA), expected_pass(folder, LORA)))
        base = frozen_reference(folder, None).greedy(job.prompt, job.max_tokens)
        for snapshot, same in ((None, True), (earlier, True), (tenant.publish(), False)):
            (completion,) = worker.call(Sample(dataclasses.replace(job, snapshot=snapshot))).completions
            assert (completion.tokens.tolist() == base) == same


class ValueHeadContract(Contract):
    def test_a_new_value_head_is_zero(self, worker, folder, create):
        assert worker.capabilities.value_heads
        assert not create(VALUE, new=True).run(make_examples(folder, VALUE), backward=False).any()

    def test_the_value_loss_without_old_values(self, folder, create):
        tenant, reference, examples = create(VALUE), reference_for(folder, VALUE), make_examples(folder, VALUE)
        absent = np.full_like(examples.inputs["values"], np.nan)
        examples = dataclasses.replace(examples, inputs=examples.inputs | {"values": absent})
        assert_scores_close(tenant.run(examples), reference.run(examples, backward=True))
        assert_tensors_close(tenant.read("gradients"), reference.read("gradients"))

    def test_critics_and_an_actor_share_a_pass(self, worker, folder, create):
        specs = (VALUE, dataclasses.replace(OTHER_LORA, head="value"), LORA)
        check_pass(worker, *((create(spec), expected_pass(folder, spec, lengths=(9, 22))) for spec in specs))


class RewardModelContract(Contract):
    """For a worker on `tiny_model(..., classifier=True)`."""

    def test_a_new_value_model_has_the_classifiers_own_head(self, folder, create):
        examples = make_examples(folder, VALUE)
        expected = Reference(folder, VALUE).run(examples)
        assert expected.std() > 0.1
        assert_scores_close(create(VALUE, new=True).run(examples, backward=False), expected)

    def test_a_classifier_neither_samples_nor_trains_a_policy(self, worker, create):
        with pytest.raises(FailedError, match="classifier"):
            worker.call(Sample(make_job()))
        with pytest.raises(FailedError, match="classifier"):
            create(LORA, new=True)
