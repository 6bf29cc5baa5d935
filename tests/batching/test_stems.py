"""Choosing between recomputing a large micro-batch's layers, and cutting it into parts on a stem."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.trees import TREES, datums_of, group, paths_of, shared_slices
from tinsmith.batching.planner import charge_for
from tinsmith.batching.stems import Room, cut_at_stem


def sizes(stem_cut):
    return [charge_for(part) - stem_cut.length for part in stem_cut.parts]


@given(st.integers(1, 10_000), st.integers(1, 1000), st.floats(1, 10))
def test_the_recomputed_share_is_the_least_that_fits(tokens, kept, gain):
    share = Room(kept, gain).recomputed_share(tokens)
    needed = tokens * (1 - share + share / gain)
    assert 0 <= share <= 1
    assert share == 1 or needed <= kept + 1e-6
    assert share == 0 or needed >= kept - 1e-6


@given(TREES, st.integers(80, 400), st.floats(1, 4), st.floats(1, 1.5), st.integers(0, 200))
def test_parts_have_every_datum_in_order_and_fit_beside_their_stem(tree, kept, gain, stem_cost, launch_tokens):
    batch = shared_slices(datums_of(paths_of(tree, prompt=(4,))))
    room = Room(kept, gain, stem_cost, launch_tokens)
    if stem_cut := cut_at_stem(batch, room):
        datums = [each for part in stem_cut.parts for each in part]
        assert [each.start for each in datums] == [each.start for each in batch]
        assert len({each.examples.tokens[: stem_cut.length].tobytes() for each in datums}) == 1
        assert all(0 < size <= gain * room.beside(stem_cut.length) for size in sizes(stem_cut))


@pytest.mark.parametrize(("stem_cost", "largest"), [(1, 400), (1.01, 300), (3, 200)])
def test_parts_leave_room_for_what_a_stem_takes_beyond_its_tokens(stem_cost, largest):
    stem_cut = cut_at_stem(shared_slices(group(prompt=100, replies=8, length=100)), Room(500, 1, stem_cost))
    assert stem_cut.length == 100 and max(sizes(stem_cut)) == largest


def test_a_datum_that_is_all_prompt_leaves_its_last_token_to_a_part():
    datums = group(prompt=100, replies=4, length=200)
    assert cut_at_stem(shared_slices([datums[0][:100], *datums]), Room(500, 4)).length == 99


@pytest.mark.parametrize(("launch_tokens", "wanted"), [(0, [400] * 6), (600, [600] * 4), (2000, None)])
def test_a_device_that_waits_for_its_launches_gets_fewer_parts(launch_tokens, wanted):
    stem_cut = cut_at_stem(shared_slices(group(prompt=200, replies=12, length=200)), Room(600, 5, 1, launch_tokens))
    assert (stem_cut and sizes(stem_cut)) == wanted


@pytest.mark.parametrize(
    "tenants",
    [
        pytest.param([group(100, 1, 500)], id="one datum"),
        pytest.param([group(600, 3, 100)], id="a prompt that does not fit"),
        pytest.param([group(100, 3, 100)] * 2, id="two tenants"),
        pytest.param([group(460, 20, 40)], id="parts that would mostly score the stem"),
        pytest.param([group(400, 8, 50) + group(50, 1, 300)], id="parts that would repeat a longer prompt"),
    ],
)
def test_a_batch_stays_whole_where_parts_do_not_pay(tenants):
    assert cut_at_stem(shared_slices(*tenants), Room(500, 1)) is None
