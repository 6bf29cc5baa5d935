"""The `Runner` for the torch decoder: its KV cache, and the snapshots' adapters."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from tinsmith.errors import UserError
from tinsmith.kernels import upload
from tinsmith.kernels.paged_attention import KVCache, Spans, prefill_attention
from tinsmith.kernels.routing import SMALL_BATCH, Routing, Run
from tinsmith.models.adapter import Adapter
from tinsmith.models.decoder import Decoder
from tinsmith.protocol.sampling import PromptScores
from tinsmith.samplers.builtin.decode import DecodeSteps
from tinsmith.samplers.builtin.graphs import Graphs
from tinsmith.samplers.builtin.runner import BASE, Batch, Drawn, Limits, Piece
from tinsmith.samplers.builtin.scoring import score_prompt
from tinsmith.weights.parameters import ModelSpec


class TorchRunner:
    def __init__(self, decoder: Decoder, limits: Limits, max_rank: int, graphs: Graphs | None = None) -> None:
        self.limits, self._decoder = limits, decoder
        self._cache = KVCache(decoder.arch, limits.pages + 1, limits.page_size, decoder.device, decoder.dtype)
        self._steps = DecodeSteps(decoder, self._cache, limits, max_rank, graphs)
        self._adapters: dict[int, Adapter] = {}
        self._resident: OrderedDict[int, Adapter] = OrderedDict()
        """The adapters on the device, the one used longest ago first."""

    def warm_up(self) -> None:
        """Compile the kernels and capture the graphs now, so that no request waits for that."""
        self._steps.warm_up()
        decoder = self._decoder
        adapter = Adapter(decoder.arch, ModelSpec(rank=1), decoder.device, decoder.dtype)
        for rows in (SMALL_BATCH, SMALL_BATCH + 1):
            spare_pages = np.full(rows, self.limits.pages, np.int32)
            self._forward([Piece(BASE, np.zeros(rows, np.int32), 0, spare_pages)], [(adapter, rows)])

    def publish(self, snapshot: int, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> int:
        if spec.head != "logits":
            raise UserError("A value model gives no logits, so it cannot be sampled from.")
        if not spec.is_lora:
            raise UserError("The built-in sampler takes LoRA adapters only; train with a rank above 0.")
        adapter = Adapter(self._decoder.arch, spec, self._decoder.device, self._decoder.dtype)
        adapter.write(tensors)
        self._adapters[snapshot] = adapter
        self._route([(snapshot, 0)])
        return BASE

    def drop(self, snapshot: int) -> None:
        del self._adapters[snapshot]
        self._resident.pop(snapshot, None)
        self._steps.release_adapters()

    def prefill(self, pieces: Sequence[Piece]) -> list[PromptScores | None]:
        runs = self._route([(piece.snapshot, len(piece.tokens)) for piece in pieces])
        states = self._forward(pieces, runs).split([count for _, count in runs])
        return [
            score_prompt(self._decoder, adapter, hidden[-len(scoring.next_tokens) :], scoring)
            if (scoring := piece.scoring)
            else None
            for piece, (adapter, _), hidden in zip(pieces, runs, states, strict=True)
        ]

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._cache.copy_pages(*upload(np.array([sources, targets], np.int64), self._decoder.device))

    def decode(self, batch: Batch) -> Callable[[], Drawn]:
        return self._steps.launch(batch, self._route(batch.runs))

    def sleep(self) -> None:
        self._cache.free()

    def _forward(self, pieces: Sequence[Piece], runs: Sequence[Run]) -> torch.Tensor:
        device, page_counts = self._decoder.device, np.array([len(piece.pages) for piece in pieces])
        spans = Spans(
            starts=np.array([piece.start for piece in pieces]),
            counts=np.array([len(piece.tokens) for piece in pieces]),
            pages=np.concatenate([piece.pages for piece in pieces]),
            page_starts=np.cumsum(page_counts) - page_counts,
        )
        tokens, positions = upload(np.stack([np.concatenate([p.tokens for p in pieces]), spans.positions]), device)
        return self._decoder.hidden(tokens, positions, Routing(runs, device), prefill_attention(self._cache, spans))

    def _route(self, runs: Sequence[tuple[int, int]]) -> list[Run]:
        """Bring these snapshots' adapters to the device, in place of those that have been idle longest."""
        needed = {snapshot: self._adapters[snapshot] for snapshot, _ in runs if snapshot != BASE}
        for snapshot, adapter in needed.items():
            self._resident[snapshot] = adapter
            self._resident.move_to_end(snapshot)
        while len(self._resident) > self.limits.snapshots:
            self._resident.popitem(last=False)[1].move(torch.device("cpu"))
        for adapter in needed.values():
            adapter.move(self._decoder.device)
        return [(needed.get(snapshot), count) for snapshot, count in runs]
