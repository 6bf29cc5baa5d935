"""The Megatron backend's former names, memory budget and pass. `MemoryPlan` and `PipelineRun` replace the last two."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from tinsmith.backends.megatron.memory import ADVICE, FEWEST_TOKENS, full_model_bytes, plan_stage_memory
from tinsmith.backends.megatron.names import LINEARS
from tinsmith.backends.megatron.pipeline import PipelineRun
from tinsmith.backends.megatron.stage import Stage
from tinsmith.backends.memory import MAX_TOKENS
from tinsmith.backends.replay import RouteReplay
from tinsmith.backends.tenant import TenantState
from tinsmith.batching.slices import PassScores, whole_slices
from tinsmith.devices.device import in_gib
from tinsmith.errors import UserError
from tinsmith.retired.batches import MicroBatch
from tinsmith.retired.tables import FUSED

LAYER_NUMBER = re.compile(r"(?<=\.layers\.)\d+")
LAYER_KEYS = {
    "input_layernorm": "self_attention.linear_qkv.layer_norm_",
    "post_attention_layernorm": "mlp.linear_fc1.layer_norm_",
    "self_attn.q_norm": "self_attention.q_layernorm.",
    "self_attn.k_norm": "self_attention.k_layernorm.",
    **{module: f"{LINEARS[name]}." for name, modules in FUSED.items() for module in modules},
}


@dataclass(frozen=True)
class Budget:
    """What fits on the tightest rank."""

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


def plan_budget(stage: Stage, fixed_tokens: int | None, sampler_weights: int) -> Budget:
    """Call it once all frozen weights are on the device. With no `sampler_weights` here, there is no KV cache."""
    plan = plan_stage_memory(stage, kv_cache=sampler_weights > 0)
    return Budget(
        max_tokens=MAX_TOKENS[stage.device.type] * stage.config.context_parallel_size,
        fixed_tokens=fixed_tokens,
        token_bytes=plan.token_bytes,
        full_model_bytes=full_model_bytes(stage, sampler_weights),
        state_bytes=plan.adapter_bytes,
        activation_bytes=plan.activation_tokens * plan.token_bytes,
        logit_rows=plan.logit_rows,
        cache_bytes=plan.cache_bytes,
    )


@dataclass(frozen=True)
class Pass:
    """A `PipelineRun` that takes pieces. Each last-stage rank writes the scores of its own tokens into them."""

    stage: Stage
    tenants: Mapping[str, TenantState]
    weights: torch.Tensor
    gradients: torch.Tensor | None
    backward: bool
    logit_rows: int

    def run(self, batches: Sequence[MicroBatch]) -> None:
        pieces = [piece for batch in batches for piece in batch]
        segments = [piece.segment for piece in pieces]
        scores = PassScores(segments)
        slices = iter(whole_slices(segments))
        replay = RouteReplay(self.stage.arch.mixtures, self.stage.device)
        run = PipelineRun(
            self.stage, self.tenants, self.weights, self.gradients, self.backward, self.logit_rows, scores, replay
        )
        run.run([[next(slices) for _ in batch] for batch in batches])
        for piece, array in zip(pieces, scores.by_segment, strict=True):
            piece.scores[:] = array
