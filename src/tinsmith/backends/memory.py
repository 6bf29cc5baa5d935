"""How the trainer and the sampler share the memory that the base model leaves."""

from dataclasses import dataclass

import torch

from tinsmith.devices.device import free_bytes
from tinsmith.weights.architecture import Architecture

ACTIVATION_SHARE, CACHE_SHARE, ADAPTER_SHARE = 0.45, 0.30, 0.13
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


@dataclass(frozen=True)
class MemoryPlan:
    activation_tokens: int
    """How many tokens' activations fit. A longer datum has them recomputed in the backward pass."""
    micro_batch_tokens: int
    logit_rows: int
    adapter_bytes: int
    cache_bytes: int


def activation_bytes(arch: Architecture, dtype: torch.dtype) -> int:
    """What the backward pass keeps for one token."""
    attention = (3 * arch.num_heads + 3 * arch.num_kv_heads) * arch.head_dim
    layer = 4 * arch.hidden_size + attention + 3 * arch.intermediate_size
    return int(1.05 * (arch.num_layers + 1) * layer * dtype.itemsize)


def plan_memory(arch: Architecture, device: torch.device, dtype: torch.dtype) -> MemoryPlan:
    free = free_bytes(device) * (1 if device.type == "cuda" else HOST_SHARE)
    logit_bytes = min(MAX_LOGIT_BYTES[device.type], free * ACTIVATION_SHARE / 8)
    tokens = max(1, int((free * ACTIVATION_SHARE - 2 * logit_bytes) / activation_bytes(arch, dtype)))
    return MemoryPlan(
        activation_tokens=tokens,
        micro_batch_tokens=min(tokens, MAX_TOKENS[device.type]),
        logit_rows=max(1, int(logit_bytes / (arch.vocab_size * dtype.itemsize))),
        adapter_bytes=int(free * ADAPTER_SHARE),
        cache_bytes=int(free * CACHE_SHARE),
    )
