"""What a mixture of experts must get right beyond the rest of the contract."""

import pytest

from tests.contract.tools import FULL, LORA, Contract, assert_scores_close, assert_tensors_close, make_examples
from tests.support.models import IDLE_LAYER
from tests.support.reference import Reference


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
