"""What the built-in sampler's scheduler runs on: snapshots, the KV cache, and batches padded to fixed shapes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from tinsmith.backends.jax import attention, decoding, drawing
from tinsmith.backends.jax.adapters import NO_SLOT, Bank
from tinsmith.backends.jax.decoding import NOWHERE, Cache, Rows
from tinsmith.backends.jax.devices import room_for
from tinsmith.backends.jax.drawing import Draws
from tinsmith.backends.jax.layout import TP, Layout, power_of_two
from tinsmith.backends.jax.tensors import AdapterTensors, Arrays, ShardedTensors, zeros
from tinsmith.protocol.sampling import PromptScores, TokenScores
from tinsmith.samplers.builtin.jobs import join_prompt_scores
from tinsmith.samplers.builtin.runner import BASE, DecodeBatch, DecodeOutput, Limits, PrefillChunk, Scoring
from tinsmith.weights.parameters import ModelSpec, trainable_shapes

PAGES_PER_COPY = 32


class JaxRunner:
    """Implements `Runner`. Adapters wait in host memory, and those in use are in a bank of `slots` on the device."""

    def __init__(self, layout: Layout, base: Arrays, cache_bytes: int, slots: int) -> None:
        arch, sizes = layout.arch, layout.sizes
        self._layout = layout
        self._whole: dict[int, Arrays] = {BASE: base}
        self._adapters: dict[int, tuple[ModelSpec, Arrays]] = {}
        self._bank = Bank(layout, layout.dtype, slots)
        self._cache: Cache = []
        seats, heads = sizes.decode_sizes[-1], layout.kv_heads // layout.mesh.shape[TP]
        self._last_drawn = zeros(layout, (seats,), np.dtype(np.int32))
        page_bytes = 2 * arch.num_layers * sizes.page * heads * arch.head_dim * layout.dtype.itemsize
        pages = max(2, min(cache_bytes // page_bytes, seats * (arch.context_length // sizes.page + 2)))
        overlap = layout.platform != "cpu"
        self.limits = Limits(
            pages, sizes.page, seats, slots, sizes.prefill_tiles * sizes.tile, arch.context_length, overlap
        )

    def publish(self, snapshot: int, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> int:
        arguments = self._layout, trainable_shapes(self._layout.arch, spec), self._layout.dtype
        with room_for("another snapshot of all the weights"):
            copy = AdapterTensors(*arguments) if spec.is_lora else ShardedTensors(*arguments, given={})
        for name, tensor in tensors:
            copy.write(name, tensor)
        if spec.is_lora:
            self._adapters[snapshot] = spec, copy.arrays
            return BASE
        self._whole[snapshot] = copy.arrays
        return snapshot

    def drop(self, snapshot: int) -> None:
        self._whole.pop(snapshot, None)
        self._adapters.pop(snapshot, None)
        self._bank.forget(snapshot)

    def prefill(self, pieces: Sequence[PrefillChunk]) -> list[PromptScores | None]:
        tile, count = self._layout.sizes.tile, self._layout.sizes.prefill_tiles
        weights, slots = self._weights([piece.snapshot for piece in pieces])
        tiles = [(number, first) for number, piece in enumerate(pieces) for first in range(0, len(piece.tokens), tile)]
        hidden: list[list[np.ndarray]] = [[] for _ in pieces]
        # A piece comes after any whose pages it reads, so the tiles may be cut into calls anywhere.
        for chunk in (tiles[start : start + count] for start in range(0, len(tiles), count)):
            rows = self._empty_rows(count, tile)
            for row, (number, first) in enumerate(chunk):
                piece = pieces[number]
                tokens = piece.tokens[first : first + tile]
                rows.tokens[row, : len(tokens)] = tokens
                rows.positions[row, : len(tokens)] = piece.start + first + np.arange(len(tokens))
                rows.pages[row, : len(piece.pages)], rows.slots[row] = piece.pages, slots[number]
            outputs = self._advance(weights, rows)
            for row, (number, first) in enumerate(chunk):
                if pieces[number].scoring:
                    hidden[number].append(np.asarray(outputs)[row, : len(pieces[number].tokens) - first])
        return [
            self._score(weights, slot, np.concatenate(own), piece.scoring) if piece.scoring else None
            for piece, slot, own in zip(pieces, slots, hidden, strict=True)
        ]

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        pairs = np.array([sources, targets], np.int32).T
        for start in range(0, len(pairs), PAGES_PER_COPY):
            chunk = _padded(pairs[start : start + PAGES_PER_COPY], PAGES_PER_COPY, -1)
            contents = decoding.read_pages(self._layout, self._cache, chunk[:, 0])
            self._cache = decoding.write_pages(self._layout, self._cache, chunk[:, 1], contents)

    def decode(self, batch: DecodeBatch) -> Callable[[], DecodeOutput]:
        layout, count = self._layout, len(batch.slots)
        size = self._size_for(count)
        snapshots, run_lengths = zip(*batch.runs, strict=True)
        weights, slots = self._weights(snapshots)
        rows = self._empty_rows(size, 1)
        rows.tokens[:count, 0], rows.positions[:count, 0] = batch.tokens, batch.positions
        rows.slots[:count], rows.seats[:count] = np.repeat(slots, run_lengths), batch.slots
        rows.pages[:count, : batch.pages.shape[1]] = batch.pages
        logits = decoding.output_layer(layout, weights, self._advance(weights, rows), rows.slots)
        draws = _draws(size, batch.keys, batch.temperature, batch.top_k, batch.top_p)
        results = drawing.draw(layout, logits, draws, bool(((batch.top_k > 0) | (batch.top_p < 1)).any()))
        self._last_drawn = drawing.remember(layout, self._last_drawn, rows.seats, results[0])
        if batch.top_k_logprobs:
            results += self._likeliest(logits, draws.temperature, batch.top_k_logprobs)
        for array in results:
            array.copy_to_host_async()

        def wait() -> DecodeOutput:
            tokens, logprobs, *top_k = (np.asarray(array)[:count] for array in results)
            return DecodeOutput(tokens, logprobs, TokenScores(*top_k) if top_k else None)

        return wait

    def sleep(self) -> None:
        self._cache = []

    def _weights(self, snapshots: Sequence[int]) -> tuple[Arrays, list[int]]:
        """The base weights that these snapshots share, with their adapters in the bank; and the slot of each."""
        self._bank.fit(spec for spec, _ in self._adapters.values())
        adapters = {snapshot: self._adapters[snapshot] for snapshot in snapshots if snapshot in self._adapters}
        slots = self._bank.place({snapshot: (arrays, spec.scale) for snapshot, (spec, arrays) in adapters.items()})
        whole = self._whole.get(snapshots[0], self._whole[BASE])
        return whole | self._bank.arrays, [slots.get(snapshot, NO_SLOT) for snapshot in snapshots]

    def _empty_rows(self, count: int, tokens: int) -> Rows:
        return Rows(
            tokens=np.zeros((count, tokens), np.int32),
            positions=np.full((count, tokens), -1, np.int32),
            pages=np.zeros((count, -(-self.limits.max_tokens // self.limits.page_size)), np.int32),
            slots=np.full(count, NO_SLOT, np.int32),
            seats=np.full(count, NOWHERE, np.int32),
        )

    def _advance(self, weights: Arrays, rows: Rows) -> jax.Array:
        layout = self._layout
        if not self._cache:
            shape = (
                layout.arch.num_layers * self.limits.pages * layout.sizes.page,
                layout.kv_heads,
                layout.arch.head_dim,
            )
            self._cache = [zeros(layout, shape, layout.dtype, attention.CACHE) for _ in range(2)]
        hidden, self._cache = decoding.advance(layout, weights, self._cache, self._last_drawn, rows)
        return hidden

    def _size_for(self, count: int) -> int:
        return next(size for size in self._layout.sizes.decode_sizes if size >= count)

    def _likeliest(self, logits: jax.Array, temperature: np.ndarray, count: int) -> tuple[jax.Array, jax.Array]:
        """At least `count` columns."""
        return drawing.likeliest(self._layout, logits, temperature, min(power_of_two(count), logits.shape[1]))

    def _score(self, weights: Arrays, slot: int, hidden: np.ndarray, scoring: Scoring) -> PromptScores:
        count = len(scoring.next_tokens)
        size, parts = self._size_for(min(count, self.limits.max_sequences)), []
        for start in range(0, count, size):
            cells = slice(start, start + size)
            inputs = _padded(hidden[-count:][cells, None], size), np.full(size, slot, np.int32)
            parts.append(self._score_rows(decoding.output_layer(self._layout, weights, *inputs), scoring, cells))
        return join_prompt_scores(parts)

    def _score_rows(self, logits: jax.Array, scoring: Scoring, cells: slice) -> PromptScores:
        wanted, next_tokens, size = scoring.wanted, scoring.next_tokens[cells, None], len(logits)
        count = len(next_tokens)

        def look_up(targets: np.ndarray) -> np.ndarray:
            padded = np.full((size, power_of_two(targets.shape[1])), -1, np.int32)
            padded[:count, : targets.shape[1]] = targets
            return np.asarray(drawing.look_up(self._layout, logits, padded))[:count, : targets.shape[1]]

        top_k = alternatives = None
        if wanted.top_k:
            both = self._likeliest(logits, np.zeros(size, np.float32), wanted.top_k)
            top_k = TokenScores(*(np.asarray(array)[:count, : wanted.top_k] for array in both))
        if wanted.alternatives:
            settings = np.full(count, scoring.temperature), np.zeros(count), np.ones(count)
            draws = [_draws(size, keys, *settings) for keys in scoring.keys[cells].T]
            drawn = zip(*(drawing.draw(self._layout, logits, own, False) for own in draws), strict=True)
            alternatives = TokenScores(*(np.stack(jax.device_get(columns), axis=1)[:count] for columns in drawn))
        targets = None if wanted.targets is None else look_up(wanted.targets[cells])
        return PromptScores(look_up(next_tokens)[:, 0], top_k, targets, alternatives)


def _draws(size: int, keys: np.ndarray, temperature: np.ndarray, top_k: np.ndarray, top_p: np.ndarray) -> Draws:
    words = np.ascontiguousarray(keys).view(np.uint32).reshape(-1, 2)
    columns = words, temperature.astype(np.float32), top_k.astype(np.int32), top_p.astype(np.float32)
    return Draws(*(_padded(column, size) for column in columns))


def _padded(array: np.ndarray, rows: int, filler: int = 0) -> np.ndarray:
    padded = np.full((rows, *array.shape[1:]), filler, array.dtype)
    padded[: len(array)] = array
    return padded
