"""One decode step, from the upload of a batch to the download of its tokens, over buffers that never move."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tinsmith.kernels import uses_triton
from tinsmith.kernels.paged_attention import ReferenceAttention
from tinsmith.kernels.paged_attention_common import KVCache, Spans
from tinsmith.kernels.routing import FixedRouting, Routing, Run
from tinsmith.kernels.sampling import draw, top_logits
from tinsmith.kernels.sampling_common import Draws, inverse_temperature
from tinsmith.models.blocks import Attend
from tinsmith.models.decoder import Decoder
from tinsmith.protocol.sampling import TokenScores
from tinsmith.samplers.builtin.graphs import Graphs
from tinsmith.samplers.builtin.runner import DecodeBatch, DecodeOutput, Limits

FEW_RUNS = 3
"""Routing tables come in two sizes, as each unused entry costs a little in every LoRA kernel."""
WORDS = ("slots", "tokens", "positions", "page_starts", "top_k")
FLOATS = ("temperature", "top_p")


def bucket_of(rows: int) -> int:
    """The batch size that a step is padded to."""
    step = 1 << (rows - 1).bit_length() if rows <= 16 else 16 if rows <= 256 else 32
    return -(-rows // step) * step


class Inputs:
    """A batch on the device. It is one buffer, filled by one copy: a column for each field, then the page lists."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._rows = max(16, bucket_of(limits.max_sequences))
        self._header = (2 + len(WORDS) + len(FLOATS)) * self._rows
        most_pages = limits.max_sequences * -(-limits.max_tokens // limits.page_size)
        self._buffer = torch.zeros(self._header + 1 + most_pages, dtype=torch.int32, device=device)
        self.columns, self.pages = self._split(self._buffer), self._buffer[self._header :]

        # A row of padding draws greedily into a spare seat, and caches its one token in a spare page.
        self._padding = torch.zeros(self._header + 1, dtype=torch.int32)
        self._split(self._padding)["slots"][:] = limits.max_sequences
        self._padding[-1] = limits.pages
        self._staging = torch.zeros_like(self._padding)
        self._host = {name: column.numpy() for name, column in self._split(self._staging).items()}
        self._buffer[: len(self._padding)] = self._padding

    def upload(self, batch: DecodeBatch) -> None:
        rows, width = batch.pages.shape
        derived = {"keys": batch.keys.view(np.int64), "page_starts": 1 + width * np.arange(rows)}
        self._staging.copy_(self._padding)
        for name, column in self._host.items():
            column[:rows] = derived[name] if name in derived else getattr(batch, name)
        source = torch.empty(len(self._staging) + rows * width, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        np.concatenate([self._staging.numpy(), batch.pages.ravel()], out=source.numpy())
        self._buffer[: len(source)].copy_(source, non_blocking=True)

    def _split(self, buffer: Tensor) -> dict[str, Tensor]:
        table = buffer[: self._header].view(-1, self._rows)
        words, floats = table[2:].split([len(WORDS), len(FLOATS)])
        columns = zip(WORDS + FLOATS, (*words, *floats.view(torch.float32)), strict=True)
        return {"keys": table[:2].view(-1).view(torch.int64), **dict(columns)}


class DecodeSteps:
    """The cache must have a spare page after those of `limits`."""

    def __init__(self, decoder: Decoder, cache: KVCache, limits: Limits, max_rank: int, graphs: Graphs | None) -> None:
        device, rows = decoder.device, bucket_of(limits.max_sequences)
        self._decoder, self._cache, self._limits, self._max_rank, self._graphs = (
            decoder, cache, limits, max_rank, graphs,
        )  # fmt: skip
        self._inputs = Inputs(limits, device)
        self._last_drawn = torch.zeros(limits.max_sequences + 1, dtype=torch.int32, device=device)
        self._tokens = torch.zeros(rows, dtype=torch.int32, device=device)
        self._logprobs = torch.zeros(rows, dtype=torch.float32, device=device)
        self._hidden = torch.zeros(rows, decoder.arch.hidden_size, dtype=decoder.dtype, device=device)
        self._routings: dict[tuple[int, int], FixedRouting] = {}

    def warm_up(self) -> None:
        """Capture the usual graphs, on padding alone. The largest comes first, so that the others fit in its memory."""
        self._cache.allocate()
        for rows in sorted({bucket_of(rows + 1) for rows in range(self._limits.max_sequences)}, reverse=True):
            self._run_padded(rows, self._fixed_routing(rows, FEW_RUNS))

    def launch(self, batch: DecodeBatch, runs: Sequence[Run]) -> Callable[[], DecodeOutput]:
        rows = len(batch.slots)
        self._cache.allocate()
        self._inputs.upload(batch)
        if uses_triton(self._decoder.device):
            padded, logits = bucket_of(rows), None
            routing = self._routing(padded, runs)
            self._run_padded(padded, routing)
        else:
            padded, routing = rows, Routing(runs, self._decoder.device)
            page_starts = batch.pages.shape[1] * np.arange(rows)
            spans = Spans(batch.positions, np.ones(rows, np.int64), batch.pages.ravel(), page_starts)
            logits = self._compute(rows, routing, ReferenceAttention(self._cache, spans))
        results = [self._tokens[:rows], self._logprobs[:rows]]
        if batch.top_k_logprobs:
            if logits is None:  # Computed again, since keeping every graph's logits would take gigabytes.
                logits = self._decoder.logits(self._hidden[:padded], routing)
            results += self._top_logprobs(logits[:rows], batch.top_k_logprobs)
        return _download(results)

    def release_adapters(self) -> None:
        """Empty the routing tables, or a batch size that is rarely used would keep a dropped adapter in memory."""
        for routing in self._routings.values():
            routing.update([])

    def _routing(self, rows: int, runs: Sequence[Run]) -> Routing:
        if not any(adapter for adapter, _ in runs):
            return Routing([(None, rows)], self._decoder.device)
        routing = self._fixed_routing(rows, FEW_RUNS if len(runs) <= FEW_RUNS else self._limits.snapshots + 1)
        routing.update(runs)
        return routing

    def _fixed_routing(self, rows: int, max_runs: int) -> FixedRouting:
        if (rows, max_runs) not in self._routings:
            self._routings[rows, max_runs] = FixedRouting(rows, max_runs, self._max_rank, self._decoder.device)
        return self._routings[rows, max_runs]

    def _run_padded(self, rows: int, routing: Routing) -> None:
        from tinsmith.kernels.paged_attention_triton import DecodeAttention

        columns = self._inputs.columns
        attend = DecodeAttention(self._cache, columns["positions"], self._inputs.pages, columns["page_starts"])
        work = partial(self._compute, rows, routing, attend)
        if self._graphs:
            self._graphs.run((rows, routing if routing.rank else None), work)
        else:
            work()

    def _compute(self, rows: int, routing: Routing, attend: Attend) -> Tensor:
        inputs = {name: column[:rows] for name, column in self._inputs.columns.items()}
        seats = inputs["slots"].long()
        tokens = torch.where(inputs["tokens"] < 0, self._last_drawn[seats], inputs["tokens"])
        hidden = self._decoder.hidden(tokens, inputs["positions"], routing, attend)
        logits = self._decoder.logits(hidden, routing)
        drawn, logprobs = draw(logits, Draws(*(inputs[name] for name in Draws._fields)))
        self._last_drawn.index_copy_(0, seats, drawn)
        self._tokens[:rows], self._logprobs[:rows], self._hidden[:rows] = drawn, logprobs, hidden
        return logits

    def _top_logprobs(self, logits: Tensor, count: int) -> list[Tensor]:
        """Logprobs differ from the drawn token's as the scaled logits do, so no normaliser is needed."""
        rows = len(logits)
        ids, values = top_logits(logits, count)
        gaps = values - logits.gather(1, self._tokens[:rows, None].long())
        scale = inverse_temperature(self._inputs.columns["temperature"][:rows, None])
        return [ids, gaps * scale + self._logprobs[:rows, None]]


def _download(results: list[Tensor]) -> Callable[[], DecodeOutput]:
    """Start copying to the host. Waiting for that does not wait for what is launched after it."""
    copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in results]
    arrived = torch.cuda.current_stream(results[0].device).record_event() if results[0].is_cuda else None

    def wait() -> DecodeOutput:
        if arrived is not None:
            arrived.synchronize()
        tokens, logprobs, *top_k = (copy.numpy().copy() for copy in copies)
        return DecodeOutput(tokens, logprobs, TokenScores(*top_k) if top_k else None)

    return wait
