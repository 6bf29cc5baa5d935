"""Offloading tensors to host memory in place, so that their views, and whatever holds them, stay valid."""

from collections.abc import Iterable

import torch


class Parked:
    """The tensors have no memory from now until `restore`, and then a new address."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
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
