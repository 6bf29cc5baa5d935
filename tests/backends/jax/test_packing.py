"""Every datum lands once, whole, in a micro-batch of an allowed shape."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.backends.jax.packing import Limits, plan_rows, scored_cells, stack_rows
from tinsmith.batching.slices import whole_slices
from tinsmith.protocol.training import Examples, Segment

BLOCK, ROW_LENGTHS = 4, (8, 32)
SLOTS = {"a": 0, "b": 1, "c": 2}
SEGMENTS = st.lists(st.tuples(st.sampled_from("abc"), st.lists(st.integers(1, 40), min_size=1, max_size=6)), max_size=5)
LIMITS = st.builds(Limits, st.integers(29, 32), st.none() | st.integers(1, 3), st.integers(1, 3))


def numbered_segments(recipes):
    """Tokens count up from 1 through all the datums, so that 0 is padding."""
    segments, count = [], 0
    for model_id, lengths in recipes:
        tokens = np.arange(count + 1, (count := count + sum(lengths)) + 1, dtype=np.int32)
        segments.append(Segment(model_id, Examples(np.int32(lengths), tokens, -tokens[:, None], "", {}, {})))
    return segments


@given(SEGMENTS, LIMITS, st.integers(1, 3))
def test_datums_are_packed_whole_in_order_and_within_the_limits(recipes, limits, rows):
    layout = SimpleNamespace(rows=rows, sizes=SimpleNamespace(block=BLOCK, row_lengths=ROW_LENGTHS))
    segments, found, tokens = numbered_segments(recipes), [], []
    for packed in plan_rows(layout, whole_slices(segments), limits):
        batch, length = stack_rows(layout, packed, SLOTS, 1), len(packed[0])
        assert batch.tokens.shape == (rows, length)
        assert ((batch.stops - batch.starts)[batch.tokens == 0] == 1).all()
        assert length in ROW_LENGTHS or (batch.stops - batch.starts).max() > max(length // 2, ROW_LENGTHS[-1])
        assert len({part.model_id for part, _ in scored_cells(packed)}) <= limits.models
        np.testing.assert_equal(batch.targets[..., 0], -batch.tokens)
        for row, real in enumerate(batch.tokens > 0):
            starts = np.unique(batch.starts[row, real])
            assert len(starts) <= (limits.datums or length)
            assert real.sum() <= limits.tokens or len(starts) == 1
            found += [(batch.slots[row, start // BLOCK], batch.stops[row, start] - start) for start in starts]
            tokens += batch.tokens[row, real].tolist()
        for part, (row, cells, _) in scored_cells(packed):
            columns = cells[:, 0]
            assert set(batch.slots.repeat(BLOCK, axis=1)[row, columns]) == {SLOTS[part.model_id]}
    assert found == [(SLOTS[model_id], length) for model_id, lengths in recipes for length in lengths]
    assert tokens == list(range(1, len(tokens) + 1))
