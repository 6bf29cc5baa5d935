"""What the built-in sampler's scheduler runs on: snapshots, the KV cache, and batches padded to fixed shapes."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from tinsmith.backends.jax import decoding, drawing, kv_cache, state_cache
from tinsmith.backends.jax.adapters import NO_SLOT, AdapterSlots
from tinsmith.backends.jax.decoding import Rows
from tinsmith.backends.jax.devices import room_for
from tinsmith.backends.jax.drawing import Draws, Edits
from tinsmith.backends.jax.kv_cache import KV_ARRAYS, NOWHERE, Cache
from tinsmith.backends.jax.layout import TP, Layout, power_of_two
from tinsmith.backends.jax.stacking import Arrays
from tinsmith.backends.jax.tensors import AdapterTensors, ShardedTensors, zeros
from tinsmith.protocol.sampling import PromptScores, TokenScores
from tinsmith.samplers.builtin.jobs import join_prompt_scores
from tinsmith.samplers.builtin.runner import (
    BASE,
    EDITED_ROWS,
    DecodeBatch,
    DecodeOutput,
    FinishLaunch,
    Limits,
    LogitEdits,
    PrefillChunk,
    Scoring,
    common_window,
)
from tinsmith.samplers.builtin.sizing import room_for_states
from tinsmith.weights.parameters import ModelSpec, at_one_scale, trainable_shapes

PAGES_PER_COPY = 32
STATES_PER_COPY = 8
FEWEST_EDITED_LOGITS = 1024
"""Their number is padded to a power of two, and to at least this, so that few shapes are compiled."""


class _PrefillTile(NamedTuple):
    """Up to a tile of a prefill chunk's tokens, which are one row of a call."""

    chunk: int
    """The chunk's index."""
    offset: int
    tokens: np.ndarray


class JaxRunner:
    """Implements `Runner`: holds the snapshots and the KV cache, and pads each batch to a compiled shape.

    Adapters wait in host memory, and up to `slots` of them are on the device.
    """

    def __init__(self, layout: Layout, base: Arrays, cache_bytes: int, slots: int) -> None:
        arch = layout.arch
        sizes = layout.sizes
        self._layout = layout
        self._whole_models: dict[int, Arrays] = {BASE: base}
        self._adapters: dict[int, tuple[ModelSpec, Arrays]] = {}
        self._adapter_slots = AdapterSlots(layout, layout.dtype, slots)
        self._cache: Cache = []
        room = room_for_states(
            arch.narrowed(layout.mesh.shape[TP]), layout.dtype.itemsize, sizes.decode_sizes[-1], cache_bytes
        )
        max_sequences = room.max_sequences
        self._last_drawn = zeros(layout, (max_sequences,), np.dtype(np.int32))
        affordable_pages = room.page_bytes // kv_cache.page_bytes(layout)
        usable_pages = max_sequences * (arch.context_length // sizes.page + 2)
        self.limits = Limits(
            pages=max(2, min(affordable_pages, usable_pages)),
            page_size=sizes.page,
            max_sequences=max_sequences,
            snapshots=slots,
            prefill_tokens=sizes.prefill_tiles * sizes.tile,
            context_length=arch.context_length,
            overlap=layout.platform != "cpu",
            window=common_window(arch),
            states=room.states,
        )

    def publish(self, snapshot: int, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> int:
        layout = self._layout
        shapes = trainable_shapes(layout.arch, spec)
        copy: AdapterTensors | ShardedTensors
        if spec.is_lora:
            copy = AdapterTensors(layout, shapes, layout.dtype)
        else:
            with room_for("another snapshot of all the weights"):
                copy = ShardedTensors(layout, shapes, layout.dtype, given={})
        for name, tensor in at_one_scale(spec, tensors):
            copy.write(name, tensor)
        if spec.is_lora:
            self._adapters[snapshot] = (spec, copy.arrays)
            return BASE
        self._whole_models[snapshot] = copy.arrays
        return snapshot

    def drop(self, snapshot: int) -> None:
        self._whole_models.pop(snapshot, None)
        self._adapters.pop(snapshot, None)
        self._adapter_slots.forget(snapshot)

    def prefill(self, pieces: Sequence[PrefillChunk]) -> list[PromptScores | None]:
        sizes = self._layout.sizes
        weights, adapter_slots = self._weights([chunk.snapshot for chunk in pieces])
        tiles = [
            _PrefillTile(index, offset, chunk.tokens[offset : offset + sizes.tile])
            for index, chunk in enumerate(pieces)
            for offset in range(0, len(chunk.tokens), sizes.tile)
        ]
        hidden: list[list[np.ndarray]] = [[] for _ in pieces]
        # A chunk comes after any whose pages it reads, so the tiles may be cut into calls anywhere.
        for first in range(0, len(tiles), sizes.prefill_tiles):
            call = tiles[first : first + sizes.prefill_tiles]
            outputs = self._advance(weights, self._prefill_rows(call, pieces, adapter_slots))
            for row, tile in enumerate(call):
                if pieces[tile.chunk].scoring:
                    hidden[tile.chunk].append(np.asarray(outputs)[row, : len(tile.tokens)])
        scores: list[PromptScores | None] = [None] * len(pieces)
        for index, chunk in enumerate(pieces):
            if chunk.scoring:
                scores[index] = self._score(weights, adapter_slots[index], np.concatenate(hidden[index]), chunk.scoring)
        return scores

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        pages = self._cache[:KV_ARRAYS]
        for source_pages, target_pages in _in_batches(sources, targets, PAGES_PER_COPY):
            contents = kv_cache.read_pages(self._layout, pages, source_pages)
            pages = kv_cache.write_pages(self._layout, pages, target_pages, contents)
        self._cache[:KV_ARRAYS] = pages

    def copy_states(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        layout = self._layout
        states = self._allocated_cache()[KV_ARRAYS:]
        batches = _in_batches(sources, targets, STATES_PER_COPY)
        for layer in np.arange(len(layout.arch.delta_nets), dtype=np.int32):
            contents = [state_cache.read_states(layout, states, numbers, layer) for numbers, _ in batches]
            for (_, numbers), content in zip(batches, contents, strict=True):
                states = state_cache.write_states(layout, states, numbers, layer, content)
        self._cache[KV_ARRAYS:] = states

    def decode(self, batch: DecodeBatch) -> Callable[[], DecodeOutput]:
        return self.decode_steered(batch)(())

    def decode_steered(self, batch: DecodeBatch) -> FinishLaunch:
        layout = self._layout
        count = len(batch.slots)
        size = self._size_for(count)
        snapshots, run_lengths = zip(*batch.runs, strict=True)
        weights, adapter_slots = self._weights(snapshots)
        rows = self._empty_rows(size, 1)
        rows.tokens[:count, 0] = batch.tokens
        rows.positions[:count, 0] = batch.positions
        rows.pages[:count, : batch.pages.shape[1]] = batch.pages
        rows.slots[:count] = np.repeat(adapter_slots, run_lengths)
        rows.sequence_slots[:count] = batch.slots
        if rows.states is not None and batch.states is not None:
            rows.states[:count] = batch.states[:, None]
        logits = decoding.output_layer(layout, weights, self._advance(weights, rows), rows.slots)
        return partial(self._draw, batch, logits, rows.sequence_slots)

    def _draw(
        self, batch: DecodeBatch, logits: jax.Array, sequence_slots: np.ndarray, all_edits: Sequence[LogitEdits]
    ) -> Callable[[], DecodeOutput]:
        layout = self._layout
        count = len(batch.slots)
        draws = _draws(len(logits), batch.keys, batch.temperature, batch.top_k, batch.top_p)
        truncate = bool(((batch.top_k > 0) | (batch.top_p < 1)).any())
        if all_edits:
            edited = logits
            for edits in all_edits:
                edited = drawing.edit(layout, edited, draws.temperature, _padded_edits(edits, len(logits)))
            tokens, _ = drawing.draw(layout, edited, draws, truncate)
            logprobs = drawing.drawn_logprobs(layout, logits, draws.temperature, tokens)
        else:
            tokens, logprobs = drawing.draw(layout, logits, draws, truncate)
        self._last_drawn = drawing.remember(layout, self._last_drawn, sequence_slots, tokens)
        results = [tokens, logprobs]
        if batch.top_k_logprobs:
            results += self._top_logprobs(logits, draws.temperature, batch.top_k_logprobs)
        for array in results:
            array.copy_to_host_async()

        def wait() -> DecodeOutput:
            tokens, logprobs, *top_k = (np.asarray(array)[:count] for array in results)
            return DecodeOutput(tokens, logprobs, TokenScores(*top_k) if top_k else None)

        return wait

    def sleep(self) -> None:
        self._cache = []

    def _weights(self, snapshots: Sequence[int]) -> tuple[Arrays, list[int]]:
        """The base weights that these snapshots share, with their adapters in slots; and the slot of each."""
        self._adapter_slots.fit(spec for spec, _ in self._adapters.values())
        adapters = {}
        for snapshot in snapshots:
            if snapshot in self._adapters:
                spec, arrays = self._adapters[snapshot]
                adapters[snapshot] = (arrays, spec.scale)
        slots = self._adapter_slots.place(adapters)
        base = self._whole_models.get(snapshots[0], self._whole_models[BASE])
        return base | self._adapter_slots.arrays, [slots.get(snapshot, NO_SLOT) for snapshot in snapshots]

    def _empty_rows(self, count: int, tokens: int) -> Rows:
        pages_per_sequence = -(-self.limits.max_tokens // self.limits.page_size)
        return Rows(
            tokens=np.zeros((count, tokens), np.int32),
            positions=np.full((count, tokens), -1, np.int32),
            pages=np.zeros((count, pages_per_sequence), np.int32),
            slots=np.full(count, NO_SLOT, np.int32),
            sequence_slots=np.full(count, NOWHERE, np.int32),
            states=np.zeros((count, 2), np.int32) if self.limits.states else None,
        )

    def _prefill_rows(
        self, tiles: Sequence[_PrefillTile], chunks: Sequence[PrefillChunk], adapter_slots: Sequence[int]
    ) -> Rows:
        rows = self._empty_rows(self._layout.sizes.prefill_tiles, self._layout.sizes.tile)
        for row, tile in enumerate(tiles):
            chunk = chunks[tile.chunk]
            count = len(tile.tokens)
            rows.tokens[row, :count] = tile.tokens
            rows.positions[row, :count] = chunk.start + tile.offset + np.arange(count)
            rows.pages[row, : len(chunk.pages)] = chunk.pages
            rows.slots[row] = adapter_slots[tile.chunk]
            if rows.states is not None:
                source = chunk.target_state if tile.offset else chunk.source_state
                rows.states[row] = source, chunk.target_state
        return rows

    def _allocated_cache(self) -> Cache:
        if not self._cache:
            self._cache = kv_cache.allocate(self._layout, self.limits.pages)
            self._cache += state_cache.allocate(self._layout, self.limits.states)
        return self._cache

    def _advance(self, weights: Arrays, rows: Rows) -> jax.Array:
        hidden, self._cache = decoding.advance(self._layout, weights, self._allocated_cache(), self._last_drawn, rows)
        return hidden

    def _size_for(self, count: int) -> int:
        """The smallest compiled size that holds `count` rows."""
        return next(size for size in self._layout.sizes.decode_sizes if size >= count)

    def _top_logprobs(self, logits: jax.Array, temperature: np.ndarray, count: int) -> tuple[jax.Array, jax.Array]:
        """The ids and logprobs of at least `count` of each row's likeliest tokens."""
        columns = min(power_of_two(count), logits.shape[1])
        return drawing.top_logprobs(self._layout, logits, temperature, columns)

    def _score(self, weights: Arrays, adapter_slot: int, hidden: np.ndarray, scoring: Scoring) -> PromptScores:
        """Score a chunk's last tokens, in batches of a size that decoding has compiled."""
        count = len(scoring.next_tokens)
        scored = hidden[-count:, None]
        size = self._size_for(min(count, self.limits.max_sequences))
        adapter_slots = np.full(size, adapter_slot, np.int32)
        parts = []
        for first in range(0, count, size):
            rows = slice(first, first + size)
            logits = decoding.output_layer(self._layout, weights, _padded(scored[rows], size), adapter_slots)
            parts.append(self._score_rows(logits, scoring, rows))
        return join_prompt_scores(parts)

    def _score_rows(self, logits: jax.Array, scoring: Scoring, rows: slice) -> PromptScores:
        wanted = scoring.wanted
        next_tokens = scoring.next_tokens[rows, None]
        count = len(next_tokens)
        top_k = None
        if wanted.top_k:
            ids, logprobs = self._top_logprobs(logits, np.zeros(len(logits), np.float32), wanted.top_k)
            top_k = TokenScores(np.asarray(ids)[:count, : wanted.top_k], np.asarray(logprobs)[:count, : wanted.top_k])
        alternatives = None
        if wanted.alternatives:
            alternatives = self._draw_alternatives(logits, scoring.keys[rows], scoring.temperature)
        targets = None
        if wanted.targets is not None:
            targets = self._target_logprobs(logits, wanted.targets[rows])
        return PromptScores(self._target_logprobs(logits, next_tokens)[:, 0], top_k, targets, alternatives)

    def _target_logprobs(self, logits: jax.Array, targets: np.ndarray) -> np.ndarray:
        count, width = targets.shape
        padded = np.full((len(logits), power_of_two(width)), -1, np.int32)
        padded[:count, :width] = targets
        return np.asarray(drawing.target_logprobs(self._layout, logits, padded))[:count, :width]

    def _draw_alternatives(self, logits: jax.Array, keys: np.ndarray, temperature: float) -> TokenScores:
        """A token for each of the `keys`, which are [rows, alternatives]."""
        count = len(keys)
        columns = []
        for column in keys.T:
            draws = _draws(len(logits), column, np.full(count, temperature), np.zeros(count), np.ones(count))
            columns.append(drawing.draw(self._layout, logits, draws, False))
        tokens, logprobs = zip(*jax.device_get(columns), strict=True)
        return TokenScores(np.stack(tokens, axis=1)[:count], np.stack(logprobs, axis=1)[:count])


def least_of_processes(own: int) -> int:
    return int(multihost_utils.process_allgather(np.int32(own)).min())


def _padded_edits(edits: LogitEdits, step_rows: int) -> Edits:
    """Padding points past the last row, where writes are dropped."""
    rows = min(step_rows, EDITED_ROWS)
    cells = power_of_two(max(len(edits.tokens), FEWEST_EDITED_LOGITS))
    return Edits(
        rows=_padded(edits.rows, rows, step_rows),
        min_p=_padded(edits.min_p, rows),
        allowed=None if edits.allowed is None else _padded(edits.allowed, rows),
        owners=_padded(edits.owners, cells, rows),
        tokens=_padded(edits.tokens, cells),
        bias=_padded(edits.bias, cells),
        divisor=_padded(edits.divisor, cells, 1),
        penalty=_padded(edits.penalty, cells),
    )


def _draws(size: int, keys: np.ndarray, temperature: np.ndarray, top_k: np.ndarray, top_p: np.ndarray) -> Draws:
    key_words = np.ascontiguousarray(keys).view(np.uint32).reshape(-1, 2)
    return Draws(
        keys=_padded(key_words, size),
        temperature=_padded(temperature.astype(np.float32), size),
        top_k=_padded(top_k.astype(np.int32), size),
        top_p=_padded(top_p.astype(np.float32), size),
    )


def _in_batches(sources: Sequence[int], targets: Sequence[int], size: int) -> list[np.ndarray]:
    """Each is [2, size]: some sources and their targets, padded with -1."""
    pairs = np.array([sources, targets], np.int32).T
    return [_padded(pairs[first : first + size], size, -1).T for first in range(0, len(pairs), size)]


def _padded(array: np.ndarray, rows: int, filler: int = 0) -> np.ndarray:
    padded = np.full((rows, *array.shape[1:]), filler, array.dtype)
    padded[: len(array)] = array
    return padded
