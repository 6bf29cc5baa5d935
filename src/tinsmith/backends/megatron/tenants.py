"""The tenant state of the torch backends, for the layers of one pipeline stage."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch.distributed import ProcessGroup

from tinsmith.backends.megatron.stage import Stage
from tinsmith.backends.tenant import Buffers, TenantRanks, TenantState, TrainedAdapter
from tinsmith.devices.collectives import largest, neighbours
from tinsmith.families.tensors import EMBEDDING
from tinsmith.models.adapter import AdapterLayout
from tinsmith.weights.parameters import ModelSpec, trainable_shapes


@dataclass(frozen=True, kw_only=True)
class StageRanks(TenantRanks):
    """How the ranks of a pipeline share a tenant. Context-parallel ranks count as replicas."""

    is_first_stage: bool
    embedding_group: ProcessGroup | None
    """The first and the last stage, if this is one of them and each has a copy of a tied embedding."""

    def owns(self, name: str) -> bool:
        return super().owns(name) and (self.is_first_stage or name != EMBEDDING)

    def is_partial(self, name: str) -> bool:
        """Always: where all copies would get the whole gradient, the stage keeps it on only one."""
        return True

    def sum_gradients(self, tenant: TenantState) -> None:
        super().sum_gradients(tenant)
        if self.embedding_group is not None and EMBEDDING in tenant.names:
            dist.all_reduce(tenant.tensor("gradients", EMBEDDING), group=self.embedding_group)


def stage_ranks(stage: Stage) -> StageRanks:
    """All ranks call it together."""
    arch = stage.arch
    # A step sums each tensor's copies in such a group. Not every stage has every tensor, but all must make each group.
    for copies in sorted({stage.shard.copies(name) for name in arch.tensors} - {1}):
        neighbours(copies)
    embedding_group = None
    is_tied = arch.tied_embeddings and not arch.classifier  # A classifier has no output layer to tie.
    if is_tied and stage.is_first != stage.is_last:
        embedding_group = parallel_state.get_embedding_group()
    return StageRanks(
        stage.shard,
        # Without expert parallelism, these are the ordinary data- and model-parallel groups.
        replicas=parallel_state.get_expert_data_parallel_group(),
        model_group=parallel_state.get_expert_tensor_model_pipeline_parallel_group(),
        expert_group=parallel_state.get_expert_model_parallel_group(),
        is_first_stage=stage.is_first,
        embedding_group=embedding_group,
    )


class StageAdapter(TrainedAdapter):
    """A stage's part of a LoRA adapter."""

    def __init__(self, stage: Stage, spec: ModelSpec) -> None:
        layout = AdapterLayout(stage.shard.local, spec, stage.layer_indices, output_layer=stage.is_last)
        layout.rows = max(layout.rows, 1)  # A stage may have no layers, and the optimiser needs something to step.
        super().__init__(stage_ranks(stage), spec, stage.device, stage.config.params_dtype, layout)
        self._largest_nbytes = largest(super().nbytes)

    @property
    def nbytes(self) -> int:
        """On the rank that has most, so that all ranks agree on which tenants fit together."""
        return self._largest_nbytes


class StageFullModel(TenantState):
    """A stage's part of a full model: one flat buffer of `weights`, to which the stage is bound for a pass."""

    def __init__(self, stage: Stage, spec: ModelSpec) -> None:
        self._stage = stage
        self.weights = torch.zeros(stage.size, device=stage.device, dtype=stage.config.params_dtype)
        names = [name for name in trainable_shapes(stage.arch, spec) if name in stage.ranges]
        super().__init__(spec, names, stage_ranks(stage))
        self._largest_nbytes = largest(super().nbytes)

    @property
    def nbytes(self) -> int:
        """On the rank that has most, so that all ranks agree on which tenants fit together."""
        return self._largest_nbytes

    def compute_buffers(self) -> Buffers:
        return {"stage": self.weights}

    def view(self, buffers: Buffers, name: str) -> torch.Tensor:
        return self._stage.view(buffers["stage"], name)


def new_tenant(stage: Stage, spec: ModelSpec) -> TenantState:
    """A tenant whose numbers are all zero. All ranks make it together."""
    if spec.is_lora:
        return StageAdapter(stage, spec)
    return StageFullModel(stage, spec)
