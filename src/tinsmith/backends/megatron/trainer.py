"""Many tenants on megatron-core: adapters share a pipeline, and each full model takes its turn."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from tinsmith.backends.megatron.batches import Piece, count_tokens, deal
from tinsmith.backends.megatron.checkpoint import load_pieces
from tinsmith.backends.megatron.memory import Budget
from tinsmith.backends.megatron.pipeline import Pass
from tinsmith.backends.megatron.stage import Stage
from tinsmith.backends.megatron.tenants import Tenant
from tinsmith.backends.trained_adapter import HOST, Residents
from tinsmith.devices.collectives import Share, assemble_all, global_norm, neighbours, sum_together, world_rank
from tinsmith.families.tensors import EMBEDDING, VALUE_HEAD
from tinsmith.protocol.settings import BackendConfig
from tinsmith.protocol.training import Adam, Segment
from tinsmith.weights.parameters import ModelSpec, Part, trainable_shapes

BATCHES_PER_STAGE = 4
"""With this many micro-batches for each stage, a pipeline stands idle for less than a fifth of a pass."""


class MegatronTrainer:
    def __init__(self, stage: Stage, base: torch.Tensor, folder: Path, config: BackendConfig, budget: Budget) -> None:
        """`base` is the stage's buffer of frozen weights."""
        self._stage, self._folder, self._config, self._budget = stage, folder, config, budget
        self._base = base
        self._offloaded_base = base.to(HOST) if config.offload else base
        self._tenants: dict[str, Tenant] = {}
        self._residents = Residents(stage.device, budget.state_bytes, config.max_lora_adapters)
        self._granularity = stage.config.recompute_granularity
        stages = config.pipeline_parallel_size
        self._depth = BATCHES_PER_STAGE * stages if stages > 1 else 1
        shard = stage.shard
        self._copies = {count: neighbours(count) for count in sorted({shard.size, shard.kv_copies} - {1})}

    @property
    def tokens_per_pass(self) -> int:
        return self._budget.micro_batch_tokens(0) * self._depth * self._config.data_parallel_size

    def create(self, model_id: str, spec: ModelSpec) -> None:
        stage = self._stage
        if not spec.is_lora:
            self._budget.require_full_model()
            self._residents.evict_all()
        tenant = Tenant(stage, spec)
        self._residents.require([tenant])
        copied = [name for name in tenant.names if name == VALUE_HEAD or not spec.is_lora]
        if not spec.is_lora or stage.arch.classifier:
            load_pieces(self._folder, stage.shard, {name: tenant.tensor("weights", name) for name in copied})
            tenant.write_part("weights", [])
        self._tenants[model_id] = tenant

    def delete(self, model_id: str) -> None:
        self._residents.forget(self._tenants.pop(model_id))

    def write(self, model_id: str, part: Part, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        stage, tenant = self._stage, self._tenants[model_id]
        held = set(tenant.names)
        pieces = ((name, stage.shard.take(name, whole)) for name, whole in tensors if name in held)
        if part == "gradients":  # These are summed over all holders, so only one may have them.
            pieces = ((name, piece if stage.owns(name) else np.zeros_like(piece)) for name, piece in pieces)
        tenant.write_part(part, pieces)

    def read(self, model_id: str, part: Part) -> Iterator[tuple[str, np.ndarray]]:
        for name, whole in self._gather(model_id, part):
            if world_rank() == 0:
                yield name, whole.cpu().numpy()

    def weights(self, model_id: str) -> Iterator[tuple[str, torch.Tensor]]:
        return self._gather(model_id, "weights")

    def step(self, model_id: str, adam: Adam, number: int) -> float:
        stage, tenant = self._stage, self._tenants[model_id]
        self._residents.require([tenant])
        pieces = {name: tenant.tensor("gradients", name) for name in tenant.names}
        if (replicas := parallel_state.get_data_parallel_group(with_context_parallel=True)).size() > 1:
            dist.all_reduce(tenant.parts["gradients"], group=replicas)
        for count, group in self._copies.items():
            sum_together([piece for name, piece in pieces.items() if stage.shard.copies(name) == count], group)
        tied = stage.arch.tied_embeddings and not stage.arch.classifier  # Which has no output layer on the last stage.
        if tied and EMBEDDING in pieces and self._config.pipeline_parallel_size > 1:
            dist.all_reduce(pieces[EMBEDDING], group=parallel_state.get_embedding_group())
        norm = global_norm((piece for name, piece in pieces.items() if stage.owns(name)), stage.device)
        tenant.step(adam, number, norm)
        return norm

    def idle(self) -> None:
        if self._config.offload:
            self._residents.evict_all()
            self._base = self._offloaded_base
            torch.cuda.empty_cache()  # Or another process on the GPU would gain nothing.

    def gauges(self) -> dict[str, float]:
        gauges = {"adapters_on_device": float(len(self._residents))}
        if self._stage.device.type == "cuda":
            gauges["device_memory_bytes"] = torch.cuda.memory_reserved(self._stage.device)
        return gauges

    def run(self, segments: Sequence[Segment], backward: bool) -> list[np.ndarray]:
        pieces = [Piece(segment, np.zeros(segment.examples.targets.shape, np.float32)) for segment in segments]
        for turn in self._turns(pieces):
            self._run_turn(turn, backward)
        scores = [torch.from_numpy(piece.scores) for piece in pieces]
        if self._stage.shard.rank:
            torch._foreach_zero_(scores)
        sum_together(scores)
        return [piece.scores for piece in pieces]

    def _turns(self, pieces: list[Piece]) -> list[list[Piece]]:
        """What can be in the pipeline at once: one full model, or as many adapters as fit on the devices."""
        turns: list[tuple[set[Tenant], list[Piece]]] = []
        for piece in pieces:
            tenant = self._tenants[piece.segment.model_id]
            for members, turn in turns:
                joined = members | {tenant}
                if joined == members or (all(each.spec.is_lora for each in joined) and self._residents.fit(joined)):
                    members.add(tenant)
                    turn.append(piece)
                    break
            else:
                turns.append(({tenant}, [piece]))
        return [turn for _, turn in turns]

    def _run_turn(self, pieces: list[Piece], backward: bool) -> None:
        stage, config = self._stage, self._config
        tenants = list(dict.fromkeys(self._tenants[piece.segment.model_id] for piece in pieces))
        self._residents.require(tenants)
        state = sum(tenant.nbytes for tenant in tenants) if tenants[0].spec.is_lora else self._budget.full_model_bytes
        limits = self._budget.micro_batch_tokens(state), config.train_micro_batch_size
        hands = deal(pieces, config.data_parallel_size, self._depth, *limits, self._same_head)
        if not (batches := hands[parallel_state.get_data_parallel_rank()]):
            return
        recompute = config.gradient_checkpointing
        if recompute is None and "recompute_granularity" not in config.override_transformer_config:
            recompute = max(map(count_tokens, batches)) > self._budget.activation_tokens(state)
        stage.config.recompute_granularity = ("full" if recompute else self._granularity) if backward else None
        if tenants[0].spec.is_lora:
            self._base = weights = self._base.to(stage.device)
            gradients = None
        else:
            weights, gradients = tenants[0].matrix, tenants[0].gradient if backward else None
        Pass(stage, self._tenants, weights, gradients, backward, self._budget.logit_rows).run(batches)

    def _same_head(self, batch: list[Segment], segment: Segment) -> bool:
        return self._tenants[batch[0].model_id].spec.head == self._tenants[segment.model_id].spec.head

    def _gather(self, model_id: str, part: Part) -> Iterator[tuple[str, torch.Tensor]]:
        return assemble_all(self._shares(self._tenants[model_id], part), self._stage.device)

    def _shares(self, tenant: Tenant, part: Part) -> Iterator[Share]:
        stage, held = self._stage, set(tenant.names)
        for name, shape in trainable_shapes(stage.arch, tenant.spec).items():
            brings = name in held and (part == "gradients" or stage.owns(name))
            yield Share(name, shape, stage.shard.region(name), tenant.tensor(part, name) if brings else None)
