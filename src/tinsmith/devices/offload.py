"""Moving tensors to host memory and back, and choosing which of many stay on the device."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Collection, Iterable
from functools import cache

import torch

MOST_PINNED_AHEAD = 1 << 30


@cache
def pin_ahead(nbytes: int, count: int) -> None:
    """Leave so many buffers in torch's cache of pinned host memory, once, unless they are too large together.

    Pinning takes about half a millisecond for each megabyte, in which the worker neither trains nor samples.
    """
    if count * nbytes <= MOST_PINNED_AHEAD:
        buffers = [torch.empty(nbytes, dtype=torch.uint8, pin_memory=True) for _ in range(count)]
        buffers.clear()


class HostCopy:
    """The contents of some tensors, which have given up their own memory.

    They are emptied in place, so their views, and whatever holds them, stay valid. They must not be read until
    `restore`, after which they have a new address.
    """

    def __init__(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        self._copies: list[tuple[torch.UntypedStorage, torch.Tensor]] = []
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.nbytes():  # Or it was shared with an earlier tensor.
                copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=tensor.is_cuda)
                copy.untyped_storage().copy_(storage)
                storage.resize_(0)
                self._copies.append((storage, copy))

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for _, copy in self._copies)

    def restore(self) -> None:
        """If memory runs out, a later call goes on where this one stopped."""
        while self._copies:
            storage, copy = self._copies[-1]
            storage.resize_(copy.nbytes)
            storage.copy_(copy.untyped_storage())
            self._copies.pop()


class Offloadable(ABC):
    """Something whose tensors can wait in host memory. Nothing may read them between `offload` and `restore`."""

    def __init__(self) -> None:
        self._host_copy = HostCopy()

    @abstractmethod
    def device_tensors(self) -> list[torch.Tensor]: ...

    @property
    def nbytes(self) -> int:
        """What it takes on the device."""
        return sum(tensor.nbytes for tensor in self.device_tensors())

    @property
    def offloaded_bytes(self) -> int:
        return self._host_copy.nbytes

    def offload(self) -> None:
        if not self.offloaded_bytes:
            self._host_copy = HostCopy(self.device_tensors())

    def restore(self) -> None:
        self._host_copy.restore()


class DeviceCache:
    """Keeps the adapters or models that were used last on the device, and offloads the others.

    It is bounded in bytes, and optionally in count. What one call requires is brought in even beyond those bounds.
    """

    def __init__(self, max_bytes: int, max_count: int | None = None) -> None:
        self._max_bytes = max_bytes
        self._max_count = max_count
        self._sizes: OrderedDict[Offloadable, int] = OrderedDict()
        """The bytes of each entry on the device, the least recently used first."""

    def __len__(self) -> int:
        return len(self._sizes)

    def fit(self, entries: Iterable[Offloadable]) -> bool:
        """Whether these can all be on the device at once."""
        distinct = set(entries)
        if self._max_count is not None and len(distinct) > self._max_count:
            return False
        return sum(self._sizes.get(entry) or entry.nbytes for entry in distinct) <= self._max_bytes

    def require(self, entries: Collection[Offloadable]) -> None:
        """Bring these to the device, in place of those that have been idle longest."""
        if any(entry not in self._sizes for entry in entries):
            self._make_room(entries)
        for entry in entries:
            if entry not in self._sizes:
                entry.restore()
                self._sizes[entry] = entry.nbytes
            self._sizes.move_to_end(entry)

    def evict_all(self, but: Collection[Offloadable] = ()) -> None:
        for entry in [entry for entry in self._sizes if entry not in but]:
            self._evict(entry)

    def forget(self, entry: Offloadable) -> None:
        self._sizes.pop(entry, None)

    def _make_room(self, entries: Collection[Offloadable]) -> None:
        for idle in [entry for entry in self._sizes if entry not in entries]:
            if self.fit([*self._sizes, *entries]):
                return
            self._evict(idle)

    def _evict(self, entry: Offloadable) -> None:
        entry.offload()
        self.forget(entry)
