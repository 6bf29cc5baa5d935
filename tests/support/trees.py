"""Datums that share prefixes, as fixed examples and as random trees."""

import numpy as np
from hypothesis import strategies as st

from tinsmith.batching.packed import pack
from tinsmith.batching.planner import share_prefixes
from tinsmith.batching.slices import whole_slices
from tinsmith.protocol.training import Examples, Segment

PARTS = [3, 1, 40, 33, 70, 32, 135]
"""Lengths around the shortest shared prefix, a delta net's chunk and a block of attention."""
TREES = st.lists(st.lists(st.integers(0, len(PARTS) - 1), max_size=2), min_size=2, max_size=5).flatmap(
    lambda steps: st.tuples(*(st.tuples(st.integers(0, index), st.just(own)) for index, own in enumerate(steps)))
)
"""For each datum, which earlier one it begins with (0 is the prompt), and the numbers of the `PARTS` that follow."""


def paths_of(tree, prompt=(2,)):
    """Each datum as a list of parts. One that adds no part is a duplicate, and one that is continued is a prefix."""
    paths = [list(prompt)]
    for parent, parts in tree:
        paths.append(paths[parent] + parts)
    return paths[1:]


def words_of(part):
    return np.random.default_rng(part).integers(1, 500, PARTS[part]).tolist()


def datums_of(paths):
    return [[token for part in path for token in words_of(part)] for path in paths]


def group(prompt, replies, length):
    """Datums with one prompt, and replies of this length."""
    return [[*range(1, prompt + 1), *[reply] * length] for reply in range(replies)]


def plain_examples(datums):
    """Each token is its own target and weight."""
    tokens = np.concatenate(datums).astype(np.int32)
    lengths = np.array([len(datum) for datum in datums], np.int32)
    return Examples(lengths, tokens, tokens[:, None], "cross_entropy", {}, {"weights": np.float32(tokens[:, None])})


def shared_slices(*tenants):
    """A pass in which each tenant has one list of datums."""
    segments = [Segment(str(number), plain_examples(datums)) for number, datums in enumerate(tenants)]
    return share_prefixes(whole_slices(segments))


def forest_of(*tenants):
    forest = pack(shared_slices(*tenants)).forest
    assert forest is not None
    return forest


NESTED = datums_of([[6, 3, 0], [6, 1], [6, 3, 4], [6, 3], [6, 3, 4], [0], [6, 2, 1], [5, 0], [5, 1]])
"""Forks at two depths, a duplicate, a datum that is a prefix of others, one that shares nothing, and a second tree."""
