"""The trainer on several ranks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from tinsmith.backends.fsdp.layout import Layout
from tinsmith.backends.fsdp.trainer import TorchTrainer
from tinsmith.backends.memory import MemoryPlan
from tinsmith.backends.tenant import TrainedAdapter
from tinsmith.batching.packed import PackedBatch
from tinsmith.batching.planner import MicroBatch, deal
from tinsmith.batching.slices import PassScores, SegmentSlice
from tinsmith.devices.collectives import from_every_rank, largest
from tinsmith.devices.offload import HostCopy
from tinsmith.models.decoder import Decoder
from tinsmith.models.expert_exchange import ExpertExchange
from tinsmith.models.loading import local_weights
from tinsmith.models.tower import VisionTower
from tinsmith.protocol.settings import BackendConfig
from tinsmith.protocol.training import Examples, Segment

BLANK = Examples(
    lengths=np.ones(1, np.int32),
    tokens=np.zeros(1, np.int32),
    targets=np.zeros((1, 1), np.int32),
    loss="cross_entropy",
    config={},
    inputs={"weights": np.zeros((1, 1), np.float32)},
)
"""What a rank computes when it has run out of datums, for the others still need its shards."""


class ParallelTrainer(TorchTrainer):
    """A `TorchTrainer` whose passes are dealt to the data-parallel ranks. Rank 0 ends up with all the scores.

    Running out of memory is fatal here, because the other ranks could not start a micro-batch over.
    """

    def __init__(
        self,
        decoder: Decoder,
        folder: Path,
        config: BackendConfig,
        budget: MemoryPlan,
        layout: Layout,
        release_memory: Callable[[], None],
        shares_base: bool,
        snapshot_weights: int = 0,
        tower: VisionTower | None = None,
    ) -> None:
        """With `shares_base` the sampler computes on the same `decoder`, which therefore is never offloaded."""
        super().__init__(decoder, folder, config, budget, layout, [], release_memory, snapshot_weights, tower)
        self._shares_base = shares_base
        self._offloaded_base = HostCopy()

    def run(self, segments: Sequence[Segment], backward: bool) -> list[np.ndarray]:
        self._prepare_images(segments)
        self._make_room(segments)
        scores = PassScores(segments)
        by_decoder = defaultdict(list)
        for part in self._slices(segments):
            by_decoder[self._runner.decoder_of(part.model_id)].append(part)
        for decoder, slices in by_decoder.items():
            self._run_own_share(decoder, slices, backward, scores)
        group = self._layout.data_group
        if group is not None and self._decoder.shard.rank == 0:
            dist.reduce(torch.from_numpy(scores.flat), dst=0, group=group)
        return scores.by_segment

    def _run_own_share(self, decoder: Decoder, slices: list[SegmentSlice], backward: bool, scores: PassScores) -> None:
        if decoder is self._decoder:
            self._offloaded_base.restore()
        group = self._layout.data_group
        share = slices if group is None else deal(slices, group.size())[group.rank()]
        batches = list(self._micro_batches(share))
        # Ranks that gather layers or exchange tokens must all run equally many micro-batches.
        in_step = self._layout.shards > 1 or self._layout.expert_group is not None
        rounds = largest(len(batches)) if in_step else len(batches)
        for batch in batches:
            self._bring_to_device(batch)
            scores.write(batch, self._runner.run(batch, backward, self._recomputes(batch)))
        blank = [replace(slices[0], examples=BLANK)]
        for _ in range(rounds - len(batches)):
            self._bring_to_device(blank)
            self._runner.run(blank, backward, self._recomputes(blank))
        self._layout.reshard(decoder)

    def _recomputes(self, batch: MicroBatch) -> bool:
        """A layer that is run again exchanges its tokens again, so those ranks must agree."""
        recomputes = super()._recomputes(batch)
        if self._layout.expert_group is None:
            return recomputes
        return any(from_every_rank(recomputes, self._layout.expert_group))

    def _exchange_for(self, packed: PackedBatch) -> ExpertExchange | None:
        """This rank's experts serve the other ranks' tenants too, whose adapters it therefore brings to the device."""
        group = self._layout.expert_group
        if group is None:
            return None
        runs_by_rank = from_every_rank(packed.runs, group)
        tenants = dict.fromkeys(self._tenants[model_id] for runs in runs_by_rank for model_id, _ in runs if model_id)
        self._cache.require([tenant for tenant in tenants if isinstance(tenant, TrainedAdapter)])
        return ExpertExchange(group, [self._runner.with_adapters(runs) for runs in runs_by_rank], self._device)

    def _no_room(self) -> Exception:
        return MemoryError("This rank has no memory left for a model, and the others cannot be told.")

    def _offload(self) -> None:
        super()._offload()
        if not self._shares_base and not self._offloaded_base.nbytes:
            self._offloaded_base = HostCopy(local_weights(self._decoder).values())

    def _offloaded_bytes(self) -> int:
        return super()._offloaded_bytes() + self._offloaded_base.nbytes
