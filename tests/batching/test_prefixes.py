"""What is shared, and how dealing and cutting keep it together."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.trees import NESTED, TREES, datums_of, forest_of, paths_of, plain_examples, shared_slices
from tinsmith.batching.chunks import cut_chunks
from tinsmith.batching.packed import pack
from tinsmith.batching.planner import charge_for, cut, deal, halve, share_prefixes
from tinsmith.batching.prefixes import find_prefixes
from tinsmith.batching.slices import count_rows, whole_slices
from tinsmith.protocol.images import Image
from tinsmith.protocol.training import Segment


def group(seed, prompt, replies, reply=40):
    generator = np.random.default_rng(seed)
    tokens = generator.integers(1000, size=prompt).tolist()
    return [tokens + [1000 + number] * reply for number in range(replies)]


def check_rows(batch):
    """Each datum's path spells its tokens at their positions, through rows of its own tenant."""
    packed = pack(batch, rows=count_rows(batch) + 2)
    np.testing.assert_array_equal(
        packed.tokens[packed.scored_rows], np.concatenate([part.examples.tokens for part in batch])
    )
    positions = [np.arange(length) for part in batch for length in part.examples.lengths]
    np.testing.assert_array_equal(packed.positions[packed.scored_rows], np.concatenate(positions))
    owners = np.repeat([model_id for model_id, _ in packed.runs], [count for _, count in packed.runs])
    assert owners[packed.scored_rows].tolist() == [part.model_id for part in batch for _ in range(len(part))]


@given(st.lists(TREES, min_size=1, max_size=3), st.integers(1, 3), st.integers(30, 500), st.none() | st.integers(1, 4))
def test_every_datum_is_computed_once_within_the_limits(trees, ranks, max_tokens, max_datums):
    tenants = [datums_of(paths_of(tree)) for tree in trees]
    seen = []
    shares = deal(shared_slices(*tenants), ranks)
    assert len(shares) == ranks
    for share in shares:
        for batch in cut(share, max_tokens, max_datums, stretched_tokens=2 * max_tokens):
            datums = sum(len(part.examples.lengths) for part in batch)
            assert datums <= (max_datums or datums)
            assert count_rows(batch) <= charge_for(batch)
            is_one_group = all(part.shared for part in batch[1:])
            assert datums == 1 or charge_for(batch) <= max_tokens * (2 if is_one_group else 1)
            assert (len(halve(batch)) > 1) == (datums > 1)
            for half in [batch, *halve(batch)]:
                check_rows(half)
            seen += [(part.segment, part.start + token) for part in batch for token in range(len(part))]
    assert sorted(seen) == [(index, token) for index, own in enumerate(tenants) for token in range(sum(map(len, own)))]


@given(TREES)
def test_a_rows_descendants_are_the_rows_after_it(tree):
    forest = forest_of(datums_of(paths_of(tree)), NESTED)
    sees = np.zeros((len(forest.positions),) * 2, bool)
    for path in np.split(forest.paths, forest.offsets[1:-1]):
        sees[np.ix_(path, path)] |= np.tri(len(path), dtype=bool)
    rows = np.arange(len(sees))
    np.testing.assert_array_equal(sees, (rows <= rows[:, None]) & (rows[:, None] < forest.subtree_ends))


def test_a_tree_worked_out_by_hand():
    order, tree = find_prefixes([plain_examples(NESTED)])
    assert order.tolist() == [0, 2, 4, 3, 1, 6, 5, 7, 8]
    assert tree.shared.tolist() == [0, 168, 238, 168, 135, 135, 0, 0, 32]


def test_a_fork_that_follows_too_closely_is_moved_up():
    prompt = [7] * 50
    _, tree = find_prefixes([plain_examples([[*prompt, 1, 2], [*prompt, 3], [*prompt, 1, 4]])])
    assert tree.shared.tolist() == [0, 50, 50]


def test_a_pass_with_too_little_to_share_stays_as_it_is():
    for datums in (group(0, prompt=31, replies=8, reply=1), group(0, prompt=40, replies=8, reply=400)):
        slices = whole_slices([Segment("a", plain_examples(datums))])
        (same,) = share_prefixes(slices)
        assert same is slices[0]
        assert pack([same]).forest is None


def test_tenants_never_share_but_one_tenants_requests_do():
    examples = plain_examples(group(0, prompt=100, replies=1))
    slices = share_prefixes(whole_slices([Segment(model_id, examples) for model_id in "aba"]))
    assert [(part.model_id, part.segment, part.shared) for part in slices] == [("a", 0, 0), ("a", 2, 140), ("b", 1, 0)]


def test_only_the_same_picture_is_shared():
    examples = plain_examples([[5] * 100] * 4)
    pictures = [(40, "a"), (140, "b"), (240, "a")]  # The last datum has the image's token as text.
    images = tuple(Image(start, 2, 3, np.zeros(1, np.uint8), digest) for start, digest in pictures)
    order, tree = find_prefixes([replace(examples, images=images)])
    assert order.tolist() == [0, 2, 1, 3]
    assert tree.shared.tolist() == [0, 100, 40, 40]


def test_groups_stay_whole_even_if_their_datums_came_shuffled():
    datums = [datum for seed in range(4) for datum in group(seed, prompt=100, replies=4)]
    slices = shared_slices([datums[index] for index in np.random.default_rng(0).permutation(16)])
    assert [count_rows(batch) for batch in cut(slices, 700)] == [520, 520]
    assert [count_rows(share) for share in deal(slices, 4)] == [260] * 4


def test_one_group_is_split_to_occupy_every_rank():
    shares = deal(shared_slices(group(0, prompt=500, replies=8)), 4)
    assert [count_rows(share) for share in shares] == [580] * 4


def test_only_a_long_prompt_stretches_a_micro_batch():
    def rows(prompt, stretched):
        slices = shared_slices(group(0, prompt, replies=16))
        return [count_rows(batch) for batch in cut(slices, 400, stretched_tokens=stretched)]

    assert rows(prompt=500, stretched=3200) == [1140]
    assert rows(prompt=500, stretched=820) == [820, 820]
    assert rows(prompt=80, stretched=3200) == [400, 400]


def test_the_output_layer_takes_a_shared_prompt_once():
    slices = shared_slices(group(0, prompt=100, replies=5))
    data = [replace(part.examples, targets=np.roll(part.examples.targets, -1)) for part in slices]
    chunks = cut_chunks(data, pack(slices).scored_rows, 64)
    # The prompt's last row has another target in each datum.
    assert sum(len(chunk.rows) for chunk in chunks) == 99 + 5 * 41
