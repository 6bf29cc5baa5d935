"""CUDA graphs that share one pool of memory."""

import copy
from collections.abc import Callable, Hashable

import torch


class Graphs:
    """A set of CUDA graphs, each captured the first time that its key is run, and replayed from then on."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def sibling(self) -> "Graphs":
        """Another set in the same memory, for other weights."""
        other = copy.copy(self)
        other._graphs = {}
        return other

    def run(self, key: Hashable, work: Callable[[], object]) -> None:
        """Do `work` once. It must read and write only tensors that outlive it, and be the same for the same key."""
        if key in self._graphs:
            self._graphs[key].replay()
            return
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            work()  # This also compiles and loads its kernels, which a capture cannot.
            self._stream.synchronize()
            # Not `torch.cuda.graph`, which empties the allocator's cache each time.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        self._graphs[key] = graph
