import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.backends.megatron.batches import Piece, count_tokens, deal, within
from tinsmith.protocol.training import Examples, Segment

PASSES = st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=6), min_size=1, max_size=4)


def pieces_of(lengths_by_segment):
    """Tokens count up through the pass, and targets and weights repeat them."""
    pieces, first = [], 0
    for number, lengths in enumerate(lengths_by_segment):
        tokens = np.arange(first, first := first + sum(lengths))
        examples = Examples(
            np.array(lengths), tokens, tokens[:, None], "cross_entropy", {}, {"weights": tokens[:, None]}
        )
        pieces.append(Piece(Segment(str(number), examples), np.zeros((len(tokens), 1))))
    return pieces


@given(PASSES, st.integers(1, 4), st.integers(1, 8), st.integers(1, 100), st.integers(1, 3))
def test_every_token_is_scored_once_and_in_its_place(lengths, replicas, depth, max_tokens, context_ranks):
    pieces, dealt = pieces_of(lengths), []
    for hand in deal(pieces, replicas, depth, max_tokens, None, lambda batch, segment: True):
        for batch in hand:
            datums = [length for piece in batch for length in piece.segment.examples.lengths]
            assert count_tokens(batch) <= max_tokens or len(datums) == 1
            dealt += datums
            share = -(-count_tokens(batch) // context_ranks)
            for rank in range(context_ranks):
                for part in within(batch, slice(rank * share, (rank + 1) * share)):
                    examples = part.segment.examples
                    assert examples.lengths.sum() == len(examples.tokens) == len(part)
                    part.scores[:] += 1 + examples.targets + examples.inputs["weights"]
    assert sorted(dealt) == sorted(length for segment in lengths for length in segment)
    for piece in pieces:
        np.testing.assert_equal(piece.scores[:, 0], 1 + 2 * piece.segment.examples.tokens)


def test_a_pass_that_would_fit_one_micro_batch_still_fills_every_pipeline():
    hands = deal(pieces_of([[10] * 64]), 2, 8, 10_000, None, lambda batch, segment: True)
    assert [list(map(count_tokens, hand)) for hand in hands] == [[40] * 8] * 2
