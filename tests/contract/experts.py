"""What a mixture of experts must get right beyond the rest of the contract."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

from tests.contract.tools import (
    FULL,
    LORA,
    STEPS,
    Contract,
    assert_scores_close,
    assert_tensors_close,
    make_examples,
    make_job,
    reference_for,
)
from tests.support.models import IDLE_LAYER
from tests.support.reference import Reference
from tinsmith.protocol.commands import Sample
from tinsmith.protocol.training import ROUTES, Examples


class ExpertsParity(Contract):
    """For a worker on one of the `MIXTURES`."""

    @pytest.mark.parametrize("spec", [LORA, FULL], ids=["lora", "full"])
    @pytest.mark.parametrize("lengths", [(40, 3, 21), (2,)], ids=["many", "few"])
    def test_experts_without_tokens_get_no_gradient(self, folder, create, spec, lengths):
        """With two expert-parallel ranks, the second has only such experts in one layer. `few` leaves it no datum."""
        tenant, examples = create(spec, new=spec == FULL), make_examples(folder, spec, lengths=lengths, seed=3)
        reference = Reference(folder, spec, tenant.read())
        assert_scores_close(tenant.run(examples), reference.run(examples, backward=True))
        gradients = tenant.read("gradients")
        assert_tensors_close(gradients, reference.read("gradients"))
        stacks = [each for name, each in gradients.items() if f"{IDLE_LAYER}.mlp.experts" in name and each.ndim == 3]
        assert len(stacks) == 3
        for stack in stacks:
            assert stack[:4].any() and not stack[4:].any()


def replay_counts(worker):
    """The choices that rank 0 has replayed, and those that differed. The first heartbeat may be an old one."""
    for _ in range(3):
        worker.gauges = None
        worker.wait_until(lambda: worker.gauges)
    return np.array([worker.gauges[f"expert_choices_{what}_total"] for what in ("replayed", "differing")])


def as_datums(texts):
    tokens, targets = (np.concatenate([text[part] for text in texts]) for part in (np.s_[:-1], np.s_[1:]))
    weights = {"weights": np.ones((len(tokens), 1), np.float32)}
    return Examples(np.int32([len(text) - 1 for text in texts]), tokens, targets[:, None], "cross_entropy", {}, weights)


class ReplayContract(Contract):
    """For a torch worker on one of the `MIXTURES`."""

    def test_the_samplers_routes_are_replayed_until_the_next_step(self, worker, create):
        """In float32 no tie tips, so a choice would differ only if it came from another token or layer."""
        tenant, other = create(LORA), create(LORA)
        snapshot, prompt, texts = tenant.publish(), make_job(prompt=37).prompt, []
        for turn in range(2):  # The second turn finds the first in the prefix cache.
            result = worker.call(Sample(make_job(snapshot, prompt, 14, seed=turn, num_samples=2)))
            assert all(completion.routes is None for completion in result.completions)
            texts += [np.concatenate([prompt, completion.tokens]) for completion in result.completions]
            prompt = np.concatenate([texts[-1], np.int32([5, 6])])
        before = replay_counts(worker)
        tenant.run(as_datums([*texts, texts[0][::-1]]))
        replayed, differing = (after := replay_counts(worker)) - before
        assert replayed >= len(texts[0]) - 1 and differing == 0

        other.run(as_datums(texts))
        tenant.step(STEPS[0])
        tenant.run(as_datums(texts))
        assert (replay_counts(worker) == after).all()

    def test_replayed_routes_take_the_place_of_the_routers_own(self, folder, create):
        examples, reference = make_examples(folder, LORA, lengths=(23,)), reference_for(folder, LORA)
        own_scores = reference.run(examples)
        routers = [module for module in reference.model.modules() if type(module).__name__.endswith("Router")]
        routes = np.random.default_rng(0).random((23, len(routers), 8)).argsort()[:, :, :2]

        def reroute(chosen, router, inputs, outputs):
            logits = outputs[0]
            if getattr(router, "norm_topk_prob", True):
                return logits, logits.gather(1, chosen).softmax(1), chosen
            return logits, logits.softmax(1).gather(1, chosen), chosen

        for router, chosen in zip(routers, torch.tensor(routes).unbind(1), strict=True):
            router.register_forward_hook(functools.partial(reroute, chosen))
        expected = reference.run(examples, backward=True)
        assert np.abs(expected - own_scores).max() > 0.01
        inputs = examples.inputs | {ROUTES: routes.reshape(23, -1).astype(np.int16)}
        tenant = create(LORA)
        assert_scores_close(tenant.run(dataclasses.replace(examples, inputs=inputs)), expected)
        assert_tensors_close(tenant.read("gradients"), reference.read("gradients"))
