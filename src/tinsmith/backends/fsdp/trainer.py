"""The trainer on one device: its models, and how a pass is cut to fit the memory."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tinsmith.backends.fsdp.full_model import FullModel
from tinsmith.backends.fsdp.layout import Layout
from tinsmith.backends.fsdp.memory import full_model_bytes
from tinsmith.backends.fsdp.micro_batches import MicroBatchRunner
from tinsmith.backends.fsdp.trunk import GraphedTrunk
from tinsmith.backends.memory import MOST_BORROWED_TOKENS, MemoryPlan, fused_mlp_gain, recomputation_gain, room_for
from tinsmith.backends.tenant import TenantState, TrainedAdapter
from tinsmith.backends.tenant_trainer import TenantTrainer
from tinsmith.batching.packed import PackedBatch
from tinsmith.batching.planner import MicroBatch, charge_for, cut, halve
from tinsmith.batching.slices import PassScores, SegmentSlice, count_tokens
from tinsmith.batching.stems import cut_at_stem
from tinsmith.errors import UserError
from tinsmith.families.tensors import VALUE_HEAD
from tinsmith.kernels import exact
from tinsmith.kernels.mlp import is_fused
from tinsmith.kernels.routing import padded_rank
from tinsmith.models.blocks import Mlp
from tinsmith.models.decoder import Decoder
from tinsmith.models.expert_exchange import ExpertExchange
from tinsmith.models.loading import map_base
from tinsmith.models.tower import VisionTower
from tinsmith.protocol.settings import BackendConfig
from tinsmith.protocol.training import Segment
from tinsmith.weights.parameters import ModelSpec

log = logging.getLogger(__name__)

Compute = Callable[[], list[np.ndarray]]
"""Runs a micro-batch, and returns the scores of its slices."""

ADAPTER_REMEDY = "serve the model on more devices, with tensor_parallel_size and sampler_tensor_parallel_size"
FULL_MODEL_REMEDY = (
    "delete one, train a LoRA adapter, or raise fully_sharded_data_parallel_size and sampler_tensor_parallel_size"
)


class TorchTrainer(TenantTrainer):
    """A `Trainer` that runs many tenants' adapters together, on one copy of the frozen weights.

    Adapters share micro-batches, and wait in host memory when there are too many. A full model has a decoder and
    micro-batches of its own, and claims its memory for as long as it exists.
    """

    def __init__(
        self,
        decoder: Decoder,
        folder: Path,
        config: BackendConfig,
        budget: MemoryPlan,
        layout: Layout,
        graphs: Sequence[GraphedTrunk],
        release_memory: Callable[[], None],
        snapshot_weights: int = 0,
        tower: VisionTower | None = None,
    ) -> None:
        """`release_memory` asks the sampler for its KV cache. Its full snapshots have `snapshot_weights` weights."""
        super().__init__(config, budget, decoder.device)
        self._decoder = decoder
        self._folder = folder
        self._layout = layout
        self._release_memory = release_memory
        self._snapshot_weights = snapshot_weights
        self._tower = tower
        self._sampler_is_idle: Callable[[], bool] = lambda: False
        self._runner = MicroBatchRunner(decoder, graphs, tower, self._tenants, budget.logit_rows, self._exchange_for)
        self._claims: dict[str, int] = {}
        """The bytes that each full model has claimed."""
        self._recomputation_gain = recomputation_gain(decoder.arch, decoder.arch.num_layers)
        self.micro_batch_tokens = config.max_tokens_per_micro_batch or budget.micro_batch_tokens

    def create(self, model_id: str, spec: ModelSpec) -> None:
        """Out of memory, it tries once more with every adapter offloaded."""
        self._plan.require_adapter(spec.rank, ADAPTER_REMEDY)
        for _ in range(2):
            with contextlib.suppress(torch.OutOfMemoryError):
                self._tenants[model_id] = self._new_adapter(spec) if spec.is_lora else self._new_full(model_id, spec)
                return
            self._cache.evict_all()
        raise self._no_room()

    def delete(self, model_id: str) -> None:
        tenant = self._tenants[model_id]
        super().delete(model_id)
        if isinstance(tenant, FullModel):
            del self._claims[model_id]
            tenant.free()
        else:
            for graph in self._runner.graphs:
                graph.release_adapters()

    def run(self, segments: Sequence[Segment], backward: bool) -> list[np.ndarray]:
        self._prepare_images(segments)
        slices = self._slices(segments)
        scores = PassScores(segments)
        with self._borrowing_for(slices):
            self._make_room(segments)
            for batch in self._micro_batches(slices):
                if not (backward and self._run_sparingly(batch, scores)):
                    self._run_or_halve(batch, backward, scores)
        return scores.by_segment

    def borrow_cache_when(self, sampler_is_idle: Callable[[], bool]) -> None:
        """From now on, take an idle sampler's KV cache for a pass that needs several micro-batches without it."""
        self._sampler_is_idle = sampler_is_idle
        self.micro_batch_tokens = self._plan.with_cache_borrowed(self._recomputation_gain).micro_batch_tokens

    def borrowing_tokens(self, ranks: Sequence[int]) -> int:
        """The most tokens whose activations fit with the cache borrowed, for adapters that are kept at these ranks.

        That may be more than the plan says, which is made for any rank.
        """
        tokens = self._plan.with_cache_borrowed(self._recomputation_gain).activation_tokens
        if all(is_fused(self._device, rank) for rank in ranks):
            plain_mlps = sum(isinstance(layer.mlp, Mlp) and layer.mlp.is_plain for layer in self._decoder.layers)
            tokens = int(tokens * fused_mlp_gain(self._decoder.arch, plain_mlps))
        return min(tokens, MOST_BORROWED_TOKENS)

    def gauges(self) -> dict[str, float]:
        return super().gauges() | self._runner.replay.gauges()

    def _new_adapter(self, spec: ModelSpec) -> TrainedAdapter:
        shard = self._decoder.shard
        tenant = TrainedAdapter(self._layout.adapter_ranks(shard), spec, self._device, self._decoder.dtype)
        if shard.arch.classifier:
            tenant.write_part("weights", [(VALUE_HEAD, map_base(self._folder, shard.arch)[VALUE_HEAD])])
        self._cache.require([tenant])
        return tenant

    def _new_full(self, model_id: str, spec: ModelSpec) -> FullModel:
        if exact.ENABLED and spec.head == "logits":
            raise UserError(
                "This server runs with --exact, which holds for adapters and not for a model that trains all its "
                "weights; train a LoRA adapter, or serve the model without --exact."
            )
        base = self._decoder.shard
        if base.arch.rounded_to:
            raise UserError(
                f"This server runs with --quantize {base.arch.rounded_to}, which is for frozen weights, so it cannot "
                "train all the weights; train a LoRA adapter, or serve the model without --quantize."
            )
        shard = replace(base, arch=replace(base.arch, classifier=spec.head == "value"))
        needed = full_model_bytes(shard.local, self._decoder.dtype, self._layout.shards, self._snapshot_weights)
        self._plan.require_full_model(needed, self._claims.values(), FULL_MODEL_REMEDY)
        ranks = self._layout.full_model_ranks(shard)
        decoder = self._layout.new_decoder(shard, trained=True)
        tenant = FullModel(decoder, spec, map_base(self._folder, base.arch), ranks)
        self._claims[model_id] = needed
        return tenant

    def _no_room(self) -> Exception:
        return UserError("The device has no memory left for this model; delete some models or sampler weights.")

    def _on_device(self, model_id: str) -> TenantState:
        """A full model has its own memory, so it takes no place in the adapters' cache."""
        tenant = self._tenants[model_id]
        if not isinstance(tenant, FullModel):
            return super()._on_device(model_id)
        tenant.restore()
        return tenant

    def _bring_to_device(self, batch: MicroBatch) -> None:
        """A micro-batch has one full model, or else adapters, which must all be there at once."""
        self._cache.require(self._adapters(batch))
        self._on_device(batch[0].model_id)

    def _offload(self) -> None:
        super()._offload()
        for model in self._full_models():
            model.offload()

    def _full_models(self) -> list[FullModel]:
        return [tenant for tenant in self._tenants.values() if isinstance(tenant, FullModel)]

    def _adapters(self, batch: Sequence[SegmentSlice]) -> list[TrainedAdapter]:
        tenants = dict.fromkeys(self._tenants[part.model_id] for part in batch)
        return [tenant for tenant in tenants if isinstance(tenant, TrainedAdapter)]

    @property
    def _claimed(self) -> int:
        return sum(self._claims.values())

    def _prepare_images(self, segments: Sequence[Segment]) -> None:
        """Load the tower, or refuse the pass before it has added any gradient."""
        images = [image for segment in segments for image in segment.examples.images]
        if images:
            assert self._tower is not None
            self._tower.prepare(images)

    @contextlib.contextmanager
    def _borrowing_for(self, slices: Sequence[SegmentSlice]) -> Iterator[None]:
        usual = self._plan
        tokens = charge_for(slices)
        if self._sampler_is_idle() and not self._claims and tokens > usual.micro_batch_tokens:
            self._release_memory()
            ranks = [padded_rank(tenant.spec.rank, self._device) for tenant in self._adapters(slices)]
            borrowed = usual.with_cache_borrowed(self._recomputation_gain)
            self._plan = borrowed.holding(tokens) if tokens <= self.borrowing_tokens(ranks) else borrowed
        try:
            yield
        finally:
            self._plan = usual

    def _make_room(self, segments: Sequence[Segment]) -> None:
        """Have the sampler give up its KV cache, if this pass needs that memory."""
        longest_datum = max(int(segment.examples.lengths.max()) for segment in segments)
        if self._plan.needs_cache(self._claimed, longest_datum):
            self._release_memory()

    def _micro_batches(self, slices: Sequence[SegmentSlice]) -> Iterator[MicroBatch]:
        max_tokens = self._config.max_tokens_per_micro_batch or self._plan.max_tokens(self._claimed)
        stretched = self._stretched_tokens(self._claimed, max_tokens, self._recomputation_gain)
        return cut(slices, max_tokens, self._config.train_micro_batch_size, self._may_join, stretched_tokens=stretched)

    def _may_join(self, batch: MicroBatch, part: SegmentSlice) -> bool:
        if part.model_id == batch[-1].model_id:
            return True
        first = self._tenants[batch[0].model_id]
        joining = self._tenants[part.model_id]
        if isinstance(first, FullModel) or isinstance(joining, FullModel):
            return first is joining
        return first.spec.head == joining.spec.head and self._cache.fit(self._adapters([*batch, part]))

    def _recomputes(self, batch: MicroBatch) -> bool:
        if self._config.gradient_checkpointing is None:
            return charge_for(batch) > self._plan.tokens_kept(self._claimed)
        return self._config.gradient_checkpointing

    def _run_sparingly(self, batch: MicroBatch, scores: PassScores) -> bool:
        """Try a backward pass whose activations do not fit, without recomputing them all. Returns whether it did so.

        It fills the memory that the plan gives it, so a plan that is a little off makes it fail.
        """
        if not self._recomputes(batch) or self._config.gradient_checkpointing or self._plan.recomputed_tokens:
            return False
        room = room_for(self._decoder.arch, self._device, self._plan.tokens_kept(self._claimed))
        share = room.recomputed_share(charge_for(batch))
        if self._adapters(batch) and (stem_cut := cut_at_stem(batch, room)):
            compute = partial(self._runner.run_on_stem, batch, stem_cut, room)
        elif share < 1:
            compute = partial(self._runner.run, batch, True, share)
        else:
            return False
        if self._attempt(batch, True, compute, scores):
            return True
        log.warning("A micro-batch of %d tokens ran out of memory, and recomputes every layer.", count_tokens(batch))
        return False

    def _run_or_halve(self, batch: MicroBatch, backward: bool, scores: PassScores) -> None:
        """Out of memory, halve the batch; a single datum gets all the memory that can be had instead."""
        if self._attempt(batch, backward, partial(self._runner.run, batch, backward, self._recomputes(batch)), scores):
            return
        tokens = count_tokens(batch)
        log.warning("A micro-batch of %d tokens ran out of memory, and is run again in less.", tokens)
        halves = halve(batch)
        if len(halves) > 1:
            for half in halves:
                self._run_or_halve(half, backward, scores)
            return
        self._release_memory()
        self._cache.evict_all(but=self._adapters(batch))
        may_recompute = self._config.gradient_checkpointing is not False
        if not self._attempt(batch, backward, partial(self._runner.run, batch, backward, may_recompute), scores):
            # Earlier micro-batches have added their gradients, so this cannot be a refusal that changed nothing.
            raise MemoryError(f"A datum of {tokens} tokens does not fit on the device, even by itself.")

    def _attempt(self, batch: MicroBatch, backward: bool, compute: Compute, scores: PassScores) -> bool:
        """Whether the batch fitted in memory. If not, every gradient is as it was."""
        adapters = self._adapters(batch)
        earlier: dict[TrainedAdapter, torch.Tensor | None] = {}
        try:
            self._bring_to_device(batch)
            if backward:
                for tenant in adapters:
                    (gradient,) = tenant.gradients
                    earlier[tenant] = gradient.clone() if tenant.has_gradient else None
                    tenant.has_gradient = True
            scores.write(batch, compute())
            return True
        except torch.OutOfMemoryError:
            for tenant, saved in earlier.items():
                (gradient,) = tenant.gradients
                gradient[:] = 0 if saved is None else saved
            for model in self._full_models():
                model.decoder.zero_grad()
            return False

    def _exchange_for(self, packed: PackedBatch) -> ExpertExchange | None:
        """One device has every expert."""
        return None
