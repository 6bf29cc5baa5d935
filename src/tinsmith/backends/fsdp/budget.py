"""The memory that full models take from the activations' share, and when a pass needs the sampler's too."""

from dataclasses import astuple, dataclass, field, replace

import torch

from tinsmith.backends.memory import SNAPSHOTS, STATE_BYTES, MemoryPlan, activation_bytes, plan_memory
from tinsmith.devices.collectives import smallest
from tinsmith.devices.device import in_gib
from tinsmith.errors import UserError
from tinsmith.weights.architecture import Architecture
from tinsmith.weights.parameters import count_weights

UNFUSED = 1.25
"""How much more a full model keeps for the backward pass, as its norms are trained and so not fused."""
FEW_TOKENS = 4096
"""Below this a micro-batch is slow enough to be worth emptying the KV cache for."""


def gathered_weights(arch: Architecture, shards: int) -> int:
    """What FSDP holds whole during a pass: all outside the layers, a layer, and the next one with its buffer."""
    return count_weights(replace(arch, num_layers=min(3, arch.num_layers))) if shards > 1 else 0


def plan_together(arch: Architecture, device: torch.device, dtype: torch.dtype, shards: int) -> MemoryPlan:
    """The plan of the rank that has least."""
    set_aside = torch.empty(gathered_weights(arch, shards), device=device, dtype=dtype)
    plan = plan_memory(arch, device, dtype)
    del set_aside
    return MemoryPlan(*smallest(*astuple(plan)))


@dataclass
class Budget:
    """Every number is for one rank, and the same on all."""

    plan: MemoryPlan
    arch: Architecture
    dtype: torch.dtype
    snapshot_weights: int
    """How many weights the sampler holds of one model."""
    shards: int = 1
    """The size of the FSDP group."""
    _claims: dict[str, int] = field(default_factory=dict)

    def claim(self, model_id: str, arch: Architecture) -> None:
        """Set memory aside for a full model, or refuse it."""
        weights, itemsize = count_weights(arch), self.dtype.itemsize
        needed = weights * (STATE_BYTES + 2 * itemsize) // self.shards
        needed += gathered_weights(arch, self.shards) * (4 + itemsize)  # Their gradients, until they are scattered.
        if not arch.classifier:
            needed += 4 * arch.vocab_size * arch.hidden_size + SNAPSHOTS * self.snapshot_weights * itemsize
        limit = self.plan.activation_tokens * activation_bytes(self.arch, self.dtype) + self.plan.adapter_bytes
        if needed > (left := limit - sum(self._claims.values())):
            raise UserError(
                f"Full fine-tuning of this model needs {in_gib(needed)} on each device, and {in_gib(left)} are left "
                f"for it beside {len(self._claims)} other full models; delete one, train a LoRA adapter, or raise "
                "fully_sharded_data_parallel_size and sampler_tensor_parallel_size."
            )
        self._claims[model_id] = needed

    def release(self, model_id: str) -> None:
        self._claims.pop(model_id, None)

    @property
    def tokens(self) -> int:
        """How many tokens' activations a pass may keep."""
        return max(1, self._tokens_with(self.plan.cache_bytes if self._cramped else 0))

    def needs_cache(self, longest_datum: int) -> bool:
        return self._cramped or longest_datum > self.tokens

    @property
    def _cramped(self) -> bool:
        return bool(self._claims) and self._tokens_with(0) < min(FEW_TOKENS, self.plan.micro_batch_tokens // 2)

    def _tokens_with(self, more_bytes: int) -> int:
        if not self._claims:
            return self.plan.activation_tokens
        taken = (sum(self._claims.values()) - more_bytes) / activation_bytes(self.arch, self.dtype)
        return int((self.plan.activation_tokens - taken) / UNFUSED)
