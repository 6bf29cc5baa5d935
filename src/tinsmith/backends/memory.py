"""How a torch backend shares out the memory that the base model leaves: activations, the KV cache and tenants."""

from collections.abc import Collection
from dataclasses import astuple, dataclass

import torch

from tinsmith.batching.prefixes import STRETCH
from tinsmith.devices.collectives import largest, smallest
from tinsmith.devices.device import free_bytes, in_gib
from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription

ACTIVATION_SHARE = 0.45
CACHE_SHARE = 0.30
ADAPTER_SHARE = 0.13
"""The rest is for sampler snapshots, CUDA graphs and the libraries' own needs."""
HOST_SHARE = 0.5
"""Of a CPU machine's available memory, which others need too."""
MAX_TOKENS = {"cuda": 32768, "cpu": 1024}
MAX_LOGIT_BYTES = {"cuda": 1536 << 20, "cpu": 48 << 20}
"""Nothing gets faster beyond these, while other tenants wait longer."""
STATE_BYTES = 16
"""For each weight: its master copy, two moments and its gradient, all in float32."""
SNAPSHOTS = 3
"""How many of a full model's snapshots the sampler is left room for."""
UNFUSED = 1.25
"""How much more a full model keeps for the backward pass, as its norms are trained and so not fused."""
FEW_TOKENS = 4096
"""Below this a micro-batch is slow enough to be worth emptying the KV cache for."""


@dataclass(frozen=True)
class MemoryPlan:
    """The memory budget of one rank. Every number is the tightest rank's, so that all ranks decide alike.

    Full models take their memory from the activations' share. The methods take `claimed`, the bytes of the full
    models that are on the device.
    """

    activation_tokens: int
    """How many tokens' activations fit beside no full model."""
    micro_batch_tokens: int
    logit_rows: int
    adapter_bytes: int
    cache_bytes: int
    token_bytes: int = 1
    """What each token of a micro-batch adds to the activations."""

    def require_full_model(self, needed: int, others: Collection[int], remedy: str) -> None:
        """Refuse a full model of `needed` bytes that does not fit beside the `others`, given by their bytes."""
        left = self.activation_tokens * self.token_bytes + self.adapter_bytes - sum(others)
        if needed > left:
            raise UserError(
                f"Full fine-tuning of this model needs {in_gib(needed)} on each device, and {in_gib(left)} are left "
                f"for it beside {len(others)} other full models; {remedy}."
            )

    def tokens_kept(self, claimed: int) -> int:
        """How many tokens' activations a micro-batch may keep. A longer one recomputes them in the backward pass."""
        if self._is_cramped(claimed):
            return max(1, self._tokens_beside(claimed, self.cache_bytes))
        return max(1, self._tokens_beside(claimed))

    def max_tokens(self, claimed: int) -> int:
        """The size to cut micro-batches to."""
        return min(self.micro_batch_tokens, self.tokens_kept(claimed))

    def stretched_tokens(self, claimed: int, max_tokens: int, gain: float) -> int:
        """The size of a micro-batch that a group with a long prompt has to itself, where `max_tokens` is the usual.

        Such a batch may recompute its activations, so that `gain` times as many tokens fit.
        """
        return min(STRETCH * max_tokens, int(gain * self.tokens_kept(claimed)))

    def needs_cache(self, claimed: int, longest_datum: int) -> bool:
        """Whether the sampler must give up its KV cache for a pass."""
        return self._is_cramped(claimed) or longest_datum > self.tokens_kept(claimed)

    def _is_cramped(self, claimed: int) -> bool:
        return claimed > 0 and self._tokens_beside(claimed) < min(FEW_TOKENS, self.micro_batch_tokens // 2)

    def _tokens_beside(self, claimed: int, freed: int = 0) -> int:
        if not claimed:
            return self.activation_tokens
        taken_tokens = (claimed - freed) / self.token_bytes
        return int((self.activation_tokens - taken_tokens) / UNFUSED)


def activation_bytes(arch: ModelDescription, dtype: torch.dtype) -> int:
    """What the backward pass keeps for one token: every layer's activations, one more layer at work, and 5% spare."""
    widths = _layer_widths(arch)
    return int(1.05 * (sum(widths) + max(widths, default=0)) * dtype.itemsize)


def recomputation_gain(arch: ModelDescription, layers: int) -> float:
    """How many times as many tokens fit if `layers` layers keep only their two inputs, and two more are at work."""
    widths = _layer_widths(arch)
    return max(1.0, layers * min(widths) / (layers * 2 * arch.hidden_size + 2 * max(widths)))


def _layer_widths(arch: ModelDescription) -> list[int]:
    """How many numbers each layer keeps for one token."""
    return [sum(2 * arch.hidden_size + block.activation_width for block in layer.blocks) for layer in arch.layers]


def plan_memory(
    arch: ModelDescription,
    device: torch.device,
    dtype: torch.dtype,
    *,
    kv_cache: bool = True,
    token_bytes: int | None = None,
    context_ranks: int = 1,
) -> MemoryPlan:
    """All ranks call it together, once their frozen weights are on the device. `arch` is this rank's part.

    Without a `kv_cache`, its share goes to the activations. A pipeline gives its own `token_bytes`, and context
    parallelism spreads each micro-batch over `context_ranks`.
    """
    free = free_bytes(device) * (1 if device.type == "cuda" else HOST_SHARE)
    cache_bytes = int(free * CACHE_SHARE) if kv_cache else 0
    logit_bytes = min(MAX_LOGIT_BYTES[device.type], free * ACTIVATION_SHARE / 8)
    for_activations = free * (ACTIVATION_SHARE + CACHE_SHARE) - cache_bytes - 2 * logit_bytes
    token_bytes = largest(token_bytes or activation_bytes(arch, dtype))
    tokens = max(1, int(for_activations / token_bytes))
    own = MemoryPlan(
        activation_tokens=tokens,
        micro_batch_tokens=min(tokens, MAX_TOKENS[device.type] * context_ranks),
        logit_rows=max(1, int(logit_bytes / (arch.vocab_size * dtype.itemsize))),
        adapter_bytes=int(free * ADAPTER_SHARE),
        cache_bytes=cache_bytes,
        token_bytes=token_bytes,
    )
    return MemoryPlan(*smallest(*astuple(own)))
