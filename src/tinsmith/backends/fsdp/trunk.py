"""The decoder's layers over one micro-batch, forward and backward: launched one by one, or replayed as CUDA graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tinsmith.batching.packed import positions_in
from tinsmith.kernels import refill, upload
from tinsmith.kernels.attention import FixedPacking, Packing, packed_attention
from tinsmith.kernels.routing import FixedRouting, Routing, Run
from tinsmith.models.decoder import Decoder

GRAPH_TOKENS = (4096, 3072, 2048, 1024, 512, 128)
"""Up to about here, launching a pass takes longer than computing it."""
GRAPH_SEQUENCES, GRAPH_RUNS = 64, 16


@dataclass(frozen=True)
class Activations:
    hidden: torch.Tensor
    backward: Callable[[torch.Tensor], object]
    """Takes the gradient of `hidden`."""


def _inputs(tokens: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.stack([tokens, positions_in(lengths)], axis=1).astype(np.int64)


def _layers(
    decoder: Decoder, inputs: torch.Tensor, routing: Routing, packing: Packing, recompute: bool
) -> torch.Tensor:
    return decoder(*inputs.unbind(1), routing, lambda _, q, k, v: packed_attention(q, k, v, packing), recompute)


def run_eagerly(
    decoder: Decoder, tokens: np.ndarray, lengths: np.ndarray, runs: Sequence[Run], backward: bool, recompute: bool
) -> Activations:
    device = decoder.device
    inputs, routing, packing = upload(_inputs(tokens, lengths), device), Routing(runs, device), Packing(lengths, device)
    with torch.set_grad_enabled(backward):
        hidden = _layers(decoder, inputs, routing, packing, recompute and backward)
    return Activations(hidden.detach(), hidden.backward)


class GraphedTrunk:
    """Both directions for a fixed count of rows. Tokens, lengths and adapters are data, so any small batch fits."""

    def __init__(self, decoder: Decoder, rows: int, max_rank: int, pool: "torch.cuda._POOL_HANDLE") -> None:
        device = decoder.device
        self._inputs = torch.zeros(rows, 2, dtype=torch.int64, device=device)
        self._routing = FixedRouting(rows, GRAPH_RUNS, max_rank, device)
        self._packing = FixedPacking(rows, GRAPH_SEQUENCES + 1, device)
        self._packing.update(np.array([rows]))
        self._grad = torch.zeros(rows, decoder.arch.hidden_size, device=device, dtype=decoder.dtype)
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.enable_grad():
            _layers(decoder, self._inputs, self._routing, self._packing, False).backward(self._grad)  # Compiles.
            with torch.cuda.graph(self._forward, pool):
                hidden = _layers(decoder, self._inputs, self._routing, self._packing, False)
            with torch.cuda.graph(self._backward, pool):
                hidden.backward(self._grad)
        self._hidden = hidden.detach()

    def holds(self, lengths: np.ndarray, runs: Sequence[Run]) -> bool:
        if any(adapter and adapter.matrix.shape[1] > self._routing.rank for adapter, _ in runs):
            return False  # A model that was recovered after `max_lora_rank` was lowered.
        return lengths.sum() <= len(self._inputs) and len(lengths) <= GRAPH_SEQUENCES and len(runs) <= GRAPH_RUNS

    def run(self, tokens: np.ndarray, lengths: np.ndarray, runs: Sequence[Run]) -> Activations:
        """Spare rows form one more sequence, on the base model. The result lasts until any graph is replayed."""
        refill(self._inputs, _inputs(tokens, lengths))
        self._packing.update(np.append(lengths, len(self._inputs) - len(tokens)))
        self._routing.update(runs)
        self._forward.replay()
        return Activations(self._hidden[: len(tokens)], self._run_backward)

    def release_adapters(self) -> None:
        """Empty the routing, which would keep the last batch's adapters in memory until this graph is next used."""
        self._routing.update([])

    def _run_backward(self, grad: torch.Tensor) -> None:
        self._grad[: len(grad)] = grad
        self._backward.replay()


def capture_graphs(decoder: Decoder, max_tokens: int, max_rank: int) -> list[GraphedTrunk]:
    """Smallest first. They are captured largest first, so that all fit into the first one's memory."""
    pool = torch.cuda.graph_pool_handle()
    return [GraphedTrunk(decoder, rows, max_rank, pool) for rows in GRAPH_TOKENS if rows <= max_tokens][::-1]
