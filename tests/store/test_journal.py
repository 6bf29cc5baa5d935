import asyncio
import itertools
import sqlite3
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tinsmith.store import codec
from tinsmith.store.codec import Codec
from tinsmith.store.errors import StoreError
from tinsmith.store.journal import Journal


@dataclass
class Box:
    content: object


CODEC = Codec([Box])
ARRAYS = arrays.arrays(st.sampled_from(["<i4", "<i8", "<f4"]), arrays.array_shapes(min_side=0, max_side=3))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | ARRAYS | ARRAYS.map(np.transpose),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner).map(Box),
    max_leaves=4,
)


@given(VALUES)
def test_every_value_comes_back_with_its_types(value):
    with np.printoptions(floatmode="unique"):
        assert repr(CODEC.decode(bytes(CODEC.encode(value)))) == repr(value)


def test_any_flipped_bit_or_cut_is_noticed():
    content = CODEC.encode(Box([np.arange(3), "text"]))
    for position, bit in itertools.product(range(len(content)), range(8)):
        flipped = content.copy()
        flipped[position] ^= 1 << bit
        for damaged in (flipped, content[:position]):
            with pytest.raises(ValueError, match=r"checksum|version"):
                CODEC.decode(bytes(damaged))


def test_a_newer_format_and_unknown_classes_are_refused(monkeypatch):
    with pytest.raises(TypeError):
        Codec([]).encode(Box(1))
    monkeypatch.setattr(codec, "VERSION", 2)
    newer = CODEC.encode(1)
    monkeypatch.undo()
    with pytest.raises(ValueError, match="version 2"):
        CODEC.decode(newer)


def with_journal(tmp_path, test):
    async def run():
        journal = Journal(tmp_path / "journal.db", CODEC)
        try:
            return await test(journal)
        finally:
            journal.close()

    return asyncio.run(run())


def test_changes_apply_in_order_and_names_nest_at_colons(tmp_path):
    async def write(journal):
        journal.write_later({(name, "k"): name for name in ("a:1", "a:1:x", "a:10", "a:2", "ab")})
        await journal.write({("a:2", "k"): None, ("a:3", "other"): 3}, forget="a:1")
        journal.write_later({("a:0", "k"): "last"})

    with_journal(tmp_path, write)
    stored = with_journal(tmp_path, lambda journal: journal.read(["a"], "k"))
    assert list(stored.items()) == [("a:10", "a:10"), ("a:0", "last")]


def test_concurrent_writers_share_commits(tmp_path):
    async def test(journal):
        statements = []
        journal._connection.set_trace_callback(statements.append)
        await asyncio.gather(*(journal.write({(str(index), "k"): index}) for index in range(100)))
        assert statements.count("COMMIT") == 2

    with_journal(tmp_path, test)


def test_a_write_that_does_not_fit_fails_whole_and_alone(tmp_path):
    async def test(journal):
        journal._connection.execute("PRAGMA max_page_count = 20")
        big = {("a:small", "k"): 1, ("a:big", "k"): np.zeros(1 << 20)}
        writes = [journal.write(changes) for changes in ({("a:1", "k"): 1}, {("a:2", "k"): 2}, big, {("a:3", "k"): 3})]
        errors = await asyncio.gather(*writes, return_exceptions=True)
        assert [type(error) for error in errors] == [type(None), type(None), StoreError, type(None)]
        assert "disk is full" in str(errors[2])
        assert list(await journal.read(["a"], "k")) == ["a:1", "a:2", "a:3"]

    with_journal(tmp_path, test)
    assert sqlite3.connect(tmp_path / "journal.db").execute("PRAGMA integrity_check").fetchall() == [("ok",)]
