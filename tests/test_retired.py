"""Released functions that Tinsmith no longer uses still do their job."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.batching.test_planner import PASSES, segments_of
from tests.support.models import VARIANTS, tiny_model
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.retired import batches, tables, torch_backends

CPU = torch.device("cpu")


@given(PASSES, st.integers(1, 50))
def test_micro_batches_rejoin(lengths, max_tokens):
    segments = segments_of(lengths)
    cut = list(batches.micro_batches(segments, max_tokens, None, lambda batch, segment: False))
    assert all(len(batch) == 1 for batch in cut)
    joined = batches.rejoin(segments, [part.examples.targets for batch in cut for part in batch])
    np.testing.assert_equal(joined, [segment.examples.targets for segment in segments])


@given(PASSES, st.integers(1, 8))
def test_each_datum_is_in_one_ranks_share(lengths, size):
    shares = [list(batches.share(segments_of(lengths), rank, size)) for rank in range(size)]
    for index, own_lengths in enumerate(lengths):
        assert [datum for own in shares for datum in range(*own[index])] == list(range(len(own_lengths)))


@given(PASSES, st.integers(1, 4), st.integers(1, 8))
def test_dealt_pieces_write_each_score_once(lengths, replicas, depth):
    pieces = [batches.Piece(each, np.zeros(each.examples.targets.shape)) for each in segments_of(lengths)]
    for hand in batches.deal(pieces, replicas, depth, 30, None, lambda batch, segment: True):
        for batch in hand:
            for rows in (slice(0, 7), slice(7, 7 + batches.count_tokens(batch))):
                for part in batches.within(batch, rows):
                    part.scores[:] += part.segment.examples.targets
    np.testing.assert_equal([piece.scores for piece in pieces], [piece.segment.examples.targets for piece in pieces])


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_parameters_sources_are_those_of_the_tensor_table(variant):
    tensors = read_description(tiny_model(variant)).tensors.values()
    for parameter in {tensor.parameter for tensor in tensors}:
        assert tables.sources(parameter) == [tensor.name for tensor in tensors if tensor.parameter == parameter]


def test_one_rank_assembles_and_takes_a_norm():
    share = torch_backends.Share("a", (3,), (slice(1, 3),), torch.tensor([3.0, 4.0]))
    [(name, whole)] = torch_backends.assemble_all([share], CPU)
    assert (name, whole.tolist()) == ("a", [0, 3, 4])
    assert torch_backends.global_norm([whole], CPU) == 5


def test_a_budget_keeps_count_of_its_claims():
    arch = read_description(tiny_model("qwen3"))
    budget = torch_backends.Budget(torch_backends.plan_together(arch, CPU, torch.float32, 1), arch, torch.float32, 0)
    unclaimed = budget.tokens
    budget.claim("a", arch)
    assert budget.tokens < unclaimed and budget.needs_cache(unclaimed)
    budget.release("a")
    assert budget.tokens == unclaimed
    budget.snapshot_weights = 10**15
    with pytest.raises(UserError, match="Full fine-tuning"):
        budget.claim("b", arch)
