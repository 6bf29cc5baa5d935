"""Dealing, cutting and packing lose no token, and bring every score back to its place."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.batching.packed import pack
from tinsmith.batching.planner import cut, deal, even_size, halve
from tinsmith.batching.slices import PassScores, count_tokens, whole_slices
from tinsmith.protocol.training import Examples, Segment

PASSES = st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=6), min_size=1, max_size=4)


def segments_of(lengths_by_segment):
    """Every token is another number above 0, and targets and weights repeat the tokens."""
    segments = []
    for number, lengths in enumerate(lengths_by_segment):
        tokens = np.arange(sum(lengths)) + 1000 * number + 1
        inputs = {"weights": tokens[:, None]}
        segments.append(Segment(str(number), Examples(np.array(lengths), tokens, tokens[:, None], "", {}, inputs)))
    return segments


def datums_of(slices):
    return [length for part in slices for length in part.examples.lengths.tolist()]


@given(PASSES, st.integers(1, 50), st.none() | st.integers(1, 5), st.booleans(), st.sampled_from([1, 8]))
def test_batches_keep_their_bounds_and_scores_find_their_place(lengths, max_tokens, max_datums, may_mix, align):
    segments = segments_of(lengths)
    scores = PassScores(segments)
    for batch in cut(whole_slices(segments), max_tokens, max_datums, lambda batch, part: may_mix, align):
        held = datums_of(batch)
        assert len(pack(batch, align=align)) <= max_tokens or len(held) == 1
        assert len(held) <= (max_datums or len(held))
        assert may_mix or len(batch) == 1
        scores.write(batch, [part.examples.targets for part in batch])
    for joined, whole in zip(scores.by_segment, segments, strict=True):
        np.testing.assert_array_equal(joined, whole.examples.targets)


def test_batches_are_filled():
    batches = cut(whole_slices(segments_of([[4, 4, 4], [5, 30, 2]])), 10)
    shapes = [[part.examples.lengths.tolist() for part in batch] for batch in batches]
    assert shapes == [[[4, 4]], [[4], [5]], [[30]], [[2]]]


@given(PASSES)
def test_halving_splits_whatever_has_several_datums(lengths):
    batch = whole_slices(segments_of(lengths))
    halves = halve(batch)
    assert [length for half in halves for length in datums_of(half)] == datums_of(batch)
    assert (len(halves) > 1) == (len(datums_of(batch)) > 1)


@given(PASSES, st.integers(1, 8))
def test_each_datum_goes_to_one_rank_and_the_shares_are_even(lengths, size):
    segments = segments_of(lengths)
    shares = deal(whole_slices(segments), size)
    dealt = [part for share in shares for part in share]
    assert datums_of(dealt) == [length for segment in lengths for length in segment]
    tokens = np.concatenate([segment.examples.tokens for segment in segments])
    np.testing.assert_array_equal(np.concatenate([part.examples.tokens for part in dealt]), tokens)
    loads = [count_tokens(share) for share in shares]
    assert len(loads) == size
    assert max(loads) <= sum(loads) / size + max(map(max, lengths))


def test_a_pass_that_would_fit_one_micro_batch_still_fills_every_pipeline():
    shares = deal(whole_slices(segments_of([[10] * 64])), 2)
    assert [list(map(count_tokens, cut(share, even_size(share, 8)))) for share in shares] == [[40] * 8] * 2


@given(PASSES, st.integers(1, 4), st.integers(1, 100), st.integers(1, 3), st.sampled_from([1, 8]))
def test_every_token_is_scored_once_from_its_own_row(lengths, replicas, max_tokens, context_ranks, align):
    segments = segments_of(lengths)
    scores = PassScores(segments)
    for share in deal(whole_slices(segments), replicas):
        for batch in cut(share, max_tokens):
            rows_each = -(-len(pack(batch, align=align)) // context_ranks)
            packed = pack(batch, rows=rows_each * context_ranks, align=align)
            for rank in range(context_ranks):
                rows = slice(rank * rows_each, (rank + 1) * rows_each)
                owners = [model_id for model_id, count in packed.runs_within(rows) for _ in range(count)]
                assert owners == [str(token // 1000) if token else None for token in packed.tokens[rows]]
                slices, scored_rows = packed.scored_within(rows)
                outputs = iter(packed.tokens[rows][scored_rows])
                for part in slices:
                    examples = part.examples
                    assert examples.lengths.sum() == len(part)
                    own = np.array([next(outputs) for _ in range(len(part))])[:, None]
                    scores.of(part)[:] += own + examples.targets + examples.inputs["weights"]
    for joined, whole in zip(scores.by_segment, segments, strict=True):
        np.testing.assert_array_equal(joined[:, 0], 3 * whole.examples.tokens)


def test_a_packed_batch_worked_out_by_hand():
    packed = pack(whole_slices(segments_of([[2, 1], [3]])), rows=9, align=4)
    assert packed.tokens.tolist() == [1, 2, 3, 0, 1001, 1002, 1003, 0, 0]
    assert packed.positions.tolist() == [0, 1, 0, 0, 0, 1, 2, 0, 1]
    assert packed.lengths.tolist() == [2, 1, 1, 3, 2]
    assert packed.runs == (("0", 3), (None, 1), ("1", 3), (None, 2))
    assert packed.scored_rows.tolist() == [0, 1, 2, 4, 5, 6]
    assert packed.key_ranges()[0].tolist() == [0, 0, 2, 3, 4, 4, 4, 7, 7]
    firsts, ends = packed.key_ranges(window=2)
    assert firsts.tolist() == [0, 0, 2, 3, 4, 4, 5, 7, 7]
    assert ends.tolist() == list(range(1, 10))
