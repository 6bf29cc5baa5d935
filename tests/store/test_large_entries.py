"""Entries so large that they are copied and written in pieces."""

import asyncio

import numpy as np

from tinsmith.store import codec, journal


def test_a_large_entry_replaces_another_and_comes_back_whole(tmp_path):
    numbers = np.arange((journal.MOST_BOUND_BYTES + codec.COPY_BYTES) // 4 + 1, dtype=np.int32)

    async def write_and_read():
        opened = journal.Journal(tmp_path / "journal.db", codec.Codec([]))
        await opened.write({("a", "kind"): 1, ("b", "kind"): 2})
        await opened.write({("a", "kind"): [numbers, numbers[:3]]})
        stored = await opened.read(["a", "b"], "kind")
        opened.close()
        return stored

    stored = asyncio.run(write_and_read())
    assert np.array_equal(stored["a"][0], numbers)
    assert (stored["a"][1].tolist(), stored["b"]) == ([0, 1, 2], 2)
