"""Many tenants on megatron-core: adapters share a pipeline, and each full model takes its turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from megatron.core import parallel_state

from tinsmith.backends.megatron import memory
from tinsmith.backends.megatron.checkpoint import load_pieces
from tinsmith.backends.megatron.pipeline import PipelineRun
from tinsmith.backends.megatron.stage import Stage
from tinsmith.backends.megatron.tenants import StageFullModel, new_tenant
from tinsmith.backends.memory import MemoryPlan, recomputation_gain
from tinsmith.backends.replay import RouteReplay
from tinsmith.backends.tenant import TenantState
from tinsmith.backends.tenant_trainer import TenantTrainer
from tinsmith.batching.planner import MicroBatch, charge_for, cut, deal, even_size
from tinsmith.batching.slices import PassScores, SegmentSlice
from tinsmith.devices.collectives import largest, sum_together
from tinsmith.protocol.settings import BackendConfig
from tinsmith.protocol.training import Segment
from tinsmith.weights.parameters import ModelSpec

BATCHES_PER_STAGE = 4
"""With this many micro-batches for each stage, a pipeline stands idle for less than a fifth of a pass."""


@dataclass
class _Turn:
    """The part of a pass that is in the pipeline at once: one full model, or adapters that fit on the devices."""

    tenants: list[TenantState] = field(default_factory=list)
    slices: list[SegmentSlice] = field(default_factory=list)


class MegatronTrainer(TenantTrainer):
    """A `Trainer` on one rank of megatron-core's data, tensor, pipeline, context and expert parallelism.

    A pass is divided into turns, each turn is dealt to the data-parallel replicas, and a replica's share is cut into
    micro-batches for its pipeline. Adapters and full models alike wait in host memory when the devices are full.
    """

    def __init__(
        self,
        stage: Stage,
        base: torch.Tensor,
        folder: Path,
        config: BackendConfig,
        budget: MemoryPlan,
        release_memory: Callable[[], None],
        snapshot_weights: int = 0,
    ) -> None:
        """`base` is the stage's buffer of frozen weights.

        `release_memory` asks the sampler for its KV cache. Its full snapshots have `snapshot_weights` weights.
        """
        super().__init__(config, budget, stage.device)
        self._stage = stage
        self._folder = folder
        self._release_memory = release_memory
        self._full_model_bytes = memory.full_model_bytes(stage, snapshot_weights)
        self._overridden_granularity = stage.config.recompute_granularity
        self._replay = RouteReplay(stage.arch.mixtures, stage.device)

        self._base: torch.Tensor | None = base
        """`None` while it is offloaded."""
        self._host_base = base.cpu() if config.offload else None
        """Frozen weights never change, so they are copied to the host only once."""

        self._shares = config.data_parallel_size * config.expert_parallel_size
        """Into how many parts a turn is dealt. To megatron-core, expert-parallel ranks are data-parallel ones too."""
        stages = config.pipeline_parallel_size
        self._batches_per_pass = BATCHES_PER_STAGE * stages if stages > 1 else 1

        self._recomputation_gain = 1.0
        """It is 1 where the settings have a say in what is recomputed."""
        if not any(key.startswith("recompute_") for key in config.override_transformer_config):
            chunks = stages * config.virtual_pipeline_parallel_size
            self._recomputation_gain = recomputation_gain(stage.shard.local, stage.arch.num_layers // chunks)

    @property
    def tokens_per_pass(self) -> int:
        return self._max_tokens(claimed=0) * self._batches_per_pass * self._shares

    def create(self, model_id: str, spec: ModelSpec) -> None:
        stage = self._stage
        self._plan.require_adapter(spec.rank, memory.ADVICE)
        if not spec.is_lora:
            memory.require_room_for_full_model(self._plan, self._full_model_bytes)
            self._cache.evict_all()
        tenant = new_tenant(stage, spec)
        self._cache.require([tenant])
        if not spec.is_lora or stage.arch.classifier:  # An adapter on a classifier starts from its value head.
            load_pieces(self._folder, stage.shard, {name: tenant.tensor("weights", name) for name in tenant.names})
            tenant.refresh()
        self._tenants[model_id] = tenant

    def run(self, segments: Sequence[Segment], backward: bool) -> list[np.ndarray]:
        scores = PassScores(segments)
        for turn in self._turns(self._slices(segments)):
            self._run_turn(turn, backward, scores)
        sum_together([torch.from_numpy(scores.flat)])
        return scores.by_segment

    def gauges(self) -> dict[str, float]:
        return super().gauges() | self._replay.gauges()

    def _turns(self, slices: list[SegmentSlice]) -> list[_Turn]:
        """Each slice joins the first turn that has room for its tenant."""
        turns: list[_Turn] = []
        for part in slices:
            tenant = self._tenants[part.model_id]
            turn = next((turn for turn in turns if self._has_room(turn, tenant)), None)
            if turn is None:
                turn = _Turn()
                turns.append(turn)
            if tenant not in turn.tenants:
                turn.tenants.append(tenant)
            turn.slices.append(part)
        return turns

    def _has_room(self, turn: _Turn, tenant: TenantState) -> bool:
        if tenant in turn.tenants:
            return True
        together = [*turn.tenants, tenant]
        return all(each.spec.is_lora for each in together) and self._cache.fit(together)

    def _run_turn(self, turn: _Turn, backward: bool, scores: PassScores) -> None:
        claimed = self._make_room(turn)
        batches = self._own_micro_batches(turn, claimed)
        self._stage.config.recompute_granularity = self._granularity(batches, claimed) if backward else None
        if self._config.expert_parallel_size > 1:  # A rank whose datums have run out still serves the others' tokens.
            batches += [[] for _ in range(len(batches), largest(len(batches)))]
        if not batches:
            return
        first = turn.tenants[0]
        gradients = None
        if isinstance(first, StageFullModel):
            weights = first.weights
            if backward:
                (gradients,) = first.gradients
        else:
            weights = self._base_on_device()
        logit_rows = self._plan.logit_rows
        pipeline = PipelineRun(
            self._stage, self._tenants, weights, gradients, backward, logit_rows, scores, self._replay
        )
        pipeline.run(batches)

    def _make_room(self, turn: _Turn) -> int:
        """Bring a turn's tenants to the device. Returns the bytes that they take from the activations."""
        if turn.tenants[0].spec.is_lora:
            tenant_bytes = sum(tenant.nbytes for tenant in turn.tenants)
        else:
            tenant_bytes = self._full_model_bytes
        claimed = memory.claimed_bytes(self._plan, tenant_bytes)
        longest_datum = max(int(part.examples.lengths.max()) for part in turn.slices)
        if self._plan.needs_cache(claimed, longest_datum):
            self._release_memory()
        self._cache.require(turn.tenants)
        return claimed

    def _own_micro_batches(self, turn: _Turn, claimed: int) -> list[MicroBatch]:
        """This replica's. A small share is cut finer than memory demands, so that it fills the pipeline."""
        config = self._config
        share = deal(turn.slices, self._shares)[parallel_state.get_data_parallel_rank()]
        if not share:
            return []
        max_tokens = min(self._max_tokens(claimed), even_size(share, self._batches_per_pass))
        stretched = self._stretched_tokens(claimed, max_tokens, self._recomputation_gain)
        max_datums = config.train_micro_batch_size
        return list(cut(share, max_tokens, max_datums, self._has_same_head, stretched_tokens=stretched))

    def _max_tokens(self, claimed: int) -> int:
        return self._config.max_tokens_per_micro_batch or self._plan.max_tokens(claimed)

    def _has_same_head(self, batch: MicroBatch, part: SegmentSlice) -> bool:
        return self._tenants[batch[0].model_id].spec.head == self._tenants[part.model_id].spec.head

    def _granularity(self, batches: list[MicroBatch], claimed: int) -> str | None:
        """What megatron-core recomputes in the backward pass of these micro-batches."""
        if "recompute_granularity" in self._config.override_transformer_config:
            return self._overridden_granularity
        recompute = self._config.gradient_checkpointing
        if recompute is None:
            most_tokens = max(map(charge_for, batches), default=0)
            if self._config.expert_parallel_size > 1:  # A layer that is run again dispatches again, on all or none.
                most_tokens = largest(most_tokens)
            recompute = most_tokens > self._plan.tokens_kept(claimed)
        return "full" if recompute else None

    def _base_on_device(self) -> torch.Tensor:
        if self._base is None:
            assert self._host_base is not None
            self._base = self._host_base.to(self._device)
        return self._base

    def _offload(self) -> None:
        super()._offload()
        self._base = None

    def _offloaded_bytes(self) -> int:
        nbytes = super()._offloaded_bytes()
        if self._base is None:
            nbytes += self._stage.size * self._stage.config.params_dtype.itemsize
        return nbytes
