"""CUDA graphs that share one pool of memory."""

import copy
from collections.abc import Callable, Hashable

import torch

Piece = Callable[[], object]
"""The replay of one CUDA graph, or a call that lies between two."""


class Graphs:
    """Work that is captured the first time that its key is run, and replayed from then on.

    It becomes one CUDA graph. With calls to `outside`, it becomes piecewise graphs, which those calls lie between.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._captured: dict[Hashable, list[Piece]] = {}
        self._capturing: torch.cuda.CUDAGraph | None = None
        self._pieces: list[Piece] = []
        """Of the capture that is under way."""

    def sibling(self) -> "Graphs":
        """Another set in the same memory, for other weights."""
        other = copy.copy(self)
        other._captured = {}
        return other

    def run(self, key: Hashable, work: Callable[[], object]) -> None:
        """Do `work` once. It must read and write only tensors that outlive it, and be the same for the same key."""
        if key in self._captured:
            for piece in self._captured[key]:
                piece()
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            work()  # This also compiles and loads its kernels, which a capture cannot.
            self._stream.synchronize()
            self._pieces = []
            self._begin_capture()
            try:
                work()
            finally:
                self._end_capture()
        self._captured[key] = self._pieces

    def outside(self, call: Piece) -> None:
        """For the work of `run`: make this call anew at each replay. It too may touch only tensors that outlive it."""
        if self._capturing is None:
            call()
            return
        self._end_capture()
        self._pieces.append(call)
        self._begin_capture()

    def _begin_capture(self) -> None:
        # Not `torch.cuda.graph`, which empties the allocator's cache each time.
        self._capturing = torch.cuda.CUDAGraph()
        self._capturing.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def _end_capture(self) -> None:
        graph = self._capturing
        assert graph is not None
        self._capturing = None
        graph.capture_end()
        self._pieces.append(graph.replay)
