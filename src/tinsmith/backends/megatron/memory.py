"""What fits on the devices. Every figure is that of the tightest rank, so that all ranks decide alike."""

from dataclasses import dataclass, replace

from tinsmith.backends.megatron.stage import Stage
from tinsmith.backends.memory import MAX_TOKENS, SNAPSHOTS, STATE_BYTES, activation_bytes, plan_memory
from tinsmith.devices.collectives import smallest
from tinsmith.devices.device import in_gib, require_room
from tinsmith.errors import UserError

FEWEST_TOKENS = 256
"""A layout that leaves no room for the activations of this many tokens is refused."""
ADVICE = "raise tensor_parallel_size or pipeline_parallel_size"


@dataclass(frozen=True)
class Budget:
    max_tokens: int
    fixed_tokens: int | None
    token_bytes: int
    """What one more token in each micro-batch adds to the activations."""
    full_model_bytes: int
    """With its snapshots in the sampler."""
    state_bytes: int
    """For tenants. One that needs more, as a full model does, takes the rest from the activations."""
    activation_bytes: int
    logit_rows: int
    cache_bytes: int

    def activation_tokens(self, state_bytes: int) -> int:
        """The longest micro-batch that needs no recomputation, beside tenants of this size."""
        return max(1, (self.activation_bytes - max(0, state_bytes - self.state_bytes)) // self.token_bytes)

    def micro_batch_tokens(self, state_bytes: int) -> int:
        return self.fixed_tokens or min(self.max_tokens, self.activation_tokens(state_bytes))

    def require_full_model(self) -> None:
        room = self.state_bytes + self.activation_bytes - FEWEST_TOKENS * self.token_bytes
        if self.full_model_bytes > room:
            raise UserError(
                f"Full fine-tuning needs {in_gib(self.full_model_bytes)} on one device, where this server has "
                f"{in_gib(room)} for it; train an adapter, or {ADVICE}."
            )


def require_room_for_weights(stage: Stage) -> None:
    needed = stage.size * stage.config.params_dtype.itemsize + FEWEST_TOKENS * _token_bytes(stage)
    require_room(largest(needed), stage.device, "The trainer's part of the model", ADVICE)


def plan_budget(stage: Stage, fixed_tokens: int | None, sampler_weights: int) -> Budget:
    """Call it once all frozen weights are on the device. With no `sampler_weights` here, there is no KV cache."""
    dtype, local = stage.config.params_dtype, stage.shard.local
    plan = plan_memory(local, stage.device, dtype)
    activations = plan.activation_tokens * activation_bytes(local, dtype) + (0 if sampler_weights else plan.cache_bytes)
    full_model = stage.size * (STATE_BYTES + dtype.itemsize) + SNAPSHOTS * sampler_weights * dtype.itemsize
    max_tokens = MAX_TOKENS[stage.device.type] * stage.config.context_parallel_size
    limits = smallest(plan.adapter_bytes, activations, plan.logit_rows, plan.cache_bytes)
    return Budget(max_tokens, fixed_tokens, largest(_token_bytes(stage)), largest(full_model), *limits)


def largest(count: int) -> int:
    """Over all ranks."""
    return -smallest(-count)[0]


def _token_bytes(stage: Stage) -> int:
    """At most as much as on the first stage, which starts the most micro-batches before it ends one."""
    config, chunks = stage.config, len(stage.chunks)
    started = config.pipeline_model_parallel_size
    if chunks > 1:
        started = 2 * started - 1 + (chunks - 1) * config.microbatch_group_size_per_vp_stage
    layers = started * max(len(chunk.decoder.layers) for chunk in stage.chunks)
    held = replace(stage.shard.local, num_layers=layers)
    return -(-activation_bytes(held, config.params_dtype) // config.context_parallel_size)
