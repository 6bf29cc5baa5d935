"""The `Runner` for the torch decoder: its KV cache, and the snapshots' adapters or whole weights."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tinsmith.devices.device import require_room
from tinsmith.devices.offload import DeviceCache
from tinsmith.errors import UserError
from tinsmith.kernels import upload
from tinsmith.kernels.delta_net import IN_ORDER_TOKENS, CachedDeltaNet
from tinsmith.kernels.delta_net_common import StateCache, StateSpans
from tinsmith.kernels.paged_attention import prefill_attention
from tinsmith.kernels.paged_attention_common import KVCache, Spans
from tinsmith.kernels.routing import SMALL_BATCH, Run
from tinsmith.models.adapter import Adapter, AdapterStream
from tinsmith.models.decoder import Decoder, ImageEmbeddings
from tinsmith.models.loading import allocate, write_weights
from tinsmith.models.split_decoder import make_decoder
from tinsmith.models.tower import VisionTower
from tinsmith.protocol.images import Image, images_within, rotary_positions
from tinsmith.protocol.sampling import PromptScores
from tinsmith.samplers.builtin.decode import DecodeSteps
from tinsmith.samplers.builtin.graphs import Graphs
from tinsmith.samplers.builtin.prefill import PrefillBatch, PrefillGraphs, prefill_eagerly
from tinsmith.samplers.builtin.routes import RouteCache
from tinsmith.samplers.builtin.runner import BASE, DecodeBatch, DecodeOutput, FinishLaunch, Limits, PrefillChunk
from tinsmith.samplers.builtin.scoring import score_prompt
from tinsmith.weights.parameters import ModelSpec, count_weights


@dataclass(frozen=True)
class Weights:
    """The base model or a full-weight snapshot, with the graphs that hold its addresses."""

    decoder: Decoder
    steps: DecodeSteps
    prefills: PrefillGraphs | None = None


class TorchRunner:
    """A `Runner` on the torch decoder. It holds the KV cache, any recurrent states, and the published snapshots.

    A LoRA snapshot is an adapter on the shared base weights. At most `limits.snapshots` of them stay on the device,
    and idle ones are offloaded beyond `adapter_bytes` too. A full-weight snapshot is a decoder of its own.
    """

    def __init__(
        self,
        decoder: Decoder,
        limits: Limits,
        max_rank: int,
        graphs: Graphs | None = None,
        adapter_bytes: int = sys.maxsize,
        tower: VisionTower | None = None,
    ) -> None:
        self.limits = limits
        self._decoder = decoder
        # The page and the state after the scheduler's are spares, for rows of padding to write to.
        self._cache = KVCache(decoder.arch, limits.pages + 1, limits.page_size, decoder.device, decoder.dtype)
        self._states: StateCache | None = None
        if limits.states:
            self._states = StateCache(decoder.arch, limits.states + 1, decoder.device, decoder.dtype)
        self._routes: RouteCache | None = None
        if limits.routes:
            self._routes = RouteCache(decoder.arch, limits.pages + 1, limits.page_size, decoder.device)
        self._max_rank = max_rank
        self._graphs = graphs
        self._tower = tower
        if tower is not None:
            tower.leave_room_for(self._unallocated_bytes)
        self._weights = {BASE: self._with_steps(decoder, graphs)}
        self._spare: Weights | None = None
        """The last full snapshot that was dropped. The next one overwrites it, and so inherits its graphs."""
        self._adapters: dict[int, Adapter] = {}
        self._on_device = DeviceCache(adapter_bytes, limits.snapshots)

    def warm_up(self) -> None:
        """Compile the kernels and capture the graphs now, so that no request waits for that."""
        base = self._weights[BASE]
        base.steps.warm_up()
        decoder = self._decoder
        adapter = Adapter(decoder.arch, ModelSpec(rank=1), decoder.device, decoder.dtype)
        for rows in (IN_ORDER_TOKENS, SMALL_BATCH, SMALL_BATCH + 1):  # Each size takes other kernels.
            prefill_eagerly(decoder, self._blank_batch(rows, adapter), self._routes)
        if base.prefills is not None:
            for rows in reversed(base.prefills.sizes):
                base.prefills.run(self._blank_batch(rows, None))

    def publish(self, snapshot: int, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> int:
        if spec.rank > self._max_rank:  # It was trained before the limit was lowered.
            raise UserError(f"The rank {spec.rank} is above this server's max_lora_rank of {self._max_rank}.")
        if not spec.is_lora:
            # They count as the spare until they are written, so that a failure does not lose them.
            self._spare = self._unused_weights()
            write_weights(self._spare.decoder, tensors)
            self._weights[snapshot] = self._spare
            self._spare = None
            return snapshot
        # A sleeping cache comes first. An adapter in the midst of its memory would make the device map all of it anew.
        self._weights[BASE].steps.allocate()
        adapter = self._new_adapter(spec, tensors)
        self._adapters[snapshot] = adapter
        self._on_device.require([adapter])
        return BASE

    def drop(self, snapshot: int) -> None:
        if snapshot in self._weights:
            self._spare = self._weights.pop(snapshot)
        else:
            self._on_device.forget(self._adapters.pop(snapshot))
            base = self._weights[BASE]
            base.steps.release_adapters()
            if base.prefills is not None:
                base.prefills.release_adapters()

    def prepare_images(self, images: Sequence[Image]) -> None:
        if self._tower is None:
            raise UserError("This sampler has no vision tower, so it takes no images.")
        self._tower.prepare(images)

    def prefill(self, pieces: Sequence[PrefillChunk]) -> list[PromptScores | None]:
        runs = self._route([(chunk.snapshot, len(chunk.tokens)) for chunk in pieces])
        hidden_by_chunk = self._forward(pieces, runs).split([rows for _, rows in runs])
        results: list[PromptScores | None] = []
        for chunk, (adapter, _), hidden in zip(pieces, runs, hidden_by_chunk, strict=True):
            if chunk.scoring is None:
                results.append(None)
            else:
                decoder = self._weights_of(chunk.snapshot).decoder
                scored_rows = hidden[-len(chunk.scoring.next_tokens) :]
                results.append(score_prompt(decoder, adapter, scored_rows, chunk.scoring))
        return results

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        source_pages, target_pages = upload(np.array([sources, targets], np.int64), self._decoder.device)
        self._cache.copy_pages(source_pages, target_pages)
        if self._routes is not None:
            self._routes.copy_pages(source_pages, target_pages)

    def read_routes(self, pages: np.ndarray, length: int) -> np.ndarray:
        assert self._routes is not None
        return self._routes.read(pages, length)

    def copy_states(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        assert self._states is not None
        self._states.copy_states(*upload(np.array([sources, targets], np.int64), self._decoder.device))

    def decode(self, batch: DecodeBatch) -> Callable[[], DecodeOutput]:
        first_snapshot, _ = batch.runs[0]
        return self._weights_of(first_snapshot).steps.launch(batch, self._route(batch.runs))

    def decode_steered(self, batch: DecodeBatch) -> FinishLaunch:
        first_snapshot, _ = batch.runs[0]
        return self._weights_of(first_snapshot).steps.launch_steered(batch, self._route(batch.runs))

    def sleep(self) -> None:
        self._cache.free()
        if self._states is not None:
            self._states.free()

    def _new_adapter(self, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> Adapter:
        decoder = self._decoder
        if isinstance(tensors, AdapterStream) and tensors.adapter.is_like(decoder.arch, spec, decoder.embedding):
            return tensors.adapter.copy()
        adapter = Adapter(decoder.arch, spec, decoder.device, decoder.dtype)
        adapter.write((name, decoder.shard.cut(name, tensor)) for name, tensor in tensors)
        return adapter

    def _unallocated_bytes(self) -> int:
        return sum(cache.unallocated_bytes for cache in (self._cache, self._states) if cache is not None)

    def _weights_of(self, snapshot: int) -> Weights:
        """A full-weight snapshot's own, and for any other the base model's."""
        return self._weights.get(snapshot, self._weights[BASE])

    def _unused_weights(self) -> Weights:
        """Memory for a full-weight snapshot: the spare, or else new."""
        base = self._decoder
        needed_bytes = 0
        if self._spare is None:
            needed_bytes = count_weights(base.arch) * base.dtype.itemsize
            self._weights[BASE].steps.allocate()  # A sleeping cache's memory is not free to take.
        # Replicas drop a snapshot at different times, so only some may have a spare. All must agree on a refusal.
        require_room(
            needed_bytes,
            base.device,
            what=f"Full-weight snapshot number {len(self._weights)} in the sampler",
            remedy="sample from fewer at once, or raise sampler_tensor_parallel_size",
        )
        if self._spare is not None:
            return self._spare
        decoder = allocate(make_decoder(base.shard, base.device, base.dtype))
        graphs = self._graphs.sibling() if self._graphs else None
        return self._with_steps(decoder, graphs)

    def _with_steps(self, decoder: Decoder, graphs: Graphs | None) -> Weights:
        steps = DecodeSteps(decoder, self._cache, self.limits, self._max_rank, graphs, self._states, self._routes)
        prefills = None
        if graphs is not None and decoder.shard.size == 1:
            prefills = PrefillGraphs(decoder, self.limits, self._max_rank, graphs, self._routes)
        return Weights(decoder, steps, prefills)

    def _forward(self, chunks: Sequence[PrefillChunk], runs: Sequence[Run]) -> torch.Tensor:
        """Cache the chunks, and return the final hidden state of each of their tokens."""
        weights = self._weights_of(chunks[0].snapshot)
        weights.steps.allocate()
        batch = self._batch_of(chunks, runs)
        if weights.prefills is not None and weights.prefills.holds(batch):
            return weights.prefills.run(batch)
        return prefill_eagerly(weights.decoder, batch, self._routes)

    def _batch_of(self, chunks: Sequence[PrefillChunk], runs: Sequence[Run]) -> PrefillBatch:
        page_counts = np.array([len(chunk.pages) for chunk in chunks])
        spans = Spans(
            starts=np.array([chunk.start for chunk in chunks]),
            counts=np.array([len(chunk.tokens) for chunk in chunks]),
            pages=np.concatenate([chunk.pages for chunk in chunks]),
            page_starts=np.cumsum(page_counts) - page_counts,
        )
        tokens = np.concatenate([chunk.tokens for chunk in chunks])
        positions = spans.positions
        images = None
        if any(chunk.images for chunk in chunks):
            positions, images = self._image_inputs(chunks)
        recur = None
        if self._states is not None:
            sources, targets = np.array([(chunk.source_state, chunk.target_state) for chunk in chunks]).T
            recur = CachedDeltaNet(self._states, StateSpans(spans.starts, spans.counts, sources, targets))
        attend = prefill_attention(self._cache, spans)
        return PrefillBatch(tokens, positions, spans.new_slots(self.limits.page_size), runs, attend, recur, images)

    def _blank_batch(self, rows: int, adapter: Adapter | None) -> PrefillBatch:
        """One sequence that writes only to the spare page and state."""
        spare_pages = np.full(rows, self.limits.pages, np.int32)
        chunk = PrefillChunk(BASE, np.zeros(rows, np.int32), 0, spare_pages, target_state=self.limits.states)
        return self._batch_of([chunk], [(adapter, rows)])

    def _image_inputs(self, chunks: Sequence[PrefillChunk]) -> tuple[np.ndarray, ImageEmbeddings | None]:
        """The rotary positions of the chunks' tokens, and the embeddings of any that lie within images."""
        assert self._tower is not None
        positions = []
        runs = []
        for chunk in chunks:
            stop = chunk.start + len(chunk.tokens)
            positions.append(rotary_positions(chunk.images, chunk.start, stop))
            runs.append((images_within(chunk.images, chunk.start, stop), len(chunk.tokens)))
        embeddings = self._tower.embed(runs) if any(images for images, _ in runs) else None
        return np.concatenate(positions), embeddings

    def _route(self, runs: Sequence[tuple[int, int]]) -> list[Run]:
        """Turn (snapshot, rows) into (adapter, rows), and bring those adapters to the device."""
        needed = [self._adapters[snapshot] for snapshot, _ in runs if snapshot in self._adapters]
        self._on_device.require(needed)
        return [(self._adapters.get(snapshot), rows) for snapshot, rows in runs]
