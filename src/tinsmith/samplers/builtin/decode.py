"""One decode step, from the upload of a batch to the download of its tokens, over buffers that never move."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tinsmith.kernels import download, exact, upload, uses_triton
from tinsmith.kernels.delta_net import CachedDeltaNet
from tinsmith.kernels.delta_net_common import StateCache, StateSpans
from tinsmith.kernels.paged_attention import ReferenceAttention
from tinsmith.kernels.paged_attention_common import KVCache, Spans
from tinsmith.kernels.routing import FixedRouting, Routing, Run
from tinsmith.kernels.sampling import as_in_training, draw, top_logits
from tinsmith.kernels.sampling_common import Draws, Masses, inverse_temperature
from tinsmith.models.blocks import Attend, Recur
from tinsmith.models.decoder import Decoder
from tinsmith.protocol.sampling import TokenScores
from tinsmith.samplers.builtin.graphs import Graphs
from tinsmith.samplers.builtin.redraw import redraw
from tinsmith.samplers.builtin.routes import RouteCache
from tinsmith.samplers.builtin.runner import LAST_DRAWN, DecodeBatch, DecodeOutput, FinishLaunch, Limits, LogitEdits

FEW_RUNS = 3
"""Routing tables come in two sizes, as each unused entry costs a little in every LoRA kernel."""
LONGS = ("keys", "slots")
"""The int64 columns of `Inputs`."""
WORDS = ("tokens", "positions", "page_starts", "top_k", "states", "rotary_positions")
"""Its int32 columns."""
FLOATS = ("temperature", "top_p")
"""Its float32 columns."""


def bucket_of(rows: int) -> int:
    """The batch size that a step is padded to: a power of two up to 16, and then a multiple of 16 or of 32."""
    if rows <= 16:
        return 1 << (rows - 1).bit_length()
    multiple = 16 if rows <= 256 else 32
    return math.ceil(rows / multiple) * multiple


class Inputs:
    """A `DecodeBatch` on the device, in one int32 buffer that is filled by one copy.

    The buffer starts with a header, which has a column for each of `LONGS`, `WORDS` and `FLOATS`. The page lists
    follow. The first of those is for the rows of padding, and has only the spare page.
    """

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._page_size = limits.page_size
        self._rows = max(16, bucket_of(limits.max_sequences))
        self._header_size = (2 * len(LONGS) + len(WORDS) + len(FLOATS)) * self._rows
        most_pages = limits.max_sequences * math.ceil(limits.max_tokens / limits.page_size)
        self._buffer = torch.zeros(self._header_size + 1 + most_pages, dtype=torch.int32, device=device)
        self.columns = self._columns_of(self._buffer)
        self.pages = self._buffer[self._header_size :]

        # A row of padding draws greedily into a spare slot, and caches its one token in the spare page and state.
        self._padding = torch.zeros(self._header_size + 1, dtype=torch.int32)
        self._columns_of(self._padding)["slots"][:] = limits.max_sequences
        self._columns_of(self._padding)["states"][:] = limits.states
        self._padding[-1] = limits.pages
        self._buffer[: len(self._padding)] = self._padding

        self._staging = torch.zeros_like(self._padding)
        self._staged_columns = {name: column.numpy() for name, column in self._columns_of(self._staging).items()}

    def upload(self, batch: DecodeBatch) -> None:
        rows, width = batch.pages.shape
        values = {
            "keys": batch.keys.view(np.int64),
            "slots": batch.slots,
            "tokens": batch.tokens,
            "positions": batch.positions,
            "page_starts": 1 + width * np.arange(rows),
            "top_k": batch.top_k,
            "states": 0 if batch.states is None else batch.states,
            "rotary_positions": batch.positions if batch.rotary_positions is None else batch.rotary_positions,
            "temperature": batch.temperature,
            "top_p": batch.top_p,
        }
        self._staging.copy_(self._padding)
        for name, column in self._staged_columns.items():
            column[:rows] = values[name]
        source = torch.empty(len(self._staging) + rows * width, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        np.concatenate([self._staging.numpy(), batch.pages.ravel()], out=source.numpy())
        self._buffer[: len(source)].copy_(source, non_blocking=True)

    def cache_slots(self, rows: int) -> Tensor:
        """Where the first rows' tokens go in the cache."""
        positions = self.columns["positions"][:rows].long()
        pages = self.pages[self.columns["page_starts"][:rows] + positions // self._page_size]
        return pages.long() * self._page_size + positions % self._page_size

    def _columns_of(self, buffer: Tensor) -> dict[str, Tensor]:
        """Views of a buffer's header, each in its own type."""
        table = buffer[: self._header_size].view(-1, self._rows)
        longs, words, floats = table.split([2 * len(LONGS), len(WORDS), len(FLOATS)])
        columns = dict(zip(LONGS, longs.view(torch.int64).view(len(LONGS), -1), strict=True))
        columns.update(zip(WORDS, words, strict=True))
        columns.update(zip(FLOATS, floats.view(torch.float32), strict=True))
        return columns


class DecodeSteps:
    """Launches the decode steps of one decoder.

    With Triton, a batch is padded to one of a few sizes. Its inputs and outputs are in buffers that never move, so
    that each size can be a CUDA graph. The caches must have a spare page and state after those of `limits`.
    """

    def __init__(
        self,
        decoder: Decoder,
        cache: KVCache,
        limits: Limits,
        max_rank: int,
        graphs: Graphs | None,
        states: StateCache | None = None,
        routes: RouteCache | None = None,
    ) -> None:
        device = decoder.device
        rows = bucket_of(limits.max_sequences)
        self._decoder = decoder
        self._cache = cache
        self._states = states
        self._routes = routes
        self._limits = limits
        self._max_rank = max_rank
        self._graphs = graphs
        self._inputs = Inputs(limits, device)
        self._last_drawn = torch.zeros(limits.max_sequences + 1, dtype=torch.int32, device=device)
        """By slot, so that a step can be launched before the host has read the one before."""
        self._results = torch.zeros(2, rows, dtype=torch.int32, device=device)
        """The tokens and the bits of their logprobs, so that one copy downloads both."""
        self._tokens = self._results[0]
        self._logprobs = self._results[1].view(torch.float32)
        self._hidden = torch.zeros(rows, decoder.arch.hidden_size, dtype=decoder.dtype, device=device)
        self._routings: dict[tuple[int, int], FixedRouting] = {}
        """By padded size and the most runs that each takes."""

    def allocate(self) -> None:
        """Make the caches anew, if they were freed."""
        self._cache.allocate()
        if self._states is not None:
            self._states.allocate()

    def warm_up(self) -> None:
        """Capture the usual graphs, on padding alone. The largest comes first, so that the others fit in its memory."""
        self.allocate()
        sizes = {bucket_of(rows) for rows in range(1, self._limits.max_sequences + 1)}
        for rows in sorted(sizes, reverse=True):
            self._run_padded(rows, self._fixed_routing(rows, FEW_RUNS))

    def launch(self, batch: DecodeBatch, runs: Sequence[Run]) -> Callable[[], DecodeOutput]:
        """Start a step, and return a function that waits for its output."""
        logits = self._start(batch, runs, keep_logits=batch.top_k_logprobs > 0)
        return self._report(batch, logits)

    def launch_steered(self, batch: DecodeBatch, runs: Sequence[Run]) -> FinishLaunch:
        """The step runs as any other does. Its steered rows are then drawn again, over what it drew for them."""
        logits = self._start(batch, runs, keep_logits=True)
        assert logits is not None

        def finish_launch(all_edits: Sequence[LogitEdits]) -> Callable[[], DecodeOutput]:
            columns = self._inputs.columns
            for edits in all_edits:
                rows = upload(edits.rows, logits.device).long()
                draws = Draws(*(columns[name][rows] for name in Draws._fields))
                tokens, logprobs = redraw(logits[rows], draws, edits)
                if exact.ENABLED:
                    logprobs = as_in_training(logits[rows], tokens, draws.temperature, logprobs)
                self._last_drawn[columns["slots"][rows]] = tokens
                self._tokens[rows] = tokens
                self._logprobs[rows] = logprobs
            return self._report(batch, logits)

        return finish_launch

    def _start(self, batch: DecodeBatch, runs: Sequence[Run], keep_logits: bool) -> Tensor | None:
        """Run the model, and draw into the output buffers."""
        rows = len(batch.slots)
        self.allocate()
        self._inputs.upload(batch)
        if (batch.tokens != LAST_DRAWN).any():
            self._take_given_tokens(rows)
        logits = None
        if uses_triton(self._decoder.device):
            padded_rows = bucket_of(rows)
            routing = self._routing(padded_rows, runs)
            self._run_padded(padded_rows, routing)
            if keep_logits:  # Computed again, since keeping every graph's logits would take gigabytes.
                logits, _ = self._logits(self._hidden[:padded_rows], routing)
        else:
            page_starts = batch.pages.shape[1] * np.arange(rows)
            spans = Spans(batch.positions, np.ones(rows, np.int64), batch.pages.ravel(), page_starts)
            recur = None
            if self._states is not None and batch.states is not None:
                recur = CachedDeltaNet(self._states, StateSpans(spans.starts, spans.counts, batch.states, batch.states))
            attend = ReferenceAttention(self._cache, spans)
            logits = self._compute(rows, Routing(runs, self._decoder.device), attend, recur)
        return logits

    def _take_given_tokens(self, rows: int) -> None:
        """A sequence's first step goes on from a token that the host gives. That counts as its last drawn one."""
        slots = self._inputs.columns["slots"][:rows]
        given = self._inputs.columns["tokens"][:rows]
        self._last_drawn[slots] = torch.where(given == LAST_DRAWN, self._last_drawn[slots], given)

    def _report(self, batch: DecodeBatch, logits: Tensor | None) -> Callable[[], DecodeOutput]:
        rows = len(batch.slots)
        results = [self._results]
        if batch.top_k_logprobs:
            assert logits is not None
            results += self._top_logprobs(logits[:rows], batch.top_k_logprobs)
        wait_for_results = download(*results)

        def wait() -> DecodeOutput:
            (tokens, logprobs), *top_k = wait_for_results()
            return DecodeOutput(tokens[:rows], logprobs[:rows].view(np.float32), TokenScores(*top_k) if top_k else None)

        return wait

    def release_adapters(self) -> None:
        """Empty the routing tables, or a batch size that is rarely used would keep a dropped adapter in memory."""
        for routing in self._routings.values():
            routing.update([])

    def _routing(self, rows: int, runs: Sequence[Run]) -> Routing:
        if all(adapter is None for adapter, _ in runs):
            return Routing([(None, rows)], self._decoder.device)
        max_runs = FEW_RUNS if len(runs) <= FEW_RUNS else self._limits.snapshots + 1
        routing = self._fixed_routing(rows, max_runs)
        routing.update(runs)
        return routing

    def _fixed_routing(self, rows: int, max_runs: int) -> FixedRouting:
        if (rows, max_runs) not in self._routings:
            self._routings[rows, max_runs] = FixedRouting(rows, max_runs, self._max_rank, self._decoder.device)
        return self._routings[rows, max_runs]

    def _run_padded(self, rows: int, routing: Routing) -> None:
        from tinsmith.kernels.decode_attention_triton import DecodeAttention
        from tinsmith.kernels.delta_net_triton import DecodeDeltaNet

        columns = self._inputs.columns
        where = self._cache, columns["positions"], self._inputs.pages, columns["page_starts"]
        attend = DecodeAttention(*where, self._limits.max_tokens)
        recur = None
        if self._states is not None:
            recur = DecodeDeltaNet(self._states, columns["positions"], columns["states"])

        def work() -> None:
            with attend.step(rows, self._decoder.arch.attentions[0].num_heads):
                self._compute(rows, routing, attend, recur)

        if self._graphs is None:
            work()
            return
        # A graph holds the addresses of its routing's tables. A routing without adapters has none.
        routing_key = routing if routing.rank else None
        self._graphs.run((rows, routing_key), work)

    def _compute(self, rows: int, routing: Routing, attend: Attend, recur: Recur | None = None) -> Tensor:
        """Run the model on the first `rows` of the inputs, and draw into the output buffers. Returns the logits."""
        inputs = {name: column[:rows] for name, column in self._inputs.columns.items()}
        tokens = self._last_drawn[inputs["slots"]]
        forward = partial(self._decoder.hidden, tokens, inputs["rotary_positions"], routing, attend, recur)
        if self._routes is None:
            hidden = forward()
        else:
            with self._routes.recording(self._inputs.cache_slots(rows)) as experts:
                hidden = forward(experts=experts)
        logits, masses = self._logits(hidden, routing)
        drawn, logprobs = draw(logits, Draws(*(inputs[name] for name in Draws._fields)), masses)
        if exact.ENABLED:
            logprobs = as_in_training(logits, drawn, inputs["temperature"], logprobs)
        self._last_drawn.index_copy_(0, inputs["slots"], drawn)
        self._tokens[:rows] = drawn
        self._logprobs[:rows] = logprobs
        self._hidden[:rows] = hidden
        return logits

    def _logits(self, hidden: Tensor, routing: Routing) -> tuple[Tensor, Masses | None]:
        """With their masses, if one kernel gives both."""
        decoder = self._decoder
        if uses_triton(decoder.device) and decoder.shard.size == 1:
            from tinsmith.kernels.step_logits_triton import takes, weighed_logits

            if takes(len(hidden), decoder.unembedding, routing):
                temperature = self._inputs.columns["temperature"]
                return weighed_logits(hidden, decoder.unembedding, decoder.unembedding_site, routing, temperature)
        return decoder.logits(hidden, routing), None

    def _top_logprobs(self, logits: Tensor, count: int) -> list[Tensor]:
        """The ids and logprobs of each row's likeliest tokens."""
        rows = len(logits)
        ids, values = top_logits(logits, count)
        # Logprobs differ from the drawn token's as the scaled logits do, so no normaliser is needed.
        gaps = values - logits.gather(1, self._tokens[:rows, None].long())
        scale = inverse_temperature(self._inputs.columns["temperature"][:rows, None])
        return [ids, gaps * scale + self._logprobs[:rows, None]]
