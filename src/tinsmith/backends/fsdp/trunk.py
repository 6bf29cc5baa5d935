"""The decoder's layers over one packed batch, forward and backward: launched one by one, or replayed as CUDA graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tinsmith.batching.packed import PackedBatch
from tinsmith.families.description import ModelDescription
from tinsmith.kernels import refill, upload
from tinsmith.kernels.attention import Attend, FixedPacking, Packing, pack_for_attention
from tinsmith.kernels.delta_net import AnyDeltaPacking, pack_for_delta_nets, packed_delta_net
from tinsmith.kernels.delta_net_common import DeltaInputs
from tinsmith.kernels.rotated_attention import PackedAttend
from tinsmith.kernels.routing import FixedRouting, Routing, Run
from tinsmith.kernels.tree_attention import TreePacking
from tinsmith.models.blocks import PLAIN_EXPERTS, ExpertContext
from tinsmith.models.decoder import Decoder, ImageEmbeddings

GRAPH_TOKENS = (4096, 3072, 2048, 1024, 512, 128)
"""Up to about here, launching a pass takes longer than computing it."""
GRAPH_SEQUENCES = 64
GRAPH_RUNS = 16
"""The most datums and adapters in a graph's batch, besides its padding."""


@dataclass(frozen=True)
class Activations:
    """What a forward pass leaves: the final state of every row, and the way back."""

    hidden: torch.Tensor
    backward: Callable[[torch.Tensor], object]
    """Takes the gradient of `hidden`."""


@dataclass(frozen=True)
class Mixers:
    """The decoder's attention and delta nets, within one packed batch."""

    arch: ModelDescription
    packing: Packing | TreePacking
    delta_packing: AnyDeltaPacking | None = None

    @property
    def attend(self) -> Attend:
        """A subclass that reads or adds keys replaces this by a method, which the layers do not fuse with."""
        return PackedAttend(self.packing, [attention.window for attention in self.arch.attentions])

    def recur(self, index: int, inputs: DeltaInputs) -> torch.Tensor:
        assert self.delta_packing is not None
        return packed_delta_net(self.arch.delta_nets[index], inputs, self.delta_packing)


MakeMixers = Callable[[ModelDescription, Packing | TreePacking, AnyDeltaPacking | None], Mixers]


def run_eagerly(
    decoder: Decoder,
    batch: PackedBatch,
    runs: Sequence[Run],
    backward: bool,
    recompute: float,
    images: ImageEmbeddings | None = None,
    experts: ExpertContext = PLAIN_EXPERTS,
) -> Activations:
    """`runs` are the batch's own, with each model's adapter in place of its id. `recompute` is a share of layers."""
    with torch.set_grad_enabled(backward):
        hidden = final_states(decoder, batch, runs, Mixers, recompute if backward else 0, images, experts)
    return Activations(hidden.detach(), hidden.backward)


def final_states(
    decoder: Decoder,
    batch: PackedBatch,
    runs: Sequence[Run],
    make_mixers: MakeMixers,
    recompute: float,
    images: ImageEmbeddings | None,
    experts: ExpertContext,
) -> torch.Tensor:
    """Those of the batch's rows, still attached to autograd's graph."""
    inputs = upload(_inputs(batch), decoder.device)
    routing = Routing(runs, decoder.device)
    packing = pack_for_attention(batch, decoder.device)
    delta_packing = pack_for_delta_nets(decoder.arch, batch.lengths, decoder.device, batch.forest)
    mixers = make_mixers(decoder.arch, packing, delta_packing)
    return _run_layers(decoder, inputs, routing, mixers, recompute, images, experts)


class GraphedTrunk:
    """A forward and a backward CUDA graph of all the layers, for a fixed count of rows.

    Tokens, lengths and adapters are data that the graphs read, so any small batch fits once it is padded.
    """

    def __init__(self, decoder: Decoder, rows: int, max_rank: int, pool: "torch.cuda._POOL_HANDLE") -> None:
        device = decoder.device
        self.rows = rows
        self._inputs = torch.zeros(rows, 2, dtype=torch.int64, device=device)
        self._routing = FixedRouting(rows, GRAPH_RUNS, max_rank, device)
        self._packing = FixedPacking(rows, GRAPH_SEQUENCES + 1, device)
        self._packing.update(np.array([rows]))
        self._grad = torch.zeros(rows, decoder.arch.hidden_size, device=device, dtype=decoder.dtype)
        self._forward = torch.cuda.CUDAGraph()
        self._backward = torch.cuda.CUDAGraph()
        mixers = Mixers(decoder.arch, self._packing)
        with torch.enable_grad():
            # A first pass compiles the kernels, which a capture cannot.
            _run_layers(decoder, self._inputs, self._routing, mixers).backward(self._grad)
            with torch.cuda.graph(self._forward, pool):
                hidden = _run_layers(decoder, self._inputs, self._routing, mixers)
            with torch.cuda.graph(self._backward, pool):
                hidden.backward(self._grad)
        self._hidden = hidden.detach()

    def holds(self, lengths: np.ndarray, runs: Sequence[Run]) -> bool:
        """Whether a batch fits, given its lengths and runs before padding."""
        if any(adapter and adapter.matrix.shape[1] > self._routing.rank for adapter, _ in runs):
            return False  # A model that was recovered after `max_lora_rank` was lowered.
        return lengths.sum() <= self.rows and len(lengths) <= GRAPH_SEQUENCES and len(runs) <= GRAPH_RUNS

    def run(self, batch: PackedBatch, runs: Sequence[Run]) -> Activations:
        """The batch is padded to `rows`. The result lasts until any graph is replayed."""
        refill(self._inputs, _inputs(batch))
        self._packing.update(batch.lengths)
        self._routing.update(runs)
        self._forward.replay()
        return Activations(self._hidden, self._run_backward)

    def release_adapters(self) -> None:
        """Empty the routing, which would keep the last batch's adapters in memory until this graph is next used."""
        self._routing.update([])

    def _run_backward(self, grad: torch.Tensor) -> None:
        self._grad.copy_(grad)
        self._backward.replay()


def capture_graphs(decoder: Decoder, max_tokens: int, max_rank: int) -> list[GraphedTrunk]:
    """Smallest first. They are captured largest first, so that all fit into the first one's memory."""
    pool = torch.cuda.graph_pool_handle()
    graphs = [GraphedTrunk(decoder, rows, max_rank, pool) for rows in GRAPH_TOKENS if rows <= max_tokens]
    return graphs[::-1]


def _inputs(batch: PackedBatch) -> np.ndarray:
    """Tokens and positions side by side, so that one copy takes both to the device."""
    return np.column_stack([batch.tokens, batch.positions]).astype(np.int64)


def _run_layers(
    decoder: Decoder,
    inputs: torch.Tensor,
    routing: Routing,
    mixers: Mixers,
    recompute: float = 0,
    images: ImageEmbeddings | None = None,
    experts: ExpertContext = PLAIN_EXPERTS,
) -> torch.Tensor:
    tokens = inputs[:, 0]
    positions = inputs[:, 1:].squeeze(1)
    return decoder(tokens, positions, routing, mixers.attend, recompute, mixers.recur, images, experts)
