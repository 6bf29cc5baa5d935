"""Taking one micro-batch through the decoder's layers and its heads, and back."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from tinsmith.backends.fsdp.full_model import FullModel
from tinsmith.backends.fsdp.heads import Heads
from tinsmith.backends.fsdp.stem import Stem
from tinsmith.backends.fsdp.trunk import Activations, GraphedTrunk, run_eagerly
from tinsmith.backends.replay import RouteReplay, sampled_routes
from tinsmith.backends.tenant import TenantState
from tinsmith.batching.packed import ModelRun, PackedBatch, pack
from tinsmith.batching.planner import MicroBatch, apart, charge_for
from tinsmith.batching.stems import Room, StemCut
from tinsmith.kernels.routing import Run
from tinsmith.models.blocks import ExpertContext
from tinsmith.models.decoder import Decoder, ImageEmbeddings
from tinsmith.models.expert_exchange import ExpertExchange
from tinsmith.models.tower import VisionTower


class MicroBatchRunner:
    """Computes micro-batches, each of one full model or of adapters. Those must be on the device.

    A run returns the scores of each slice. A backward pass adds to the models' gradients.
    """

    def __init__(
        self,
        decoder: Decoder,
        graphs: Sequence[GraphedTrunk],
        tower: VisionTower | None,
        tenants: Mapping[str, TenantState],
        logit_rows: int,
        exchange_for: Callable[[PackedBatch], ExpertExchange | None],
    ) -> None:
        self.graphs = graphs
        self.replay = RouteReplay(decoder.arch.mixtures, decoder.device)
        self._decoder = decoder
        self._tower = tower
        self._tenants = tenants
        self._logit_rows = logit_rows
        self._exchange_for = exchange_for

    def run(self, batch: MicroBatch, backward: bool, recompute: float) -> list[np.ndarray]:
        """`recompute` is the share of the layers that the backward pass runs again."""
        packed, activations = self._forward(batch, backward, recompute)
        return self._score(packed, activations, backward)

    def run_on_stem(self, batch: MicroBatch, stem_cut: StemCut, room: Room) -> list[np.ndarray]:
        """The same with a backward pass, for one adapter's batch that `cut_at_stem` has cut."""
        length, parts = stem_cut
        packed = pack(batch)
        rows = packed.stem(length)
        experts = self._expert_context(packed, slice(length))
        stem = Stem(self._decoder, rows, self.with_adapters(rows.runs), self._embed(rows), experts)
        scores = []
        for part in parts:
            packed = pack(part)
            rows = packed.after_stem(length)
            experts = self._expert_context(packed, slice(length, None))
            recompute = room.recomputed_share(charge_for(part) - length, length)
            activations = stem.run_after(rows, self.with_adapters(rows.runs), recompute, self._embed(rows), experts)
            scores += self._score(packed, activations, backward=True)
        stem.backward()
        return scores

    def decoder_of(self, model_id: str) -> Decoder:
        tenant = self._tenants[model_id]
        return tenant.decoder if isinstance(tenant, FullModel) else self._decoder

    def with_adapters(self, runs: Sequence[ModelRun]) -> list[Run]:
        """The runs, with each model's adapter in place of its id."""
        return [(None if model_id is None else self._tenants[model_id].adapter, rows) for model_id, rows in runs]

    def _forward(self, batch: MicroBatch, backward: bool, recompute: float) -> tuple[PackedBatch, Activations]:
        """Through the smallest graph that holds the batch, or else eagerly.

        A graph computes datums apart. What fits one would spend more on launching kernels than sharing can save.
        """
        decoder = self.decoder_of(batch[0].model_id)
        packed = pack(batch)
        experts = self._expert_context(packed, slice(None))
        runs = self.with_adapters(packed.runs)
        if decoder is self._decoder and experts.review is None and not packed.images:
            for graph in self.graphs:
                if graph.holds(packed.lengths, runs):
                    padded = pack(apart(batch), rows=graph.rows)
                    return padded, graph.run(padded, self.with_adapters(padded.runs[: len(runs)]))
        return packed, run_eagerly(decoder, packed, runs, backward, recompute, self._embed(packed), experts)

    def _score(self, packed: PackedBatch, activations: Activations, backward: bool) -> list[np.ndarray]:
        """Take a forward pass through the heads, and then back."""
        tenants = [self._tenants[part.model_id] for part in packed.slices]
        first = tenants[0]
        hidden = activations.hidden
        grad = torch.zeros_like(hidden) if backward else None
        heads = Heads([part.examples for part in packed.slices], hidden, grad, self._logit_rows, packed.scored_rows)
        if isinstance(first, FullModel):
            scores = heads.score_full(first)
        else:
            scores = heads.score_adapters(self._decoder, tenants)
        if grad is not None:
            activations.backward(grad)
            if isinstance(first, FullModel):
                first.collect_gradients()
        return scores

    def _embed(self, packed: PackedBatch) -> ImageEmbeddings | None:
        if not packed.images:
            return None
        assert self._tower is not None
        return self._tower.embed([(packed.images, len(packed))])

    def _expert_context(self, packed: PackedBatch, rows: slice) -> ExpertContext:
        """For some of a batch's rows, with the routes that they were sampled with, if any."""
        routes = sampled_routes(packed)
        review = self.replay.review_for(None if routes is None else routes[rows])
        return ExpertContext(self._exchange_for(packed), review)
