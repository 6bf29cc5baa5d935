"""A delta net's inputs, the memory of its recurrent states in sampling, and which of those a batch reads and writes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinsmith.families.description import ModelDescription
from tinsmith.kernels import upload, uses_triton


class DeltaInputs(NamedTuple):
    """What one delta net has worked out for each token by itself."""

    qkv: Tensor
    """[tokens, channels], before the convolution."""
    filters: Tensor
    """[channels, 1, conv_width]. The last entry multiplies the token itself."""
    log_decay: Tensor
    """float32 [tokens, value heads]"""
    beta: Tensor
    """float32 [tokens, value heads]: the fraction by which the memory is corrected."""


class Jumps(NamedTuple):
    """The taps by which a branch's first rows read their parent's last ones, which do not lie just before them."""

    entries: Tensor
    rows: Tensor
    sources: Tensor
    """The rows that are read, each once."""
    places: Tensor
    """For each of the `rows`, an index into `sources`."""


class Taps:
    """What each entry of a convolution's filter multiplies, for each row of a batch. All layers share one."""

    def __init__(self, table: np.ndarray, device: torch.device, stem_inputs: int = 0) -> None:
        """`table` is [conv_width, rows] of input rows. The last entry is the row itself.

        Of the inputs after the batch's own, only the first `stem_inputs` get a gradient.
        """
        self.table = upload(table.astype(np.int64), device)
        width, count = table.shape
        neighbours = np.arange(count) + np.arange(1 - width, 1)[:, None]
        entries, rows = np.nonzero((table < count + stem_inputs) & (table != neighbours))
        self.jumps: Jumps | None = None
        if len(rows):
            sources, places = np.unique(table[entries, rows], return_inverse=True)
            self.jumps = Jumps(*(upload(part, device) for part in (entries, rows, sources, places)))


class States(NamedTuple):
    """The tensors of a `StateCache`, each as [delta nets, states, ...]."""

    memories: Tensor
    conv_inputs: Tensor
    pending: Tensor


class StateCache:
    """Room for `count` recurrent states, each with a part in every delta net. It is allocated when first used.

    With Triton, a stored memory may lag behind its sequence by a few *pending updates*. `delta_net_triton` says how.
    """

    def __init__(self, arch: ModelDescription, count: int, device: torch.device, dtype: torch.dtype) -> None:
        if len(set(arch.delta_nets)) != 1:
            raise ValueError("The state cache needs delta nets of the same sizes in every layer.")
        self.config = arch.delta_nets[0]
        self.device = device
        self.dtype = dtype
        self.count = count
        self.addresses = torch.zeros(3, dtype=torch.int64, device=device)
        """Kernels find the tensors through this, so that CUDA graphs stay valid when they are freed and made anew."""
        state = self.config.state
        outer_shape = (len(arch.delta_nets), count)
        self._shapes_and_types = [
            (outer_shape + state.memory_shape, torch.float32),
            (outer_shape + state.conv_shape, dtype),
            (outer_shape + (state.pending_shape if uses_triton(device) else (0,)), torch.float32),
        ]
        self._tensors: States | None = None

    def allocate(self) -> States:
        if self._tensors is None:
            # Left unwritten, so that on a CPU only the states in use are committed.
            tensors = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in self._shapes_and_types]
            self._tensors = States(*tensors)
            self.addresses.copy_(torch.tensor([tensor.data_ptr() for tensor in tensors]))
        return self._tensors

    def free(self) -> None:
        self._tensors = None

    @property
    def unallocated_bytes(self) -> int:
        """What `allocate` would take now."""
        if self._tensors is not None:
            return 0
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._shapes_and_types)

    def layer(self, index: int) -> tuple[Tensor, Tensor]:
        """One delta net's memories and convolution inputs."""
        states = self.allocate()
        return states.memories[index], states.conv_inputs[index]

    def copy_states(self, sources: Tensor, targets: Tensor) -> None:
        """All the sources are read before any target is written, so the large memories go a layer at a time."""
        memories, *others = self.allocate()
        for part in (*memories.split(1), *others):
            part.index_copy_(1, targets, part.index_select(1, sources))


@dataclass(frozen=True)
class StateSpans:
    """Sequence i has `counts[i]` consecutive rows from position `starts[i]`. They lead from one state to another.

    At position 0 the state is zero, whatever the source holds.
    """

    starts: np.ndarray
    counts: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
