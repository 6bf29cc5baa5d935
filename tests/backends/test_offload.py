"""Offloading in place, and the cache that chooses what stays on the device."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.devices.offload import DeviceCache, HostCopy, Offloadable


class Numbers(Offloadable):
    def __init__(self, count):
        super().__init__()
        self.values = torch.full((count,), float(count))

    def device_tensors(self):
        return [self.values]

    @property
    def on_device(self):
        return self.values.untyped_storage().nbytes() > 0


def test_offloaded_tensors_have_no_memory_and_come_back_with_their_views():
    whole = torch.arange(12.0)
    view = whole[4:].view(2, 4).T
    copy = HostCopy([view, whole])
    assert (whole.untyped_storage().nbytes(), copy.nbytes) == (0, 48)
    copy.restore()
    whole += 1
    np.testing.assert_array_equal(view.T.flatten(), np.arange(5, 13))
    assert copy.nbytes == 0


@given(st.lists(st.integers(0, 5), min_size=1), st.integers(1, 100), st.none() | st.integers(1, 4))
def test_the_cache_keeps_the_latest_within_its_bounds_and_loses_no_value(uses, max_bytes, max_count):
    cache, entries, by_recency = DeviceCache(max_bytes, max_count), [Numbers(count) for count in range(1, 7)], []
    for entry in (entries[index] for index in uses):
        cache.require([entry])
        assert entry.values.tolist() == [len(entry.values)] * len(entry.values)
        by_recency = [entry, *(other for other in by_recency if other is not entry)]
        present = [each for each in by_recency if each.on_device]
        assert present == by_recency[: len(cache)]
        assert len(present) <= (max_count or len(present))
        assert sum(each.nbytes for each in present) <= max_bytes or present == [entry]
