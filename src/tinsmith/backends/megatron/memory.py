"""What a pipeline stage needs of a device, for the memory plan that the torch backends share."""

from tinsmith.backends.megatron.stage import Stage
from tinsmith.backends.memory import SNAPSHOTS, STATE_BYTES, MemoryPlan, activation_bytes, plan_memory
from tinsmith.devices.collectives import largest
from tinsmith.devices.device import require_room

FEWEST_TOKENS = 256
"""A layout or a full model that leaves no room for the activations of this many tokens is refused."""
ADVICE = "raise tensor_parallel_size or pipeline_parallel_size, or expert_parallel_size if the model has experts"


def require_room_for_weights(stage: Stage) -> None:
    needed = stage.size * stage.config.params_dtype.itemsize + FEWEST_TOKENS * _token_bytes(stage)
    require_room(needed, stage.device, "The trainer's part of the model", ADVICE)


def plan_stage_memory(stage: Stage, kv_cache: bool) -> MemoryPlan:
    """All ranks call it together, once all frozen weights are on the device."""
    return plan_memory(
        stage.shard.local,
        stage.device,
        stage.config.params_dtype,
        kv_cache=kv_cache,
        token_bytes=_token_bytes(stage),
        context_ranks=stage.config.context_parallel_size,
        stages=stage.config.pipeline_model_parallel_size,
    )


def full_model_bytes(stage: Stage, snapshot_weights: int) -> int:
    """What a full model takes on the fullest rank, with its snapshots of `snapshot_weights` weights in the sampler."""
    itemsize = stage.config.params_dtype.itemsize
    return largest(stage.size * (STATE_BYTES + itemsize) + SNAPSHOTS * snapshot_weights * itemsize)


def require_room_for_full_model(plan: MemoryPlan, nbytes: int) -> None:
    """Other full models do not count, because they wait in host memory while this one trains."""
    needed = nbytes + FEWEST_TOKENS * plan.token_bytes
    plan.require_full_model(needed, others=[], remedy=f"train an adapter, or {ADVICE}")


def claimed_bytes(plan: MemoryPlan, tenant_bytes: int) -> int:
    """What the tenants on the device take from the activations, once they have used up the adapters' share."""
    return max(0, tenant_bytes - plan.adapter_bytes)


def _token_bytes(stage: Stage) -> int:
    """What one more token in each micro-batch adds to the activations.

    Every stage counts as the first does, which starts the most micro-batches before it ends one.
    """
    config = stage.config
    chunks = len(stage.chunks)
    in_flight = config.pipeline_model_parallel_size
    if chunks > 1:
        in_flight = 2 * in_flight - 1 + (chunks - 1) * config.microbatch_group_size_per_vp_stage
    layers_in_chunk = max(1, *(len(chunk.decoder.layers) for chunk in stage.chunks))
    local = stage.shard.local
    widest = max(local.layers, key=lambda layer: sum(block.activation_width for block in layer.blocks))
    held = local.with_layers([widest] * (in_flight * layers_in_chunk))
    return -(-activation_bytes(held, config.params_dtype) // config.context_parallel_size)
