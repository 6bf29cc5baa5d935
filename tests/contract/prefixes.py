"""Datums that share prefixes, which a backend may compute once."""

import functools
from dataclasses import replace

import numpy as np

from tests.contract.tools import FULL, LORA, VALUE, Contract, Outcome, make_examples, reference_for
from tests.contract.trainer import check_pass
from tests.support.trees import datums_of

DATUMS = datums_of([[2, 3, 0], [5, 0], [2, 0], [2, 3, 1], [0], [2, 3], [5, 1], [2, 0]])
"""Two trees, shuffled, with forks at two depths, a duplicate, a prefix of others, and a datum that shares nothing."""


@functools.cache
def expected_tree(folder, spec, loss):
    examples = make_examples(folder, spec, loss, lengths=tuple(map(len, DATUMS)))
    tokens = np.concatenate(DATUMS).astype(np.int32)
    targets = np.roll(tokens, -1)[:, None] * (spec.head == "logits")
    examples = replace(examples, tokens=tokens, targets=targets)
    if loss == "gspo":  # The old logprobs are those of other tokens, so every ratio would be clipped.
        examples = replace(examples, config=dict(clip_low_threshold=0.0, clip_high_threshold=1e3))
    reference = reference_for(folder, spec)
    return Outcome(examples, reference.run(examples, backward=True), reference.read("gradients"))


class SharedPrefixes(Contract):
    def test_adapters_a_critic_and_a_full_model_with_shared_prefixes(self, worker, folder, create):
        assert worker.capabilities.shares_prefixes
        tenants = [(LORA, "gspo"), (LORA, "cross_entropy"), (VALUE, "value"), (FULL, "cross_entropy")]
        check_pass(worker, *((create(spec), expected_tree(folder, spec, loss)) for spec, loss in tenants))
