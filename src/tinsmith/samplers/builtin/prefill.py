"""A prefill's way through the decoder: launched kernel by kernel, or replayed as piecewise CUDA graphs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from tinsmith.kernels import refill, upload
from tinsmith.kernels.delta_net_common import DeltaInputs
from tinsmith.kernels.routing import FixedRouting, Routing, Run
from tinsmith.models.blocks import Attend, Recur
from tinsmith.models.decoder import Decoder, ImageEmbeddings
from tinsmith.samplers.builtin.graphs import Graphs
from tinsmith.samplers.builtin.routes import RouteCache
from tinsmith.samplers.builtin.runner import Limits

GRAPH_ROWS = (128, 256, 384, 512, 768, 1024, 1280, 1536, 2048, 3072, 4096, 6144, 8192)
MOST_GRAPH_NUMBERS = 1 << 27
"""In one block's activations. The graphs keep that memory, and a larger prefill hides its launches anyway."""
GRAPH_RUNS = 8
"""The most adapters in a graph's batch."""


@dataclass(frozen=True)
class PrefillBatch:
    """The packed tokens of one prefill, and what joins them to the caches."""

    tokens: np.ndarray
    positions: np.ndarray
    """[tokens], or with images [tokens, 3]."""
    cache_slots: np.ndarray
    runs: Sequence[Run]
    attend: Attend
    recur: Recur | None = None
    images: ImageEmbeddings | None = None


def prefill_eagerly(decoder: Decoder, batch: PrefillBatch, routes: RouteCache | None) -> Tensor:
    """The final hidden state of each token."""
    device = decoder.device
    tokens = upload(batch.tokens.astype(np.int64), device)
    positions = upload(batch.positions, device)
    routing = Routing(batch.runs, device)
    forward = partial(decoder.hidden, tokens, positions, routing, batch.attend, batch.recur, batch.images)
    if routes is None:
        return forward()
    with routes.recording(upload(batch.cache_slots, device)) as experts:
        return forward(experts)


class PrefillGraphs:
    """Prefills of one decoder, padded to one of a few sizes.

    What treats each token by itself is captured. Attention and delta nets depend on the sequences' lengths, so they
    run between the graphs, on buffers that all layers and sizes share.
    """

    def __init__(
        self, decoder: Decoder, limits: Limits, max_rank: int, graphs: Graphs, routes: RouteCache | None
    ) -> None:
        widest = max(block.activation_width for layer in decoder.arch.layers for block in layer.blocks)
        most_rows = max(GRAPH_ROWS[0], min(limits.prefill_tokens, MOST_GRAPH_NUMBERS // widest))
        self.sizes = [rows for rows in GRAPH_ROWS if rows <= most_rows]
        self._decoder = decoder
        self._graphs = graphs
        self._routes = routes
        self._spare_slot = limits.pages * limits.page_size
        self._routings = {rows: FixedRouting(rows, GRAPH_RUNS, max_rank, decoder.device) for rows in self.sizes}
        self._inputs = torch.zeros(self.sizes[-1], 3, dtype=torch.int64, device=decoder.device)
        """Each row's token, position and cache slot."""
        self._hidden = torch.zeros(self.sizes[-1], decoder.arch.hidden_size, dtype=decoder.dtype, device=decoder.device)
        self._buffers: dict[tuple[str, torch.Size], Tensor] = {}
        self._mixers = _Mixers()

    def holds(self, batch: PrefillBatch) -> bool:
        """Whether the batch is small enough, has few enough adapters, and has no sequence with an image."""
        runs = len(list(groupby(adapter for adapter, _ in batch.runs)))
        return len(batch.tokens) <= self.sizes[-1] and runs <= GRAPH_RUNS and batch.positions.ndim == 1

    def run(self, batch: PrefillBatch) -> Tensor:
        """The final hidden state of each token. It lasts until the next prefill."""
        count = len(batch.tokens)
        rows = next(size for size in self.sizes if size >= count)
        inputs = np.tile(np.array([0, 0, self._spare_slot], np.int64), (rows, 1))
        inputs[:count] = np.column_stack([batch.tokens, batch.positions, batch.cache_slots])
        refill(self._inputs[:rows], inputs)
        self._routings[rows].update(batch.runs)
        self._mixers.batch = batch
        try:
            self._graphs.run(("prefill", rows), partial(self._compute, rows))
        finally:
            self._mixers.batch = None
        return self._hidden[:count]

    def release_adapters(self) -> None:
        """Empty the routing tables, or a size that is rarely used would keep a dropped adapter in memory."""
        for routing in self._routings.values():
            routing.update([])

    def _compute(self, rows: int) -> None:
        tokens, positions, cache_slots = self._inputs[:rows].unbind(1)
        forward = partial(self._decoder.hidden, tokens, positions, self._routings[rows], self._attend, self._recur)
        if self._routes is None:
            hidden = forward()
        else:
            with self._routes.recording(cache_slots) as experts:
                hidden = forward(experts=experts)
        self._hidden[:rows] = hidden

    def _attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        kept = self._keep("queries", q), self._keep("keys", k), self._keep("values", v)
        output = self._buffer("attended", q.shape, q.dtype)
        self._graphs.outside(partial(self._mixers.attend, output, index, *kept, sinks))
        return output

    def _recur(self, index: int, inputs: DeltaInputs) -> Tensor:
        config = self._decoder.arch.delta_nets[index]
        kept = inputs._replace(
            qkv=self._keep("qkv", inputs.qkv),
            log_decay=self._keep("log_decay", inputs.log_decay),
            beta=self._keep("beta", inputs.beta),
        )
        shape = torch.Size([len(inputs.qkv), config.num_value_heads, config.value_dim])
        output = self._buffer("read", shape, inputs.qkv.dtype)
        self._graphs.outside(partial(self._mixers.recur, output, index, kept))
        return output

    def _keep(self, name: str, tensor: Tensor) -> Tensor:
        """A copy that outlives the graph."""
        return self._buffer(name, tensor.shape, tensor.dtype).copy_(tensor)

    def _buffer(self, name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """The first rows of a buffer for the largest size. The run before a capture is the one that makes it."""
        key = name, shape[1:]
        if key not in self._buffers:
            self._buffers[key] = torch.zeros(self.sizes[-1], *shape[1:], dtype=dtype, device=self._decoder.device)
        return self._buffers[key][: shape[0]]


class _Mixers:
    """Attention and the delta nets of the prefill that is under way. They leave the rows of padding alone."""

    batch: PrefillBatch | None = None

    def attend(self, output: Tensor, index: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> None:
        assert self.batch is not None
        count = len(self.batch.tokens)
        output[:count] = self.batch.attend(index, q[:count], k[:count], v[:count], sinks)

    def recur(self, output: Tensor, index: int, inputs: DeltaInputs) -> None:
        assert self.batch is not None and self.batch.recur is not None
        count = len(self.batch.tokens)
        own = DeltaInputs(inputs.qkv[:count], inputs.filters, inputs.log_decay[:count], inputs.beta[:count])
        output[:count] = self.batch.recur(index, own)
