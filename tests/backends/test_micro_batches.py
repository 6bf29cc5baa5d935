import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.backends.micro_batches import micro_batches, rejoin
from tinsmith.protocol.training import Examples, Segment


def segment(name, lengths):
    tokens = np.arange(sum(lengths)) + 1000 * name
    return Segment(str(name), Examples(np.array(lengths), tokens, tokens[:, None], "cross_entropy", {}, {}))


@given(
    st.lists(st.lists(st.integers(1, 20), min_size=1, max_size=6), min_size=1, max_size=4),
    st.integers(1, 50),
    st.none() | st.integers(1, 5),
    st.booleans(),
)
def test_batches_keep_their_bounds_and_rejoin(lengths, max_tokens, max_datums, may_mix):
    segments = [segment(*each) for each in enumerate(lengths)]
    batches = list(micro_batches(segments, max_tokens, max_datums, lambda batch, segment: may_mix))
    for batch in batches:
        held = np.concatenate([piece.examples.lengths for piece in batch])
        assert held.sum() <= max_tokens or len(held) == 1
        assert len(held) <= (max_datums or len(held))
        assert may_mix or len(batch) == 1
    pieces = [piece.examples.targets for batch in batches for piece in batch]
    for joined, whole in zip(rejoin(segments, pieces), segments, strict=True):
        np.testing.assert_array_equal(joined, whole.examples.targets)


def test_batches_are_filled():
    batches = micro_batches([segment(0, [4, 4, 4]), segment(1, [5, 30, 2])], 10)
    shapes = [[piece.examples.lengths.tolist() for piece in batch] for batch in batches]
    assert shapes == [[[4, 4]], [[4], [5]], [[30]], [[2]]]
